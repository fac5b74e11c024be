"""Set the world models side by side, with their defaults, on Pendulum and on DeepMind Control's cartpole swing-up.

    python benchmarks/experiments/world_models.py    # train all, then draw: about 40 minutes
    python benchmarks/experiments/world_models.py --scripts tdmpc2 --tasks pendulum --seeds 5 6
    python benchmarks/experiments/world_models.py --scripts    # only draw

The curves are kept in benchmarks/results/world-models.csv, and drawn as docs/images/world-models.png.
"""

import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import common
from benchmarks.shared import IMAGES, RESULTS, Row, read_table, replace_rows
from benchmarks.timed_scores import timed_scores


class Task(NamedTuple):
    flags: str
    every: int  # steps between the points of a curve


SCRIPTS = {  # and the flags that are not their defaults
    "planet": "--correlation 0 --gamma 0.95",
    "dreamer": "",
    "dreamer_v3": "",
    "dreamer_v3_nature": "--entropy-bonus 3e-4",  # the authors'
    "tdmpc2": "--prefill 1000",  # its default would spend 40% of the Pendulum run on random actions
}
CARTPOLE = "--env folio_envs:dmc/cartpole-swingup-v0 --action-repeat 4"
TASKS = {
    "pendulum": Task("--total-timesteps 6000 --eval-episodes 5", every=1000),
    "cartpole-swingup": Task(f"{CARTPOLE} --total-timesteps 30000 --eval-episodes 3", every=5000),
}
CURVES = RESULTS / "world-models.csv"


def learning_curve(script: str, task: str, seed: int) -> list[Row]:
    """A row for each point."""
    flags = f"{TASKS[task].flags} {SCRIPTS[script]} --seed {seed}"
    rows = []
    for result in timed_scores(script, flags, TASKS[task].every):
        point = {"step": result["steps"], "return": round(result["return_mean"], 1)}
        rows.append({"script": script, "task": task, "seed": seed, **point})
    return rows


def draw_panel(axes: Axes, rows: list[Row]) -> None:
    for index, script in enumerate(SCRIPTS):
        own = [row for row in rows if row["script"] == script]
        seeds = sorted({row["seed"] for row in own})
        for seed in seeds:
            curve = [row for row in own if row["seed"] == seed]
            returns = [float(row["return"]) for row in curve]
            label = f"{script}.py" if seed == seeds[0] else None
            axes.plot([int(row["step"]) for row in curve], returns, f"C{index}.-", label=label)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)


def draw(rows: list[Row]) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for task, axes in zip(TASKS, figure.subplots(1, len(TASKS)), strict=True):
        draw_panel(axes, [row for row in rows if row["task"] == task])
        axes.set(title=task, xlabel="environment steps", ylabel="return")

    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(IMAGES / "world-models.png", dpi=110)


def main(
    scripts: tuple[str, ...] = tuple(SCRIPTS), tasks: tuple[str, ...] = tuple(TASKS), seeds: tuple[int, ...] = (4,)
) -> None:
    common.require(set(scripts) <= SCRIPTS.keys(), f"Choose scripts from: {' '.join(SCRIPTS)}")
    common.require(set(tasks) <= TASKS.keys(), f"Choose tasks from: {' '.join(TASKS)}")
    for task, script, seed in product(tasks, scripts, seeds):
        replace_rows(learning_curve(script, task, seed), CURVES, by=("script", "task", "seed"))
    draw(read_table(CURVES))


if __name__ == "__main__":
    tyro.cli(main)
