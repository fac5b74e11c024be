"""Opening the environment that the flags name."""

import ast
import copy
import importlib
import inspect
import json
import re
from collections.abc import Callable
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from .env_checks import CheckAPI, is_module_name, layers_of, opening_env, require_rendering
from .errors import UserError, require
from .flags import RunArgs
from .recorder import SUCCESS, Recorder, globals_kept, seed_globals
from .spaces import NUMERIC, parts_of

EVENTS = ("collision", *SUCCESS)  # flags in `info` that count for a decision if they are raised on any of its steps
RESERVED = {"return", "return_mean", "return_std", "steps", "seconds", "episodes_cut", "episodic_return", "SPS"}


class ActionRepeat(gym.Wrapper):
    """Repeats an action for up to `repeat` steps, and sums the rewards."""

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


class Original(gym.Wrapper):
    """Keeps in `info` the observation that rendered or stacked frames replace, since an expert still reads it."""

    replaced_space = gym.Wrapper.observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, info | {"replaced_obs": obs}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"replaced_obs": obs}


def env_spec(name: str) -> str | EnvSpec:
    """The id itself, unless it is module:Class and that package has registered no such id."""
    module, _, attribute = name.rpartition(":")
    found: Any = getattr(importlib.import_module(module), attribute, None) if module else None
    if not inspect.isclass(found):
        return name
    entries = [spec.entry_point for spec in gym.registry.values() if attribute in (spec.id, spec.name)]
    makers = [getattr(entry, "func", entry) for entry in entries]  # inside a functools.partial
    packages = {re.split("[.:]", getattr(maker, "__module__", str(maker)))[0] for maker in makers}
    if packages & {module.partition(".")[0], found.__module__.partition(".")[0]}:
        return name
    remedy = "If it is written for the old gym package, port it to Gymnasium or wrap it with shimmy."
    require(issubclass(found, gym.Env), f"--env {name} is not a subclass of gymnasium.Env.\n{remedy}")
    return EnvSpec(attribute, entry_point=cast(Any, found))


def wrap(env: gym.Env, text: str) -> gym.Env:
    """One of --wrappers. It may come from a checkpoint, so only literals are parsed and only a Wrapper is called."""
    module, _, call = text.partition(":")
    try:
        node: Any = ast.parse(call.strip() if "(" in call else f"{call.strip()}()", mode="eval").body
        name, values = node.func.id, [ast.literal_eval(value) for value in node.args]
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        name = ""
    require(name and is_module_name(module), f"--wrappers {text:.200} must be module:Class(key=literal, ...).")

    try:
        wrapper = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        require(not f"{module}.".startswith(f"{error.name}."), f"--wrappers {text}: no module {module} here.")
        raise
    if not (isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)):
        raise UserError(f"--wrappers {text}: {module} has no subclass of gymnasium.Wrapper named {name}.")

    called = False
    try:
        bound, called = inspect.signature(wrapper).bind(env, *values, **keywords), True
        return wrapper(*bound.args, **bound.kwargs)
    except Exception as error:
        if called and not wrapper.__module__.startswith("gymnasium."):  # the user's own bug keeps its traceback
            raise
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(f"--wrappers {text} cannot wrap this environment: {reason:.300}") from None


def make_env(args: RunArgs, render_mode: str | None = None) -> Recorder:
    """With --action-repeat, --pixels and --stack-frames, in the scripts that have those flags."""
    pixels = getattr(args, "pixels", False)
    clashes = ", ".join(RESERVED.intersection(args.log_info))
    require(not clashes, f"--log-info {clashes} would replace the run's own figure. Rename that key of info.")
    if render_mode == "human":
        with make_env(args) as plain:
            has_window = "human" in plain.metadata.get("render_modes", ())
        if pixels or not has_window:
            recorder = make_env(args, "rgb_array")
            recorder.env = gym.wrappers.HumanRendering(recorder.env)
            return recorder

    with globals_kept():
        seed_globals(args.seed)  # what a constructor draws is then the same in training and in evaluation
        return Recorder(wrapped_env(args, "rgb_array" if pixels else render_mode), args)


def wrapped_env(args: RunArgs, mode: str | None) -> gym.Env:
    pixels, repeat, stack = (getattr(args, name, 0) for name in ("pixels", "action_repeat", "stack_frames"))
    kwargs = json.loads(args.env_kwargs) | ({"render_mode": mode} if mode else {})
    with opening_env(args.env, kwargs):
        env = gym.make(env_spec(args.env), **kwargs)
    for layer in layers_of(env):
        if isinstance(layer, gym.wrappers.PassiveEnvChecker):
            layer.env = CheckAPI(layer.env)

    for text in args.wrappers:
        env = wrap(env, text)
    env = ActionRepeat(env, repeat) if repeat > 1 else env
    with opening_env(args.env, kwargs):
        require_rendering(env, args.env, mode)
    env = Original(env) if pixels or stack > 1 else env
    env = gym.wrappers.AddRenderObservation(env) if pixels else env
    stackable = all(isinstance(part, NUMERIC) for part in parts_of(env.observation_space).values())
    remedy = "Drop the flag, or the other parts with --wrappers gymnasium.wrappers:FilterObservation(...)."
    require(stack < 2 or stackable, f"--stack-frames cannot stack text, a Graph or a Sequence.\n{remedy}")
    return gym.wrappers.FrameStackObservation(env, stack) if stack > 1 else env


def check_rendering(args: RunArgs, make: Callable[[Any, str], Recorder] = make_env) -> None:
    """An environment that cannot give the --video or --render asked for is named before training."""
    for mode in args.render_modes():
        make(args, mode).close()
