"""A point moves in a square. There is nothing to achieve, which leaves room for skills."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

PIXELS = 128


class Point(gym.Env):
    """It starts at the centre of [-1, 1]², and s' = clip(s + 0.1 a). The reward is the distance moved to the right."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = Box(-1, 1, (2,))
        self.action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = np.zeros(2)
        return self.position.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before = self.position
        self.position = np.clip(self.position + 0.1 * np.clip(action, -1, 1), -1, 1)
        return self.position.astype(np.float32), float(self.position[0] - before[0]), False, False, {}

    def render(self) -> Any:
        x, y = np.meshgrid(np.linspace(-1.1, 1.1, PIXELS), np.linspace(1.1, -1.1, PIXELS))
        frame = np.full((PIXELS, PIXELS, 3), 190, np.uint8)
        frame[np.maximum(abs(x), abs(y)) <= 1] = 255
        frame[np.hypot(x - self.position[0], y - self.position[1]) < 0.07] = (20, 40, 90)
        return frame
