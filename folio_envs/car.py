"""A car that is paid at either end of its road, so the average of two good actions goes nowhere.

The task is from Chen et al., Offline Reinforcement Learning via High-Fidelity Generative Behavior Modeling, ICLR 2023.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from .offline import Row, as_dataset, draw_road

TIME_LIMIT = 100
START_SPREADS = {"committed": 5, "uniform": 5, "sticky": 2.5, "drifting": 9}  # of the four drivers in the data


class Car(gym.Env):
    """Observation: position x and unsigned speed v. A step is x ← x + a v / 10, and then v ← min(5, v + |a| / 20).

    Past |x| = 10 it pays 1 and terminates.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, dataset_rows: int = 100_000, render_mode: str | None = None) -> None:
        if dataset_rows not in range(4, 10**7 + 1):
            raise gym.error.InvalidBound("dataset_rows must be a whole number from 4 to 10,000,000.")
        self.dataset_rows = int(dataset_rows)
        self.render_mode = render_mode
        self.observation_space = Box(np.array([-11, 0], np.float32), np.array([11, 5], np.float32))
        self.action_space = Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.x = (options or {}).get("centre", 0) + self.np_random.uniform(-1, 1)
        self.v = 0.0
        return np.array([self.x, self.v], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        push = min(1.0, max(-1.0, float(action[0])))
        self.x += push * self.v / 10
        self.v = min(5.0, self.v + abs(push) / 20)
        arrived = abs(self.x) > 10
        return np.array([self.x, self.v], np.float32), float(arrived), arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        return draw_road(self.x / 10, prizes=(1, 1))

    def get_dataset(self) -> dict[str, np.ndarray]:
        """Equal parts from four drivers, under D4RL's keys. Only the first always arrives. It is always the same."""
        random = np.random.default_rng(0)
        return as_dataset(list(islice(drive(name, random), self.dataset_rows // 4)) for name in START_SPREADS)


def drive(driver: str, random: np.random.Generator) -> Iterator[Row]:
    car = Car()
    push = 0.0
    car.np_random = random
    while True:
        obs, _ = car.reset(options={"centre": START_SPREADS[driver] * random.uniform(-1, 1)})
        side = random.choice([-1, 1])
        for step in range(1, TIME_LIMIT + 1):
            if driver == "committed":
                push = 0.95 * side + random.uniform(-0.05, 0.05)
            elif driver == "uniform":
                push = random.uniform(-1, 1)
            elif driver == "sticky":
                push = math.copysign(random.uniform(0.7, 1), push if random.random() < 0.9 else -push)
            else:
                push = min(1.0, max(-1.0, push + random.normal(0, 0.5)))

            after, reward, arrived, _, _ = car.step([push])
            yield obs, push, reward, arrived, step == TIME_LIMIT
            obs = after
            if arrived:
                break
