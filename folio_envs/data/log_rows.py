"""From a log's rows, in any order, to episodes: which rows are steps, and what each step earned."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from .._common import common, require
from .source import Source
from .spreadsheet import is_number

TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
FLAGS = ("terminated", "truncated")
Label = tuple[str, ...]  # a row's `episode`, and then its `env` if the log has one


@dataclass
class Log:
    """As in the file. `columns` have NaN for an empty cell, and `episode` has each row's place in `labels`."""

    source: Source
    columns: dict[str, np.ndarray]
    labels: list[Label]
    episode: np.ndarray
    where: Callable[[int], str]  # a row's place in the file

    def refuse(self, row: int, problem: str) -> NoReturn:
        raise common.UserError(f"{self.source.name}, {self.where(row)}: {problem}")

    def first_row(self, episode: int) -> int:
        return int(np.argmax(self.episode == episode))

    def is_empty(self, name: str) -> np.ndarray:
        return ~np.isfinite(self.columns[name]).reshape(len(self.episode), -1).all(1)

    def require_filled(self, name: str, rows: np.ndarray) -> None:
        if (empty := self.is_empty(name)[rows]).any():
            self.refuse(rows[empty.argmax()], f"{name} is empty or not finite.")


@dataclass
class Steps:
    """Episodes end to end. `rows` are those of the log that hold each step's observation and action."""

    rows: np.ndarray
    end: np.ndarray
    reward: np.ndarray
    flags: dict[str, np.ndarray]  # those of FLAGS that the log has


def steps_of(log: Log) -> Steps:
    has_action = np.zeros(len(log.episode), bool)
    for name in log.columns:
        if name.startswith("action"):
            has_action |= ~log.is_empty(name)
    rows = in_time_order(log, episodes_rows(log, has_action))
    end = ends(log.episode[rows])

    final = end & ~has_action[rows]
    if final.any():
        log.source.note("Where an episode's last row has no action, it is the final observation, and is left out.")
    late = rewards_come_late(log, rows[np.roll(end, 1)], rows[final])
    if late:
        log.source.note("A final observation's row has a reward, so each reward belongs to the row before its own.")
        if (end & ~final).any():
            log.source.note("Where an episode's last row has an action, its reward is unknown, and it is left out.")
        final = end

    is_last = np.roll(final, -1) & ~end  # the step that led to a final observation
    flags = {name: np.nan_to_num(log.columns[name])[rows] != 0 for name in FLAGS if name in log.columns}
    flags = {name: (flag | (np.roll(flag, -1) & is_last))[~final] for name, flag in flags.items()}
    reward = rewards(log, rows[~np.roll(end, 1)] if late else rows[~final])
    steps = Steps(rows[~final], (end | is_last)[~final], reward, flags)
    check(log, steps)
    return steps


def ends(episode: np.ndarray) -> np.ndarray:
    return np.append(episode[1:] != episode[:-1], True)


def episodes_rows(log: Log, has_action: np.ndarray) -> np.ndarray:
    """All but a spreadsheet's totals, and rows that stand alone with no action, such as a footnote."""
    sizes = np.bincount(log.episode, minlength=len(log.labels))
    acts = np.zeros(len(sizes), bool)
    acts[log.episode[has_action]] = True
    is_total = np.array([any(map(TOTAL.fullmatch, label)) for label in log.labels])
    kept = (acts | (sizes > 1)) & ~is_total
    require(has_action[kept[log.episode]].any(), f"{log.source.name} has no row with an action.")

    others = np.flatnonzero(~kept[log.episode])
    if len(others):
        places = ", ".join(map(log.where, others[:5])) + (", ..." if len(others) > 5 else "")
        log.source.note(f"Left out, as totals or as single rows with no action: {places}.")
    check_labels(log, np.flatnonzero(kept), sizes)
    return np.flatnonzero(kept[log.episode])


def check_labels(log: Log, episodes: np.ndarray, sizes: np.ndarray) -> None:
    for place in range(len(log.labels[episodes[0]])):
        empty = [episode for episode in episodes if not log.labels[episode][place]]
        is_unused = place > 0 and len(empty) == len(episodes)
        if empty and not is_unused:
            log.refuse(log.first_row(empty[0]), f"{'env' if place else 'episode'} is empty.")

    named = [episode for episode in episodes if not is_number(log.labels[episode][0])]
    if named and len(named) < len(episodes) and sizes[named].max() == 1:
        problem = f"{log.labels[named[0]][0]!r:.40} is one row among numbered episodes, so it may be a summary."
        log.refuse(log.first_row(named[0]), f"{problem} Remove the row, or give it a number.")


def in_time_order(log: Log, rows: np.ndarray) -> np.ndarray:
    """Episode by episode, as they first appear. Within one, by `step`, or else as in the file."""
    episode = log.episode[rows]
    if (episode[1:] < episode[:-1]).any():
        log.source.note("Some episodes' rows lie apart. All rows with the same `episode` and `env` count as one.")
        rows = rows[np.argsort(episode, kind="stable")]
    if "step" not in log.columns:
        return rows

    step = log.columns["step"][rows]
    ordered = rows[np.lexsort((step, log.episode[rows]))]  # an empty step comes last
    if (moved := ordered != rows).any():
        if (step % 1 > 0).any():
            problem = "the steps are out of order, and are not whole numbers."
            log.refuse(rows[moved.argmax()], f"{problem} Sort the rows, or rename that column if it is no counter.")
        log.source.note("Each episode's rows are put in the order of their steps.")
    return ordered


def rewards_come_late(log: Log, firsts: np.ndarray, finals: np.ndarray) -> bool:
    """Whether each reward is beside the observation that came with it. Then an episode's first row has none."""
    if "reward" not in log.columns:
        return False
    first = log.columns["reward"][firsts]
    final = log.columns["reward"][finals]
    if not np.nan_to_num(final).any():  # a 0 may only fill the cell
        return bool(np.isnan(first).all() and np.isfinite(final).any())

    if np.nan_to_num(first).any():
        other = log.where(firsts[np.flatnonzero(np.nan_to_num(first))[0]])
        problem = f"a final observation has a reward, but so has an episode's first row, {other}."
        remedy = "Put each reward in the row of the action that earned it, and none beside a final observation."
        log.refuse(finals[np.flatnonzero(np.nan_to_num(final))[0]], f"{problem}\n{remedy}")
    return True


def rewards(log: Log, rows: np.ndarray) -> np.ndarray:
    if "reward" not in log.columns:
        return np.full(len(rows), np.nan)
    log.require_filled("reward", rows)
    return log.columns["reward"][rows].astype(float, copy=False)


def check(log: Log, steps: Steps) -> None:
    for name in log.columns:
        if name not in (*FLAGS, "reward"):
            log.require_filled(name, steps.rows)

    remedy = "Give each episode its own number, or add an `env` column"
    if "step" in log.columns:
        step = log.columns["step"][steps.rows]
        if (again := (step[1:] == step[:-1]) & ~steps.end[:-1]).any():
            earlier, later = steps.rows[again.argmax() :][:2]
            problem = f"its episode already has that step, in {log.where(earlier)}."
            log.refuse(later, f"{problem}\n{remedy}. Rename the step's column if it is no counter.")

    for name, flag in steps.flags.items():
        goes_on = flag & ~steps.end & ~np.roll(flag, -1)  # a flag may stay set up to the end
        if goes_on.any():
            problem = f"the episode goes on after it is {name}."
            log.refuse(steps.rows[goes_on.argmax()], f"{problem}\n{remedy}. Without `step`, keep rows in time order.")
