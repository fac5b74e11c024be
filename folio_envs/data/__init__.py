"""Recorded episodes: `read` takes every format, and returns them end to end."""

from .d4rl import is_locomotion
from .demonstrations import Demonstrations
from .episodes import Episodes
from .reader import read, read_offline
from .sequences import entry_indices, open_demonstrations
from .tasks import NoEnv, choose_env, make_env, normalised

__all__ = [
    "Demonstrations",
    "Episodes",
    "NoEnv",
    "choose_env",
    "entry_indices",
    "is_locomotion",
    "make_env",
    "normalised",
    "open_demonstrations",
    "read",
    "read_offline",
]
