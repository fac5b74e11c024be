"""The names that a user gives to groups of runs, by --name."""

import json
import sys
from contextlib import suppress
from pathlib import Path

from .labels import as_text
from .runs import Run
from .tables import printable


def selects(selector: str, run: Run) -> bool:
    """It is a folder, or else FLAG=VALUE."""
    if Path(selector).is_dir():
        pairs = [(run.folder.resolve(), Path(selector).resolve()), (run.folder.absolute(), Path(selector).absolute())]
        return any(folder.is_relative_to(root) for folder, root in pairs)

    flag, _, value = selector.partition("=")
    values = [value, as_text(value.split())]
    with suppress(ValueError):  # 1e-3 is 0.001, and True is true
        values.append(as_text(json.loads(value.lower() if value.isalpha() else value)))
    return run.settings.get(flag.replace("-", "_")) in values


def give_names(runs: list[Run], names: list[list[str]]) -> None:
    """Each of `names` is a name and its selectors. A run takes the first name whose selectors all fit it."""
    for name, *selectors in names:
        if not (name.strip() and selectors and all("=" in text or Path(text).is_dir() for text in selectors)):
            problem = f"--name {' '.join([name, *selectors])} should be a name, and then a folder or FLAG=VALUE"
            sys.exit(printable(f"{problem}, as in --name Ours cell=lstm."))
        chosen = [run for run in runs if not run.is_named and all(selects(text, run) for text in selectors)]
        if runs and not chosen:
            problem = f"--name {name}: no run without an earlier name fits {' '.join(selectors)}."
            sys.exit(printable(f"{problem} A run's args.json has its flags."))
        for run in chosen:
            run.settings["method"] = name
            run.is_named = True
