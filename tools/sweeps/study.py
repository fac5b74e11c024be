"""A search's folder: naming it, taking sole charge of it, and the Optuna study that is kept there."""

import argparse
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import distribution_to_json
from optuna.study import StudyDirection
from sqlalchemy import URL, NullPool
from sqlalchemy.exc import DatabaseError

from ..loader import load
from . import STUDY, inputs
from .search_space import Space

NAME = "folio-rl"  # of the study in the database


def identity(space: Space, flags: list[str], options: argparse.Namespace) -> dict[str, Any]:
    """All that decides a trial's score. With anything else changed, it is still the same search."""
    common = load("common")
    given = json.loads(json.dumps(vars(space.start), default=str))
    scoring = {name: given.get(name) for name in (*common.flags.SCORING, "eval_every", "total_timesteps")}
    settings = common.flags.settings(given) | scoring
    for name in ("seed", "resolved", *getattr(space.start, "UNSTORED", ())):
        settings.pop(name, None)

    outputs = [Path("runs"), options.study] if options.study else [Path("runs")]
    return settings | {
        "script": Path(space.script).stem,
        "search": {name: json.loads(distribution_to_json(limits)) for name, limits in space.ranges.items()},
        "seeds": options.seeds,
        "score": options.score,
        "minimize": options.minimize,
        "inputs": inputs.digest(space, flags, outputs),
    }


def default_folder(settings: dict[str, Any]) -> Path:
    """runs/tune/SCRIPT/ENV-HASH. As with a run, an edit to the code or the data starts a new search."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    name = re.sub(r"[^\w-]", "_", settings["env"] or "data")[:60]
    return Path("runs", "tune", settings["script"], f"{name}-{digest[:8]}")


@contextmanager
def opened(folder: Path, settings: dict[str, Any]) -> Iterator[optuna.Study]:
    """Only this process writes to the database, so SQLite does, also on shared storage."""
    common = load("common")
    path = folder / STUDY
    if folder.is_file() or (not path.exists() and any(folder.glob("[!.]*"))):
        sys.exit(f"{folder} is in use for something other than a search. Name a new folder in --study.")
    optuna.logging.set_verbosity(optuna.logging.ERROR)

    with ExitStack() as stack:
        try:
            stack.enter_context(common.run_dir.locked(folder))
        except common.UserError as error:
            sys.exit(re.sub("(--seed or )?--run-dir", "--study", str(error)))
        try:
            yield study_in(path, settings)
        except (DatabaseError, optuna.exceptions.StorageInternalError) as error:
            cause = getattr(error.__cause__ if isinstance(error.__cause__, DatabaseError) else error, "orig", error)
            sys.exit(f"Cannot use {path}: {cause}.\nMend that and rerun, or start afresh with another --study.")


def create_or_load(path: Path, minimize: bool) -> optuna.Study:
    """With no pool of connections, the file is open only during a query. Windows cannot rename an open file."""
    address = URL.create("sqlite", database=str(path)).render_as_string()
    storage = optuna.storages.RDBStorage(address, engine_kwargs={"poolclass": NullPool})
    direction = StudyDirection.MINIMIZE if minimize else StudyDirection.MAXIMIZE
    return optuna.create_study(storage=storage, study_name=NAME, direction=direction, load_if_exists=True)


def conflict(stored: dict[str, Any], settings: dict[str, Any]) -> str:
    """Why new trials could not be compared with those of a stored search, or nothing."""
    if "inputs" not in stored:
        problem = "is from version 0.2, which scored trials on other episodes."
        return f"{problem}\nFinish it with that version, or name another folder in --study."
    names = sorted((stored.keys() | settings.keys()) - {"inputs"})
    if changed := [name.replace("_", "-") for name in names if stored.get(name) != settings.get(name)]:
        problem = f"was started with other values of: {', '.join(changed)}."
        return f"{problem}\nRepeat them, or name another folder in --study."
    if stored["inputs"] != settings["inputs"]:
        problem = "was started before a change to the script, the environment's code or the data."
        return f"{problem}\nRestore them, or name another folder in --study."
    return ""


def study_in(path: Path, settings: dict[str, Any]) -> optuna.Study:
    if path.exists():
        study = create_or_load(path, settings["minimize"])
        problem = conflict(study.user_attrs.get("settings", {}), settings)
        if not problem:
            return study
        if any(trial.state.is_finished() and "error" not in trial.user_attrs for trial in study.trials):
            sys.exit(f"The search in {path.parent} {problem}")
        # No trial has a score, as after a misspelt --env, so it starts afresh.

    with load("common").write_atomically(path) as scratch:  # a kill would leave half of the tables
        scratch.unlink(missing_ok=True)
        create_or_load(scratch, settings["minimize"]).set_user_attr("settings", settings)
    return create_or_load(path, settings["minimize"])
