"""A search's folder: naming it, taking sole charge of it, and the Optuna study that is kept there."""

import hashlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import distribution_to_json
from optuna.study import StudyDirection
from sqlalchemy import URL
from sqlalchemy.exc import DatabaseError

from ..loader import load
from ..reports.runs import STUDY
from .search_space import Space

NAME = "folio-rl"  # of the study in the database


def identity(space: Space, seeds: list[int], score: str, minimize: bool) -> dict[str, Any]:
    """All that decides a trial's score, by flag. With anything else changed, it is still the same search."""
    flags = load("common").flags
    given = flags.plain(space.start)
    scoring = {name: given.get(name) for name in (*flags.SCORING, "eval_every", "total_timesteps")}
    ranges = {name: json.loads(distribution_to_json(limits)) for name, limits in space.ranges.items()}
    search = {"script": space.script, "search": ranges, "seeds": seeds, "score": score, "minimize": minimize}
    return {name: value for name, value in (flags.settings(given) | scoring | search).items() if name != "seed"}


def sources(args: Any) -> Iterator[Path]:
    """The script, the modules of the environment and its wrappers, and the files that flags name."""
    flags = load("common").flags
    yield flags.script_of(args)
    sys.path.append(str(Path.cwd()))  # as a run does, to find the user's module
    for module in [spec.partition(":")[0] for spec in (args.env, *args.wrappers) if ":" in spec]:
        with suppress(ImportError, ValueError, AttributeError, TypeError):  # the first trial will name the mistake
            yield Path(importlib.util.find_spec(module).origin)  # type: ignore[union-attr, arg-type]
    for _, value in sorted(flags.settings(flags.plain(args)).items()):
        with suppress(OSError, RuntimeError):
            if isinstance(value, str) and (path := Path(value).expanduser()).is_file():
                yield path


def default_folder(space: Space, settings: dict[str, Any]) -> Path:
    """runs/tune/SCRIPT/ENV-HASH. As with a run, an edit to the code or the data starts a new search."""
    digests = [load("common").sources.digest_of(path) for path in sources(space.start) if path.is_file()]
    digest = hashlib.sha256(json.dumps([settings, digests], sort_keys=True).encode()).hexdigest()
    name = re.sub(r"[^\w-]", "_", space.start.env or "data")[:60]
    return Path("runs", "tune", space.script, f"{name}-{digest[:8]}")


@contextmanager
def opened(folder: Path, settings: dict[str, Any]) -> Iterator[optuna.Study]:
    """Only this process writes to the database, so SQLite does, also on shared storage."""
    common, path = load("common"), folder / STUDY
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


def study_in(path: Path, settings: dict[str, Any]) -> optuna.Study:
    def create_or_load(file: Path) -> optuna.Study:
        address = URL.create("sqlite", database=str(file)).render_as_string()
        direction = StudyDirection.MINIMIZE if settings["minimize"] else StudyDirection.MAXIMIZE
        return optuna.create_study(storage=address, study_name=NAME, direction=direction, load_if_exists=True)

    def create() -> None:
        with load("common").write_atomically(path) as scratch:  # a kill would leave half of the tables
            scratch.unlink(missing_ok=True)
            create_or_load(scratch).set_user_attr("settings", settings)

    if not path.exists():
        create()
    study = create_or_load(path)
    stored = study.user_attrs.get("settings", {})
    changed = [name.replace("_", "-") for name in sorted(stored.keys() & settings) if stored[name] != settings[name]]
    if not changed:
        return study
    if any(trial.state.is_finished() and "error" not in trial.user_attrs for trial in study.trials):
        problem = f"The search in {path.parent} was started with other values of: {', '.join(changed)}."
        sys.exit(f"{problem}\nRepeat them, or name another folder in --study.")
    create()  # no trial has a score, as after a misspelt --env
    return create_or_load(path)
