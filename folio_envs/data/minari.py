"""Minari's datasets, by id or by folder."""

import importlib.util
import json
import math
import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .._common import common, require
from .column import Column
from .d4rl import d4rl_file
from .ends import from_lengths
from .episodes import Labels
from .frames import decode_images
from .source import Recording, Source, entry_name, leaves

SCALARS = ("rewards", "terminations")


def minari_folder(name: str) -> Path | None:
    """The folder of a dataset's metadata.json, if `name` is such a folder or looks like a Minari id."""
    path = Path(name).expanduser()
    looks_like_id = not path.exists() and re.fullmatch(r"[\w/-]+-v\d+", name)
    is_folder = any((path / place).is_file() for place in ("metadata.json", "data/metadata.json"))
    if not name or d4rl_file(name) or not (is_folder or looks_like_id):
        return None
    remedy = 'Run: pip install "minari[hdf5,hf]"'
    require(importlib.util.find_spec("minari"), f"{name} is no D4RL id, so it needs Minari. {remedy}")

    folder = path if is_folder else importlib.import_module("minari").storage.get_dataset_path(name)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    remedy = f"Fetch it with: minari download {name}"
    require((folder / "metadata.json").is_file(), f"{name} is no D4RL id, and {folder} no Minari dataset.\n{remedy}")
    return folder


def minari_metadata(folder: Path) -> dict[str, Any]:
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
        for key in ("observation_space", "action_space"):
            metadata[key]  # without it, Minari would import and run the entry point that the file names
        specs = [json.loads(metadata[key]) for key in ("eval_env_spec", "env_spec") if metadata.get(key)]
        return metadata | {"specs": specs}
    except (ValueError, KeyError, TypeError) as error:
        raise common.UserError(f"Cannot read {folder / 'metadata.json'}: {error!r:.200}") from None


def read_minari(source: Source, folder: Path) -> Recording:
    """Its stored boundaries hold, whatever the time limit is."""
    metadata = minari_metadata(folder)
    space = importlib.import_module("minari.serialization").deserialize_space(metadata["observation_space"])
    shapes = {entry_name(keys): part.shape for keys, part in common.env.spaces.parts_of(space).items()}
    source.files = sorted(folder.rglob("*"))
    episodes = [episode for episode in stored_episodes(source, folder, metadata, shapes) if len(episode["rewards"])]
    require(episodes, f"{folder} is empty.")

    sizes = [len(episode["rewards"]) for episode in episodes]
    obs = []
    action = []
    for episode, rows in zip(episodes, sizes, strict=True):
        arrays = {name: decoded(array, shapes[name]) for name, array in leaves(episode["observations"])}
        obs.append({name: column.head(rows) for name, column in source.entries_in(arrays, "observations").items()})
        action.append(source.entries_in(episode["actions"], "actions"))

    source.file = {"observations": source.gathered(obs, "observations"), "actions": source.gathered(action, "actions")}
    source.file |= {key: np.concatenate([np.ravel(episode[key]) for episode in episodes]) for key in SCALARS}
    end = from_lengths(sizes)
    entries = [source.entries(key, len(end)) for key in ("observations", "actions")]
    reward, terminated = (source.take(key, len(end)) for key in SCALARS)
    discrete = "Discrete" in metadata["action_space"]
    terminal = end & (terminated != 0)
    labels = Labels(successes(episodes))
    specs = metadata["specs"]
    if specs and not source.env:
        source.limit = specs[0].get("max_episode_steps")
    return Recording("Minari", entries[0], entries[1], reward, terminal, end, discrete, labels, specs)


def successes(episodes: list[Any]) -> np.ndarray | None:
    infos = [episode.get("infos") or {} for episode in episodes]
    for key in common.env.recorder.SUCCESS:
        if all(key in info for info in infos):
            return np.array([np.any(info[key]) for info in infos])
    return None


def stored_episodes(source: Source, folder: Path, metadata: dict[str, Any], shapes: dict[str, Any]) -> list[Any]:
    """HDF5 is opened directly, so that an image is decoded only if it is wanted. Minari reads its other formats."""
    if metadata.get("data_format", "hdf5") == "hdf5":
        file = source.closing.enter_context(h5py.File(folder / "main_data.hdf5"))
        return [file[f"episode_{number}"] for number in range(metadata["total_episodes"])]

    source.library("pyarrow", "parquet")
    numbers = metadata["total_steps"] * sum(math.prod(shape) for shape in shapes.values() if shape)
    common.require_memory(2 * numbers, source.name, "Save fewer episodes.")
    dataset = importlib.import_module("minari").MinariDataset(folder)
    keys = ("observations", "actions", "infos", *SCALARS)
    return [{key: as_groups(getattr(episode, key)) for key in keys} for episode in dataset]


def as_groups(value: Any) -> Any:
    """With dicts in place of tuples, as in HDF5."""
    if isinstance(value, dict | tuple):
        return {key: as_groups(x) for key, x in (value.items() if isinstance(value, dict) else enumerate(value))}
    return value


def decoded(array: Any, shape: tuple[int, ...] | None) -> Any:
    """An image may be stored as the bytes of a JPEG."""
    if not (isinstance(array, h5py.Dataset) and shape and len(shape) > 1 and array.ndim < 3):
        return array
    return Column("", (len(array), *shape), np.dtype(np.uint8), lambda: decode_images(array[()], shape))
