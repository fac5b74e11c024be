"""Other people's learning curves, from CSV files, to lay under a report's own."""

import json
import math
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from .labels import is_atari, lookup, spellings
from .runs import Run
from .sheet import read_sheet, refuse
from .tables import printable

COLUMNS = {
    "task": ("env", "environment", "game"),
    "method": ("algorithm",),
    "seed": (),
    "step": ("steps", "env_steps"),
    "score": ("return", "reward"),
}
Curves = dict[str, list[np.ndarray]]  # by label, one (points, 2) array of steps and scores for each seed


def read_published(path: Path) -> dict[str, Curves]:
    """By each task's fullest spelling. A seed that comes to the same step again is another run."""
    seen = Counter[tuple]()
    points = defaultdict(list)
    for row in read_sheet(path, COLUMNS, numeric=("step", "score")):
        if math.isnan(row["score"]):
            continue
        if not (row["task"] and row["method"]) or math.isnan(row["step"]):
            refuse(path, row["line"], "a score needs a task, a method and a step in its own row.")
        run = (spellings(row["task"])[0], row["method"], row["seed"])
        seen[*run, row["step"]] += 1
        points[*run, seen[*run, row["step"]]].append((row["step"], row["score"]))

    tasks: dict[str, Curves] = defaultdict(dict)
    for (task, method, *_), curve in sorted(points.items()):
        tasks[task].setdefault(method, []).append(np.array(sorted(curve)))
    return dict(tasks)


def frames_per_step(run: Run) -> float:
    """Published steps are the simulator's, and one step of an Atari environment is several of its frames."""
    env = run.settings["env"]
    kwargs = json.loads(run.settings["env_kwargs"])
    if not is_atari(env):
        return 1
    return float(np.mean(kwargs.get("frame_skip", kwargs.get("frameskip", 1 if "NoFrameskip" in env else 4))))


def curves_under(groups: list[list[Run]], paths: list[Path]) -> dict[str, Curves]:
    """For each panel of the report, in its own steps."""
    panels = {run.place: run for run, *_ in groups}
    found: dict[str, Curves] = defaultdict(dict)
    for path in dict.fromkeys(paths):
        tasks = read_published(path)
        source = path.name if [other.name for other in paths].count(path.name) == 1 else path
        matched = {place: methods for place in panels if (methods := lookup(tasks, place))}
        if not matched:
            problem = f"{path} has no curve for {', '.join(list(panels)[:5])}, so nothing was written."
            sys.exit(printable(f"{problem} Its task column should name them, with or without the version."))

        for place, methods in matched.items():
            units = [frames_per_step(panels[place]), 1]
            for method, curves in methods.items():
                found[place][f"{method}, from {source}"] = [curve / units for curve in curves]
    return dict(found)
