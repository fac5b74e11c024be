"""Pendulum-v1 that shows its angle alone, so that the velocity must be inferred from the past."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.spaces import Box


class PendulumNoVelocity(PendulumEnv):
    """Observation: cos θ and sin θ. `info["hidden"]` is the velocity, for analysis."""

    def __init__(self, render_mode: str | None = None, g: float = 10.0) -> None:
        super().__init__(render_mode, g)
        self.observation_space: gym.Space = Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, _ = super().reset(seed=seed, options=options)
        return obs[:2], {"hidden": float(obs[2])}

    def step(self, u: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = super().step(u)
        return obs[:2], reward, terminated, truncated, {"hidden": float(obs[2])}
