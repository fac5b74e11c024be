"""The layouts of arrays in an HDF5 or .npz file, and where each one's episodes end."""

from itertools import pairwise

import numpy as np

from .._common import require, say
from .episodes import Arrays
from .source import Source


def read_d4rl(source: Source, columns: int | None = None) -> Arrays:
    """D4RL's keys, or d3rlpy's, whose `episode_terminals` marks every end."""
    other = next((key for key in ("dones", "done", "terminations", "terminated") if key in source.file), "")
    remedy = "Save terminations as terminals, and time limits as timeouts."
    require("terminals" in source.file or not other, f"{source.name} has {other} but no terminals. {remedy}")

    obs = source.observations("observations", columns=columns)
    action, reward = source.actions("actions", len(obs)), source.optional("rewards", len(obs), np.nan)
    terminal = source.optional("terminals", len(obs), 0) != 0
    timeout = timeouts(source, obs, terminal)
    return {"obs": obs, "action": action, "reward": reward, "terminal": terminal, "end": terminal | timeout}


def timeouts(source: Source, obs: np.ndarray, terminal: np.ndarray) -> np.ndarray:
    """The rows at which a time limit ended an episode. If the file marks none, step counts do."""
    marks = next((key for key in ("timeouts", "episode_terminals") if key in source.file), "")
    timeout = source.take(marks, len(obs)) != 0 if marks else np.zeros_like(terminal)
    if source.offline and "next_observations" in source.file:
        timeout[:-1] |= jumps(source, obs, terminal | timeout) & ~terminal[:-1] & (not timeout.any())

    known = timeout.any() if source.offline else marks
    timeout[-1] = True
    if not known and source.limit:
        if source.offline:
            say(f"{source.name} marks no timeouts, so its episodes are cut every {source.limit:,} steps.")
        for before, last in pairwise([-1, *(terminal | timeout).nonzero()[0]]):
            timeout[before + source.limit : last : source.limit] = True
    elif source.offline and not known and not marks:
        say(f"{source.name} has no timeouts and no time limit is known, so only terminals end its episodes.")
    return timeout


def jumps(source: Source, obs: np.ndarray, end: np.ndarray) -> np.ndarray:
    """For all rows but the last: whether its next observation is not the next row's."""
    after = source.take("next_observations", len(obs), obs.shape[1:], columns=obs.shape[1])
    jumped = ~np.isclose(after[:-1], obs[1:], rtol=1e-3, atol=1e-7).all(1)  # it may be in half precision
    inside = jumped[~end[:-1]]
    problem = f"{source.name}: most rows do not lead to the next, so returns cannot be summed."
    require(inside.sum() <= len(inside) / 2, f"{problem}\nSave the rows in time order, episode by episode.")
    return jumped


def read_baselines(source: Source) -> Arrays:
    """Stable-Baselines 2 marks each episode's first row."""
    obs = source.observations("obs")
    rows = len(obs)
    end = np.append(source.take("episode_starts", rows)[1:] != 0, True)
    action, reward = source.actions("actions", rows), source.optional("rewards", rows, np.nan)
    return {"obs": obs, "action": action, "reward": reward, "terminal": source.fell_short(end), "end": end}


def read_imitation(source: Source) -> Arrays:
    """The `imitation` library keeps one more observation per episode, and the `indices` at which to split actions."""
    action = source.actions("acts")
    rows, episodes = len(action), len(source.take("terminal"))
    stops = np.append(source.take("indices", episodes - 1), rows).astype(int)
    require((np.diff(stops, prepend=0) > 0).all(), f"{source.name}: indices must rise, and stay below {rows}.")

    obs = np.delete(source.observations("obs", rows + episodes), stops + np.arange(episodes), 0)
    end = np.isin(np.arange(rows), stops - 1)
    terminal = source.fell_short(end)
    terminal[stops - 1] &= source.take("terminal") != 0  # true at a time limit too, but false for a cut episode
    return {
        "obs": obs,
        "action": action,
        "reward": source.optional("rews", rows, np.nan),
        "terminal": terminal,
        "end": end,
    }
