"""How well flights followed their instructions, and the baselines to set beside them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .data import Data
from .flight import Flight
from .scene import Task


def summarise(flights: Sequence[Flight]) -> dict[str, float]:
    scores = [flight.scores() for flight in flights]
    return {
        "success_rate": mean([score["is_success"] for score in scores]),
        "stop_distance": mean([score["stop_distance"] for score in scores]),
        "emd": mean([score["emd"] for score in scores]),
    }


def mean(values: Sequence[Any]) -> float:
    return float(np.mean(values))


def flight_scores(data: Data, flights: Sequence[Flight]) -> dict[str, float]:
    """With the success of each kind of clause, and of the episodes whose goal starts out of view."""
    scores = summarise(flights)
    groups: dict[str, list[float]] = {}
    for flight in flights:
        task = flight.task
        success = flight.scores()["is_success"]
        if task.kind:
            groups.setdefault(f"success_{task.kind}", []).append(success)
        if not data.world.camera.sees(task.start, *task.path[-1]):
            groups.setdefault("success_goal_hidden", []).append(success)

    rate = scores["success_rate"]
    return {
        "return_mean": rate,
        "return_std": math.sqrt(rate * (1 - rate)),
        **scores,
        "stop_distance_median": float(np.median([flight.scores()["stop_distance"] for flight in flights])),
        "timeout_rate": mean([not flight.stopped for flight in flights]),
        **{name: mean(groups[name]) for name in sorted(groups)},
    }


def baselines(data: Data, tasks: Sequence[Task]) -> dict[str, float]:
    """Stop at once; fly the oracle's mean action on the training set for its mean time; or be the oracle."""
    examples = data.training[:: math.ceil(len(data.training) / 200)].tolist()
    moves = [data.world.demonstrate(task, "sim").actions[:-1] for task in data.tasks(examples)]
    actions = np.reshape([action for one_flight in moves for action in one_flight], (-1, 3))

    def blindly(task: Task, plan: Sequence[Any]) -> Flight:
        flight = data.world.begin(task)
        for action in [*plan, (0, 0, 1)]:
            flight.step(action)
        return flight

    plan = []
    if len(actions):
        mean_duration = round(len(actions) / len(moves))
        plan = [actions.mean(0)] * mean_duration
    flights = {
        "stop": [blindly(task, []) for task in tasks],
        "average": [blindly(task, plan) for task in tasks],
        "oracle": [data.world.begin(task).follow_oracle() for task in tasks],
    }
    return {f"baseline_{name}_{key}": value for name in flights for key, value in summarise(flights[name]).items()}
