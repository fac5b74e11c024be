"""Writing a recording under D4RL's keys, in the environment's own spaces."""

import tempfile
from pathlib import Path
from typing import Any, cast

import h5py
import numpy as np
from torch.utils._pytree import tree_leaves

from .._common import common, require
from .episodes import Arrays
from .source import entry_name

SUFFIXES = (".hdf5", ".h5", ".npz")
NO_GRAPHS = "No recording holds Graph observations. dagger.py learns from such an expert directly."


def observation_row(env: common.Recorder) -> Arrays:
    """A copy of the latest observation."""
    assert env.observations is not None
    require(all(isinstance(part, common.env.spaces.NUMERIC) for part in env.observations.parts.values()), NO_GRAPHS)
    tensors = tree_leaves(common.as_tensors(env.own_obs, env.own_space))
    return named("observations", env.observations.parts, [tensor.numpy() for tensor in tensors])


def action_row(env: common.Recorder, action: np.ndarray) -> Arrays:
    """`action` is in the space that a script sees."""
    adapter = env.own_actions
    assert adapter is not None
    numbers = adapter.numbers(action)
    pieces = adapter.split(numbers if numbers.dtype.kind == "i" else numbers.astype(np.float32))
    return named("actions", adapter.parts, pieces)


def named(kind: str, parts: dict[tuple[Any, ...], Any], values: list[np.ndarray]) -> Arrays:
    names = [f"{kind}/{entry_name(keys)}" if keys else kind for keys in parts]
    require(len(set(names)) == len(names), f"Two entries of the {kind} share a name: {', '.join(names)}. Rename one.")
    return dict(zip(names, values, strict=True))


def require_writable(path: Path) -> None:
    """So that no episode is played in vain."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise common.UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def write(arrays: Arrays, path: Path) -> None:
    """As .npz if the name says so, and otherwise as HDF5."""
    with common.write_atomically(path) as partial, partial.open("w+b") as file:
        if path.suffix.lower() == ".npz":
            np.savez_compressed(file, **cast(Any, arrays))
            return
        with h5py.File(file, "w") as groups:
            for name, array in arrays.items():
                is_image = array.dtype == np.uint8 and array.ndim > 2
                packing = {"compression": "gzip", "chunks": (1, *array.shape[1:])} if is_image else {}
                groups.create_dataset(name, data=array, **packing)
