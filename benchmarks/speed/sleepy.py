"""The slow simulator of parallel_time.py: `--env benchmarks.speed.sleepy:Sleepy-v0`."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box


class Sleepy(gym.Env):
    """A step takes 30 ms, and pays more the nearer the action is to the observation."""

    metadata = {"independent": True, "render_modes": []}
    observation_space = Box(-1, 1, (2,))
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.target.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(0.03)
        reward = -float(np.abs(action - self.target).sum())
        return self.target.copy(), reward, False, False, {}


gym.register("Sleepy-v0", f"{__name__}:Sleepy", max_episode_steps=50)
