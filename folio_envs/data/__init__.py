"""Recorded episodes: `read` takes every format, and returns them end to end."""

from .control import Control
from .d4rl import is_locomotion
from .demonstrations import Demonstrations
from .episodes import Episodes
from .held_out import Span, split_episodes
from .reader import read, read_offline, read_transitions
from .sequences import entry_indices, open_demonstrations
from .sets import weighted
from .settings import DataArgs
from .tasks import NoEnv, box_of, choose_env, make_env, normalised, range_of, require_same_task

__all__ = [
    "Control",
    "DataArgs",
    "Demonstrations",
    "Episodes",
    "NoEnv",
    "Span",
    "box_of",
    "choose_env",
    "entry_indices",
    "is_locomotion",
    "make_env",
    "normalised",
    "open_demonstrations",
    "range_of",
    "read",
    "read_offline",
    "read_transitions",
    "require_same_task",
    "split_episodes",
    "weighted",
]
