"""Environments that let a test watch, interrupt and mislead a script."""

from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete


@dataclass
class Spy:
    """Shared by every Probe in the process, so that a test can meddle without changing a run's settings."""

    actions: list = field(default_factory=list)
    seeds: list = field(default_factory=list)
    render_modes: list = field(default_factory=list)
    open_now: int = 0
    most_open: int = 0
    at_step: dict = field(default_factory=dict)  # n -> a function called in the nth step; it may replace the outcome


spy = Spy()

ACTIONS = {
    "box": Box(np.float32([-1, 2]), np.float32([3, 5])),
    "float64": Box(-0.1, 0.1, (2, 1), np.float64),
    "discrete": Discrete(3, start=1),
    "unbounded": Box(-np.inf, np.inf, (2,)),
    "largest": Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,)),
    "nodes": Box(-2, 4, (3, 2)),
    "multi": MultiDiscrete([2, 2]),
}
VECTOR = Box(-np.inf, np.inf, (2,), np.float64)
OBSERVATIONS = {
    "vector": VECTOR,
    "integer": Box(0, 1000, (2, 2), np.int32),
    "image": Box(0, 255, (9, 40, 3), np.uint8),
    "grey": Box(0, 255, (5, 3), np.uint8),
    "stack": Box(0, 255, (4, 12, 12), np.float32),
    "dict": Dict({"a.b/c": Box(0, 255, (5, 7, 1), np.uint8), "reward": VECTOR}),
    "discrete": Discrete(100),
    "graph": Graph(VECTOR, Box(0, 1, (1,))),
}


def expert_action(space, steps):
    if not isinstance(space, Box):
        return 1 + steps % 3
    low, high = space.low.clip(min=-9), space.high.clip(max=9)
    return low + (high - low) * (steps % 8) / 8


class Probe(gym.Env):
    """The observation counts steps, beside seeded noise; the reward is the action's first entry.

    The expert's action depends on that count alone.
    """

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 10, "independent": True}

    def __init__(self, actions="box", observations="vector", length=7, ending="truncated", bonus=0, render_mode=None):
        self.action_space, self.observation_space = ACTIONS[actions], OBSERVATIONS[observations]
        self.length, self.ending, self.bonus, self.render_mode = length, ending, bonus, render_mode
        spy.render_modes.append(render_mode)
        spy.open_now += 1
        spy.most_open = max(spy.most_open, spy.open_now)

    def observe(self, space):
        if isinstance(space, Dict):
            return {key: self.observe(entry) for key, entry in space.items()}
        if isinstance(space, Graph):  # a chain 0 - 1 - 2
            nodes, weights = np.stack([self.observe(VECTOR) for _ in range(3)]), np.float32([[1], [0.5], [0.5], [1]])
            return GraphInstance(nodes, weights, np.array([[0, 1], [1, 0], [1, 2], [2, 1]]))
        if space is VECTOR:
            return np.array([self.steps, self.np_random.normal()])
        return self.np_random.integers(0, 100, space.shape).astype(space.dtype)[()]

    def info(self):
        return {"collision": self.steps == 2, "expert_action": expert_action(self.action_space, self.steps)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        spy.seeds.append(seed)
        self.steps = 0
        return self.observe(self.observation_space), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        spy.actions.append(action)
        self.steps += 1
        outcome = {"obs": self.observe(self.observation_space), "reward": float(np.ravel(action)[0]) + self.bonus}
        outcome["info"] = self.info()
        outcome |= spy.at_step.get(len(spy.actions), dict)() or {}
        over = self.steps == (self.length or 2 + self.np_random_seed % 3)  # a length of 0 varies with the seed
        terminated = over and self.ending == "terminated"
        return outcome["obs"], outcome["reward"], terminated, over and not terminated, outcome["info"]

    def get_dataset(self):
        """Five episodes of the expert, for a script that learns offline."""
        random, steps = np.random.default_rng(0), np.arange(35) % 7
        actions = np.array([expert_action(self.action_space, step) for step in steps])
        obs = random.integers(0, 100, (35, *self.observation_space.shape))
        if self.observation_space is VECTOR:
            obs = np.stack([steps, random.normal(size=35)], 1)
        flags = {"terminals": np.zeros(35), "timeouts": steps == 6}
        return {"observations": obs, "actions": actions, "rewards": actions.reshape(35, -1)[:, 0]} | flags

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((45, 51, 3), 30 * self.steps % 256, np.uint8)[::-1]

    def close(self):
        spy.open_now -= 1


class Blind(Probe):
    metadata = {}

    def __init__(self):
        super().__init__()


class Broken(Probe):
    def __init__(self):
        Probe(no_such_argument=1)


class Overrule(gym.Wrapper):
    """Takes over in each episode's third and fourth steps."""

    def takes_over(self, action):
        return self.unwrapped.steps in (2, 3)

    def step(self, action):
        if not self.takes_over(action):
            return self.env.step(action)
        action = 3 if isinstance(self.action_space, Discrete) else np.float32([2, 2.75])
        *outcome, info = self.env.step(action)
        return *outcome, info | {"intervene_action": action}


class Veto(Overrule):
    """Takes over for two steps when it is proposed a second number above 3."""

    def reset(self, **kwargs):
        self.holding = False
        return self.env.reset(**kwargs)

    def takes_over(self, action):
        held, self.holding = self.holding, not self.holding and action[1] > 3
        return held or self.holding


gym.register("Probe-v0", f"{__name__}:Probe")
gym.register("GraphProbe-v0", Probe, kwargs={"observations": "graph", "actions": "nodes"})
gym.register("Blind-v0", Blind)
gym.register("Broken-v0", Broken)
