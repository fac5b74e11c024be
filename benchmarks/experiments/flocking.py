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
from typing import Any, Literal

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import numpy as np
import tyro
from matplotlib.figure import Figure
from run import RESULTS, write_rows

import common
import ctdagger
import dagger
from folio_envs.experts import from_info

SEEDS = (1, 2, 3)
Rows = Iterator[dict[str, Any]]


def trained(script: Any, seed: int, taps: int = 3, **env_kwargs: Any) -> tuple[Any, common.Recorder]:
    """An agent trained on the default task, and an environment changed by `env_kwargs`."""
    folder = Path(
        "runs/benchmarks", script.__name__, "flocking" if taps == 3 else f"flocking-{taps}-tap", f"seed-{seed}"
    )
    args = script.Args(seed=seed, taps=taps, run_dir=folder, device="cpu")
    script.train(args)

    args.env_kwargs = json.dumps(env_kwargs)
    env = script.make_env(args)
    agent = script.DAgger(env, args)
    common.load_weights(agent, folder / "last.pt")
    return agent, env


def summary(player: common.Player, env: common.Recorder, episodes: int) -> dict[str, float]:
    scores = common.score(player, common.Envs(env, env.args), episodes)
    return {"cost": round(-scores["return_mean"], 1), "min_distance": round(scores["min_distance"], 3)}


def controller(name: str, **env_kwargs: Any) -> tuple[common.Player, common.Recorder]:
    return from_info(name), dagger.make_env(dagger.Args(env_kwargs=json.dumps(env_kwargs)))


def learned(seed: int, taps: int = 3, **env_kwargs: Any) -> tuple[common.Player, common.Recorder]:
    agent, env = trained(dagger, seed, taps, **env_kwargs)
    return dagger.make_player(agent), env


def order() -> Rows:
    """20 episodes of each controller, and a figure of their costs."""
    players = {"expert": [controller("expert_action")]}
    for name, taps in [("3 taps", 3), ("1 tap", 1)]:
        players[name] = [learned(seed, taps) for seed in SEEDS]
    players["local"] = [controller("local_action")]

    figure = Figure(figsize=(6, 2.6), layout="constrained")
    axes = figure.subplots()
    for name, group in players.items():
        rows = [summary(*player, 20) for player in group]
        yield from ({"controller": name, "seed": seed} | row for seed, row in zip(SEEDS, rows, strict=False))
        costs = [row["cost"] for row in rows]
        axes.barh(name, np.median(costs), color="C0" if "tap" in name else "silver")
        axes.plot(costs, [name] * len(costs), "k|")
        axes.text(1.06 * max(costs), axes.convert_yunits(name), f"{np.median(costs):.0f}", va="center")

    axes.set(xscale="log", xlim=(30, 1600), xlabel="episode cost (bar: median; ticks: training seeds)")
    axes.invert_yaxis()
    figure.savefig(ROOT / "docs/images/flocking-order.png", dpi=110)


def links() -> Rows:
    """10 episodes at each chance of failure. No policy saw a failure in training."""
    for chance in (0, 0.25, 0.5, 0.75, 0.9):
        for seed in SEEDS:
            convex, env = trained(ctdagger, seed, link_failure=chance)
            players = {
                "gnn": learned(seed, link_failure=chance),
                "frozen": (ctdagger.make_player(convex), env),
                "online": (ctdagger.make_online_player(convex), env),
            }
            for name, player in players.items():
                yield {"link_failure": chance, "policy": name, "seed": seed} | summary(*player, 10)


def size() -> Rows:
    """3 episodes at each size. A step's time covers the environment, the aggregation and the policy."""
    for robots in (100, 1000):
        players = [("expert", 1, controller("expert_action", n_agents=robots))]
        players += [("gnn", seed, learned(seed, n_agents=robots)) for seed in SEEDS]
        for name, seed, (player, env) in players:
            began = time.perf_counter()
            row = {"robots": robots, "policy": name, "seed": seed} | summary(player, env, 3)
            yield row | {"ms_per_step": round(1e3 * (time.perf_counter() - began) / env.total_steps, 2)}


def main(part: Literal["order", "links", "size"], /) -> None:
    write_rows(list({"order": order, "links": links, "size": size}[part]()), RESULTS / f"flocking-{part}.csv")


if __name__ == "__main__":
    tyro.cli(main)
