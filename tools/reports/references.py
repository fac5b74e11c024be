"""The two scores of each task that count as 0 and 1, from the user's file or built in."""

import difflib
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from folio_envs.data.d4rl import D4RL_SHIM, D4RL_TASKS, d4rl_task
from folio_envs.data.tasks import worth

from .labels import is_atari, lookup, spellings
from .runs import Run
from .sheet import read_sheet, refuse
from .tables import few, printable

Scale = tuple[float, float]
COLUMNS = {"task": ("env", "environment", "game"), "random": ("low", "min"), "human": ("expert", "high", "max")}
OWN_SCALES = {"success_rate": (0, 1), "normalised_score": (0, 100), "approximate_normalised_score": (0, 100)}
DMC = (0, 1000)  # an episode has 1,000 steps, each with a reward between 0 and 1

# Random and human scores of the Atari 100k games, from baselines.yaml in github.com/danijar/dreamerv3 at e3f0224
# (MIT, Danijar Hafner).
ATARI = {
    "alien": (227.8, 7127.7),
    "amidar": (5.8, 1719.5),
    "assault": (222.4, 742.0),
    "asterix": (210.0, 8503.3),
    "bankheist": (14.2, 753.1),
    "battlezone": (2360.0, 37187.5),
    "boxing": (0.1, 12.1),
    "breakout": (1.7, 30.5),
    "choppercommand": (811.0, 7387.8),
    "crazyclimber": (10780.5, 35829.4),
    "demonattack": (152.1, 1971.0),
    "freeway": (0.0, 29.6),
    "frostbite": (65.2, 4334.7),
    "gopher": (257.6, 2412.5),
    "hero": (1027.0, 30826.4),
    "jamesbond": (29.0, 302.8),
    "kangaroo": (52.0, 3035.0),
    "krull": (1598.0, 2665.5),
    "kungfumaster": (258.5, 22736.3),
    "mspacman": (307.3, 6951.6),
    "pong": (-20.7, 14.6),
    "privateeye": (24.9, 69571.3),
    "qbert": (163.9, 13455.0),
    "roadrunner": (11.5, 7845.0),
    "seaquest": (68.4, 42054.7),
    "upndown": (533.4, 11693.2),
}


def read_references(path: Path, runs: Sequence[Run] = ()) -> dict[str, Scale]:
    """By each task's fullest spelling, and checked against the runs. A row with neither score is a note."""
    scales: dict[str, Scale] = {}
    lines = {}  # of each task, as it is written
    for row in read_sheet(path, COLUMNS, numeric=("random", "human")):
        task = row["task"]
        scale = (row["random"], row["human"])
        if all(map(math.isnan, scale)):
            continue
        if not task or any(map(math.isnan, scale)):
            refuse(path, row["line"], "a row needs a task and both of its scores.")
        if scale[0] == scale[1]:
            refuse(path, row["line"], f"the two scores of {task} are equal, so they give no scale.")
        if scales.setdefault(spellings(task)[0], scale) != scale:
            refuse(path, row["line"], f"{task} has other scores further up. Keep one row.")
        lines[task] = row["line"]
    check_rows(path, lines, runs)
    return scales


def check_rows(path: Path, lines: dict[str, int], runs: Sequence[Run]) -> None:
    """A table may cover more tasks than were run. But a spare row may be a slip for a task that has none."""
    names = {name for run in runs for name in (*spellings(run.task), *spellings(run.place))}
    spare = [task for task in lines if spellings(task)[0] not in names]
    if not (runs and spare):
        return

    rows = {spellings(task)[0]: task for task in lines}
    variants = {spellings(task.partition("{")[0])[0]: task for task in spare}
    for run in runs:
        if lookup(rows, run.task):
            continue
        suspect = lookup(variants, run.place)  # a row for its environment, with other kwargs
        if not suspect and not lookup(rows, run.place):
            suspect = difflib.get_close_matches(run.task, spare, n=1, cutoff=0)[0]
        if suspect:
            problem = f"{suspect} matches no run, while {run.task} has no row of its own."
            refuse(path, lines[suspect], f"{problem} Give that task a row, or remove the rows that match no run.")
    print(printable(f"{path} also has rows for tasks that were not run: {few(spare)}."), file=sys.stderr)


def built_in(run: Run) -> Scale | None:
    """For the return. D4RL's are also given to Gymnasium's versions of its locomotion tasks."""
    env = run.settings["env"]
    name = spellings(run.place)[-1]
    if is_atari(env):
        return ATARI.get(name)
    if re.search(r"\b(dmc|dmc-pixels|dm_control)/(?!lqr)", env):
        return DMC
    if re.search(r"AdroitHand(Pen|(Door|Hammer|Relocate)-v1)", env):  # their returns are not on D4RL's scale
        return None

    task = d4rl_task(run.place)
    if re.fullmatch(r"(HalfCheetah|Hopper|Walker2d|Ant)-v\d", run.place):
        task = D4RL_TASKS[name]
    if task and env != D4RL_SHIM:
        print(worth(env), file=sys.stderr)
    return task.scores if task else None


def scale_of(run: Run, score: str, given: dict[str, Scale]) -> Scale | None:
    if scale := lookup(given, run.task) or lookup(given, run.place):
        return scale
    return built_in(run) if score == "return_mean" else OWN_SCALES.get(score)
