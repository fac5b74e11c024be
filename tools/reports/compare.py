"""Comparing methods across tasks: which runs take part, whether that is fair, and the tables of the outcome."""

import itertools
import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from . import estimates, tables
from .references import Scale, scale_of
from .runs import Run, describe, differing
from .tables import few

RESAMPLES = 10_000
PROFILE_RESAMPLES = 2000
THRESHOLDS = 101
MOST_PAIRED = 6  # with more methods, the first alone is paired with the others
Methods = dict[str, dict[str, list[Run]]]  # the runs, by method and task


@dataclass
class Comparison:
    """Each array ends in an axis of three: the estimate, and the ends of its interval."""

    methods: list[str]  # in the order of their colours
    tasks: list[str]
    scaled: list[str]  # the tasks that have reference scores
    runs: dict[str, int]  # on those
    aggregates: dict[str, np.ndarray]  # (AGGREGATES, 3), from the highest IQM down
    thresholds: np.ndarray
    profiles: dict[str, np.ndarray]  # (THRESHOLDS, 3)
    improvements: dict[tuple[str, str], np.ndarray]  # (3,)


def warn(message: str) -> None:
    print(tables.printable(f"Warning: {message}"), file=sys.stderr)


def by_method(groups: list[list[Run]]) -> Methods:
    """A setting that varies on one task makes two methods. One that is chosen for each task does not."""
    rivals = defaultdict(list)
    varied: dict[str, set[str]] = defaultdict(set)
    for runs in groups:
        rivals[runs[0].method, runs[0].task].append(runs)
    for (method, _), members in rivals.items():
        varied[method].update(differing(members) if len(members) > 1 else ())

    methods: Methods = defaultdict(dict)
    for runs in groups:
        methods[describe(runs[0], sorted(varied[runs[0].method]), with_method=True)][runs[0].task] = runs
    return methods


def warn_if_unfair(methods: Methods) -> None:
    """Each mismatch once, with the tasks that have it."""
    found = defaultdict(list)
    for task in dict.fromkeys(task for tasks in methods.values() for task in tasks):
        for what, field in (("budgets", "budget"), ("numbers of evaluation episodes", "episodes")):
            holders: dict[str, dict[str, None]] = defaultdict(dict)
            for method, tasks in methods.items():
                for run in tasks.get(task, ()):
                    holders[getattr(run, field)][method] = None
            holders.pop("", None)
            if len(holders) > 1:
                values = "; ".join(f"{value} for {few(list(who), ' and ')}" for value, who in holders.items())
                found[what, values].append(task)
    for (what, values), where in found.items():
        warn(f"the {what} differ on {few(where)}: {values}.")


def in_common(methods: Methods) -> Methods:
    """The methods that ran on several tasks, with the tasks on which all of them ran."""
    kept = {method: tasks for method, tasks in methods.items() if len(tasks) > 1}
    every_task = list(dict.fromkeys(task for tasks in kept.values() for task in tasks))
    shared = [task for task in every_task if all(task in tasks for tasks in kept.values())]
    narrow = [method for method in methods if method not in kept]
    if narrow and len(set().union(*methods.values())) > 1:
        warn(f"left out of the comparison across tasks, for having one task: {few(narrow, ' and ')}.")
    for method, tasks in kept.items():
        if lacking := [task for task in every_task if task not in tasks]:
            warn(f"left out of the comparison across tasks, as {method} has no run there: {few(lacking)}.")
    return {method: {task: tasks[task] for task in shared} for method, tasks in kept.items()} if shared else {}


def warn_about_pooling(methods: Methods) -> None:
    of_the_task = {"env", "env_kwargs", "dataset", "expert", "hash"}
    for method, tasks in methods.items():
        if names := [name for name in differing(list(tasks.values())) if name not in of_the_task]:
            warn(f"{method} counts as one method, although these differ between its tasks: {few(names)}.")
        if single := [task for task, runs in tasks.items() if len(runs) == 1]:
            warn(f"{method} has no intervals across tasks, as it has one seed on {few(single)}.")


def compare(methods: Methods, score: str, references: dict[str, Scale]) -> Comparison | None:
    if not (methods := in_common(methods)):
        return None
    warn_about_pooling(methods)

    scales = {task: scale_of(runs[0], score, references) for task, runs in next(iter(methods.values())).items()}
    scaled = [task for task, scale in scales.items() if scale]
    if unscaled := [task for task in scales if task not in scaled]:
        warn(f"left out of the normalised scores, for lack of reference scores: {few(unscaled)}. See --reference.")

    def scores(method: str, task: str) -> np.ndarray:
        low, high = scales[task] or (0, 1)  # the probability of improvement needs no scale
        return (np.array([run.score for run in methods[method][task]]) - low) / (high - low)

    normalised = {method: [scores(method, task) for task in scaled] for method in methods if scaled}
    ranked = sorted(normalised, key=lambda method: -estimates.pooled_iqm(normalised[method]))
    aggregates = {name: estimates.stratified(estimates.aggregates, normalised[name], RESAMPLES) for name in ranked}

    thresholds = thresholds_for([task for tasks in normalised.values() for task in tasks])
    profile = partial(estimates.profile, thresholds=thresholds)
    profiles = {name: estimates.stratified(profile, normalised[name], PROFILE_RESAMPLES) for name in ranked}

    pairs = list(itertools.combinations(ranked or methods, 2))
    if len(methods) > MOST_PAIRED:
        pairs = pairs[: len(methods) - 1]
    improvements = {}
    for pair in pairs:
        both = [scores(method, task) for method in pair for task in scales]
        improvements[pair] = estimates.stratified(estimates.improvement, both, RESAMPLES)

    runs = {method: sum(map(len, tasks)) for method, tasks in normalised.items()}
    return Comparison(list(methods), list(scales), scaled, runs, aggregates, thresholds, profiles, improvements)


def thresholds_for(tasks: list[np.ndarray]) -> np.ndarray:
    """They cover 0 to 1, and all but the outlying twentieth of the scores on either side."""
    low, high = np.quantile(np.concatenate(tasks), [0.05, 0.95]) if tasks else (0, 1)
    return np.linspace(min(0, low), max(1, high), THRESHOLDS)


def aggregate_table(comparison: Comparison, digits: int) -> tables.Rows:
    rows = [["statistic", "method", "tasks", "runs", "normalised score", "95% low", "95% high"]]
    for index, statistic in enumerate(estimates.AGGREGATES):
        for method, values in comparison.aggregates.items():
            counts = [str(len(comparison.scaled)), str(comparison.runs[method])]
            rows.append([statistic, method, *counts, *tables.numbers(values[index], digits)])
    return rows


def improvement_table(comparison: Comparison, digits: int) -> tables.Rows:
    rows = [["X", "Y", "tasks", "P(X > Y)", "95% low", "95% high"]]
    for pair, values in comparison.improvements.items():
        rows.append([*pair, str(len(comparison.tasks)), *tables.numbers(values, digits)])
    return rows


def profile_table(comparison: Comparison, digits: int) -> tables.Rows:
    rows = [["method", "normalised score", "fraction of runs above", "95% low", "95% high"]]
    for method, profile in comparison.profiles.items():
        rows += [[method, *tables.numbers(row, digits)] for row in np.column_stack([comparison.thresholds, profile])]
    return rows
