"""Naming a run's directory, and taking sole charge of it."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import gymnasium as gym

from .errors import UserError
from .flags import RunArgs, plain, script_of, settings

RUN_FILE = re.compile(
    r"(args|result|policy)\.json|(last|best|bc|behavior|supervised|step-\d+|replay/\d+-\d+|candidates/[0-9a-f]{32})\.pt"
    r"|policy\.pt2|metrics\.csv|curve\.png|video\.mp4|events\.out\.tfevents\..*\.folio"
)


def default_dir(args: RunArgs, env: gym.Env, sources: Iterable[Path] = ()) -> Path:
    """runs/SCRIPT/ENV-HASH/seed-N. The hash covers settings, script, the environment's module and `sources`."""
    text = json.dumps(settings(plain(args)) | {"seed": None}, sort_keys=True)
    digest = hashlib.sha256(repr(json.loads(text, parse_int=float)).encode())  # 4 and 4.0 are one setting
    modules = [sys.modules.get(name) for name in (args.env.partition(":")[0], type(env.unwrapped).__module__)]
    for source in [script_of(args), *(getattr(module, "__file__", None) for module in modules), *sources]:
        if source and Path(source).is_file():
            with Path(source).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)

    name = re.sub(r"[^\w-]", "_", args.env or "data")[:60]
    return Path("runs", script_of(args).stem, f"{name}-{digest.hexdigest()[:8]}", f"seed-{args.seed}")


def run_files(folder: Path) -> list[Path]:
    paths = [*folder.iterdir(), *folder.glob("replay/*"), *folder.glob("candidates/*")]
    return sorted(path for path in paths if RUN_FILE.fullmatch(path.relative_to(folder).as_posix()))


@contextmanager
def claim(folder: Path, overwrite: bool) -> Iterator[None]:
    """Lock the directory. The operating system lets go when the process ends, however it ends."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is using {folder}. Wait, or change --seed or --run-dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --run-dir.") from None

    try:
        found = run_files(folder)
        if overwrite:
            for path in found:
                path.unlink()
        elif found and folder / "last.pt" not in found:
            raise UserError(f"{folder} holds {found[0].name} but no last.pt. Pass --overwrite or another --run-dir.")
        yield
    finally:
        lock.release()
