"""Reading and writing checkpoint files."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .errors import UserError, require

FORMAT = 1  # of last.pt, best.pt, step-N.pt and replay/; a change needs a migration in read_checkpoint


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path, then rename it: a reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial.{path.name}")
    yield partial
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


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
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        raise UserError(f"{path} is damaged or not a checkpoint. Restore it, or retrain with --overwrite.") from None


def read_checkpoint(path: Path, script: str) -> dict[str, Any]:
    saved = load(path)
    ours = isinstance(saved, dict) and {"format", "script", "args", "networks"} <= saved.keys()
    require(ours, f"{path} is not a checkpoint of a run. Name a last.pt, best.pt or step-N.pt.")
    require(saved["format"] <= FORMAT, f"{path} has format {saved['format']}, newer than this code. Update it.")
    require(saved["script"] == script, f"{path} was written by {saved['script']}.py. Open it with that script.")
    return saved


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
