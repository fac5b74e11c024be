"""A road whose data hold no episode from the start to the goal. Two halves of the way must be joined."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from .offline import Row, as_dataset, draw_road


class Stitch(gym.Env):
    """Observation: x, which starts near 0. A step is x ← x + a / 10.

    Past x = 1 it pays 1, which is success; past x = -1 it pays 0.2. Either terminates.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = Box(-1.1, 1.1, (1,))
        self.action_space = Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.x = (options or {}).get("centre", 0) + self.np_random.uniform(-0.1, 0.1)
        return np.array([self.x], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.x += min(1.0, max(-1.0, float(action[0]))) / 10
        reward = 1.0 if self.x > 1 else 0.2 if self.x < -1 else 0.0
        return np.array([self.x], np.float32), reward, reward > 0, False, {"is_success": self.x > 1}

    def render(self) -> Any:
        return draw_road(self.x, prizes=(0.2, 1))

    def get_dataset(self) -> dict[str, np.ndarray]:
        """300 episodes of each of three kinds, under D4RL's keys. It is always the same.

        From the start, one kind goes left to the small prize, and one goes right but is cut off at x = 0.6 with
        nothing. The third begins near x = 0.5 and goes on to the goal.
        """
        road = Stitch()
        kinds = [(0, -1, np.inf), (0, 1, 0.6), (0.5, 1, np.inf)]
        road.np_random = np.random.default_rng(0)
        return as_dataset(road.walk(*kind) for kind in 300 * kinds)

    def walk(self, centre: float, side: int, cut: float) -> list[Row]:
        obs, _ = self.reset(options={"centre": centre})
        rows = []
        ended = False
        while not ended and self.x < cut:
            push = side * self.np_random.uniform(0.5, 1)
            after, reward, ended, _, _ = self.step([push])
            rows.append((obs, push, reward, ended, False))
            obs = after
        return rows
