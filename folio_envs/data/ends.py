"""Where episodes end, and which of them terminated. The rule is the same for every format and script."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .._common import common, require
from .column import BLOCK, Column
from .episodes import lengths
from .source import Source, require_shape

TIMEOUTS = ("timeouts", "truncations", "truncated")


def from_lengths(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    end = np.zeros(np.sum(sizes), bool)
    end[np.cumsum(sizes) - 1] = True
    return end


def without_finals(end: np.ndarray) -> np.ndarray:
    """Where each episode keeps its final observation too: which observations have an action."""
    return ~from_lengths(lengths(end) + 1)


def fell_short(source: Source, end: np.ndarray) -> np.ndarray:
    """Where a format does not say why an episode ended, it was truncated, unless it is shorter than a time limit.

    That is the longest length if most episodes share it, or else the environment's limit if no episode outlasts it.
    """
    sizes = lengths(end)
    longest = sizes.max()
    limit = 0
    if np.mean(sizes == longest) > 0.5:
        limit = longest
    elif source.limit and longest <= source.limit:
        limit = source.limit

    if (sizes < limit).any():
        source.note(f"It does not say why episodes ended, so those under {limit:,} steps count as terminated.")
    elif limit != source.limit:
        source.note("It does not say why episodes ended, so all count as truncated.")
    return end & np.repeat(sizes < limit, sizes)


def marked_timeouts(source: Source, rows: int) -> np.ndarray:
    key = next((key for key in TIMEOUTS if key in source.file), TIMEOUTS[0])
    return source.optional(key, rows, 0) != 0


def timeouts(source: Source, terminal: np.ndarray) -> np.ndarray:
    """The rows at which an episode was cut: those marked so, those that do not lead to the next row, and the last.

    If nothing shows any time limit, the environment's does.
    """
    timeout = marked_timeouts(source, len(terminal))
    has_marks = any(key in source.file for key in (*TIMEOUTS, "episode_terminals"))
    if source.has("next_observations"):
        try:
            unmarked = jumps(source, terminal | timeout)
        except common.UserError:
            if source.offline:
                raise
            source.note("next_observations is incomplete, so it is not used to find the episodes' ends.")
            unmarked = np.zeros_like(terminal)
        if unmarked.any():
            count = unmarked.sum()
            source.note(f"An episode also ends where next_observations is not the next row: {count:,} of them.")
            timeout |= unmarked

    known = bool(timeout.any())
    timeout[-1] = True
    if not known and source.limit and lengths(terminal | timeout).max() > source.limit:
        source.note(f"It marks no timeouts, so its episodes are cut every {source.limit:,} steps.")
        for before, last in pairwise([-1, *(terminal | timeout).nonzero()[0]]):
            timeout[before + source.limit : last : source.limit] = True
    elif not (known or source.limit or has_marks):
        source.note("It marks no timeouts and no time limit is known, so only terminations end its episodes.")
    return timeout


def jumps(source: Source, end: np.ndarray) -> np.ndarray:
    """The rows inside an episode whose next observation is not the next row's. Images count only if they are all."""
    rows = len(end)
    obs = source.entries("observations", rows)
    after = source.entries("next_observations", rows)
    require(obs.keys() == after.keys(), f"{source.name}: next_observations has other entries than observations.")

    jumped = np.zeros(rows, bool)
    vectors = [name for name, column in obs.items() if not column.is_image]
    compared = vectors or list(obs)
    for name in compared:
        jumped[:-1] |= differ(obs[name], require_shape(after[name], obs[name].shape))
    jumped &= ~end
    if jumped.sum() > np.sum(~end[:-1]) / 2:
        source.ordered = False
        source.note("Most rows do not lead to the next, so they are not in time order and the returns mean little.")
    return jumped & source.ordered


def differ(obs: Column, after: Column) -> np.ndarray:
    dtype = obs.natural_dtype()
    arrived = obs.load(dtype).reshape(obs.rows, -1)[1:]
    expected = after.load(dtype).reshape(obs.rows, -1)[:-1]
    parts = 1 + arrived.size // BLOCK
    pairs = zip(np.array_split(expected, parts), np.array_split(arrived, parts), strict=True)
    return ~np.concatenate([np.isclose(*pair, rtol=1e-3, atol=1e-7).all(1) for pair in pairs])  # for half precision
