"""Diffusion Policy's replay buffer: the arrays of data/ and meta/episode_ends in a zarr store, or in an .npz."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium.spaces import Dict

from .._common import require
from .column import Column, Entries
from .ends import fell_short, from_lengths
from .source import Recording, Source, rows_of

ENDS = "meta/episode_ends"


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
    zarr = source.library("zarr", "zarr")
    store = zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
    group = zarr.open_group(source.closing.enter_context(store), path=root, mode="r", use_consolidated=False)
    arrays = {name: array for name, array in group["data"].members(max_depth=None) if isinstance(array, zarr.Array)}

    columns = {}
    for name, array in (arrays | {"episode_ends": group[ENDS]}).items():
        codecs = {key: array.metadata.to_dict().get(key) for key in ("compressor", "filters", "codecs")}
        require("pickle" not in str(codecs).lower(), f"{source.name}: {name} is pickled. Pickles are never opened.")
        files = sorted(file for file in (path / array.path).rglob("*") if file.is_file()) if path.is_dir() else []
        columns[name] = replace(Column.of(array, name), files=files)
        if path.is_dir() and array.nchunks_initialized < array.nchunks:
            source.note(f"Some chunks of {name} are absent, and read as {array.fill_value}. Check that it is complete.")

    source.file = columns
    beside = [file for key in ("episode_ends", "reward") if key in columns for file in columns[key].files]
    source.files = beside or [path]
    return replace(read_replay_buffer(source), format="Diffusion Policy (zarr)")
