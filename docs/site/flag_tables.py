"""An MkDocs hook that fills docs/flags.md from each script's Args, with the comments that --help prints."""

import html
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tools.loader import SCRIPTS, load

common = load("common")
MODULES = {name: load(name) for name in SCRIPTS}  # now, since MkDocs restores sys.path after importing a hook


def code(value: Any) -> str:
    """As the command line takes it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return f"`{value:g}`"
    words = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return f"`{words}`" if words else ""


def meaning(comment: str, hint: Any) -> str:
    text = re.sub(r"([|*_\[\]\\])", r"\\\1", html.escape(comment, quote=False))
    options = (option for option in (hint, *get_args(hint)) if get_origin(option) is Literal)
    choices = ", ".join(code(choice) for option in options for choice in get_args(option))
    return f"{text}<br>Choices: {choices}" if choices else text


def defaults_of(cls: type) -> dict[str, str]:
    defaults = {name: code(value) for name, value in vars(cls()).items()}
    return defaults | dict.fromkeys(common.parsing.from_task(cls), "from the task")


def table(cls: type) -> str:
    """A row for each flag that the class itself declares."""
    hints = get_type_hints(cls)
    defaults = defaults_of(cls)
    commented = re.findall(r"^    (\w+): (?!tyro.conf.Suppress).*?  # (.*)", inspect.getsource(cls), re.MULTILINE)
    rows = [
        f"| `{common.flags.flag(name)}` | {defaults[name]} | {meaning(comment, hints[name])} |"
        for name, comment in commented
        if name in defaults  # which a ClassVar is not
    ]
    return "\n".join(["| Flag | Default | Meaning |", "|---|---|---|", *rows])


def preset_table(cls: type, presets: dict[str, dict[str, Any]]) -> str:
    """A row for each flag that a preset sets, and a column for each preset."""
    lines = [["Flag", "Default", *(f"`{name}`" for name in presets)], ["---"] * (2 + len(presets))]
    for name, default in defaults_of(cls).items():
        if any(name in preset for preset in presets.values()):
            values = (code(preset[name]) if name in preset else default for preset in presets.values())
            lines.append([f"`{common.flags.flag(name)}`", default, *values])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def sections() -> Iterator[str]:
    yield f"## Every script\n\n{table(common.RunArgs)}"
    for name, script in MODULES.items():
        if hasattr(script, "SharedArgs"):
            yield f"## Every PVN script\n\n{table(script.SharedArgs)}"
        yield f"## {name}.py\n\n{table(script.Args)}"
        if hasattr(script, "PAPER"):
            presets = getattr(script, "PRESETS", {"paper": script.PAPER})
            yield f"### Presets of {name}.py\n\n{preset_table(script.Args, presets)}"


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return "\n\n".join([markdown, *sections()]) if page.file.src_uri == "flags.md" else markdown
