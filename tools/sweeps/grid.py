"""From --grid and --seeds to each run's flags."""

import itertools
import math
import re
import sys
from pathlib import Path
from typing import Any

from ..loader import load, with_its_common

MOST_RUNS = 10_000
NOT_IN_A_SWEEP = {
    "seed": "A sweep takes its seeds from --seeds, before the --.",
    "run_dir": "Each run of a sweep has its own default folder.",
    "evaluate": "A sweep trains, and does not score checkpoints.",
    "render": "A sweep's runs have no display.",
}


def split_values(text: str) -> list[str]:
    return list(dict.fromkeys(split_outside_brackets(text, ",")))


def split_outside_brackets(text: str, marks: str) -> list[str]:
    """And outside double quotes, so that a value may be JSON or a wrapper's call."""
    values = [""]
    depth = 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        if token in ("{", "[", "("):
            depth += 1
        elif token in ("}", "]", ")"):
            depth -= 1
        if token in marks and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return values


def as_flags(option: str, name: str, value: str, default: Any) -> list[str]:
    """For one value that `option`, which is --grid or --search, gives to a flag."""
    if isinstance(default, bool):
        if value.lower() not in ("true", "false"):
            sys.exit(f"{option} {name} takes true and false, not {value}.")
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    is_one_path = name == "dataset" and value and Path(value).expanduser().exists()  # which may have spaces
    if isinstance(default, tuple) and not is_one_path:
        return [f"--{name}", *filter(None, split_outside_brackets(value, " \t\n"))]
    return [f"--{name}={value}"]


def not_settings(args: Any) -> set[str]:
    """The fields that leave a run's folder the same. A preset changes it, through the settings that it gives."""
    flags = load("common").flags
    return {*flags.PER_COMMAND, *flags.ADJUSTABLE, *getattr(args, "UNSTORED", ()), "resolved"} - {"preset"}


def expand(script: str, grids: list[str], seeds: list[int], flags: list[str]) -> list[tuple[str, list[str]]]:
    """Each run's label and flags. Every setting has its first seed before any has its second."""
    for flag in flags:
        name = flag.partition("=")[0]
        if name.startswith("--") and (reason := NOT_IN_A_SWEEP.get(name[2:].replace("-", "_"))):
            sys.exit(f"{reason} Leave out {flag}.")

    module, _ = with_its_common(script)
    defaults = module.Args()
    axes = {}  # for each field, its values' labels and flags
    for grid in grids:
        name, equals, values = grid.partition("=")
        field = name.lstrip("-").replace("-", "_")
        if not equals or field not in vars(defaults):
            sys.exit(f"--grid {grid} should be FLAG=A,B, for a flag that the script's --help lists.")
        if field in axes:
            sys.exit(f"--grid has {name} twice. Give all its values at once, as {name}=A,B.")
        if field in NOT_IN_A_SWEEP:
            sys.exit(f"{NOT_IN_A_SWEEP[field]} Leave out --grid {grid}.")
        if field in not_settings(defaults):
            sys.exit(f"--grid cannot vary {name}, as such runs would share a folder. Give it once, after --.")
        name = field.replace("_", "-")
        default = vars(defaults)[field]
        axes[field] = [(f"{name}={value}", as_flags("--grid", name, value, default)) for value in split_values(values)]

    by_seed = [(f"seed={seed}", [f"--seed={seed}"]) for seed in dict.fromkeys(seeds)]
    if (count := len(by_seed) * math.prod(map(len, axes.values()))) > MOST_RUNS:
        sys.exit(f"That is {count:,} runs, and a sweep takes at most {MOST_RUNS:,}. Split the grid.")

    runs = []
    for seed, *settings in itertools.product(by_seed, *axes.values()):
        labels, own_flags = zip(*settings, seed, strict=True)
        runs.append((" ".join(labels), [*flags, *itertools.chain(*own_flags)]))
    return runs
