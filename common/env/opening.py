"""Opening the environment that the flags name."""

import ast
import importlib
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from ..errors import UserError, require
from ..flags import RunArgs
from ..randomness import globals_kept, seed_globals
from .checks import check_normalizers, is_module_name, layers_of, opening_env, require_rendering
from .recorder import SUCCESS, Recorder
from .spaces import NUMERIC, parts_of
from .wrappers import ActionRepeat, Door, KeepObservation

RESERVED = {"return", "return_mean", "return_std", "steps", "seconds", "episodes_cut", "episodic_return", "SPS"}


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
        name = node.func.id
        values = [ast.literal_eval(value) for value in node.args]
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
        bound = inspect.signature(wrapper).bind(env, *values, **keywords)
        called = True
        return wrapper(*bound.args, **bound.kwargs)
    except Exception as error:
        if called and not wrapper.__module__.startswith("gymnasium."):  # the user's own bug keeps its traceback
            raise
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UserError(f"--wrappers {text} cannot wrap this environment: {reason:.300}") from None


def make_env(args: RunArgs, render_mode: str | None = None) -> Recorder:
    """--env, under --wrappers and then what `args.env_options()` asks for."""
    pixels = args.env_options().pixels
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
    options = args.env_options()
    kwargs = json.loads(args.env_kwargs)
    if mode:
        kwargs["render_mode"] = mode
    with opening_env(args.env, kwargs):
        env = gym.make(env_spec(args.env), **kwargs)

    # The door goes under the outermost of Gymnasium's checkers, which meets the same mistakes with a traceback.
    if checkers := [layer for layer in layers_of(env) if isinstance(layer, gym.wrappers.PassiveEnvChecker)]:
        checkers[0].env = Door(checkers[0].env)
    else:
        env = Door(env)

    if args.wrappers:
        env = KeepObservation(env, "unwrapped_obs")
    for text in args.wrappers:
        env = wrap(env, text)
    check_normalizers(env, args.keeps_wrappers)
    if options.action_repeat > 1:
        env = ActionRepeat(env, options.action_repeat, (*SUCCESS, *options.events))
    with opening_env(args.env, kwargs):
        require_rendering(env, args.env, mode)

    if options.pixels or options.stack_frames > 1:
        env = KeepObservation(env, "replaced_obs")
    if options.pixels:
        env = gym.wrappers.AddRenderObservation(env)
    if options.stack_frames > 1:
        stackable = all(isinstance(part, NUMERIC) for part in parts_of(env.observation_space).values())
        remedy = "Drop the flag, or the other parts with --wrappers gymnasium.wrappers:FilterObservation(...)."
        require(stackable, f"--stack-frames cannot stack text, a Graph or a Sequence.\n{remedy}")
        env = gym.wrappers.FrameStackObservation(env, options.stack_frames)
    return env


def check_rendering(args: RunArgs, make: Callable[[Any, str], Recorder] = make_env) -> None:
    """An environment that cannot give the --video or --render asked for is named before training."""
    if args.video:
        make(args, "rgb_array").close()
    if args.render:
        make(args, "human").close()


def protocol_defaults(args: RunArgs) -> dict[str, Any]:
    """The settings that a benchmark's id fixes, for a script's `fitted_defaults`.

    An id that skips frames itself needs no action repeat. Its package may say more, by a function `benchmark_protocol`.
    """
    module, _, name = args.env.rpartition(":")
    kwargs = json.loads(args.env_kwargs)
    with opening_env(args.env, kwargs):
        package = importlib.import_module(module) if module else None
    if name not in gym.registry:
        return {}

    spec = replace(gym.registry[name], kwargs=gym.registry[name].kwargs | kwargs)
    defaults = {"action_repeat": 1} if spec.kwargs.get("frameskip", 1) != 1 else {}  # as ALE's own ids say it
    if package and hasattr(package, "benchmark_protocol"):
        defaults |= package.benchmark_protocol(spec)
    return defaults
