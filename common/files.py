"""Writing files atomically, and reading tensors without unpickling anything."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .errors import UserError, require
from .migrations import NUMPY_SCALARS

PARTIAL = ".partial."  # begins the name of a file that is being written


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path, then rename it: a reader sees the old file or the new one, never a partial one."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError):
        try:  # torch and ffmpeg do not say why they could not write, so ask the disk
            with partial.open("ab") as file:
                file.write(bytes(2**20))
                os.fsync(file.fileno())
        except OSError as error:
            raise cannot_write(path, error) from None
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def cannot_write(path: Path, error: OSError) -> UserError:
    remedy = "Earlier files are intact. Mend that and rerun; --overwrite would start afresh."
    return UserError(f"Cannot write {path}: {error.strerror}.\n{remedy}")


def write_json(contents: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as partial:
        partial.write_text(json.dumps(contents, indent=2) + "\n")


def save(contents: dict[str, Any], path: Path) -> None:
    """Tensors move to the CPU first, so that a plain torch.load works on a machine without a GPU."""
    with write_atomically(path) as partial:
        torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, contents), partial)


def check_archive(path: Path) -> None:
    """Torch's files are zip archives, but it does not compare their checksums."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile


def load(path: Path) -> Any:
    require(path.is_file(), f"{path} is missing or not a file. Name a checkpoint, or restore the run's folder.")
    try:
        check_archive(path)
        with torch.serialization.safe_globals(NUMPY_SCALARS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise UserError(f"Cannot read {path}: out of memory.") from None
    except Exception:
        raise UserError(f"{path} is damaged or not a checkpoint. Name another file, or restore this one.") from None
