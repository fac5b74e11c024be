"""Telling a mistake in naming or setting up an environment from a bug inside it."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from .errors import UserError, require


@contextmanager
def opening_env(env_id: str, kwargs: dict[str, Any]) -> Iterator[None]:
    """Around gym.make: a wrong id or argument becomes a UserError; the environment's own bugs pass through."""
    if "" not in sys.path:
        sys.path.append("")  # my_module:MyEnv-v0 may lie in the working directory
    if "render_mode" in kwargs and sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("MUJOCO_GL", "egl")

    module, _, name = env_id.rpartition(":")
    hint = "For your own, call gym.register('MyEnv-v0', ...) in my_module.py, and pass my_module:MyEnv-v0."
    well_formed = env_id == name or all(part.replace("-", "_").isidentifier() for part in module.split("."))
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
        raise UserError(f"--env {env_id}: {error}\n{hint}") from None
    except ModuleNotFoundError as error:
        missing = getattr(error.__cause__, "name", None)  # gym.make wraps the import's own error
        if not f"{module}.".startswith(f"{missing}."):
            raise
        raise UserError(f"--env {env_id}: no module {module} here or installed.\n{hint}") from None
    except ImportError as error:
        if "have been moved to" not in str(error):  # Gymnasium still registers MuJoCo's v2 and v3
            raise
        raise UserError(f"--env {env_id}: {error}\nUse the v5 task.") from None
    except TypeError as error:
        cause = str(error.__context__)  # gym.make wraps this error too
        rejected = [key for key in kwargs if f"unexpected keyword argument '{key}'" in cause]
        if rejected == ["render_mode"] or ("render_mode" in kwargs and cause.endswith("takes no arguments")):
            raise cannot_render(env_id) from None
        in_the_call = error.__context__ and len(traceback.extract_tb(error.__context__.__traceback__)) == 1
        if not rejected and not in_the_call:
            raise
        raise UserError(f"{env_id}: {cause}. Check --env-kwargs.") from None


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
        f"{env_id} cannot render. Drop --video, --render and --pixels, or have it keep a render_mode argument,\n"
        'list "rgb_array" in metadata["render_modes"], and return a frame from render().'
    )
