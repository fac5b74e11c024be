"""Measure PlaNet's options on finished benchmark runs, and write benchmarks/results/planet-PART.csv.

python benchmarks/experiments/planet_options.py speed         # after the pendulum task, on an idle machine
python benchmarks/experiments/planet_options.py collisions    # after navigation
"""

import csv
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch
import tyro

import common
import planet

RUNS = Path("runs/benchmarks/planet")


def load(folder: Path, **overrides: Any) -> planet.PlaNet:
    args = replace(common.resolve(planet.Args(evaluate=folder / "last.pt")), **overrides)
    with planet.make_env(args) as env:
        agent = planet.PlaNet(env, args)
    common.load_weights(agent, folder / "last.pt")
    return agent


def speed() -> Iterator[dict[str, Any]]:
    """The median of 200 decisions on Pendulum."""
    folder = RUNS / "pendulum/seed-1"
    for horizon in (6, 16):
        agent = load(folder, horizon=horizon)
        planet.export(agent, agent.args, folder, step=agent.args.total_timesteps)
        script, exported = planet.Policy(agent), torch.export.load(folder / "policy.pt2").module()

        for name, policy in [("script", script), ("exported", exported)]:
            state, seconds = torch.zeros(sum(script.sizes)), []
            for _ in range(200):
                began = time.perf_counter()
                _, state = policy(torch.tensor([1.0, 0.0, 0.0]), state)
                seconds.append(time.perf_counter() - began)
            yield {"policy": name, "horizon": horizon, "ms_per_decision": round(1e3 * sorted(seconds)[100], 1)}


def collisions() -> Iterator[dict[str, Any]]:
    """The same trained models, planning with and without the collision weight."""
    for folder in sorted(RUNS.glob("navigation/seed-*")):
        for weight in (planet.Args.collision_weight, 0.0):
            agent = load(folder, collision_weight=weight)
            scores = {key: round(value, 3) for key, value in planet.evaluate(agent, agent.args).items()}
            yield {"seed": agent.args.seed, "collision_weight": weight, **scores}


@torch.no_grad()
def main(part: Literal["speed", "collisions"], /) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = list({"speed": speed, "collisions": collisions}[part]())
    common.require(rows, f"No finished runs in {RUNS}. Run benchmarks/run.py first.")

    path = ROOT / "benchmarks" / "results" / f"planet-{part}.csv"
    with common.write_atomically(path) as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(path.read_text(), end="")


if __name__ == "__main__":
    tyro.cli(main)
