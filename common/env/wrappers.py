"""The wrappers that lie between a user's environment and its Recorder."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Tuple
from torch import Tensor

from ..errors import UserError, require
from .checks import PORT_IT, misfit

Step = tuple[Any, Any, bool, bool, dict[str, Any]]
INTERVENTION = "intervene_action"  # in info, as in HIL-SERL: the action executed in place of the agent's


def as_numpy(value: Any) -> Any:
    """Tensors become arrays, also inside dicts and tuples."""
    if isinstance(value, Tensor):
        return value.numpy(force=True).copy()
    if isinstance(value, dict):
        return {key: as_numpy(entry) for key, entry in value.items()}
    return tuple(map(as_numpy, value)) if type(value) is tuple else value


def unbatched(obs: Any, space: gym.Space) -> Any:
    """Without a leading axis of 1 that its space lacks."""
    if isinstance(obs, np.ndarray):
        return obs[0] if space.shape is not None and obs.shape == (1, *space.shape) else obs
    if isinstance(obs, dict) and isinstance(space, Dict):
        return {key: unbatched(entry, space[key]) if key in space.spaces else entry for key, entry in obs.items()}
    if type(obs) is tuple and isinstance(space, Tuple) and len(obs) == len(space):
        return tuple(map(unbatched, obs, space))
    return obs


class Door(gym.Wrapper):
    """Whatever an environment returns comes through here first, and leaves in Gymnasium's API with NumPy's values."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.space = env.observation_space
        self.has_stepped = False  # in this episode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        problem = f"The environment has gym's old API: reset(*, seed, options) must return (obs, info).\n{PORT_IT}"
        try:
            outcome = self.env.reset(seed=seed, options=options)
        except TypeError as error:
            require(not re.search("got an unexpected keyword argument '(seed|options)'", str(error)), problem)
            raise
        require(isinstance(outcome, tuple) and len(outcome) == 2 and isinstance(outcome[1], dict), problem)

        obs, info = as_numpy(outcome)
        self.has_stepped = False
        return self.checked(unbatched(obs, self.space)), info

    def step(self, action: Any) -> Step:
        outcome = self.env.step(action)
        if len(outcome) != 5:
            problem = "The environment has gym's old API: step must return (obs, reward, terminated, truncated, info)."
            raise UserError(f"{problem}\n{PORT_IT}")
        obs, reward, terminated, truncated, info = map(as_numpy, outcome)
        terminated, truncated = bool(terminated), bool(truncated)

        if terminated or truncated:  # one that resets itself has returned the next episode's start
            obs = next((info[key] for key in ("final_obs", "final_observation") if info.get(key) is not None), obs)
            if isinstance(info.get("final_info"), dict):
                info = info | info["final_info"]

        obs = unbatched(obs, self.space)
        if not self.has_stepped:
            self.checked(obs)
            self.has_stepped = True
        return obs, reward.item() if isinstance(reward, np.ndarray) else reward, terminated, truncated, info

    def checked(self, obs: Any) -> Any:
        problem = misfit("observation", obs, self.space)
        require(not problem, f"The environment's {problem}")
        return obs


class ActionRepeat(gym.Wrapper):
    """Repeats an action for up to `repeat` steps, and sums the rewards. One of `events` holds if it did on any step.

    If any step is overruled, the whole decision counts as the latest such action.
    """

    def __init__(self, env: gym.Env, repeat: int, events: Sequence[str] = ()) -> None:
        super().__init__(env)
        self.repeat = repeat
        self.events = events
        self.metadata = env.metadata | {"render_fps": (env.metadata.get("render_fps") or 30) / repeat}

    def step(self, action: Any) -> Step:
        rewards: list[float] = []
        raised: dict[str, Any] = {}
        terminated = truncated = False
        while len(rewards) < self.repeat and not (terminated or truncated):
            obs, reward, terminated, truncated, info = self.env.step(copy.copy(action))
            rewards.append(np.asarray(reward).item())
            raised |= {key: raised.get(key) or bool(np.any(info[key])) for key in self.events if key in info}
            if info.get(INTERVENTION) is not None:
                raised[INTERVENTION] = info[INTERVENTION]
        return obs, sum(rewards), terminated, truncated, info | raised | {"repeated_steps": len(rewards)}


class KeepObservation(gym.Wrapper):
    """Keeps as info[key] the observation that later wrappers will change, since an expert still reads it."""

    def __init__(self, env: gym.Env, key: str) -> None:
        super().__init__(env)
        self.key = key

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, info | {self.key: obs}

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {self.key: obs}
