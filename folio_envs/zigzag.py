"""A maze whose only reward lies too far away for random actions to find."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

START, GOAL = np.array([-0.8, -0.7]), np.array([0.8, 0.7])
GOAL_RADIUS = 0.15
WALL_HEIGHT = 0.33
WALL_END = 0.5  # the lower wall has its gap on the right, the upper on the left
HALF_THICKNESS = 0.06
SPEED = 0.1
DEMONSTRATIONS = 20
PIXELS = 128


def in_wall(x: Any, y: Any) -> Any:
    return (abs(abs(y) - WALL_HEIGHT) < HALF_THICKNESS) & (x * np.sign(y) > -WALL_END)


def heading(position: np.ndarray) -> np.ndarray:
    """A scripted driver's action: along each lane to its gap, and up through that."""
    x, y = position
    if y < -WALL_HEIGHT + HALF_THICKNESS:
        target = [0.7, 0.0 if x > WALL_END + 0.05 else -0.6]
    elif y < WALL_HEIGHT + HALF_THICKNESS:
        target = [-0.7, 0.7 if x < -WALL_END - 0.05 else 0.0]
    else:
        target = GOAL.tolist()
    offset = target - position
    return offset / max(np.abs(offset).max(), SPEED)


class Zigzag(gym.Env):
    """Observation: a point's position p in [-1, 1]². A step is p ← p + 0.1 a, along each axis that no wall blocks.

    Reaching the goal pays 1, is a success, and terminates.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.observation_space = Box(-1, 1, (2,))
        self.action_space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = START + self.np_random.uniform(-0.15, 0.15, 2)
        return self.position.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        for move in np.diag(SPEED * np.clip(action, -1, 1)):
            if not in_wall(*(self.position + move)):
                self.position = np.clip(self.position + move, -1, 1)
        arrived = bool(np.linalg.norm(self.position - GOAL) < GOAL_RADIUS)
        return self.position.astype(np.float32), float(arrived), arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        x, y = np.meshgrid(np.linspace(-1, 1, PIXELS), np.linspace(1, -1, PIXELS))
        frame = np.full((PIXELS, PIXELS, 3), 255, np.uint8)
        frame[in_wall(x, y)] = 150
        frame[np.hypot(x - GOAL[0], y - GOAL[1]) < GOAL_RADIUS] = (55, 165, 85)
        frame[np.hypot(x - self.position[0], y - self.position[1]) < 0.05] = (20, 40, 90)
        return frame

    def get_dataset(self) -> dict[str, np.ndarray]:
        """Episodes of a driver with an unsteady hand, under D4RL's keys. It is always the same."""
        maze = Zigzag()
        maze.np_random = np.random.default_rng(0)
        rows = []
        for _ in range(DEMONSTRATIONS):
            obs, _ = maze.reset()
            arrived = False
            while not arrived:
                action = np.clip(0.8 * heading(maze.position) + maze.np_random.normal(0, 0.4, 2), -1, 1)
                after, reward, arrived, _, _ = maze.step(action)
                rows.append((obs, action, reward, arrived, False))
                obs = after
        columns = map(np.array, zip(*rows, strict=True))
        return dict(zip(("observations", "actions", "rewards", "terminals", "timeouts"), columns, strict=True))


def remaining(position: np.ndarray) -> float:
    """Roughly, the length of the way to the goal."""
    x, y = position
    if y < -WALL_HEIGHT + HALF_THICKNESS:
        return 3 + max(0.6 - x, 0) + (1 - y)
    if y < WALL_HEIGHT + HALF_THICKNESS:
        return 1.5 + max(x + 0.6, 0) + (1 - y)
    return float(np.abs(GOAL - position).sum())


class Supervisor(gym.Wrapper):
    """Stands in for a person. When `patience` steps bring the goal little nearer, it drives for `steps` steps."""

    metadata = Zigzag.metadata | {"independent": True}

    def __init__(self, env: gym.Env, patience: int = 5, steps: int = 10) -> None:
        super().__init__(env)
        self.patience = patience
        self.steps = steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.distances: list[float] = []  # since the agent last had control returned
        self.driving = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        position = self.get_wrapper_attr("position")
        if not self.driving:
            self.distances.append(remaining(position))
            if len(self.distances) > self.patience and self.distances[-1] > self.distances[-1 - self.patience] - 0.15:
                self.distances = []
                self.driving = self.steps
        if not self.driving:
            return self.env.step(action)

        self.driving -= 1
        action = heading(position)
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"intervene_action": action}
