"""Naming a run's directory, and taking sole charge of it."""

import errno
import hashlib
import json
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import gymnasium as gym

from .errors import UserError, require, say
from .files import ALWAYS, WRITTEN, load
from .flags import RunArgs, plain, script_of, settings, stored_flags

RUN_FILE = re.compile(
    r"(args|result|policy)\.json|(last|best|bc|behavior|supervised|step-\d+|replay/\d+-\d+(-\d+)?|candidates/[0-9a-f]{32})\.pt"
    r"|policy\.(pt2|onnx)|metrics\.csv|curve\.png|video\.mp4|events\.out\.tfevents\..*\.folio"
)
REPLACED = ".replaced"  # holds the run that --overwrite replaces, until the new one has saved some progress
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def default_dir(args: RunArgs, env: gym.Env, sources: Iterable[Path] = ()) -> Path:
    """runs/SCRIPT/ENV-HASH/seed-N. The hash covers settings, script, the environment's module and `sources`."""
    text = json.dumps(settings(plain(args)) | {"seed": None}, sort_keys=True)
    digest = hashlib.sha256(repr(json.loads(text, parse_int=float)).encode())  # 4 and 4.0 are one setting
    names = [name.partition(":")[0] for name in (args.env, *args.wrappers, type(env.unwrapped).__module__)]
    modules = [sys.modules.get(name) for name in names]
    for source in [script_of(args), *(getattr(module, "__file__", None) for module in modules), *sources]:
        if source and Path(source).is_file():
            digest.update(digest_of(Path(source)).encode())

    name = re.sub(r"[^\w-]", "_", args.env or "data")[:60]
    return Path("runs", script_of(args).stem, f"{name}-{digest.hexdigest()[:8]}", f"seed-{args.seed}")


def run_files(folder: Path) -> list[Path]:
    paths = [*folder.iterdir(), *folder.glob("replay/*"), *folder.glob("candidates/*")]
    return sorted(path for path in paths if RUN_FILE.fullmatch(path.relative_to(folder).as_posix()))


def unfinished_twins(folder: Path, args: RunArgs) -> Iterator[Path]:
    """The runs beside a default directory that have its settings, and so other code or data."""

    def unhashed(flags: dict[str, Any]) -> dict[str, Any]:  # an input may lie in a default directory itself
        return json.loads(re.sub(r"-[0-9a-f]{8}(?=[/\\]+seed-)", "", json.dumps(settings(flags))))

    mine = unhashed(plain(args))
    for path in sorted(folder.parents[1].glob(f"{folder.parent.name[:-8]}*/{folder.name}/args.json")):
        if path.parent != folder and path.with_name("last.pt").exists() and not path.with_name("result.json").exists():
            with suppress(OSError, ValueError, TypeError):
                theirs = unhashed(stored_flags({"args": json.loads(path.read_bytes())}, args))
                if all(theirs[name] in (value, args.FORMER.get(name, value)) for name, value in mine.items()):
                    yield path.parent


def own_files(folder: Path) -> list[Path]:
    """Those that a run wrote here. A run that kept no list of them is known by its args.json or last.pt."""
    found = run_files(folder)
    if (folder / WRITTEN).exists():
        names = {*ALWAYS, *(folder / WRITTEN).read_text("utf-8", "replace").splitlines()}
        return [path for path in found if path.name in names or path.parent != folder or path.suffix == ".folio"]
    found = [path for path in found if path.suffix != ".onnx"]  # such a run wrote none
    with suppress(OSError, ValueError, AttributeError):
        if {"script", "versions", "env", "seed"} <= json.loads((folder / "args.json").read_bytes()).keys():
            return found
    with suppress(UserError, AttributeError):
        if {"format", "script", "args", "networks"} <= load(folder / "last.pt").keys():
            return found
    return []


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system lets go when the process ends, however it ends."""
    lock = filelock.FileLock(folder / ".lock", timeout=0, fallback_to_soft=False)  # a marker would outlive a kill
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is using {folder}. Wait, or change --seed or --run-dir.") from None
    except OSError as error:
        require(error.errno in NO_FLOCK, f"Cannot write to {folder}: {error.strerror}. Choose another --run-dir.")
        say(f"The file system of {folder} has no locks, so nothing keeps a second process out of this run.")
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claim(folder: Path, overwrite: bool, inputs: Iterable[Path] = (), spared: str = "") -> Iterator[None]:
    """Lock the directory. Under --overwrite, its run is set aside, and is put back if the new one saves nothing.

    The new run will not write files whose names match `spared`, so the user's own may stay.
    """
    aside, last = folder / REPLACED, folder / "last.pt"
    with locked(folder):
        if aside.exists() and last.exists() and load(last)["step"]:  # a kill has left it there
            shutil.rmtree(aside, ignore_errors=True)
        elif aside.exists() and (overwrite or not last.exists()):
            put_back(folder)
        for partial in [*folder.glob(".partial.*"), *folder.glob("*/.partial.*")]:  # a kill leaves them
            if RUN_FILE.fullmatch(partial.relative_to(folder).as_posix().replace(".partial.", "", 1)):
                partial.unlink()

        if overwrite or not last.exists():
            ours, remedy = own_files(folder), "Move it, or choose another --run-dir."
            for path in run_files(folder):
                harmless = path in ours or re.fullmatch(spared, path.name)
                require(harmless, f"{folder} holds {path.name}, which is not known to be a run's. {remedy}")
            for source in filter(Path.exists, inputs):
                require(not any(map(source.samefile, ours)), f"{source} belongs to the run in {folder}. {remedy}")
            require(
                overwrite or not ours, f"{folder} holds a run but no last.pt. Restore it, or discard it by --overwrite."
            )

            move(folder, aside, [*sorted(ours, key=lambda path: path.name != "last.pt"), folder / WRITTEN])
            (folder / WRITTEN).touch()
        try:
            yield
        except BaseException:
            if aside.exists():
                put_back(folder)
                say(f"The new run saved nothing, so the one that was in {folder} is put back.")
            raise
        shutil.rmtree(aside, ignore_errors=True)


def put_back(folder: Path) -> None:
    """With no last.pt, the new run never began, and the files here are the rest of the old one."""
    new, listing = own_files(folder) if (folder / "last.pt").exists() else [], folder / WRITTEN
    for path in [*new, listing] if new or (listing.exists() and not listing.stat().st_size) else []:
        path.unlink(missing_ok=True)
    move(folder / REPLACED, folder, sorted((folder / REPLACED).rglob("*"), key=lambda path: path.name == "last.pt"))
    shutil.rmtree(folder / REPLACED, ignore_errors=True)


def check_outputs(folder: Path, args: RunArgs, inputs: Iterable[Path] = ()) -> None:
    """--video and --export replace no input, and in a run's directory only what that run wrote."""
    films = args.video or bool(getattr(args, "instruction", ""))
    names = ["video.mp4"] * films + ["policy.pt2", "policy.json"] * args.export + ["policy.onnx"] * args.onnx
    for path in filter(Path.exists, (folder / name for name in names)):
        ours = path in own_files(folder) or not (folder / WRITTEN).exists()
        require(ours and not any(map(path.samefile, inputs)), f"{path} is not this run's to replace. Move it first.")


def move(source: Path, target: Path, paths: list[Path]) -> None:
    for path in filter(Path.is_file, paths):
        (target / path.relative_to(source)).parent.mkdir(exist_ok=True, parents=True)
        path.replace(target / path.relative_to(source))
