"""Flat arrays in an HDF5 or .npz file, under the names of D4RL, Gymnasium or d3rlpy 1."""

import re

import numpy as np

from .._common import require
from .column import Column
from .ends import marked_timeouts, timeouts, without_finals
from .episodes import Labels, at_some_step
from .source import Recording, Source, rows_of

TERMINALS = ("terminals", "terminations", "terminated")
SUCCESSES = ("success", "successes", "is_success", "infos/success", "infos/is_success")
NEAR_MISS = re.compile(r"reward|rews?|terminal|termination|is_terminal|timeout|truncation|episode_end|is_last")


def read_plain(source: Source) -> Recording:
    obs = source.entries("observations")
    action = source.entries("actions")
    rows = rows_of(action)
    if unread := ", ".join(filter(NEAR_MISS.fullmatch, source.file)):
        source.note(f"Not used: {unread}. The names that are read are rewards, terminals and timeouts.")
    terminal = terminals(source, rows)
    end = source.optional("episode_terminals", rows, 0) != 0

    if end.any():  # d3rlpy's CartPole files set `terminals` on the last two rows
        end[-1] = True
        if early := np.sum(terminal & ~end):
            source.note(f"episode_terminals alone ends its episodes, so terminals is ignored on {early:,} other rows.")
        terminal &= end
    elif rows_of(obs) > rows:
        end = terminal | marked_timeouts(source, rows)
        end[-1] = True
    else:
        end = terminal | timeouts(source, terminal)

    if rows_of(obs) == rows + end.sum():
        source.note("It has one more observation than actions in each episode, so the final one is left out.")
        obs = {name: column.select(without_finals(end)) for name, column in obs.items()}
    problem = f"{source.name} has {rows_of(obs):,} observations for {rows:,} actions in {end.sum():,} episodes."
    require(rows_of(obs) == rows, f"{problem}\nSave one for each action, and at most each episode's final one too.")

    discrete = bool(source.take("discrete_action").any()) if "discrete_action" in source.file else None
    name = "d3rlpy 1" if "episode_terminals" in source.file else "flat arrays"
    reward = source.optional("rewards", rows, np.nan)
    return Recording(name, obs, action, reward, terminal, end, discrete, Labels(successes(source, end)))


def successes(source: Source, end: np.ndarray) -> np.ndarray | None:
    """From a flag for each row, or for each episode. An array of another shape is not that, and is not read."""
    for key in filter(source.file.__contains__, SUCCESSES):
        column = Column.of(source.file[key], f"{source.name}: {key}")
        if column.is_numeric and column.width == 1 and column.rows in (len(end), end.sum()):
            flags = np.concatenate(list(column.blocks())).ravel() > 0
            return at_some_step(flags, end) if len(flags) == len(end) else flags
    return None


def terminals(source: Source, rows: int) -> np.ndarray:
    key = next((key for key in (*TERMINALS, "dones", "done") if key in source.file), "terminals")
    remedy = "Save terminations as terminals, and time limits as timeouts."
    require(key in TERMINALS, f"{source.name} has {key}, which does not say why an episode ended. {remedy}")
    return source.optional(key, rows, 0) != 0
