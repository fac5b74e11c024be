"""Telling a mistake in naming or setting up an environment from a bug inside it."""

import math
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import UserError, require
from .adapter import Observations, name_of
from .spaces import NUMERIC, is_image, parts_of

MASKS_IGNORED = "The environment's action mask is ignored: any action may be chosen, so give an illegal one an effect."
PORT_IT = "Port it to Gymnasium, or wrap it in shimmy's GymV21CompatibilityV0."


@contextmanager
def opening_env(env_id: str, kwargs: dict[str, Any]) -> Iterator[None]:
    """Around gym.make: a wrong id or argument becomes a UserError; the environment's own bugs pass through."""
    if "" not in sys.path:
        sys.path.append("")  # my_module:MyEnv-v0 may lie in the working directory
    if "render_mode" in kwargs and sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("MUJOCO_GL", "egl")

    module, _, name = env_id.rpartition(":")
    hint = "For your own, pass my_module:MyClass, or my_module:MyEnv-v0 if my_module.py calls gym.register."
    well_formed = env_id == name or is_module_name(module)
    require(well_formed and gym.envs.registration.ENV_ID_RE.fullmatch(name), f"--env {env_id} is not an id. {hint}")
    limit = kwargs.get("max_episode_steps")
    valid = limit is None or (isinstance(limit, int) and (limit > 0 or limit == -1))
    require(valid, "max_episode_steps in --env-kwargs must be a whole number above 0, or -1 for no limit.")

    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise UserError(f"{env_id} needs a package that is missing: {error}") from None
    except gym.error.InvalidBound as error:
        raise UserError(f"{env_id}: {error} Check --env-kwargs.") from None
    except gym.error.Error as error:
        unknown = isinstance(error, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv)
        if not unknown and not str(error).startswith("No registered env"):
            raise
        registry = getattr(sys.modules.get("gym.envs"), "registry", {})
        old = name in getattr(registry, "env_specs", registry)  # a plain dict from gym 0.24 on
        require(not old, f"{env_id} is registered with the old gym package, not with Gymnasium.\n{PORT_IT}")
        raise UserError(f"--env {env_id}: {error}\n{hint}") from None
    except ModuleNotFoundError as error:
        missing = getattr(error.__cause__ or error, "name", None)  # gym.make wraps the import's own error
        if not f"{module}.".startswith(f"{missing}."):
            raise
        raise UserError(f"--env {env_id}: no module {module} here or installed.\n{hint}") from None
    except ImportError as error:
        if "have been moved to" not in str(error):  # Gymnasium still registers MuJoCo's v2 and v3
            raise
        raise UserError(f"--env {env_id}: {error}\nUse the v5 task.") from None
    except TypeError as error:
        old = bool(re.search(r"Gym is incompatible|(inherit from|actual (type|class)).*<class 'gym\.", str(error)))
        require(not old, f"{env_id} uses the old gym package's Env or spaces. Import them from gymnasium.\n{PORT_IT}")
        cause = str(error.__context__)  # gym.make wraps this error too
        rejected = [key for key in kwargs if f"unexpected keyword argument '{key}'" in cause]
        if rejected == ["render_mode"] or ("render_mode" in kwargs and cause.endswith("takes no arguments")):
            raise cannot_render(env_id) from None
        in_the_call = error.__context__ and len(traceback.extract_tb(error.__context__.__traceback__)) == 1
        if not rejected and not in_the_call:
            raise
        raise UserError(f"{env_id}: {cause}. Check --env-kwargs.") from None


def is_module_name(text: str) -> bool:
    """Names come from checkpoints too, and importing a package's __main__ would run it."""
    parts = text.replace("-", "_").split(".")
    return all(part.isidentifier() for part in parts) and "__main__" not in parts[1:]


def layers_of(env: Any) -> list[Any]:
    return [env, *layers_of(env.env)] if isinstance(env, gym.Wrapper) else [env]


def unconverted_by(env: gym.Env) -> str:
    """The name of a wrapper that changes the actions, if no code outside it could convert one that `info` reports."""
    for layer in layers_of(env):
        if not type(layer).step.__module__.startswith(("gymnasium.", f"{__package__}.")):
            break
        is_clip = isinstance(layer, gym.wrappers.ClipAction)
        if isinstance(layer, gym.ActionWrapper) and not is_clip and layer.action_space != layer.env.action_space:
            return type(layer).__name__
    return ""


def plainly_fits(value: Any, space: gym.Space) -> bool:
    """A quick test that spares the usual observation, a short vector of floats, the search for a misfit."""
    usual = type(value) is np.ndarray and value.ndim == 1 and value.size <= 128 and value.dtype.kind == "f"
    return usual and type(space) is gym.spaces.Box and value.shape == space.shape and math.isfinite(sum(value.tolist()))


def misfit(root: str, value: Any, space: gym.Space, exactly: bool = False) -> str:
    """How a value's type differs from its space's, or else nothing. `exactly` looks at its shape and numbers too."""
    for keys, part in parts_of(space).items():
        if not isinstance(part, (*NUMERIC, gym.spaces.Graph)) or isinstance(part, gym.spaces.OneOf):
            continue
        name = name_of(keys, root)
        try:
            entry = reduce(getitem, keys, value)
            array = np.asarray(entry.nodes if isinstance(part, gym.spaces.Graph) else entry)
        except (LookupError, TypeError, ValueError, AttributeError):
            wanted = f"a {type(space).__name__} with {name}" if keys else f"a {type(space).__name__}"
            return f"{root} of type {type(value).__name__} does not match its space, {wanted}. Make them agree."
        if array.dtype.kind not in "biuf":
            return f"{name} has type {type(entry).__name__}, but its space is a {type(part).__name__}. Make them agree."

        if exactly and part.shape is not None and array.shape != part.shape:
            return f"{name} has shape {array.shape}, unlike its space. Make them agree."
        if exactly and array.dtype.kind == "f" and not np.isfinite(array).all():
            remedy = "Check the environment" if np.isnan(array).any() else "Clip inf to the sensor's range"
            return f"{name} is not finite. {remedy}."
        if isinstance(part, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            counts = part.n if isinstance(part, gym.spaces.Discrete) else part.nvec
            if array.shape == part.shape and ((array < part.start) | (array - part.start >= counts)).any():
                return f"{name} is {array.tolist()}, outside its space, {part}. Make them agree."
    return ""


def notices_about(env: gym.Env, observations: Observations) -> list[str]:
    """Warnings to print before training."""
    notices = [f"{name} is not made of numbers, so it is left out." for name in observations.left_out]
    for keys, part in observations.parts.items():
        if isinstance(part, gym.spaces.Box) and len(part.shape) == 2 and min(part.shape) >= 8 and not is_image(part):
            notices.append(f"{name_of(keys)} {part.shape} is taken as a vector. A third axis would make it an image.")
    if env.has_wrapper_attr("action_masks") or ("action_mask",) in observations.parts:
        notices.append(MASKS_IGNORED)
    return notices


def check_normalizers(env: gym.Env, kept: bool) -> None:
    """They hold statistics that neither an evaluation, a checkpoint nor an export sees, so scores would be wrong."""
    for layer in layers_of(env):
        if isinstance(layer, gym.wrappers.NormalizeObservation | gym.wrappers.NormalizeReward):
            problem = f"{type(layer).__name__} makes scores wrong, as its statistics reach no evaluation or checkpoint."
            require(kept, f"{problem}\nRemove that wrapper: the scripts normalise by themselves.")
            warnings.warn(f"{problem} This run keeps it, since its weights were trained under it.", stacklevel=1)


def require_rendering(env: gym.Env, env_id: str, render_mode: str | None) -> None:
    if render_mode is None:
        return
    works = env.render_mode == render_mode and render_mode in env.metadata.get("render_modes", ())
    if works and render_mode == "rgb_array":
        env.reset(seed=0)
        works = isinstance(env.render(), np.ndarray)
    if not works:
        env.close()
        raise cannot_render(env_id)
    env.metadata = env.metadata | {"render_fps": env.metadata.get("render_fps") or 30}  # a window needs one


def cannot_render(env_id: str) -> UserError:
    return UserError(
        f"{env_id} cannot render. Drop any --video, --render or --pixels, or have it keep a render_mode argument,\n"
        'list "rgb_array" in metadata["render_modes"], and return a frame from render().'
    )
