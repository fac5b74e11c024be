"""A file's arrays, checked as they are taken from it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from .._common import common, require


def as_vector(obs: Any, leading: int = 0) -> Tensor:
    """Flattened after the leading axes, with a Dict's entries in the order of their names."""
    if isinstance(obs, Mapping):
        return torch.cat([as_vector(obs[key], leading) for key in sorted(obs)], -1)
    tensor = obs if isinstance(obs, Tensor) else torch.from_numpy(np.array(obs, dtype=np.float32))
    return tensor.reshape(*tensor.shape[:leading], -1)


class Source:
    """Without an environment, any width will do. `offline` is explained in reader.py."""

    def __init__(
        self,
        name: str,
        file: Mapping[str, Any],
        env: gym.Env | None,
        files: Sequence[Path] = (),
        offline: bool = False,
    ) -> None:
        self.name, self.file, self.env, self.files, self.offline = name, file, env, files, offline
        self.limit = env.spec.max_episode_steps if env and env.spec else None

    def take(
        self, key: str, rows: int | None = None, shape: tuple[int, ...] | None = (), columns: int | None = None
    ) -> np.ndarray:
        """A finite float array of `rows` rows of `shape`. Column-shaped and flattened ones are reshaped.

        Offline, each row is flattened and cut to its first `columns`, and a `shape` of None is any.
        """
        where = f"{self.name}: {key}"
        require(key in self.file, f"{where} is missing. The file holds: {', '.join(list(self.file)[:8])}.")
        try:
            stored = self.file[key]
            stored = as_vector(stored, leading=1).numpy() if self.offline and isinstance(stored, Mapping) else stored
            array = np.array(stored, dtype=float if shape == () else np.float32, ndmin=1)
        except (ValueError, TypeError, RuntimeError):
            raise common.UserError(f"{where} is not a plain array of numbers. Pickles are never opened.") from None

        require(array.size or rows == 0, f"{where} is empty: it has shape {array.shape}.")
        table = array.reshape(len(array), -1)[:, :columns] if self.offline else array
        wanted = (len(table) if rows is None else rows, *(table.shape[1:] if shape is None else shape))
        fits = table.shape in (wanted, (wanted[0], math.prod(wanted[1:]))) or table.shape + (1,) == wanted
        require(fits, f"{where} has shape {array.shape}, but the environment and the other arrays call for {wanted}.")
        bad = np.argwhere(~np.isfinite(table))
        require(not len(bad), f"{where} is not finite, first in row {bad[:1, 0]}.")
        return np.ascontiguousarray(table.reshape(wanted))

    def optional(self, key: str, rows: int, default: float) -> np.ndarray:
        return self.take(key, rows) if key in self.file or self.offline else np.full(rows, default)

    def shape_in(self, space: gym.Space) -> tuple[int, ...]:
        return (gym.spaces.flatdim(space),) if self.offline else space.shape or ()

    def observations(self, key: str, rows: int | None = None, columns: int | None = None) -> np.ndarray:
        """If the environment has just `columns` entries, the file's further ones are dropped."""
        shape = self.shape_in(self.env.observation_space) if self.env else None
        return self.take(key, rows, shape, columns if shape == (columns,) else None)

    def actions(self, key: str, rows: int | None = None) -> np.ndarray:
        if self.offline:
            problem = f"{self.name} has discrete actions. This script takes continuous ones; gail.py takes both."
            require(not np.any(self.file.get("discrete_action", False)), problem)

        space = self.env.action_space if self.env else None
        actions = self.take(key, rows, None if space is None else self.shape_in(space))
        if isinstance(space, Discrete):
            strays = np.setdiff1d(actions, space.start + np.arange(space.n))
            require(not len(strays), f"{self.name}: {key} holds {strays[:3]}, which {space} does not.")
        return actions

    def fell_short(self, end: np.ndarray) -> np.ndarray:
        """Where a layout does not say why an episode ended, one that is shorter than the time limit terminated."""
        sizes = np.diff(end.nonzero()[0], prepend=-1)
        cut = np.sum(sizes == sizes.max()) > len(sizes) / 2  # they were recorded under a limit of their own
        return end & np.repeat(sizes < (self.limit if self.limit and not cut else sizes.max()), sizes)
