"""The site's hooks. `make docs` checks its links and equations."""

import inspect
import re
import runpy
import textwrap
from dataclasses import is_dataclass

import pytest
from mkdocs.exceptions import PluginError
from scripts import DREAMER, PHASES, PVN, ROOT, SCRIPTS, only

from common.flags import flag


def hook(name):
    return runpy.run_path(ROOT / "docs/site" / f"{name}.py")


def test_a_page_shows_the_functions_as_they_are_in_the_source():
    page = hook("repository")["as_page"](ROOT / "docs/dreamer.md", [])
    for function in (DREAMER.module.lambda_return, DREAMER.module.RSSM.observe_step):
        assert textwrap.dedent(inspect.getsource(function)) in page
    assert "Source: [" not in page and "](repository/dreamer.py.md)" in page


def test_the_changelog_is_a_page_whose_links_lead_into_the_site(tmp_path):
    as_page = hook("repository")["as_page"]
    as_page.__globals__.update(ROOT=tmp_path, DOCS=tmp_path / "docs")
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/runs.md").touch()
    (tmp_path / "README.md").write_text("[changes](CHANGELOG.md)")
    (tmp_path / "CHANGELOG.md").write_text("[resuming](docs/runs.md#resuming)")

    linked = []
    assert as_page(tmp_path / "README.md", linked) == "[changes](repository/CHANGELOG.md)"
    assert as_page(linked[0], []) == "[resuming](../runs.md#resuming)"


def test_a_step_of_the_pseudocode_leads_to_its_functions_line():
    link = '<a href="repository/dreamer.py.html"><code>{}</code></a>'
    page = hook("repository")["on_page_content"](link.format("lambda_return") + link.format("dreamer.py"))
    line = inspect.getsourcelines(DREAMER.module.lambda_return)[1]
    assert f'dreamer.py.html#L-0-{line}"' in page and page.endswith(link.format("dreamer.py"))


def test_a_function_that_is_gone_fails_the_build():
    with pytest.raises(PluginError, match="RSSM.forget"):
        hook("repository")["definition"](DREAMER.path, "RSSM.forget")


@only([*SCRIPTS, PVN, *PHASES])
def test_the_reference_has_every_flag(script):
    cls = script.module.Args
    table = hook("flag_tables")["table"]
    rows = "\n".join(table(base) for base in cls.__mro__ if is_dataclass(base))
    wanted = {flag(name) for name in vars(cls()).keys() - {"resolved", "keeps_wrappers", "undecided", "unshortened"}}
    assert set(re.findall(r"^\| `(--[\w-]+)`", rows, re.MULTILINE)) == wanted


def test_a_presets_values_stand_beside_the_defaults():
    table = hook("flag_tables")["preset_table"](DREAMER.module.Args, {"a": {"stoch_size": 30}, "b": {"gamma": 0.5}})
    rows = ["| `--stoch-size` | `16` | `30` | `16` |", "| `--gamma` | from the task | from the task | `0.5` |"]
    assert set(table.splitlines()[2:]) == set(rows)
