"""Reading run folders for a report, and grouping them by their settings."""

import csv
import functools
import io
import itertools
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..loader import SCRIPTS, load
from .labels import method_of, place_of

STUDY, TRIALS = "study.db", "trials"  # in the folder of a search by `folio-rl tune`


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
    found, seen = [], set()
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


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Unusable(f"{path.name} cannot be read: {error.strerror}") from None
    except ValueError:
        raise Unusable(f"{path.name} is damaged") from None


def read_json(path: Path, keys: set[str]) -> dict[str, Any]:
    try:
        contents = json.loads(read_text(path))
    except ValueError:
        raise Unusable(f"{path.name} is damaged") from None
    if not isinstance(contents, dict) or not keys <= contents.keys():
        raise Unusable(f"{path.name} is not a run's, which would have {', '.join(sorted(keys))}")
    return contents


def read_rows(path: Path) -> Iterator[list[str]]:
    text = read_text(path)
    if not text.endswith("\n"):  # the last number may have lost digits
        raise Unusable(f"{path.name} is cut short")
    return itertools.islice(filter(None, csv.reader(io.StringIO(text))), 1, None)


def read_curve(path: Path, tag: str, last_step: int, evaluated: bool = False, log_every: int = 0) -> np.ndarray:
    """A tag may end early in a whole log, as a first stage's loss does, so the log's end is judged by other rows.

    A run that was `evaluated` ends with the scores of its last step. Any other has a row for every `log_every` steps.
    """
    points, ends = [], {}
    try:
        for step, seconds, name, value in read_rows(path):
            ends[name] = float(step)
            if name == tag:
                points.append((float(step), float(seconds), float(value)))
    except (ValueError, csv.Error):
        raise Unusable(f"{path.name} is damaged") from None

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
    return sorted({row[2] for runs in groups for run in runs for row in read_rows(run.folder / "metrics.csv")})


def as_text(value: Any) -> str:
    """4 and 4.0 are one setting, as is JSON in any order."""
    plain = json.loads(json.dumps(value), parse_float=lambda x: int(float(x)) if x.endswith(".0") else float(x))
    return value if isinstance(value, str) else json.dumps(plain, sort_keys=True, ensure_ascii=False)


@functools.cache
def former_defaults(script: str) -> dict[str, Any]:
    return load("common").flags.stored_flags({"args": {}}, load(script).Args())


def read_run(folder: Path, score: str, tag: str) -> Run:
    if not (folder / "result.json").exists():
        raise Unusable("unfinished")
    args = read_json(folder / "args.json", {"env", "env_kwargs", "seed"})
    result = read_json(folder / "result.json", {"steps", "seconds"})
    for key in (score, "steps", "seconds"):
        if not isinstance(result.get(key), int | float) or not math.isfinite(result[key]):
            raise Unusable(f"result.json has no finite {key}; it has {', '.join(result)}")
    try:
        if args.get("script") in SCRIPTS:  # a flag that was added since has the value that gives the old behaviour
            args = former_defaults(args["script"]) | args
        learning = load("common").flags.settings(args) | {"total_timesteps": args.get("total_timesteps")}
        learning["eval_sampled"] = args.get("eval_sampled", False)  # it is another policy that is scored
        log_every = int(args.get("log_every", 0))
    except (TypeError, ValueError):
        raise Unusable("args.json is damaged") from None

    settings = {name: as_text(value) for name, value in sorted(learning.items()) if name not in ("seed", "versions")}
    curve = read_curve(folder / "metrics.csv", tag, result["steps"], "return_mean" in result, log_every)
    settings["method"] = method_of(args)
    budget = (
        f"{result['steps']} epochs" if settings["method"] == "BC" else args.get("total_timesteps") or result["steps"]
    )
    episodes = args.get("eval_episodes", "")
    return Run(folder, args["seed"], settings, result[score], result["seconds"], curve, str(budget), str(episodes))


def code_hash(run: Run) -> str:
    """That in a default folder's name. It differs between equal settings if the code or the data were edited."""
    match = re.search(r"-([0-9a-f]{8})/seed-\d+$", run.folder.resolve().as_posix())
    return match[1] if match else ""


def gather(
    roots: list[Path], score: str, tag: str, rename: Callable[[list[Run]], None] = lambda runs: None
) -> tuple[list[list[Run]], dict[Path, str]]:
    """The groups of runs that differ in their seed alone, and why each other folder is left out."""
    usable, left_out = [], {}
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
            run.settings |= {"hash": code_hash(run)} if edited else {}
            if (first := groups[json.dumps(run.settings)].setdefault(str(run.seed), run)) is not run:
                left_out[run.folder] = f"the same settings and seed as {first.folder}"
    return [list(group.values()) for group in groups.values()], left_out


def differing(groups: list[list[Run]]) -> list[str]:
    """The settings that tell the groups apart. One that merely belongs to another script does not."""
    general = ("method", "script", "env", "env_kwargs", "wrappers", "total_timesteps", "eval_sampled")
    values, every_name = defaultdict(set), {name for run, *_ in groups for name in run.settings}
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
    return ", ".join([run.method] * with_method + settings)
