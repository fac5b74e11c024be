"""An obstacle with a good route on either side, so that the average of the demonstrations runs into it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

START, GOAL = np.array([0, -0.7]), np.array([0, 0.7])
OBSTACLE_RADIUS, GOAL_RADIUS = 0.3, 0.12  # the obstacle is at the origin
SPEED = 0.07
TIME_LIMIT = 40
DEMONSTRATIONS = 200
PIXELS = 128


class TwoRoutes(gym.Env):
    """Observation: a point's position p in [-1, 1]². A step is p ← p + 0.07 a.

    Each step at the goal pays 1, and is a success. Touching the obstacle terminates.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = Box(-1, 1, (2,))
        self.action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = START + self.np_random.uniform(-0.05, 0.05, 2)
        return self.position.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.position = np.clip(self.position + SPEED * np.clip(action, -1, 1), -1, 1)
        arrived = bool(np.linalg.norm(self.position - GOAL) < GOAL_RADIUS)
        collided = bool(np.linalg.norm(self.position) < OBSTACLE_RADIUS)
        info = {"is_success": arrived, "episode_scores": {"collision_rate": float(collided)}}
        return self.position.astype(np.float32), float(arrived), collided, False, info

    def render(self) -> Any:
        x, y = np.meshgrid(np.linspace(-1, 1, PIXELS), np.linspace(1, -1, PIXELS))
        frame = np.full((PIXELS, PIXELS, 3), 255, np.uint8)
        frame[np.hypot(x, y) < OBSTACLE_RADIUS] = 150
        frame[np.hypot(x - GOAL[0], y - GOAL[1]) < GOAL_RADIUS] = (55, 165, 85)
        frame[np.hypot(x - self.position[0], y - self.position[1]) < 0.04] = (20, 40, 90)
        return frame

    def get_dataset(self) -> dict[str, np.ndarray]:
        """A scripted expert's episodes, left and right in turn, under D4RL's keys. It is always the same."""
        field = TwoRoutes()
        field.np_random = np.random.default_rng(0)
        rows = [row for episode in range(DEMONSTRATIONS) for row in field.demonstrate(side=(-1) ** episode)]
        columns = map(np.array, zip(*rows, strict=True))
        return dict(zip(("observations", "actions", "rewards", "terminals", "timeouts"), columns, strict=True))

    def demonstrate(self, side: int) -> Iterator[tuple[np.ndarray, np.ndarray, float, bool, bool]]:
        """Head for a point beside the obstacle and then for the goal, with an unsteady hand, and wait there."""
        obs, _ = self.reset()
        waypoint = np.array([side * self.np_random.uniform(0.5, 0.65), 0.05])
        for step in range(1, TIME_LIMIT + 1):
            offset = (waypoint if self.position[1] < 0 else GOAL) - self.position
            heading = offset / max(float(np.linalg.norm(offset)), SPEED)
            action = np.clip(heading + self.np_random.normal(0, 0.1, 2), -1, 1)

            after, reward, collided, _, _ = self.step(action)
            yield obs, action, reward, collided, step == TIME_LIMIT
            obs = after
