"""Keeping count of an environment's episodes, and finding the way back into the open one."""

import math
import warnings
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np

from .errors import UserError

LONG_EPISODE = 10_000  # with no time limit, an episode this long gets a warning, and evaluation stops


class Recorder(gym.Wrapper):
    """An environment cannot be saved, so its checkpoint is the reset's seed and the actions since.

    `obs` and `info` are those of the latest reset or step, and `reward` that of the latest step. `scores` are the
    open episode's, beside its return: those that the environment gives in info["episode_scores"], and a script's own.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space  # not looked up each step
        self.role = "evaluation"  # until a run starts on it
        self.total_steps, self.ended = 0, True
        self.scores: dict[str, float] = {}

    @property
    def playing(self) -> bool:
        """Whether an evaluation episode or a demonstration goes on."""
        return not self.ended and not self.endless

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> Literal[False]:
        self.close()
        return False  # as Gymnasium's, but it tells a type checker that no exception is swallowed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.episode_seed, self.ended, self.endless = seed, False, False
        self.episode_return, self.episode_length = 0.0, 0
        self.actions: list[Any] = []

        try:
            obs, info = self.env.reset(seed=seed, options=options)
        except gym.error.InvalidBound as error:  # settings that leave no valid start
            raise UserError(f"{error} Check --env-kwargs.") from None
        self.check("observation", obs, self.observation_space)
        self.obs, self.info, self.scores = obs, info, {}
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """`action` is a plain number or list. An inner wrapper that repeats it reports info["repeated_steps"]."""
        self.actions.append(action)
        space = self.action_space
        if isinstance(space, gym.spaces.Box):  # into its own dtype, where float32's bounds may lie a hair outside
            action = np.array(np.minimum(np.maximum(action, space.low), space.high), dtype=space.dtype)
            if np.isnan(action).any():
                self.stop("the policy's action is not finite. Try lower learning rates.")

        obs, reward, terminated, truncated, info = self.env.step(action)
        self.obs, self.info, reward = obs, info, np.asarray(reward).item()
        self.reward = float(reward)
        self.episode_return += reward
        self.episode_length += info.get("repeated_steps", 1)
        self.total_steps += info.get("repeated_steps", 1)
        self.ended = bool(terminated or truncated)
        self.scores |= info.get("episode_scores", {})

        self.check("observation", obs, self.observation_space)
        if not math.isfinite(reward):
            self.stop("reward is not finite. Check the environment; the checkpoint is intact.")
        too_long = self.episode_length >= LONG_EPISODE and not self.ended and not self.endless
        if too_long and not (self.env.spec and self.env.spec.max_episode_steps):
            self.endless = True
            remedy = """Give it a time limit: --env-kwargs '{"max_episode_steps": 1000}'."""
            warnings.warn(f"An episode passed {LONG_EPISODE:,} steps, where evaluation stops. {remedy}", stacklevel=1)
        return obs, float(reward), bool(terminated), bool(truncated), info

    def check(self, name: str, value: Any, space: gym.Space) -> None:
        if isinstance(space, gym.spaces.Dict):
            for key, entry in space.items():
                self.check(f"{name}.{key}", value[key], entry)
            return
        array = np.asarray(value.nodes if isinstance(value, gym.spaces.GraphInstance) else value)
        if space.shape is not None and array.shape != space.shape:
            self.stop(f"{name} has shape {array.shape}, unlike its space. Make them agree.")
        if not np.isfinite(array).all():
            self.stop(f"{name} is not finite. Check the environment; the checkpoint is intact.")

    def stop(self, problem: str) -> None:
        raise UserError(f"Stopped at {self.role} step {self.total_steps}: {problem}")

    def episode_metrics(self) -> dict[str, float]:
        scores = {"episodic_return": self.episode_return, "episodic_length": self.episode_length} | self.scores
        return {f"charts/{name}": value for name, value in scores.items()}

    def state_dict(self) -> dict[str, Any]:
        episode = {} if self.ended else {"seed": self.episode_seed, "actions": self.actions}
        return episode | {"total_steps": self.total_steps}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if "seed" in saved:
            self.reset(seed=saved["seed"])
            for action in saved["actions"]:
                if not self.ended:  # it ends early only if it ignores its seed
                    self.step(action)
        self.total_steps = saved["total_steps"]
