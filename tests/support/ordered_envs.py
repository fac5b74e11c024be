"""Observations that version 0.1.0 fed to its networks in another form. Stored runs were trained on these."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Sampled(gym.Env):
    """The observation is random. The reward is 0 at the first step, and then the action."""

    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(action[0]) * (self.steps > 1), False, self.steps == 7, {}


class Stacked(Sampled):
    def __init__(self):
        self.observation_space = Box(0, 255, (2, 3, 3, 1), np.uint8)


class Nested(Sampled):
    def __init__(self):
        robot = Dict([("pos", Box(0, 1, (1,))), ("arm", Box(10, 20, (1,)))])
        self.observation_space = Dict([("robot", robot), ("goal", Box(-900, -500, (1,)))])

    def get_dataset(self):
        """Its entries side by side in sorted order: goal, robot.arm, robot.pos."""
        random = np.random.default_rng(0)
        rows = {"observations": random.uniform([-900, 10, 0], [-500, 20, 1], (35, 3))}
        rows["actions"] = random.uniform(-1, 1, (35, 1))
        return rows | {"rewards": rows["actions"][:, 0], "terminals": np.zeros(35), "timeouts": np.arange(35) % 7 == 6}


gym.register("Stacked-v0", Stacked)
gym.register("Nested-v0", Nested)
