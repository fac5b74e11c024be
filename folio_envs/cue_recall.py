"""A cue is shown once, and must be repeated several steps later."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class CueRecall(gym.Env):
    """The cue is ±1, and an episode has 6 to 12 steps. Without memory the expected return is 0; at best it is 1.

    Observation: the cue at the first step, else 0; and 1 at the last step, else 0.
    Reward: the cue times the last step's action. `info["hidden"]` is the cue, for analysis.
    """

    def __init__(self) -> None:
        self.observation_space = Box(-1, 1, (2,))
        self.action_space = Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue = float(self.np_random.choice([-1, 1]))
        self.left = int(self.np_random.integers(6, 13))
        return np.array([self.cue, 0], np.float32), {"hidden": self.cue}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.left -= 1
        reward = self.cue * float(np.clip(action[0], -1, 1)) if self.left == 0 else 0.0
        return np.array([0, self.left == 1], np.float32), reward, self.left == 0, False, {"hidden": self.cue}
