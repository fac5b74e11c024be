"""What every format is read into."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .._common import common

Arrays = dict[str, np.ndarray]
COLUMNS = ("obs", "action", "reward", "terminal", "end")


@dataclass
class Labels:
    """What a file says of its episodes, as `Recording.labels`. Each has one value an episode, or is None if unsaid."""

    success: np.ndarray | None = None  # bool: it succeeded at some step
    task: Sequence[str] | None = None  # in words
    masks: dict[str, np.ndarray] = field(default_factory=dict)  # bool: it is in robomimic's subset of that name

    def select(self, kept: np.ndarray) -> "Labels":
        success = None if self.success is None else self.success[kept]
        task = None if self.task is None else list(compress(self.task, kept))
        return Labels(success, task, {name: mask[kept] for name, mask in self.masks.items()})


@dataclass
class Episodes:
    """End to end, one row per step, in the environment's units. `end` marks each one's last row.

    Read for an environment, `obs` and `action` are in the spaces that a script sees. Otherwise they are as recorded.
    """

    obs: Any  # an array, or a dict of them; images are uint8, and the rest float32
    action: np.ndarray  # float32, or int64 if they are discrete
    reward: np.ndarray  # NaN where none was recorded
    terminal: np.ndarray
    end: np.ndarray
    name: str = ""
    files: Sequence[Path] = ()  # those that they were read from
    format: str = ""
    notes: Sequence[str] = ()  # what was assumed
    ordered: bool = True  # each row leads to the next
    origin: np.ndarray | None = None  # of several recordings, the number of each row's own
    shrunk_from: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the images' shapes, if read shrunk
    names: dict[str, list[str]] = field(default_factory=dict)  # of the numbers of "action", and of "obs" or "obs.KEY"
    fps: float | None = None

    def labels(self) -> dict[str, Any]:
        """For `Run.recording`: what the recording adds to the description of an export."""
        return {"names": self.names, "fps": self.fps}

    def origins(self) -> np.ndarray:
        return np.zeros(len(self.end), int) if self.origin is None else self.origin

    def vectors(self) -> np.ndarray:
        """The observations, with each row's entries flattened and joined. For an environment, as `common.flat` does."""
        entries = list(self.obs.values()) if isinstance(self.obs, dict) else [self.obs]
        tables = [entry.reshape(len(entry), -1).astype(np.float32, copy=False) for entry in entries]
        return np.hstack(tables) if len(tables) > 1 else tables[0]

    def vector_entries(self) -> Arrays:
        """The observation's entries that are no images, in sorted order. A lone array's name is empty."""
        entries = dict(sorted(self.obs.items())) if isinstance(self.obs, dict) else {"": self.obs}
        return {name: x for name, x in entries.items() if not common.is_image(space_of(x.shape[1:], x.dtype))}

    def columns(self) -> Arrays:
        return {name: self.vectors() if name == "obs" else getattr(self, name) for name in COLUMNS}

    def select(self, rows: np.ndarray | slice) -> "Episodes":
        obs = {name: entry[rows] for name, entry in self.obs.items()} if isinstance(self.obs, dict) else self.obs[rows]
        columns = {name: getattr(self, name)[rows] for name in COLUMNS[1:]}
        return replace(self, obs=obs, origin=self.origins()[rows], **columns)

    def first(self, count: int) -> "Episodes":
        """So many episodes: each recording's earliest, in proportion to its number of them."""
        kept = np.zeros(self.end.sum(), bool)
        kept[self.dealt(np.arange(len(kept)))[:count]] = True
        return self.select(np.repeat(kept, lengths(self.end)))

    def dealt(self, episodes: np.ndarray) -> np.ndarray:
        """These episodes' numbers, with each recording's in their order but spread evenly among the others'."""
        origin = self.origins()[self.end][episodes]
        place = np.zeros(len(episodes))
        for number in np.unique(origin):
            own = origin == number
            place[own] = np.arange(own.sum()) / own.sum()
        return episodes[place.argsort(kind="stable")]

    def tensors(self) -> tuple[Any, Tensor]:
        """The observations, a tensor or a dict of them, and the flattened actions. They share the arrays' memory."""
        return tree_map(torch.from_numpy, self.obs), torch.from_numpy(self.action).reshape(len(self.action), -1)

    def outcomes(self) -> tuple[Tensor, Tensor]:
        """For TD learning: the numbers of the rows whose outcome is known, and for every row whether it terminates.

        No observation follows a truncated episode's last row, so that row only completes the one before it. But if
        it is the episode's first to earn more than the least reward, recording stopped at the goal: a termination.
        """
        earns = self.reward > self.reward.min()
        earned_before = np.repeat(at_some_step(earns & ~self.end, self.end), lengths(self.end))
        terminal = self.terminal | (self.end & earns & ~earned_before)
        known = np.flatnonzero(terminal | ~self.end)
        common.require(len(known), f"{self.name} holds no transition: every episode is one step, and is truncated.")
        return torch.from_numpy(known), torch.from_numpy(terminal)

    def shuffled_spans(self) -> list[tuple[int, int]]:
        """Each episode's first row and the one after its last. The order is always the same, whatever a run's seed."""
        spans = list(pairwise([0, *(self.end.nonzero()[0] + 1).tolist()]))
        return [spans[index] for index in self.dealt(np.random.default_rng(0).permutation(len(spans)))]

    def mean_return(self) -> float | None:
        """None without rewards, and for OGBench's play, whose episodes are not the task's."""
        mean = float(returns(self.reward, self.end).mean())
        return mean if math.isfinite(mean) and self.format != "OGBench" else None

    def summary(self) -> str:
        return summary(self.reward, self.terminal, self.end)


def space_of(shape: tuple[int, ...], dtype: Any) -> gym.spaces.Box:
    """Of a recorded entry, which declares no bounds."""
    return gym.spaces.Box(0, 255, shape, np.uint8) if dtype == np.uint8 else gym.spaces.Box(-np.inf, np.inf, shape)


def lengths(end: np.ndarray) -> np.ndarray:
    return np.diff(end.nonzero()[0], prepend=-1)


def at_some_step(flags: np.ndarray, end: np.ndarray) -> np.ndarray:
    """For each episode, whether any of its rows is flagged."""
    return returns(flags != 0, end) > 0


def returns(reward: np.ndarray, end: np.ndarray) -> np.ndarray:
    return np.add.reduceat(reward.astype(float), np.roll(end, 1).nonzero()[0])


def summary(reward: np.ndarray, terminal: np.ndarray, end: np.ndarray) -> str:
    mean = returns(reward, end).mean()
    digits = ".1f" if abs(mean) >= 10 else ".3g"
    earned = f"mean return {mean:{digits}}" if math.isfinite(mean) else "no rewards"
    return f"{end.sum():,} episodes ({terminal.sum():,} terminated), {len(end):,} rows, {earned}"


def as_rows(arrays: Arrays, env: gym.Env) -> dict[str, Tensor]:
    """As tensors, with flat observations."""
    shapes = {"obs": (-1,), "action": env.action_space.shape or ()}
    dtypes = {"terminal": bool, "end": bool}
    return {
        name: torch.from_numpy(np.array(array, dtypes.get(name, np.float32)).reshape(len(array), *shapes.get(name, ())))
        for name, array in arrays.items()
    }
