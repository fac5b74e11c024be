"""Compare controllers on Flocking, and write benchmarks/results/flocking-PART.csv.

    python benchmarks/experiments/flocking.py order    # also draws docs/images/flocking-order.png
    python benchmarks/experiments/flocking.py links    # costs as links fail
    python benchmarks/experiments/flocking.py size     # 100 robots against 1,000, on an idle machine

The policies are the `flocking` tasks of benchmarks/run.py. Any that is missing is trained first.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import numpy as np
import tyro
from matplotlib.figure import Figure

import common
import ctdagger
import dagger
from benchmarks.shared import IMAGES, RESULTS, RUNS, Row, write_table
from folio_envs.experts import from_info

SEEDS = (1, 2, 3)


class Controller(NamedTuple):
    player: common.Player
    env: common.Recorder

    def score(self, episodes: int) -> Row:
        envs = common.Envs(self.env, self.env.args, role="evaluation")
        scores = common.score(self.player, envs, episodes)
        return {"cost": round(-scores["return_mean"], 1), "min_distance": round(scores["min_distance"], 3)}


def trained(script: ModuleType, seed: int, taps: int = 3, **env_kwargs: Any) -> tuple[Any, common.Recorder]:
    """An agent trained on the default task, and an environment changed by `env_kwargs`."""
    task = "flocking" if taps == 3 else f"flocking-{taps}-tap"
    folder = RUNS / script.__name__ / task / f"seed-{seed}"
    script.train(script.Args(seed=seed, taps=taps, run_dir=folder, device="cpu"))

    args = common.resolve(script.Args(evaluate=folder / "last.pt", env_kwargs=json.dumps(env_kwargs)))
    env = common.make_env(args)
    agent = script.DAgger(env.observation_space, env.action_space, args)
    common.load_weights(agent, folder / "last.pt")
    return agent, env


def scripted(key: str, **env_kwargs: Any) -> Controller:
    """It takes the action in info[key]."""
    env = common.make_env(dagger.Args(env_kwargs=json.dumps(env_kwargs)))
    return Controller(from_info(key), env)


def learned(seed: int, taps: int = 3, **env_kwargs: Any) -> Controller:
    agent, env = trained(dagger, seed, taps, **env_kwargs)
    return Controller(dagger.make_player(agent), env)


def order() -> Iterator[Row]:
    """20 episodes of each controller."""
    yield {"controller": "expert", "seed": 1} | scripted("expert_action").score(20)
    for name, taps in [("3 taps", 3), ("1 tap", 1)]:
        for seed in SEEDS:
            yield {"controller": name, "seed": seed} | learned(seed, taps).score(20)
    yield {"controller": "local", "seed": 1} | scripted("local_action").score(20)


def draw_order(rows: list[Row]) -> None:
    figure = Figure(figsize=(6, 2.6), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(row["controller"] for row in rows):
        costs = [row["cost"] for row in rows if row["controller"] == name]
        axes.barh(name, np.median(costs), color="C0" if "tap" in name else "silver")
        axes.plot(costs, [name] * len(costs), "k|")
        axes.text(1.06 * max(costs), axes.convert_yunits(name), f"{np.median(costs):.0f}", va="center")

    axes.set(xscale="log", xlim=(30, 1600), xlabel="episode cost (bar: median; ticks: training seeds)")
    axes.invert_yaxis()
    figure.savefig(IMAGES / "flocking-order.png", dpi=110)


def links() -> Iterator[Row]:
    """10 episodes at each chance of failure. No policy saw a failure in training."""
    for chance in (0, 0.25, 0.5, 0.75, 0.9):
        for seed in SEEDS:
            convex, env = trained(ctdagger, seed, link_failure=chance)
            controllers = {
                "gnn": learned(seed, link_failure=chance),
                "frozen": Controller(ctdagger.make_player(convex), env),
                "online": Controller(ctdagger.make_online_player(convex), env),
            }
            for name, controller in controllers.items():
                yield {"link_failure": chance, "policy": name, "seed": seed} | controller.score(10)


def size() -> Iterator[Row]:
    """3 episodes at each size. A step's time covers the environment, the aggregation and the policy."""
    for robots in (100, 1000):
        controllers = [("expert", 1, scripted("expert_action", n_agents=robots))]
        controllers += [("gnn", seed, learned(seed, n_agents=robots)) for seed in SEEDS]
        for name, seed, controller in controllers:
            began = time.perf_counter()
            scores = controller.score(3)
            ms_per_step = 1e3 * (time.perf_counter() - began) / controller.env.total_steps
            yield {"robots": robots, "policy": name, "seed": seed, **scores, "ms_per_step": round(ms_per_step, 2)}


def main(part: Literal["order", "links", "size"], /) -> None:
    measure = {"order": order, "links": links, "size": size}[part]
    rows = list(measure())
    write_table(rows, RESULTS / f"flocking-{part}.csv")
    if part == "order":
        draw_order(rows)


if __name__ == "__main__":
    tyro.cli(main)
