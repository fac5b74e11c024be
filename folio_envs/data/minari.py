"""Minari's datasets, by id or by folder."""

import importlib.util
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from .._common import common, require
from .d4rl import d4rl_file
from .source import as_vector


def minari_folder(name: str) -> Path | None:
    """The folder of a dataset's metadata.json, if `name` is a folder or looks like a Minari id."""
    path = Path(name).expanduser()
    looks_like_id = not path.exists() and re.fullmatch(r"[\w/-]+-v\d+", name)
    if not name or d4rl_file(name) or not (path.is_dir() or looks_like_id):
        return None
    remedy = 'Run: pip install "minari[hdf5,hf]"'
    require(importlib.util.find_spec("minari"), f"{name} is no D4RL id, so it needs Minari. {remedy}")

    folder = path if path.is_dir() else importlib.import_module("minari").storage.get_dataset_path(name)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    remedy = "Name a file, or such a dataset's folder." if path.is_dir() else f"Fetch it with: minari download {name}"
    require((folder / "metadata.json").is_file(), f"{name} is no D4RL id, and {folder} no Minari dataset.\n{remedy}")
    return folder


def minari_metadata(folder: Path) -> dict[str, Any]:
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
        for key in ("observation_space", "action_space"):
            metadata[key]  # without it, Minari would import and run the entry point that the file names
        return metadata | {"spec": json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")}
    except (ValueError, KeyError, TypeError) as error:
        raise common.UserError(f"Cannot read {folder / 'metadata.json'}: {error!r:.200}") from None


def read_minari(folder: Path, offline: bool = True) -> dict[str, Any]:
    """Under D4RL's keys. Offline, a Dict's entries lie side by side."""
    metadata, episodes = minari_metadata(folder), []
    for kind in ("action",) if offline else ("action", "observation"):
        is_nested = "subspaces" in metadata[f"{kind}_space"]
        require(not is_nested, f"{folder} has Dict or Tuple {kind}s, which this script does not take.")
    try:
        for episode in filter(len, importlib.import_module("minari").MinariDataset(folder)):
            steps = len(episode)
            obs, last = as_vector(episode.observations, leading=1)[:steps], np.arange(steps) == steps - 1
            episodes.append((obs, episode.actions, episode.rewards, np.ravel(episode.terminations) * last, last))
    except Exception as error:
        raise common.UserError(f"Minari cannot read {folder}: {error!r:.200}") from None

    require(episodes, f"{folder} is empty.")
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    arrays = dict(zip(keys, map(np.concatenate, zip(*episodes, strict=True)), strict=True))
    return arrays | {"discrete_action": "Discrete" in metadata["action_space"]}
