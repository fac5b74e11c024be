"""A run's directory: naming it, taking sole charge of it, and telling the run's files from the user's."""

import errno
import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from .checkpoints import read_checkpoint
from .errors import UserError, require, say
from .files import PARTIAL, write_atomically
from .flags import RunArgs, plain, script_of, settings
from .migrations import unlisted_files, upgrade_args_json
from .sources import digest_of, with_own_imports

WRITTEN = ".written"  # lists the files that the run wrote, beside those that every run has:
ALWAYS = re.compile(r"last\.pt|args\.json|metrics\.csv|events\.out\.tfevents\..*\.folio|replay/\d+-\d+(-\d+)?\.pt")
REPLACED = ".replaced"  # a backup of the run that --overwrite last replaced
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def default_dir(args: RunArgs, sources: Iterable[Path] = ()) -> Path:
    """runs/SCRIPT/ENV-HASH/seed-N. The hash covers the settings, the script, `sources`, and what those import."""
    hashed = settings(plain(args)) | dict(args.unshortened)  # so a larger budget finds the same run
    text = json.dumps(hashed | {"seed": None}, sort_keys=True)
    digest = hashlib.sha256(repr(json.loads(text, parse_int=float)).encode())  # 4 and 4.0 are one setting
    files = with_own_imports(filter(Path.is_file, [script_of(args), *sources]))
    digest.update("".join(map(digest_of, files)).encode())

    name = re.sub(r"[^\w-]", "_", args.env or "data")[:60]
    return Path("runs", script_of(args).stem, f"{name}-{digest.hexdigest()[:8]}", f"seed-{args.seed}")


def read_args(path: Path) -> dict[str, Any]:
    """An args.json, in today's format."""
    return upgrade_args_json(dict(json.loads(path.read_bytes())))


def unfinished_twins(folder: Path, args: RunArgs) -> Iterator[Path]:
    """The runs beside a default directory that have its settings, and so other code or data."""

    def unhashed(flags: dict[str, Any]) -> dict[str, Any]:  # an input may lie in a default directory itself
        return json.loads(re.sub(r"-[0-9a-f]{8}(?=[/\\]+seed-)", "", json.dumps(settings(flags))))

    defaults = settings(plain(type(args)()))
    chosen = {name: value for name, value in unhashed(plain(args)).items() if value != defaults[name]}
    for path in sorted(folder.parents[1].glob(f"{folder.parent.name[:-8]}*/{folder.name}/args.json")):
        is_unfinished = path.with_name("last.pt").exists() and not path.with_name("result.json").exists()
        if is_unfinished and path.parent != folder:
            with suppress(OSError, ValueError, TypeError, KeyError):
                if chosen.items() <= unhashed(read_args(path)).items():
                    yield path.parent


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


def listed(folder: Path) -> list[str]:
    listing = folder / WRITTEN
    names = listing.read_text("utf-8", "replace").splitlines() if listing.exists() else []
    return names + [path.relative_to(folder).as_posix() for path in unlisted_files(folder, listing.exists())]


def add_to_list(folder: Path, names: Iterable[str]) -> None:
    every = dict.fromkeys([*listed(folder), *names])
    with write_atomically(folder / WRITTEN) as partial:
        partial.write_text("".join(f"{name}\n" for name in every), "utf-8")


def entries(folder: Path) -> dict[str, Path]:
    """The files in the folder and one level below, by their names from the folder."""
    paths = filter(Path.is_file, [*folder.glob("*"), *folder.glob("*/*")])
    return {path.relative_to(folder).as_posix(): path for path in paths}


def own_files(folder: Path) -> dict[str, Path]:
    """Those that a run wrote here."""
    names = set(listed(folder))
    if not (names or (folder / WRITTEN).exists()):
        return {}
    return {name: path for name, path in entries(folder).items() if name in names or ALWAYS.fullmatch(name)}


def remove_partial_files(folder: Path) -> None:
    """A kill in the middle of a write leaves one."""
    names = set(listed(folder))
    for name, path in entries(folder).items():
        target = name.replace(PARTIAL, "", 1)
        if target != name and (target in names or ALWAYS.fullmatch(target)):
            path.unlink()


def clear(folder: Path, patterns: Iterable[str], overwrite: bool, inputs: Iterable[Path]) -> None:
    """Make way for a new run, which will write files that match `patterns`."""
    ours = own_files(folder)
    remedy = "Move it, or choose another --run-dir."
    in_the_way = {path for pattern in patterns for path in folder.glob(pattern)}
    for name, path in sorted(entries(folder).items()):
        if path in in_the_way or ALWAYS.fullmatch(name):
            require(name in ours, f"{folder} holds {name}, which is not known to be a run's. {remedy}")
    for source in inputs:
        require(not any(map(source.samefile, ours.values())), f"{source} belongs to the run in {folder}. {remedy}")
    require(overwrite or not ours, f"{folder} holds a run but no last.pt. Restore it, or discard it by --overwrite.")

    if ours:
        set_aside(folder, ours)
    (folder / WRITTEN).write_text("")


def set_aside(folder: Path, files: dict[str, Path]) -> None:
    """Move a run to REPLACED. One that never got past step 0 does not take the place of an earlier backup."""
    backup = folder / REPLACED
    add_to_list(folder, ())  # so that after a kill, those that are left are still known
    if "last.pt" in files and backup.exists():
        with suppress(UserError):
            if read_checkpoint(files["last.pt"])["step"] == 0:
                for path in files.values():
                    path.unlink()
                return
        shutil.rmtree(backup)

    for name in sorted(files, key=lambda name: name != "last.pt"):  # without which the rest is never resumed
        (backup / name).parent.mkdir(parents=True, exist_ok=True)
        files[name].replace(backup / name)
    shutil.copy(folder / WRITTEN, backup)
    say(f"The run that was in {folder} is now in {backup}.")


def check_outputs(folder: Path, names: Iterable[str], inputs: Iterable[Path] = ()) -> None:
    """A video or an export replaces no input, and in a run's directory only what that run wrote."""
    ours = own_files(folder)
    for name in names:
        path = folder / name
        if path.exists():
            replaceable = (name in ours or not ours) and not any(map(path.samefile, inputs))
            require(replaceable, f"{path} is not this run's to replace. Move it first.")
