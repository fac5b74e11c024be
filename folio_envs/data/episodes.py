"""What every format is read into."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

Arrays = dict[str, np.ndarray]
COLUMNS = ("obs", "action", "reward", "terminal", "end")


@dataclass
class Episodes:
    """End to end, one row per step, in the environment's units. `end` marks each one's last row."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray  # NaN where none was recorded
    terminal: np.ndarray
    end: np.ndarray
    name: str = ""
    files: Sequence[Path] = ()  # those that they were read from

    def columns(self) -> Arrays:
        return {name: getattr(self, name) for name in COLUMNS}


def as_rows(arrays: Arrays, env: gym.Env) -> dict[str, Tensor]:
    """As tensors, with flat observations."""
    shapes = {"obs": (-1,), "action": env.action_space.shape or ()}
    dtypes = {"terminal": bool, "end": bool}
    return {
        name: torch.from_numpy(np.array(array, dtypes.get(name, np.float32)).reshape(len(array), *shapes.get(name, ())))
        for name, array in arrays.items()
    }
