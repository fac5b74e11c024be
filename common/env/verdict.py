"""How a run went: its score beside a baseline, and what its curve suggests doing next."""

import math
import os
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..errors import say
from ..flags import RunArgs, script_of
from ..logger import read_metrics
from ..run import Run
from .actions import make_actions
from .envs import Batch
from .evaluation import Make, Player, evaluate, noise
from .opening import make_env
from .recorder import Recorder

Curve = list[tuple[int, float]]  # steps and returns
FIRST_EPISODES = 5
NOTABLE = 0.1  # of the gain from the baseline to the best evaluation; a smaller change is no news


def random_return(args: RunArgs, make: Make = make_env, low: Sequence[float] = (), high: Sequence[float] = ()) -> float:
    """Of uniformly random actions on the final evaluation's episodes, within the policy's bounds if they are given."""

    def act(envs: Batch, state: Tensor) -> tuple[Tensor, Tensor]:
        actions = make_actions(envs[0].action_space, low, high)
        return actions.to_env(2 * noise(torch.rand, torch.empty(len(envs), actions.size)) - 1), state

    return evaluate(Player(act, torch.zeros(0)), replace(args, render=False), make)["return_mean"]


def trend(curve: Curve, baseline: float, error: float) -> str:
    """One of rising, fallen and level. `error` is the standard error of one evaluation."""
    if len(curve) < 3:
        return "level"
    last_step, last = curve[-1]
    best = max(value for _, value in curve)
    margin = max(NOTABLE * abs(best - baseline), 2 * error)
    if best - last > margin:
        return "fallen"
    earlier = [value for step, value in curve if step <= 0.75 * last_step]
    return "rising" if earlier and last - max(earlier) > margin else "level"


def give_verdict(run: Run, env: Recorder, make: Make, facts: dict[str, Any], data_return: float | None) -> None:
    """Random actions are sent only to an environment that is known to be a simulator, as they could harm a robot."""
    rows = read_metrics(run.logger.path, run.logger.rows)
    curve = [(step, value) for step, _, tag, value in rows if tag == "eval/return"]
    episodes = [value for _, _, tag, value in rows if tag == "charts/episodic_return"]
    if data_return is not None:
        baseline, source = data_return, "in the data"
    elif env.independent:
        bounds = facts.get("action_low", ()), facts.get("action_high", ())
        baseline, source = random_return(run.args, make, *bounds), "for random actions"
    elif episodes:
        baseline, source = statistics.fmean(episodes[:FIRST_EPISODES]), "at the start of training"
    else:
        return
    say(f"The return is {run.result['return_mean']:.4g}, against {baseline:.4g} {source}.")

    script = ["python", os.path.relpath(script_of(run.args))]
    error = run.result["return_std"] / math.sqrt(run.args.eval_episodes)
    direction = trend(curve, min(baseline, curve[0][1]), error)
    if direction == "fallen":
        step, best = max(curve, key=lambda point: point[1])
        command = shlex.join([*script, "--evaluate", str(run.dir / "best.pt")])
        say(f"It has fallen from {best:.4g} at step {step}. To score that policy: {command}")
    elif direction == "rising" and episodes:  # a run that only fits data has a schedule, and no more to collect
        budget = 2 * (run.step - run.head_start)
        command = shlex.join([*script, "--run-dir", str(run.dir), "--total-timesteps", str(budget)])
        say(f"It was still rising. To go on: {command}")
