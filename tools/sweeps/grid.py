"""From --grid and --seeds to each run's flags."""

import itertools
import math
import re
import sys
from typing import Any

from ..loader import load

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
    values, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (token in ("{", "[", "(")) - (token in ("}", "]", ")"))
        if token in marks and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return values


def as_flags(name: str, value: str, default: Any) -> list[str]:
    if isinstance(default, bool):
        if value.lower() not in ("true", "false"):
            sys.exit(f"--grid {name} takes true and false, not {value}.")
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    if isinstance(default, tuple):
        return [f"--{name}", *filter(None, split_outside_brackets(value, " \t\n"))]
    return [f"--{name}={value}"]


def expand(script: str, grids: list[str], seeds: list[int], flags: list[str]) -> list[tuple[str, list[str]]]:
    """Each run's label and flags. Every setting has its first seed before any has its second."""
    for flag in flags:
        name = flag.partition("=")[0]
        if name.startswith("--") and (reason := NOT_IN_A_SWEEP.get(name[2:].replace("-", "_"))):
            sys.exit(f"{reason} Leave out {flag}.")

    defaults, axes = vars(load(script).Args()), {}
    for grid in grids:
        name, equals, values = grid.partition("=")
        field = load("common").flags.own_name(name.lstrip("-").replace("-", "_"), load(script).Args)
        if not equals or field not in defaults:
            sys.exit(f"--grid {grid} should be FLAG=A,B, for a flag that the script's --help lists.")
        if field in axes:
            sys.exit(f"--grid has {name} twice. Give all its values at once, as {name}=A,B.")
        if field in NOT_IN_A_SWEEP:
            sys.exit(f"{NOT_IN_A_SWEEP[field]} Leave out --grid {grid}.")
        if field in load("common").flags.BOOKKEEPING | {"total_timesteps"}:
            sys.exit(f"--grid cannot vary {name}, as such runs would share a folder. Give it once, after --.")
        name = field.replace("_", "-")
        axes[field] = [(f"{name}={value}", as_flags(name, value, defaults[field])) for value in split_values(values)]

    by_seed = [(f"seed={seed}", [f"--seed={seed}"]) for seed in dict.fromkeys(seeds)]
    if (count := len(by_seed) * math.prod(map(len, axes.values()))) > MOST_RUNS:
        sys.exit(f"That is {count:,} runs, and a sweep takes at most {MOST_RUNS:,}. Split the grid.")
    return [
        (" ".join(label for label, _ in (*rest, seed)), flags + [flag for _, more in (*rest, seed) for flag in more])
        for seed, *rest in itertools.product(by_seed, *axes.values())
    ]
