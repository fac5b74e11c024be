"""The environment that belongs to a data set, and the scale of its scores."""

import importlib.util
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from torch import Tensor

from .._common import common, require
from .d4rl import D4RL_SHIM, d4rl_file, d4rl_imports, d4rl_task
from .episodes import Episodes
from .minari import minari_folder, minari_metadata

Args = Any  # a script's settings, with `dataset` among them


def choose_env(args: Args) -> Args:
    """Fill in --env from the dataset. It stays empty where there is none to score in."""
    if args.env or args.evaluate:
        return args

    env = "" if args.dataset else "folio_envs:Car-v0"
    kwargs: dict[str, Any] = {}
    if task := d4rl_task(args.dataset):
        env = task.env
        kwargs = {"max_episode_steps": task.limit} if env else {}
        if d4rl_imports():
            require(importlib.util.find_spec("shimmy"), "Scoring in D4RL's own environment needs: pip install shimmy")
            env, kwargs = D4RL_SHIM, {"env_id": args.dataset}
    elif folder := minari_folder(args.dataset):
        spec = minari_metadata(folder)["spec"]  # its entry point is never imported, as a file must not name code
        if str(spec.get("entry_point")).startswith("gymnasium_robotics."):
            env = f"gymnasium_robotics:{spec['id']}"
        elif spec.get("id") in gym.registry:
            env = spec["id"]
        if env:
            kwargs = spec["kwargs"] | {"max_episode_steps": spec["max_episode_steps"] or -1}  # -1 is no limit
            kwargs.pop("render_mode", None)
            if names := ", ".join(wrapper["name"] for wrapper in spec.get("additional_wrappers", ())):
                common.say(f"The data was recorded through {names}, which {env} lacks. Pass an --env that has them.")

    needs_robotics = env.startswith("gymnasium_robotics:") and not importlib.util.find_spec("gymnasium_robotics")
    require(not needs_robotics, f"--dataset {args.dataset} is scored in {env}. Run: pip install gymnasium-robotics")
    return replace(args, env=env, env_kwargs=json.dumps(kwargs | json.loads(args.env_kwargs)))


def normalised(scores: dict[str, float], args: Args) -> dict[str, float]:
    """On the dataset's own scale of 0 to 100, if it has one."""
    task, name = d4rl_task(args.dataset), "normalised_score"
    if task:
        low, high = task.scores
        if args.env != D4RL_SHIM:
            common.say(f"{args.env} is not D4RL's own environment, so the normalised score is approximate.")
            name = "approximate_normalised_score"
    else:
        low = high = 0.0
        with suppress(common.UserError):  # under --evaluate, the data may be gone
            if folder := minari_folder(args.dataset):
                low, high = (minari_metadata(folder).get(key, 0) for key in ("ref_min_score", "ref_max_score"))
    return {name: 100 * (scores["return_mean"] - low) / (high - low)} if high > low else {}


class NoEnv(gym.Env):
    """Spaces alone, for data that have no environment."""

    def __init__(self, obs_size: int, low: Tensor, high: Tensor) -> None:
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (obs_size,)), Box(low.numpy(), high.numpy())

    @classmethod
    def around(cls, episodes: Episodes) -> "NoEnv":
        """The range of the data's actions is taken for their bounds."""
        actions = Tensor(episodes.action.clip(-1, 1) if d4rl_file(episodes.name) else episodes.action)
        return cls(episodes.obs.shape[1], actions.amin(0), actions.amax(0))


def make_env(args: Args, render_mode: str | None = None) -> common.Recorder:
    """D4RL's own environments exist only once its package has been imported."""
    require(args.env, "This data set has no environment to show. Pass --env, or drop --video and --render.")
    require(args.env != D4RL_SHIM or d4rl_imports(), "The d4rl package does not import here. Pass another --env.")
    return common.make_env(args, render_mode)
