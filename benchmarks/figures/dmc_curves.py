"""Draw DreamerV3's finished DeepMind Control benchmarks over the published curves, as docs/images/dmc.png.

    python benchmarks/figures/dmc_curves.py PUBLISHED.csv --sampled

The file has the columns task, method, env_steps, mean and std, and its rows of method dreamer_v3_proprio are drawn.
They come from scores/dmc_proprio-dreamerv3.json.gz in https://github.com/danijar/dreamerv3 (MIT, Danijar Hafner).
--sampled takes the runs of the tasks that end in -sampled, which are scored as the published curves are.
Our curves are kept in benchmarks/results/dmc-curves.csv.
"""

import csv
import json
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from run import RESULTS, ROOT, write_rows

TASKS = ("cartpole-balance", "cartpole-swingup", "walker-walk")


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def main(published: Path, /, runs: Path = Path("runs/benchmarks/dreamer_v3"), sampled: bool = False) -> None:
    theirs = [row for row in read(published) if row["method"] == "dreamer_v3_proprio"]
    figure, rows = Figure(figsize=(10, 3.6), layout="constrained"), []
    for task, axes in zip(TASKS, figure.subplots(1, len(TASKS), sharey=True), strict=True):
        points = [[float(row[key]) for key in ("env_steps", "mean", "std")] for row in theirs if row["task"] == task]
        steps, mean, std = np.array([point for point in points if point[0] <= 100_000]).T
        axes.plot(steps / 1000, mean, "k--", label="Hafner et al.: small model, ratio 512")
        axes.fill_between(steps / 1000, mean - std, mean + std, color="k", alpha=0.12, linewidth=0)

        ours = f"{task}-sampled" if sampled else task
        for index, result in enumerate(sorted(runs.glob(f"{ours}/seed-*/result.json"))):
            args = json.loads(result.with_name("args.json").read_text())
            ratio = args["batch_size"] * args["batch_length"] * args["action_repeat"] / args["update_every"]
            logged = [row for row in read(result.with_name("metrics.csv")) if row["tag"] == "eval/return"]
            curve = {int(row["step"]): round(float(row["value"]), 1) for row in logged}
            label = None if index else f"dreamer_v3.py: default model, ratio {ratio:g}"
            axes.plot(np.array(list(curve)) / 1000, list(curve.values()), "C0.-", label=label)
            rows += [{"task": ours, "seed": args["seed"], "step": step, "return": x} for step, x in curve.items()]
        axes.set(title=task, xlabel="thousand steps", ylim=(0, 1020))
        axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)

    figure.axes[0].set_ylabel("return")
    figure.savefig(ROOT / "docs" / "images" / "dmc.png", dpi=110)
    write_rows(rows, RESULTS / "dmc-curves.csv")


if __name__ == "__main__":
    tyro.cli(main)
