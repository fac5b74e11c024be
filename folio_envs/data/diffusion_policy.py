"""Diffusion Policy's replay buffer: the arrays of data/ and meta/episode_ends in a zarr store, or in an .npz."""

import json
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from .._common import common, require
from .column import Column, Entries
from .ends import fell_short, from_lengths
from .source import Recording, Source, rows_of

ENDS = "meta/episode_ends"
Node = Path | zipfile.Path  # a group or an array of a store


def read_replay_buffer(source: Source) -> Recording:
    """Every array but `action`, `reward` and `episode_ends` is an entry of the observation."""
    action = source.entries("action")
    rows = rows_of(action)
    sizes = np.diff(source.take("episode_ends"), prepend=0).astype(int)
    require((sizes > 0).all() and sizes.sum() == rows, f"{source.name}: episode_ends must rise to {rows:,}, the rows.")

    others = {key: source.file[key] for key in source.file if key not in ("action", "reward", "episode_ends")}
    require(others, f"{source.name} has actions but no observations.")
    obs = Source(source.name, {"data": others}, None).entries("data", rows)
    obs = agent_position(source, obs) | obs
    end = from_lengths(sizes)
    reward = source.optional("reward", rows, np.nan)
    return Recording("Diffusion Policy", obs, action, reward, fell_short(source, end), end)


def agent_position(source: Source, obs: Entries) -> Entries:
    """For an environment that shows `agent_pos`. Push-T's `state` begins with it, and goes on with the block's pose."""
    space = source.env.observation_space if source.env else None
    state = obs.get("state")
    if not (isinstance(space, Dict) and "agent_pos" in space.spaces and state and state.shape[1:] == (5,)):
        return {}
    if "agent_pos" not in obs:
        source.note("agent_pos is the first two numbers of state.")
    return {"agent_pos": replace(state, shape=(state.rows, 2), blocks=lambda: [state.load()[:, :2]])}


def read_zarr(source: Source, path: Path, root: str = "") -> Recording:
    """`path` is a folder or a .zip, and `root` the store's place in it."""
    store = Store(source, path, root)
    columns = {name: store.column(f"data/{name}", name, metadata) for name, metadata in arrays_in(store.top / "data")}
    columns["episode_ends"] = store.column(ENDS, "episode_ends", metadata_of(store.top / ENDS))

    source.file = columns
    beside = [file for key in ("episode_ends", "reward") if key in columns for file in columns[key].files]
    source.files = beside or [path]
    return replace(read_replay_buffer(source), format="Diffusion Policy (zarr)")


def metadata_of(node: Node) -> dict[str, Any]:
    """An array's, in zarr's format 2 or 3. A group has no shape."""
    files = [file for file in (node / "zarr.json", node / ".zarray") if file.is_file()]
    return json.loads(files[0].read_bytes()) if files else {}


def arrays_in(group: Node, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and metadata of each, at any depth. zarr's own listing would need every array's codecs."""
    for name in sorted(node.name for node in group.iterdir() if node.is_dir()):
        metadata = metadata_of(group / name)
        if "shape" in metadata:
            yield prefix + name, metadata
        else:
            yield from arrays_in(group / name, f"{prefix}{name}/")


def dtype_of(metadata: dict[str, Any]) -> np.dtype:
    try:
        return np.dtype(str(metadata.get("dtype") or metadata["data_type"]))
    except (TypeError, ValueError):  # text or records, which are left out
        return np.dtype(object)


class Store:
    """An array is opened only when it is read, so one that cannot be does not block the others."""

    def __init__(self, source: Source, path: Path, root: str) -> None:
        self.source = source
        self.root = root
        self.zarr = source.library("zarr", "zarr")
        self.top: Node
        if path.is_dir():
            self.top = path
            store = self.zarr.storage.LocalStore(path, read_only=True)
        else:
            self.top = zipfile.Path(source.closing.enter_context(zipfile.ZipFile(path)), root)
            store = self.zarr.storage.ZipStore(path, mode="r")
        self.store = source.closing.enter_context(store)

    def column(self, key: str, name: str, metadata: dict[str, Any]) -> Column:
        opened = cache(lambda: Column.of(self.array(key, name, metadata), name))
        files = []
        if isinstance(self.top, Path):
            files = sorted(file for file in (self.top / key).rglob("*") if file.is_file())
        return Column(name, tuple(metadata["shape"]) or (1,), dtype_of(metadata), lambda: opened().blocks(), files)

    def array(self, key: str, name: str, metadata: dict[str, Any]) -> Any:
        source = self.source
        codecs = str([metadata.get(field) for field in ("compressor", "filters", "codecs")]).lower()
        require("pickle" not in codecs, f"{source.name}: {name} is pickled. Pickles are never opened.")
        if "imagecodecs_jpeg2k" in codecs:
            jpeg2000 = source.library("imagecodecs.numcodecs", "zarr").Jpeg2k
            source.library("numcodecs", "zarr").register_codec(jpeg2000)

        try:
            array = self.zarr.open_array(self.store, path=self.root + key, mode="r")
        except (ValueError, KeyError) as error:
            remedy = "If it is an observation, leave it out with --obs-keys."
            raise common.UserError(f"{source.name}: {name} cannot be opened: {error}\n{remedy}") from None
        if isinstance(self.top, Path) and array.nchunks_initialized < array.nchunks:
            source.note(f"Some chunks of {name} are absent, and read as {array.fill_value}. Check that it is complete.")
        return array
