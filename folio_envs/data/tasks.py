"""The environment that belongs to a data set, and the scale of its scores."""

import importlib.util
import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from torch import Tensor

from .._common import common, require
from .d4rl import D4RL_SHIM, d4rl_file, d4rl_registers, d4rl_task
from .episodes import Episodes
from .minari import minari_folder, minari_metadata

Args = Any  # a script's settings, with `dataset` among them


def choose_env(args: Args, default: str = "folio_envs:Car-v0") -> Args:
    """Fill in --env from the dataset, or with no dataset the default. It stays empty where there is none.

    A run that has begun keeps its choice, even of none, whatever has been installed since.
    """
    resumes = args.run_dir and (args.run_dir / "last.pt").exists() and not args.overwrite
    if args.env or args.evaluate or resumes:
        return args

    env = "" if args.dataset else default
    kwargs: dict[str, Any] = {}
    if task := d4rl_task(args.dataset):
        env = newest(task.env) if "Adroit" in task.env else task.env
        kwargs = {"max_episode_steps": task.limit} if env else {}
        if d4rl_registers(args.dataset):
            require(importlib.util.find_spec("shimmy"), "Scoring in D4RL's own environment needs: pip install shimmy")
            env = D4RL_SHIM
            kwargs = {"env_id": args.dataset}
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


def newest(env: str) -> str:
    """The latest version of a task that the installed gymnasium-robotics registers. Each release has only one."""
    module, _, name = env.rpartition("-v")[0].partition(":")
    if importlib.util.find_spec(module):
        importlib.import_module(module)
    versions = [spec.version for spec in gym.registry.values() if spec.name == name and spec.version is not None]
    return f"{module}:{name}-v{max(versions)}" if versions else env


def worth(env: str) -> str:
    """What a score in one of Gymnasium's tasks says about the one that D4RL's own would give."""
    if re.search(r"AdroitHand(Door|Hammer|Relocate)-v1", env):
        fault = "has a reward term of the opposite sign to D4RL's"
    elif "AdroitHandPen" in env:
        fault = "goes on after the pen is dropped, where D4RL's ends"
    else:
        return f"{env} is not D4RL's own environment, so the normalised score is approximate."
    return f"{env} {fault}, so do not compare the normalised score with published ones. Use success_rate."


def normalised(scores: dict[str, float], args: Args) -> dict[str, float]:
    """On the dataset's own scale of 0 to 100, if it has one."""
    task = d4rl_task(args.dataset)
    name = "normalised_score"
    if task:
        low, high = task.scores
        if args.env != D4RL_SHIM:
            common.say(worth(args.env))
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
        self.observation_space = Box(-np.inf, np.inf, (obs_size,))
        self.action_space = Box(low.numpy(), high.numpy())

    @classmethod
    def around(cls, episodes: Episodes) -> "NoEnv":
        """The range of the data's actions is taken for their bounds."""
        actions = Tensor(episodes.action.clip(-1, 1) if d4rl_file(episodes.name) else episodes.action)
        actions = actions.reshape(len(actions), -1)
        return cls(episodes.select(slice(1)).vectors().shape[1], actions.amin(0), actions.amax(0))

    @classmethod
    def like(cls, episodes: Episodes) -> "NoEnv":
        """The same, with the observation's entries and images as they were recorded."""

        def box(rows: np.ndarray) -> Box:
            shape = rows.shape[1:]
            return Box(0, 255, shape, np.uint8) if rows.dtype == np.uint8 else Box(-np.inf, np.inf, shape)

        env = cls.around(episodes)
        obs = episodes.obs
        env.observation_space = Dict({name: box(obs[name]) for name in obs}) if isinstance(obs, dict) else box(obs)
        return env


def make_env(args: Args, render_mode: str | None = None) -> common.Recorder:
    """D4RL's own environments exist only once its package has been imported."""
    require(args.env, "This data set has no environment to show. Pass --env, or drop --video and --render.")
    if args.env == D4RL_SHIM:
        task = json.loads(args.env_kwargs).get("env_id", args.dataset)
        require(d4rl_registers(task), f"The d4rl package does not import here, or has no {task}. Pass another --env.")
    return common.make_env(args, render_mode)
