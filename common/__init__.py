"""Saving and recording a run. The algorithms are in the scripts; nothing here knows of them."""

from .env_checks import opening_env, require_rendering
from .errors import UserError, require, require_finite, require_memory
from .files import load_weights, write_atomically
from .flags import Count, Discount, Fraction, NonNegative, Positive, RunArgs, Whole, parse_args, resolve
from .outputs import export_policy, load_policy, write_video
from .recorder import Recorder
from .run import Run, own_random_state, say
