"""How well flights followed their instructions, the baselines to set beside them, and a run's record of both."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .._common import common, say
from .checkpoints import read_pvn
from .data import Agent, Args, Data
from .flight import Flight
from .scene import Task


def summarise(flights: Sequence[Flight]) -> dict[str, float]:
    scores = [flight.scores() for flight in flights]
    success, distance, emd = ([score[key] for score in scores] for key in ("is_success", "stop_distance", "emd"))
    return {"success_rate": mean(success), "stop_distance": mean(distance), "emd": mean(emd)}


def mean(values: Sequence[Any]) -> float:
    return float(np.mean(values))


def flight_scores(data: Data, flights: Sequence[Flight]) -> dict[str, float]:
    """With the success of each kind of clause, and of the episodes whose goal starts out of view."""
    scores, groups = summarise(flights), dict[str, list[float]]()
    for flight in flights:
        hidden = not data.world.camera.sees(flight.task.start, *flight.task.path[-1])
        for name in filter(None, (flight.task.kind, "goal_hidden" if hidden else None)):
            groups.setdefault(f"success_{name}", []).append(flight.scores()["is_success"])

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
    average = np.reshape([action for actions in moves for action in actions], (-1, 3))

    def blindly(task: Task, actions: Sequence[Any]) -> Flight:
        flight = data.world.begin(task)
        for action in [*actions, (0, 0, 1)]:
            flight.step(action)
        return flight

    plan = [average.mean(0)] * round(len(average) / len(moves)) if len(average) else []
    flights = {
        "stop": [blindly(task, []) for task in tasks],
        "average": [blindly(task, plan) for task in tasks],
        "oracle": [data.world.begin(task).follow_oracle() for task in tasks],
    }
    return {f"baseline_{name}_{key}": value for name in flights for key, value in summarise(flights[name]).items()}


def flying_scores(agent: Agent, data: Data, tasks: Sequence[Task], style: str) -> dict[str, float]:
    """An agent with two domains is also scored in the first."""
    if not agent.controller.trained:
        say("Stage 2 has not been trained, so nothing is flown.")
        return {}
    scores = flight_scores(data, agent.fly(data, tasks, style))
    if agent.real_image.trained:
        scores["sim_success_rate"] = summarise(agent.fly(data, tasks, "sim"))["success_rate"]
    return scores


class Best:
    """Logs scores on the dev split, and keeps best.pt by them, so that the test split chooses nothing."""

    def __init__(self, run: common.Run) -> None:
        self.run, self.merit = run, -math.inf

    def consider(self, scores: dict[str, float], merit: float) -> None:
        self.run.log({f"dev/{name}": value for name, value in scores.items()})
        say(f"Step {self.run.step}: dev " + ", ".join(f"{name} {value:.3f}" for name, value in scores.items()))
        if merit > self.merit:
            self.merit = merit
            self.run.keep("best.pt")

    def consider_flying(self, agent: Agent, data: Data) -> None:
        flights = agent.fly(data, data.held_out("dev", agent.args.dev_episodes), data.style_for(agent))
        scores = summarise(flights)
        self.consider(scores, scores["success_rate"])

    def state_dict(self) -> dict[str, float]:
        return {"merit": self.merit}

    def load_state_dict(self, saved: dict[str, float]) -> None:
        self.merit = saved["merit"]


class Before(nn.Module):
    """A later phase's scores at its starting point. As a network, they are in every checkpoint."""

    names = "success_rate", "success_goal_hidden", "emd"

    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Buffer(torch.full((3,), -1, dtype=torch.float64))

    def measure(self, agent: Agent, data: Data) -> None:
        tasks = data.held_out(data.world.split, agent.args.eval_episodes)
        scores = flight_scores(data, agent.fly(data, tasks, data.style_for(agent)))
        self.values.copy_(torch.tensor([scores.get(name, -1) for name in self.names], dtype=torch.float64))

    def scores(self, args: Args) -> dict[str, float]:
        """None if --evaluate asks for other episodes than they were measured on."""
        stored = read_pvn(Path(args.evaluate))["args"] if args.evaluate else vars(args)
        if any(stored[name] != vars(args)[name] for name in ("env", "env_kwargs", "dataset", "ablate", "eval_episodes")):
            return {}
        return {f"{name}_before": x for name, x in zip(self.names, self.values.tolist(), strict=True) if x >= 0}
