"""Set the world models side by side, with their defaults, on Pendulum and on DeepMind Control's cartpole swing-up.

    python benchmarks/experiments/world_models.py                                    # train all, then draw: about 40 minutes
    python benchmarks/experiments/world_models.py --scripts tdmpc2 --tasks pendulum --seeds 5 6
    python benchmarks/experiments/world_models.py --scripts                          # only draw

The curves are kept in benchmarks/results/world-models.csv, and drawn as docs/images/world-models.png.
"""

import importlib
import time
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tyro
from curves import read, replace_rows
from matplotlib.figure import Figure
from run import RESULTS, ROOT

import common

SCRIPTS = ("planet", "dreamer", "dreamer_v3", "dreamer_v3_nature", "tdmpc2")
TASKS: dict[str, dict[str, Any]] = {
    "pendulum": {"total_timesteps": 6000, "eval_every": 1000, "eval_episodes": 5},
    "cartpole-swingup": {
        "env": "folio_envs:dmc/cartpole-swingup-v0", "action_repeat": 4,
        "total_timesteps": 30_000, "eval_every": 5000, "eval_episodes": 3,
    },
}  # fmt: skip
CHANGES: dict[str, dict[str, Any]] = {
    "planet": {"correlation": 0.0, "gamma": 0.95},
    "tdmpc2": {"prefill": 1000},  # its default would spend 40% of the Pendulum run on random actions
    "dreamer_v3_nature": {"entropy_bonus": 3e-4},  # the authors'
}
CURVES = RESULTS / "world-models.csv"


def train(name: str, task: str, seed: int) -> list[dict[str, Any]]:
    """A row for each evaluation, with the CPU seconds of training before it."""
    script, folder = importlib.import_module(name), Path("runs/benchmarks/world_models", task, name, f"seed-{seed}")
    flags = TASKS[task] | CHANGES.get(name, {})
    args = script.Args(**flags, seed=seed, run_dir=folder, overwrite=True, device="cpu")
    rows: list[dict[str, Any]] = []
    evaluate, began = common.evaluate, time.process_time()

    def off_the_clock(*arguments: Any, **options: Any) -> dict[str, float]:
        nonlocal began
        seconds = time.process_time() - began
        scores = evaluate(*arguments, **options)
        began = time.process_time() - seconds
        point = {"step": (len(rows) + 1) * args.eval_every, "cpu_seconds": round(seconds, 1)}
        rows.append({"script": name, "task": task, "seed": seed, **point, "return": round(scores["return_mean"], 1)})
        return scores

    with patch.object(common, "evaluate", off_the_clock):
        script.train(args)
    return rows


def draw(rows: list[dict[str, str]]) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    for task, pair in zip(TASKS, figure.subplots(2, 2, sharey="row"), strict=True):
        for axes, x, label in zip(pair, ("step", "cpu_seconds"), ("environment steps", "CPU seconds"), strict=True):
            for colour, name in enumerate(SCRIPTS):
                own = [row for row in rows if (row["script"], row["task"]) == (name, task)]
                for index, seed in enumerate(sorted({row["seed"] for row in own})):
                    curve = [(float(row[x]), float(row["return"])) for row in own if row["seed"] == seed]
                    axes.plot(*zip(*curve, strict=True), f"C{colour}.-", label=None if index else f"{name}.py")
            axes.set(title=task, xlabel=label, xlim=(0, None))
            axes.grid(alpha=0.3)
        pair[0].set_ylabel("return")

    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(ROOT / "docs" / "images" / "world-models.png", dpi=110)


def main(
    scripts: tuple[str, ...] = SCRIPTS, tasks: tuple[str, ...] = tuple(TASKS), seeds: tuple[int, ...] = (4,)
) -> None:
    for task, name, seed in product(tasks, scripts, seeds):
        replace_rows(train(name, task, seed), CURVES)
    draw(read(CURVES))


if __name__ == "__main__":
    tyro.cli(main)
