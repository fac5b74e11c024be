"""Reading and writing checkpoint files."""

import functools
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .errors import UserError, require

FORMAT = 1  # of last.pt, best.pt, step-N.pt and replay/; a change needs a migration in read_checkpoint


WRITTEN = ".written"  # in a run's folder: the names of the files that the run wrote there, beside these:
ALWAYS = ("last.pt", "args.json", "metrics.csv")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path, then rename it: a reader sees the old file or the new one, never a partial one."""
    partial = path.with_name(f".partial.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if path.name not in ALWAYS and path.with_name(WRITTEN).exists():
            with path.with_name(WRITTEN).open("a", encoding="utf-8") as names:
                print(path.name, file=names)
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


def save(contents: dict[str, Any], path: Path) -> None:
    """Tensors move to the CPU first, so that a plain torch.load works on a machine without a GPU."""
    with write_atomically(path) as partial:
        torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, contents), partial)


def check_archive(path: Path) -> None:
    """Torch's files are zip archives, but it does not compare their checksums."""
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile


def plain_number(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


# Format 1 may hold a setting as a NumPy scalar. It is read as Python's number, and NumPy's unpickler is never called.
NUMPY_SCALARS: list[Any] = [(plain_number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
NUMPY_SCALARS += [np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefd"}]


def load(path: Path) -> Any:
    require(path.is_file(), f"{path} is missing or not a file. Name a checkpoint, or restore the run's folder.")
    try:
        check_archive(path)
        with torch.serialization.safe_globals(NUMPY_SCALARS):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, MemoryError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', 'out of memory')}.") from None
    except Exception:
        raise UserError(f"{path} is damaged or not a checkpoint. Name another file, or restore this one.") from None


def read_checkpoint(path: Path, script: str | None) -> dict[str, Any]:
    saved = load(path)
    ours = isinstance(saved, dict) and {"format", "script", "args", "networks"} <= saved.keys()
    require(ours, f"{path} is not a checkpoint of a run. Name a last.pt, best.pt or step-N.pt.")
    require(saved["format"] <= FORMAT, f"{path} has format {saved['format']}, newer than this code. Update it.")
    require(script in (None, saved["script"]), f"{path} was written by {saved['script']}.py. Open it with that script.")
    return saved


def may_lack(name: str) -> Callable[..., None]:
    """A module's hook before loading, for a buffer that older checkpoints lack. It then keeps its first value."""
    return functools.partial(keep_buffer, name)


def keep_buffer(name: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    state.setdefault(prefix + name, module.get_buffer(name))


def load_weights(agent: nn.Module, path: Path) -> dict[str, Any]:
    """Fill each child network of `agent` from a checkpoint, and return the checkpoint."""
    saved = load(path)
    for name, network in agent.named_children():
        try:
            network.load_state_dict(saved["networks"][name])
        except (KeyError, RuntimeError) as error:
            detail = str(error).splitlines()[-1].strip()[:200]
            raise UserError(f"{path} does not fit: use the environment and sizes of its run.\n{detail}") from None
    return saved
