"""A wheeled robot drives to a goal between pillars that only its camera shows."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

PILLAR_RADIUS, ROBOT_RADIUS, GOAL_RADIUS = 0.4, 0.15, 0.5  # metres
ROWS, COLUMNS, FIELD_OF_VIEW = 8, 16, np.radians(120)
SKY, FLOOR, PILLAR, GOAL, ROBOT = np.array(
    [(200, 220, 240), (150, 150, 140), (200, 40, 30), (40, 160, 70), (20, 40, 90)]
)


class Navigation(gym.Env):
    """Points in the plane are complex numbers, so that turning is multiplying.

    Observation: `camera`, the view ahead, and `goal`, in metres ahead and to the left.
    Action: metres to drive, in [-0.1, 0.3], after turning left by up to ±0.5 radians.
    Reward: metres of progress towards the goal, and 1 more on reaching it, which ends the episode.
    Info: `collision`, true if a pillar blocked this step's move, and `is_success`. A collision costs no reward.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, pillars: int = 4, render_mode: str | None = None) -> None:
        self.count = pillars
        self.render_mode = render_mode
        self.observation_space = Dict(camera=Box(0, 255, (ROWS, COLUMNS, 3), np.uint8), goal=Box(-100, 100, (2,)))
        self.action_space = Box(np.array([-0.1, -0.5], np.float32), np.array([0.3, 0.5], np.float32))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        uniform = self.np_random.uniform
        self.position = 0j
        self.heading = uniform(-1, 1)
        self.goal = complex(uniform(5, 7), 0)
        self.pillars = uniform(1.2, self.goal.real - 1.2, self.count) + 1j * uniform(-2, 2, self.count)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        drive, turn = np.clip(action, [-0.1, -0.5], [0.3, 0.5])
        self.heading += turn
        target = self.position + drive * np.exp(1j * self.heading)
        collision = bool((abs(self.pillars - target) < PILLAR_RADIUS + ROBOT_RADIUS).any())

        before = abs(self.goal - self.position)
        if not collision:
            self.position = target
        after = abs(self.goal - self.position)

        arrived = bool(after < GOAL_RADIUS)
        info = {"collision": collision, "is_success": arrived}
        return self.observe(), float(before - after + arrived), arrived, False, info

    def observe(self) -> dict[str, np.ndarray]:
        goal = (self.goal - self.position) * np.exp(-1j * self.heading)
        return {"camera": self.camera(), "goal": np.array([goal.real, goal.imag], np.float32)}

    def camera(self) -> np.ndarray:
        """One ray per column. The nearer the pillar that it hits, the more of the column that pillar fills."""
        rays = self.heading + np.linspace(FIELD_OF_VIEW / 2, -FIELD_OF_VIEW / 2, COLUMNS)
        centres = (self.pillars[:, None] - self.position) * np.exp(-1j * rays)  # along and across each ray
        half_chord = np.sqrt(np.maximum(PILLAR_RADIUS**2 - centres.imag**2, 0))
        hits = (half_chord > 0) & (centres.real > 0)
        distance = np.where(hits, centres.real - half_chord, np.inf).min(0, initial=np.inf)

        half_height = ROWS / 2 / (0.8 + distance)
        from_horizon = np.arange(ROWS) + 0.5 - ROWS / 2
        covered = np.clip(half_height - abs(from_horizon)[:, None] + 0.5, 0, 1)[..., None]
        background = np.where(from_horizon[:, None, None] < 0, SKY, FLOOR)
        return (covered * PILLAR + (1 - covered) * background).round().astype(np.uint8)

    def render(self) -> Any:
        """The scene from above, with the camera's view in a corner."""
        points = np.linspace(-1, 8, 288) + 1j * np.linspace(3.5, -3.5, 224)[:, None]
        nose = self.position + ROBOT_RADIUS * np.exp(1j * self.heading)
        discs = [(self.goal, GOAL_RADIUS, GOAL), (self.position, ROBOT_RADIUS, ROBOT), (nose, 0.07, ROBOT)]

        frame = np.full((*points.shape, 3), 245, np.uint8)
        for centre, radius, colour in discs + [(pillar, PILLAR_RADIUS, PILLAR) for pillar in self.pillars]:
            frame[abs(points - centre) < radius] = colour
        frame[: 4 * ROWS, : 4 * COLUMNS] = self.camera().repeat(4, 0).repeat(4, 1)
        return frame
