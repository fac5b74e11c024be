"""Small tasks that are awkward in the ways users' environments are. Use one as `--env folio_envs.awkward:NAME-v0`."""

from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete

Reset = tuple[Any, dict[str, Any]]
Step = tuple[Any, float, bool, bool, dict[str, Any]]


class Lopsided(gym.Env):
    """Match a target that is shown in odd units, with an action in [2, 10] x [-0.3, 0.1].

    Episodes last 1-10 steps and end by termination. A step pays 1 at best and about 0.33 at random.
    """

    observation_space = Box(-np.inf, np.inf, (3,), np.float64)
    action_space: Box = Box(np.array([2, -0.3], np.float32), np.array([10, 0.1], np.float32))

    def observe(self) -> np.ndarray:
        self.target = self.np_random.uniform(0, 1, 2)
        return np.array([1000 + 50 * self.target[0], 1e-3 * self.target[1], self.left])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 11))
        return self.observe(), {}

    def step(self, action: np.ndarray) -> Step:
        assert self.action_space.contains(action), action
        low, high = self.action_space.low, self.action_space.high
        share = (action - low) / (high - low)
        reward = 1 - np.abs(share - self.target).sum()
        self.left -= 1
        return self.observe(), reward, self.left == 0, False, {}

    def expert(self) -> np.ndarray:
        low, high = self.action_space.low, self.action_space.high
        return (low + self.target * (high - low)).astype(np.float32)


def lopsided_expert(obs: np.ndarray) -> list[float]:
    return [2 + 8 * (obs[0] - 1000) / 50, -0.3 + 400 * obs[1]]


class Signpost(gym.Env):
    """A 6 x 10 image lights one of three stripes, and a vector says whether to shift by one. Actions are 1, 2, 3.

    The environment truncates itself after 8 steps, each paying 1 for the right action.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}
    observation_space = Dict({"camera.front": Box(0, 255, (6, 10, 3), np.uint8), "shift": Box(0, 1, (1,), np.int64)})
    action_space = Discrete(3, start=1)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode

    def observe(self) -> dict[str, np.ndarray]:
        self.stripe = self.np_random.integers(3)
        self.shift = self.np_random.integers(2)
        self.image = np.full((6, 10, 3), 200, np.uint8)
        self.image[:, 3 * self.stripe : 3 * self.stripe + 3] = (255, 160, 120)
        return {"shift": np.array([self.shift]), "camera.front": self.image}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action: int) -> Step:
        assert self.action_space.contains(action), action
        reward = float(action == self.expert())
        self.steps += 1
        return self.observe(), reward, False, self.steps == 8, {}

    def render(self) -> Any:
        return self.image[:5, :9]  # odd sides, which video codecs dislike

    def expert(self) -> int:
        return int(1 + (self.stripe + self.shift) % 3)


def signpost_expert(obs: dict[str, np.ndarray]) -> int:
    stripe = obs["camera.front"][0, ::3, 0].argmax()
    return 1 + (stripe + obs["shift"][0]) % 3


class Recall(gym.Env):
    """A cue of ±1 is shown at step 0 alone; the action at step 5 pays 1 if its sign matches. No memory scores 0.5."""

    observation_space = Box(-1, 6, (2,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-1, 1])
        self.steps = 0
        return np.array([self.cue, 0], np.float32), {}

    def step(self, action: np.ndarray) -> Step:
        self.steps += 1
        terminated = self.steps == 5
        reward = float(terminated and action[0] * self.cue > 0)
        return np.array([0, self.steps], np.float32), reward, terminated, False, {}

    def expert(self) -> np.ndarray:
        return np.array([self.cue], np.float32)


def rescaled_pendulum(**kwargs: Any) -> gym.Env:
    """Pendulum-v1 with observations x50 + 100 and rewards x1000."""
    env = gym.make("Pendulum-v1", **kwargs)
    env = gym.wrappers.TransformObservation(env, lambda obs: obs * 50 + 100, Box(-300, 500, (3,)))
    return gym.wrappers.TransformReward(env, lambda reward: cast(float, reward) * 1000)


def random_torque(obs: np.ndarray) -> torch.Tensor:
    """An expert for Pendulum that has nothing to teach."""
    return 4 * torch.rand(1) - 2


gym.register("Lopsided-v0", f"{__name__}:Lopsided")
gym.register("Signpost-v0", f"{__name__}:Signpost")
gym.register("Recall-v0", f"{__name__}:Recall")
gym.register("RescaledPendulum-v0", rescaled_pendulum)
