"""Draw DreamerV3's finished DeepMind Control benchmarks over the published curves, as docs/images/dmc.png.

    python benchmarks/figures/dmc_curves.py PUBLISHED.csv --sampled

The file has the columns task, method, env_steps, mean and std, and its rows of method dreamer_v3_proprio are drawn.
They come from scores/dmc_proprio-dreamerv3.json.gz in https://github.com/danijar/dreamerv3 (MIT, Danijar Hafner).
--sampled takes the runs of the tasks that end in -sampled, which are scored as the published curves are.
Our curves are kept in benchmarks/results/dmc-curves.csv.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.shared import IMAGES, RESULTS, RUNS, Row, read_table, write_table
from common.logger import read_rows

TASKS = ("cartpole-balance", "cartpole-swingup", "walker-walk")


def draw_published(axes: Axes, rows: list[Row], task: str) -> None:
    points = []
    for row in rows:
        if row["method"] == "dreamer_v3_proprio" and row["task"] == task and float(row["env_steps"]) <= 100_000:
            points.append([float(row[column]) for column in ("env_steps", "mean", "std")])
    steps, mean, std = np.array(points).T
    axes.plot(steps / 1000, mean, "k--", label="Hafner et al.: small model, ratio 512")
    axes.fill_between(steps / 1000, mean - std, mean + std, color="k", alpha=0.12, linewidth=0)


def draw_ours(axes: Axes, runs: Path, task: str) -> list[Row]:
    """Returns the points that it drew."""
    folders = sorted(path.parent for path in runs.glob(f"{task}/seed-*/result.json"))
    if not folders:
        sys.exit(f"{runs / task} has no finished run. Make one: python benchmarks/run.py dreamer_v3 {task}")

    rows = []
    for folder in folders:
        args = json.loads((folder / "args.json").read_text(encoding="utf-8"))
        ratio = args["batch_size"] * args["batch_length"] * args["action_repeat"] / args["update_every"]
        label = f"dreamer_v3.py: default model, ratio {ratio:g}" if folder == folders[0] else None

        logged = read_rows(folder / "metrics.csv")
        curve = {step: round(value, 1) for step, _, tag, value in logged if tag == "eval/return"}
        axes.plot([step / 1000 for step in curve], list(curve.values()), "C0.-", label=label)
        rows += [{"task": task, "seed": args["seed"], "step": step, "return": curve[step]} for step in curve]
    return rows


def main(published: Path, /, runs: Path = RUNS / "dreamer_v3", sampled: bool = False) -> None:
    theirs = read_table(published)
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    rows = []
    for task, axes in zip(TASKS, figure.subplots(1, len(TASKS), sharey=True), strict=True):
        draw_published(axes, theirs, task)
        rows += draw_ours(axes, runs, f"{task}-sampled" if sampled else task)
        axes.set(title=task, xlabel="thousand steps", ylim=(0, 1020))
        axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)

    figure.axes[0].set_ylabel("return")
    figure.savefig(IMAGES / "dmc.png", dpi=110)
    write_table(rows, RESULTS / "dmc-curves.csv")


if __name__ == "__main__":
    tyro.cli(main)
