"""The docs' links lead somewhere, and their commands and flags exist."""

import re
import shlex

import pytest
from scripts import PHASES, PVN, ROOT, SCRIPTS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
BY_NAME = {script.name: script for script in (*SCRIPTS, PVN, *PHASES)}
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def flags_of(script):
    names = [name.replace("_", "-") for name in vars(script.module.Args())]
    return {f"--{prefix}{name}" for name in names for prefix in ("", "no-")} | {"--help"}


def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], target


def test_commands(page):
    for program, rest in re.findall(r"\bpython ([\w/]+)\.py([^`\n]*)", page.read_text().replace("\\\n", "")):
        on_the_page = f"```python\n# {program}.py\n" in page.read_text()
        assert program == "SCRIPT" or on_the_page or (ROOT / f"{program}.py").exists(), program
        flags = {word for word in shlex.split(rest, comments=True) if word.startswith("--")}
        assert program not in BY_NAME or flags <= flags_of(BY_NAME[program]), (program, rest)


def test_flags_in_the_text(page):
    if page.stem == "CHANGELOG":
        pytest.skip("it names the flags that are gone")
    scripts = [BY_NAME[page.stem]] if page.stem in BY_NAME else BY_NAME.values()
    programs = [*ROOT.glob("tools/**/*.py")] if page.stem in ("experiments", "data") else []
    known = set().union(*map(flags_of, scripts), *(re.findall(r'"(--[\w-]+)"', path.read_text()) for path in programs))
    assert set(re.findall(r"(?<!\bno\s)`(--[a-z][\w-]*)", page.read_text())) <= known
