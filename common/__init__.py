"""What surrounds a run: flags, checkpoints, logs, opening an environment and evaluating a policy in it.

The algorithms are in the scripts; nothing here knows of them.
"""

import importlib
from collections.abc import Callable
from typing import Any

from .env_checks import opening_env, require_rendering
from .environment import check_rendering, make_env
from .envs import Batch, Envs, Memory, each_row
from .errors import UserError, require, require_finite, require_memory, say
from .evaluation import FIRST_SEED, Player, evaluate, noise, play, record_video, score
from .files import load_weights, may_lack, write_atomically
from .flags import (
    Count,
    Discount,
    Fraction,
    NonNegative,
    Positive,
    RunArgs,
    Size,
    SizeOr0,
    Whole,
    parse_args,
    require_as_trained,
    resolve,
)
from .outputs import export, export_policy, load_policy, write_video
from .recorder import Recorder
from .run import Run, own_random_state
from .spaces import (
    action_bounds,
    action_box,
    as_frames,
    as_tensors,
    blank_obs,
    by_name,
    flat,
    graph_sizes,
    is_image,
    vector_size,
)


def released_names(script: str, module: str) -> Callable[[str], Any]:
    """A script's `__getattr__`, which finds the names that have moved out of it since a release."""
    return lambda name: importlib.import_module(".released", __name__).find(script, module, name)
