"""Measure PlaNet's options on finished benchmark runs, and write benchmarks/results/planet-PART.csv.

python benchmarks/experiments/planet_options.py speed         # after the pendulum task, on an idle machine
python benchmarks/experiments/planet_options.py collisions    # after navigation
"""

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
import tyro
from torch import nn

import common
import planet
from benchmarks.shared import RESULTS, RUNS, Row, write_table


def finished_runs(task: str) -> list[Path]:
    folders = sorted(path.parent for path in RUNS.glob(f"planet/{task}/seed-*/result.json"))
    common.require(folders, f"The task {task} has no finished run. Make one: python benchmarks/run.py planet {task}")
    return folders


def load(folder: Path, **overrides: Any) -> planet.PlaNet:
    args = common.resolve(planet.Args(evaluate=folder / "last.pt", **overrides))
    with common.make_env(args) as env:
        agent = planet.PlaNet(env.observation_space, env.action_space, args)
    common.load_weights(agent, folder / "last.pt")
    return agent


def exported(policy: planet.Policy, obs: torch.Tensor) -> nn.Module:
    with TemporaryDirectory() as scratch:
        common.export_policy(policy, obs, policy.facts, Path(scratch))
        return torch.export.load(Path(scratch, "policy.pt2")).module()


def ms_per_decision(policy: nn.Module, obs: torch.Tensor, state: torch.Tensor) -> float:
    """The median of 200."""
    seconds = []
    for _ in range(200):
        began = time.perf_counter()
        _, state = policy(obs, state)
        seconds.append(time.perf_counter() - began)
    return round(1e3 * statistics.median(seconds), 1)


def speed() -> Iterator[Row]:
    """On Pendulum, with the first seed's model."""
    folder = finished_runs("pendulum")[0]
    upright = torch.tensor([1.0, 0.0, 0.0])
    for horizon in (6, 16):
        policy = planet.Policy(load(folder, horizon=horizon))
        for name, program in [("script", policy), ("exported", exported(policy, upright))]:
            milliseconds = ms_per_decision(program, upright, torch.zeros(policy.state_size))
            yield {"policy": name, "horizon": horizon, "ms_per_decision": milliseconds}


def collisions() -> Iterator[Row]:
    """The same trained models, planning with and without the collision weight."""
    for folder in finished_runs("navigation"):
        for weight in (planet.Args.collision_weight, 0.0):
            agent = load(folder, collision_weight=weight)
            scores = common.evaluate(planet.make_player(agent), agent.args)
            rounded = {name: round(value, 3) for name, value in scores.items()}
            yield {"seed": agent.args.seed, "collision_weight": weight, **rounded}


@torch.no_grad()
def main(part: Literal["speed", "collisions"], /) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = list(speed() if part == "speed" else collisions())
    write_table(rows, RESULTS / f"planet-{part}.csv")
    print(*rows, sep="\n")


if __name__ == "__main__":
    tyro.cli(main)
