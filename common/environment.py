"""Opening the environment that the flags name."""

import copy
import json
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from .env_checks import opening_env, require_rendering
from .flags import RunArgs
from .recorder import Recorder

EVENTS = ("collision",)  # flags in `info` that count for a decision if they are raised on any of its steps


class ActionRepeat(gym.Wrapper):
    """Holds an action for up to `repeat` steps, and sums the rewards."""

    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        self.repeat = repeat
        self.metadata = env.metadata | {"render_fps": (env.metadata.get("render_fps") or 30) / repeat}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rewards: list[float] = []
        events: dict[str, bool] = {}
        terminated = truncated = False
        while len(rewards) < self.repeat and not (terminated or truncated):
            obs, reward, terminated, truncated, info = self.env.step(copy.copy(action))
            rewards.append(np.asarray(reward).item())
            events |= {key: events.get(key) or bool(np.any(info[key])) for key in EVENTS if key in info}
        return obs, sum(rewards), terminated, truncated, info | events | {"repeated_steps": len(rewards)}


def make_env(args: RunArgs, render_mode: str | None = None) -> Recorder:
    """With --action-repeat and --pixels, in the scripts that have those flags."""
    pixels, repeat = getattr(args, "pixels", False), getattr(args, "action_repeat", None)
    if render_mode == "human":
        with make_env(args) as plain:
            has_window = "human" in plain.metadata.get("render_modes", ())
        if pixels or not has_window:
            return Recorder(gym.wrappers.HumanRendering(make_env(args, "rgb_array").env))

    mode = "rgb_array" if pixels else render_mode
    kwargs = json.loads(args.env_kwargs) | ({"render_mode": mode} if mode else {})
    with opening_env(args.env, kwargs):
        env = gym.make(args.env, **kwargs)
        env = ActionRepeat(env, repeat) if repeat else env
        require_rendering(env, args.env, mode)
    return Recorder(gym.wrappers.AddRenderObservation(env) if pixels else env)


def check_rendering(args: RunArgs, make: Callable[[Any, str], Recorder] = make_env) -> None:
    """An environment that cannot give the --video or --render asked for is named before training."""
    for mode in args.render_modes():
        make(args, mode).close()
