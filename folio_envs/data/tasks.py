"""The environment that belongs to a data set, and the scale of its scores."""

import importlib.util
import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from torch import Tensor

from .._common import common, require
from .d4rl import D4RL_SHIM, d4rl_file, d4rl_registers, d4rl_task
from .episodes import Episodes, space_of
from .minari import minari_folder, minari_metadata

Args = Any  # a script's settings: DataArgs and RunArgs

# Wrappers that change nothing that an agent sees or does, or whose work gym.make or a script does itself.
WATCHERS = {"Monitor", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "HumanRendering", "DataCollector"}
WATCHERS |= {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "ClipAction"}
# Gymnasium's wrappers that a file may ask for: they only compute, and keep no statistics.
REBUILT = re.compile(
    r"(Rescale|Sticky)Action|ClipReward"
    r"|(Delay|Filter|Flatten|FrameStack|Grayscale|MaxAndSkip|Rescale|Reshape|Resize|TimeAware)Observation"
)


def choose_env(args: Args, default: str = "folio_envs:Car-v0") -> Args:
    """Fill in --env from the data sets, or with none the default. It stays empty where they name no environment.

    A run that has begun keeps its choice, even of none, whatever has been installed since.
    """
    resumes = args.run_dir and (args.run_dir / "last.pt").exists() and not args.overwrite
    if args.env or args.evaluate or resumes:
        return args
    if not args.dataset:
        return replace(args, env=default)

    named = [own for own in map(own_env, args.dataset) if own.name]
    if not named:
        return args
    own = named[0]
    problem = f"The data sets come from different environments or settings: {', '.join(each.name for each in named)}."
    require(all(each == own for each in named), f"{problem} Choose one with --env.")
    needs_robotics = own.name.startswith("gymnasium_robotics:") and not importlib.util.find_spec("gymnasium_robotics")
    require(not needs_robotics, f"This --dataset is scored in {own.name}. Run: pip install gymnasium-robotics")
    kwargs = json.dumps(own.kwargs | json.loads(args.env_kwargs))
    return replace(args, env=own.name, env_kwargs=kwargs, wrappers=args.wrappers or own.wrappers)


class OwnEnv(NamedTuple):
    name: str
    kwargs: dict[str, Any]
    wrappers: tuple[str, ...] = ()


def own_env(dataset: str) -> OwnEnv:
    if task := d4rl_task(dataset):
        if d4rl_registers(dataset):
            require(importlib.util.find_spec("shimmy"), "Scoring in D4RL's own environment needs: pip install shimmy")
            return OwnEnv(D4RL_SHIM, {"env_id": dataset})
        return OwnEnv(newest(task.env) if "Adroit" in task.env else task.env, {"max_episode_steps": task.limit})

    folder = minari_folder(dataset)
    for spec in minari_metadata(folder)["specs"] if folder else ():
        is_robotics = str(spec.get("entry_point")).startswith("gymnasium_robotics.")  # a file's is never imported
        if is_robotics or spec.get("id") in gym.registry:
            name = f"gymnasium_robotics:{spec['id']}" if is_robotics else spec["id"]
            kwargs = spec["kwargs"] | {"max_episode_steps": spec["max_episode_steps"] or -1}  # -1 is no limit
            kwargs.pop("render_mode", None)
            return OwnEnv(name, kwargs, tuple(map(as_flag, filter(can_rebuild, wrappers_in(spec)))))
    return OwnEnv("", {})


def wrappers_in(spec: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of an EnvSpec, as JSON, that matter to an agent."""
    return [wrapper for wrapper in spec.get("additional_wrappers", ()) if wrapper["name"] not in WATCHERS]


def can_rebuild(wrapper: dict[str, Any]) -> bool:
    is_gymnasiums = wrapper["entry_point"].startswith("gymnasium.") and REBUILT.fullmatch(wrapper["name"])
    return bool(is_gymnasiums) and wrapper["kwargs"] is not None


def as_flag(wrapper: dict[str, Any]) -> str:
    """As --wrappers takes it. JSON has made each tuple a list."""
    values = {name: tuple(value) if name == "shape" else value for name, value in wrapper["kwargs"].items()}
    return f"gymnasium.wrappers:{wrapper['name']}({', '.join(f'{name}={value!r}' for name, value in values.items())})"


def newest(env: str) -> str:
    """The latest version of a task that the installed gymnasium-robotics registers. Each release has only one."""
    module, _, name = env.rpartition("-v")[0].partition(":")
    if importlib.util.find_spec(module):
        importlib.import_module(module)
    versions = [spec.version for spec in gym.registry.values() if spec.name == name and spec.version is not None]
    return f"{module}:{name}-v{max(versions)}" if versions else env


def difference_from_d4rl(env: str) -> str:
    if re.search(r"AdroitHand(Door|Hammer|Relocate)-v1", env):
        return "has a reward term of the opposite sign to D4RL's"
    return "goes on after the pen is dropped, where D4RL's ends" if "AdroitHandPen" in env else ""


def require_same_task(args: Args) -> None:
    """For a script that mixes recorded steps with the environment's own."""
    fault = difference_from_d4rl(args.env)
    if fault and any(map(d4rl_task, args.dataset)):
        problem = f"{args.env} {fault}, so its steps and the recorded ones would teach two tasks."
        require("env" in args.accept, f"{problem}\nRecord in that environment, or pass --accept env.")


def worth(env: str) -> str:
    """What a score in one of Gymnasium's tasks says about the one that D4RL's own would give."""
    if fault := difference_from_d4rl(env):
        return f"{env} {fault}, so do not compare the normalised score with published ones. Use success_rate."
    return f"{env} is not D4RL's own environment, so the normalised score is approximate."


def normalised(scores: dict[str, float], args: Args) -> dict[str, float]:
    """On the first data set's own scale of 0 to 100, if it has one."""
    dataset = args.dataset[0] if args.dataset else ""
    task = d4rl_task(dataset)
    name = "normalised_score"
    if task:
        low, high = task.scores
        if args.env != D4RL_SHIM:
            common.say(worth(args.env))
            name = "approximate_normalised_score"
    else:
        low = high = 0.0
        with suppress(common.UserError):  # under --evaluate, the data may be gone
            if folder := minari_folder(dataset):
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
        env = cls(episodes.select(slice(1)).vectors().shape[1], actions.amin(0), actions.amax(0))
        if episodes.action.dtype.kind == "i":
            problem = f"{episodes.name} has discrete actions that are not one number from 0 up."
            require(actions.shape[1] == 1 and actions.min() >= 0, f"{problem} Name their environment with --env.")
            env.action_space = Discrete(int(actions.max()) + 1)
        return env

    @classmethod
    def like(cls, episodes: Episodes) -> "NoEnv":
        """The same, with the observation's entries and images as they were recorded."""

        def box(rows: np.ndarray, name: str = "") -> Box:
            return space_of(episodes.shrunk_from.get(name, rows.shape[1:]), rows.dtype)

        env = cls.around(episodes)
        obs = episodes.obs
        env.observation_space = Dict({key: box(obs[key], key) for key in obs}) if isinstance(obs, dict) else box(obs)
        return env


def range_of(space: gym.Space) -> tuple[float, ...]:
    """A Box's lows and then its highs, as a setting can store them. Nothing for another space."""
    return (*space.low.tolist(), *space.high.tolist()) if isinstance(space, Box) else ()


def box_of(bounds: tuple[float, ...], space: gym.Space) -> Box:
    """The reverse, in the shape of `space`."""
    problem = f"The policy's --action-range has {len(bounds)} lows and highs, which do not fit the actions {space}."
    require(isinstance(space, Box) and 2 * space.low.size == len(bounds), problem)
    shape = space.shape or ()
    low, high = np.array(bounds, np.float32).reshape(2, *shape)
    require((low <= high).all(), "--action-range takes every low and then every high, none below its low.")
    return Box(low, high)


def make_env(args: Args, render_mode: str | None = None) -> common.Recorder:
    """D4RL's own environments exist only once its package has been imported."""
    require(args.env, "This data set has no environment to show. Pass --env, or drop --video and --render.")
    if args.env == D4RL_SHIM:
        task = json.loads(args.env_kwargs).get("env_id", "")
        require(d4rl_registers(task), f"The d4rl package does not import here, or has no {task}. Pass another --env.")
    return common.make_env(args, render_mode)
