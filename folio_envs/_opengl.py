"""Letting MuJoCo render on a machine with no display."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.util import find_library

import gymnasium as gym


def choose_backend() -> None:
    """MuJoCo and dm_control read MUJOCO_GL once, when they are imported. Their default needs a display."""
    if sys.platform != "linux" or {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        return
    installed = (library.lower() for library in ("EGL", "OSMesa") if find_library(library))
    os.environ["MUJOCO_GL"] = next(installed, "disable")


@contextmanager
def needs_opengl() -> Iterator[None]:
    """Around the code that loads the backend. What a missing library raises differs from one backend to the next."""
    try:
        yield
    except Exception as error:
        if not re.search("OpenGL|EGL|OSMesa|GLFW|gladLoadGL|MUJOCO_GL", traceback.format_exc()):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise gym.error.DependencyNotInstalled(
            f"OpenGL did not start with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({cause}).\n"
            "Install EGL (apt install libegl1 libgl1-mesa-dri) and set MUJOCO_GL=egl, "
            "or set MUJOCO_GL=disable if you need no images."
        ) from error
