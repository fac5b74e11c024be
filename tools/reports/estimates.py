"""The statistics of Agarwal et al., Deep RL at the Edge of the Statistical Precipice, https://arxiv.org/abs/2108.13264.

Those across tasks take one array for each task, with the runs on its last axis. Every task has the same weight,
however many runs it has. With equal numbers of runs, they are rliable's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

BATCH = 1_000_000  # resampled values in memory at once
AGGREGATES = ("IQM", "median", "mean", "optimality gap")
Tasks = Sequence[np.ndarray]

iqm = partial(stats.trim_mean, proportiontocut=0.25)


def estimate(values: np.ndarray, resamples: int) -> tuple[Any, Any, Any]:
    """The interquartile mean over axis 0 and its confidence interval, which one seed does not have."""
    if len(values) < 2:
        return values[0], np.nan * values[0], np.nan * values[0]
    batch = max(1, BATCH // values.size)
    interval = stats.bootstrap(
        (values,), iqm, n_resamples=resamples, batch=batch, vectorized=True, method="percentile", rng=0
    ).confidence_interval
    return iqm(values), interval.low, interval.high


def pooled_iqm(tasks: Tasks) -> np.ndarray:
    """The mean of the middle half of all runs. The quarters are rounded down to whole runs, as in `iqm`."""
    scores = np.concatenate(tasks, -1)
    weights = np.concatenate([np.full(task.shape[-1], 1 / task.shape[-1] / len(tasks)) for task in tasks])
    cut = len(weights) // 4 / len(weights)

    order = scores.argsort(-1)
    kept = np.diff(weights[order].cumsum(-1).clip(cut, 1 - cut), prepend=cut)
    return np.average(np.take_along_axis(scores, order, -1), -1, kept)


def aggregates(tasks: Tasks) -> np.ndarray:
    """Those of AGGREGATES, on a new first axis. The optimality gap is the mean shortfall from a score of 1."""
    means = [task.mean(-1) for task in tasks]
    shortfalls = [(1 - task).clip(min=0).mean(-1) for task in tasks]
    return np.array([pooled_iqm(tasks), np.median(means, 0), np.mean(means, 0), np.mean(shortfalls, 0)])


def profile(tasks: Tasks, thresholds: np.ndarray) -> np.ndarray:
    """The fraction of runs that score above each threshold, on a new first axis."""
    return np.mean([np.less.outer(thresholds, task).mean(-1) for task in tasks], 0)


def improvement(tasks: Tasks) -> np.ndarray:
    """P(X > Y) on a random task, with ties counting half. X's tasks come first, and then Y's."""
    half = len(tasks) // 2
    signs = [np.sign(x[..., :, None] - y[..., None, :]) for x, y in zip(tasks[:half], tasks[half:], strict=True)]
    return np.mean([(1 + sign.mean((-2, -1))) / 2 for sign in signs], 0)


def stratified(statistic: Callable[[Tasks], np.ndarray], tasks: Tasks, resamples: int) -> np.ndarray:
    """The statistic and its 95% stratified bootstrap interval, on a new last axis. Runs are resampled per task."""
    middle = statistic(tasks)
    counts = [len(task) for task in tasks]
    if min(counts) < 2:  # an interval would leave out that task's variance
        return np.stack([middle, np.nan * middle, np.nan * middle], -1)

    interval = stats.bootstrap(
        tasks,
        lambda *resampled, axis: statistic(resampled),
        n_resamples=resamples,
        batch=max(1, BATCH // (sum(counts) * max(middle.size, *counts))),
        vectorized=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    return np.stack([middle, interval.low, interval.high], -1)
