"""An environment with any spaces, and the examples behind the table in docs/own-environment.md."""

import random

import gymnasium as gym
import numpy as np
import probe_envs
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import common


def image(*shape):
    return Box(0, 255, shape, np.uint8)


VECTOR = Box(-1, 1, (2,))
OBSERVATIONS = {
    "Box": VECTOR,
    "Discrete, MultiDiscrete, MultiBinary": MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 0]]),
    "Tuple and Dict, nested": Dict(
        arm=Dict([("speed", VECTOR), ("gear", Discrete(3, start=-1))]),
        parts=Tuple([spaces.Text(5), MultiBinary(3), Box(0, 9, (2, 2), np.int32)]),
    ),
    "Image": image(9, 7, 3),
    "Stacked frames": image(4, 5, 5, 3),
    "Dict with images": Dict(eye=image(6, 6), heading=Discrete(4), mission=spaces.Text(5), rear=image(3, 8, 8)),
    "Graph": probe_envs.OBSERVATIONS["graph"],
    "Sequence": spaces.Sequence(VECTOR),
    "one of": spaces.OneOf([Discrete(2), VECTOR]),
    "boxes": Dict([("b", VECTOR), ("a", Box(0, 1, (1,)))]),
    "text": spaces.Text(5),
    "depth": Box(0, 9, (8, 9)),
}
ACTIONS = {
    "Box": VECTOR,
    "Tuple and Dict of Boxes": Dict(grip=Box(2, 3, (1,), np.float64), move=Tuple([VECTOR, Box(0, 1, (1, 2))])),
    "Discrete": Discrete(3, start=1),
    "MultiDiscrete, MultiBinary": MultiDiscrete([3, 2], start=[1, -1]),
    "Boxes mixed with choices": Tuple([VECTOR, Discrete(2)]),
    "switches": MultiBinary((2, 2)),
    "choices": Dict(a=Discrete(2, start=5), b=MultiBinary(2)),
    "many": MultiDiscrete([12, 385, 217]),
    "countless": MultiBinary(20_000),
}


class Any(gym.Env):
    """Five steps of observations drawn from the space. It refuses an action that is not in its own."""

    def __init__(self, observations="Box", actions="Box"):
        self.observation_space, self.action_space = OBSERVATIONS[observations], ACTIONS[actions]

    def look(self):
        for space in (self.observation_space, self.action_space):
            space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {"expert_action": self.action_space.sample()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action), action
        probe_envs.spy.actions.append(action)
        self.steps += 1
        obs, info = self.look()
        return obs, float(spaces.flatten(self.action_space, action)[0]), False, self.steps == 5, info

    def get_dataset(self):
        parts = common.env.adapter.Observations(self.observation_space).parts
        observations = [np.hstack([spaces.flatten(part, part.sample()) for part in parts.values()]) for _ in range(10)]
        if () in parts:  # a space with no parts is recorded as it is
            observations = [np.ravel(self.observation_space.sample()) for _ in range(10)]
        actions = [spaces.flatten(self.action_space, self.action_space.sample()) for _ in range(10)]
        columns = {"observations": np.array(observations), "actions": np.array(actions), "rewards": np.ones(10)}
        return columns | {"terminals": np.zeros(10), "timeouts": np.arange(10) % 5 == 4}


class Careless(gym.Env):
    """It draws from the global generators: when it is built, at each reset and at each step."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))

    def __init__(self):
        self.goal = np.random.rand() + random.random()

    def reset(self, *, seed=None, options=None):
        self.x = random.uniform(-2, 2)
        return np.float32([self.x]), {}

    def step(self, action):
        self.x += action.item() + np.random.randn() + random.random()
        return np.float32([self.x]), -abs(self.x - self.goal), False, False, {}


class Pay(gym.RewardWrapper):
    def __init__(self, env, plus=0, times=1):
        super().__init__(env)
        self.plus, self.times = plus, 1 / (1 / times)

    def reward(self, reward):
        return self.times * reward + self.plus


class Tell(gym.Wrapper):
    """Puts `info` into that of one step, in the episodes whose seed is odd."""

    def __init__(self, env, step, **info):
        super().__init__(env)
        self.when, self.told = step, info

    def reset(self, *, seed=None, options=None):
        self.odd = seed % 2
        return self.env.reset(seed=seed)

    def step(self, action):
        *outcome, info = self.env.step(action)
        return *outcome, info | (self.told if self.odd and self.unwrapped.steps == self.when else {})


class Shift(gym.ObservationWrapper):
    def __init__(self, env, plus):
        super().__init__(env)
        self.plus = plus

    def observation(self, obs):
        return obs + self.plus


class SelfResetting(gym.Env):
    """It counts to 3, and resets itself inside that step, as Brax and same-step autoreset do."""

    observation_space, action_space = Box(0, 99, (1,)), Box(-1, 1, (1,))

    def __init__(self, key):
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        obs = np.float32([self.steps])
        if self.steps < 3:
            return obs, 0.0, False, False, {}
        return self.reset()[0], 0.0, False, True, {self.key: obs}


class Tensors(gym.Env):
    """A torch simulator with one environment: every value is a tensor with a leading axis of 1, changed in place."""

    action_space = Box(-1, 1, (2,))

    def __init__(self, declared, as_tensors=True):
        self.observation_space = Box(-np.inf, np.inf, tuple(declared))
        self.give = (lambda x: x) if as_tensors else (lambda x: x[0].numpy().copy()[()])

    def info(self):
        distance = self.x.norm(dim=1)
        values = {"success": distance < 1, "distance": distance, "expert_action": -self.x.tanh()}
        return {key: self.give(value) for key, value in values.items()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.x = 0, torch.tensor(self.np_random.uniform(-2, 2, (1, 2))).float()
        return self.give(self.x), self.info()

    def step(self, action):
        self.steps += 1
        self.x += 0.2 * torch.as_tensor(action)
        outcome = self.x, -self.x.norm(dim=1), torch.tensor([False]), torch.tensor([self.steps == 6])
        return *map(self.give, outcome), self.info()


class PayFinalSeeds(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 100 * (1000 <= self.np_random_seed < 1020)
