"""What surrounds a run: flags, checkpoints and logs here, and in env/ whatever concerns an environment.

The algorithms are in the scripts; nothing here knows of them.
"""

from . import env
from .checkpoints import load_weights, read_checkpoint
from .env.actions import BoxActions, DiscreteActions, action_box, make_actions
from .env.checks import opening_env, require_rendering
from .env.ending import conclude
from .env.envs import Batch, Envs, Memory, each_row
from .env.evaluation import FIRST_SEED, Player, evaluate, noise, play, score, validate
from .env.export import export, export_policy, load_policy
from .env.opening import check_rendering, make_env, protocol_defaults
from .env.recorder import Recorder
from .env.spaces import (
    as_frames,
    as_tensors,
    blank_obs,
    by_name,
    count_numbers,
    flat,
    graph_sizes,
    is_image,
    vector_size,
)
from .env.video import record_video, write_video
from .errors import UserError, require, require_finite, say
from .files import write_atomically
from .flags import (
    Count,
    Discount,
    EnvCount,
    EnvOptions,
    Fraction,
    FromTask,
    Layers,
    LayersOr0,
    NonNegative,
    Positive,
    RunArgs,
    Size,
    SizeOr0,
    Whole,
)
from .graphs import cuda_graph
from .held_out import CHUNKS_PICTURE, Forecast, draw_chunks, error_scores, join_scores
from .machine import pick_device, require_memory, require_room
from .parsing import as_trained, parse_args, require_as_trained, resolve
from .randomness import own_random_state, seed_globals
from .run import Run
from .speed import compile_unrolled, pick_precision, use_tf32
