"""Recorded episodes: `read` takes every format, and returns them end to end."""

from .d4rl import is_locomotion
from .demonstrations import Demonstrations
from .episodes import Episodes, as_vector
from .reader import read, read_offline
from .tasks import NoEnv, choose_env, make_env, normalised

__all__ = [
    "Demonstrations",
    "Episodes",
    "NoEnv",
    "as_vector",
    "choose_env",
    "is_locomotion",
    "make_env",
    "normalised",
    "read",
    "read_offline",
]
