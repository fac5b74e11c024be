"""Reading run folders for a report, and grouping them by their settings."""

import itertools
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..loader import load
from ..sweeps import STUDY, TRIALS
from .labels import as_text, method_of, place_of

T = TypeVar("T")


class Unusable(Exception):
    """Why a run is left out."""


@dataclass
class Run:
    folder: Path
    seed: int
    settings: dict[str, str]  # all that decides what is learned, apart from the seed, as text
    score: float
    seconds: float
    curve: np.ndarray  # (points, 3): step, seconds, value
    budget: str = ""
    episodes: str = ""  # of the final evaluation
    is_named: bool = False  # by the user

    @property
    def method(self) -> str:
        return self.settings.get("method", "")

    @property
    def place(self) -> str:
        return place_of(self.settings)

    @property
    def task(self) -> str:
        kwargs = self.settings.get("env_kwargs", "{}")
        return self.place if kwargs == "{}" or self.place != self.settings["env"] else f"{self.place} {kwargs}"


def find_folders(roots: list[Path]) -> list[Path]:
    found = []
    seen = set()
    replaced = load("common").run_dir.REPLACED  # holds a run that --overwrite has set aside
    for root in roots:
        for folder, below, names in os.walk(root, followlinks=True):
            below[:] = [name for name in below if name != replaced]
            if STUDY in names and TRIALS in below:  # their scores are those on which the search selected
                below.remove(TRIALS)
            if (real := Path(folder).resolve()) in seen:
                below.clear()
            elif {"args.json", "last.pt", "metrics.csv", "result.json"} & set(names):
                found.append(Path(folder))
            seen.add(real)
    return sorted(found)


def read(path: Path, reader: Callable[[Path], T]) -> T:
    try:
        return reader(path)
    except OSError as error:
        raise Unusable(f"{path.name} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, KeyError):
        raise Unusable(f"{path.name} is damaged") from None


def read_result(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def read_rows(path: Path) -> list[tuple[int, float, str, float]]:
    return list(load("common").logger.read_rows(path))


def read_settings(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """All of an args.json, and as text what decides the score, apart from the seed."""
    common = load("common")
    args = common.run_dir.read_args(path)
    if not {"env", "env_kwargs", "seed"} <= args.keys():
        raise Unusable(f"{path.name} is not a run's, which would have env, env_kwargs and seed")
    args["log_every"] = int(args.get("log_every", 0))

    deciding = common.flags.settings(args)
    deciding |= {name: args.get(name) for name in ("total_timesteps", "eval_sampled", "eval_max_steps")}
    if isinstance(deciding.get("dataset"), list):
        deciding["dataset"] = " + ".join(map(str, deciding["dataset"]))
    names = sorted(deciding.keys() - {"seed", "versions", "format"})
    return args, {name: as_text(deciding[name]) for name in names} | {"method": method_of(args)}


def read_curve(path: Path, tag: str, last_step: int, evaluated: bool = False, log_every: int = 0) -> np.ndarray:
    """A tag may end early in a whole log, as a first stage's loss does, so the log's end is judged by other rows.

    A run that was `evaluated` has an evaluation at its last step. Any other has a row for every `log_every` steps.
    """
    rows = read(path, read_rows)
    points = [(step, seconds, value) for step, seconds, name, value in rows if name == tag]
    ends = {name: step for step, _, name, _ in rows}

    if evaluated or "eval/return" in ends:
        scores = ["eval/return", tag] if points and tag.startswith("eval/") else ["eval/return"]
        is_whole = all(ends.get(name) == last_step for name in scores)
    else:
        is_whole = not log_every or max(ends.values(), default=0) // log_every >= last_step // log_every
    if not is_whole:
        raise Unusable(f"{path.name} is cut short of the run's {last_step} steps")
    if not np.isfinite(points).all():
        raise Unusable(f"{path.name} has values of {tag} that are not finite")
    return np.reshape(points, (-1, 3))


def tags_of(groups: list[list[Run]]) -> list[str]:
    logs = [run.folder / "metrics.csv" for runs in groups for run in runs]
    return sorted({tag for path in logs for _, _, tag, _ in read_rows(path)})


def read_run(folder: Path, score: str, tag: str) -> Run:
    """Its score is the final evaluation's. Its curve is of validation, on other episodes, so it may end elsewhere."""
    if not (folder / "result.json").exists():
        raise Unusable("unfinished")
    args, settings = read(folder / "args.json", read_settings)
    result = read(folder / "result.json", read_result)
    for key in (score, "steps", "seconds"):
        if not isinstance(result.get(key), int | float) or not math.isfinite(result[key]):
            raise Unusable(f"result.json has no finite {key}; it has {', '.join(result)}")

    curve = read_curve(folder / "metrics.csv", tag, result["steps"], "return_mean" in result, args["log_every"])
    if settings["method"] == "BC":
        budget = f"{result['steps']} epochs"
    else:
        budget = str(args.get("total_timesteps") or result["steps"])
    episodes = str(args.get("eval_episodes", ""))
    return Run(folder, args["seed"], settings, result[score], result["seconds"], curve, budget, episodes)


def code_hash(run: Run) -> str:
    """That in a default folder's name. It differs between equal settings if the code or the data were edited."""
    match = re.search(r"-([0-9a-f]{8})/seed-\d+$", run.folder.resolve().as_posix())
    return match[1] if match else ""


def gather(
    roots: list[Path], score: str, tag: str, rename: Callable[[list[Run]], None] = lambda runs: None
) -> tuple[list[list[Run]], dict[Path, str]]:
    """The groups of runs that differ in their seed alone, and why each other folder is left out."""
    usable = []
    left_out = {}
    for folder in find_folders(roots):
        try:
            usable.append(read_run(folder, score, tag))
        except Unusable as reason:
            left_out[folder] = str(reason)

    rename(usable)
    alike = defaultdict(list)
    for run in usable:
        alike[json.dumps(run.settings)].append(run)

    groups: dict[str, dict[str, Run]] = defaultdict(dict)
    for runs in alike.values():
        edited = len(set(map(code_hash, runs)) - {""}) > 1
        for run in runs:
            if edited:
                run.settings["hash"] = code_hash(run)
            if (first := groups[json.dumps(run.settings)].setdefault(str(run.seed), run)) is not run:
                left_out[run.folder] = f"the same settings and seed as {first.folder}"
    return [list(group.values()) for group in groups.values()], left_out


def differing(groups: list[list[Run]]) -> list[str]:
    """The settings that tell the groups apart. One that merely belongs to another script does not."""
    general = ("method", "script", "env", "env_kwargs", "wrappers", "total_timesteps", "eval_sampled")
    values = defaultdict(set)
    every_name = {name for run, *_ in groups for name in run.settings}
    for (run, *_), name in itertools.product(groups, every_name):
        values[None if name in general else run.settings.get("script"), name].add(run.settings.get(name))
    names = {name for (_, name), seen in values.items() if len(seen) > 1} or {"env"}
    return sorted(names, key=lambda name: (name != "method", name != "script", name != "env", name))


def beyond_the_method(groups: list[list[Run]], names: list[str]) -> list[str]:
    """Those of the settings that a method's name leaves open. PPO needs no `script=gail, algo=rl` after it."""
    values = defaultdict(set)
    for (run, *_), name in itertools.product(groups, names):
        values[run.method, name].add(run.settings.get(name))
    varied = {name for (_, name), seen in values.items() if len(seen) > 1}
    implied = set(names) if all(run.is_named for run, *_ in groups) else {"script", "algo"}
    return [name for name in names if name in varied or name not in implied - {"method", "env", "env_kwargs"}]


def describe(run: Run, names: list[str], with_method: bool) -> str:
    settings = [f"{name}={run.settings[name]}" for name in names if name in run.settings and name != "method"]
    return ", ".join([run.method, *settings] if with_method else settings)
