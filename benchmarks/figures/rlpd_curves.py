"""Draw the finished benchmarks of rlpd.py, as docs/images/rlpd-curves.png.

    python benchmarks/figures/rlpd_curves.py PUBLISHED.csv

The file has the columns task, method, step and score. Its rows come from plot_data/ogbench-individual.pkl in
https://github.com/ColinQiyangLi/qc (MIT). Our curves are kept in benchmarks/results/rlpd-curves.csv.
"""

import math
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import mean

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import common
import rlpd
from benchmarks.figures.curves import by_seed
from benchmarks.shared import IMAGES, RESULTS, RUNS, read_table, replace_rows
from common.logger import read_rows

CURVES = RESULTS / "rlpd-curves.csv"
MAZES = {
    "zigzag": "recording",
    "zigzag-corrected": "recording and corrections",
    "zigzag-corrected-no-recording": "corrections",
    "zigzag-sac": "neither (SAC)",
}


def unaided_success(folder: Path) -> dict[int, float]:
    """Of each numbered checkpoint, with no wrapper."""
    curve = {}
    for path in folder.glob("step-*.pt"):
        args = replace(common.resolve(rlpd.Args(evaluate=path)), wrappers=())
        with common.make_env(args) as env:
            agent = rlpd.RLPD(env.observation_space, env.action_space, args)
        step = common.load_weights(agent, path)["step"]
        curve[step] = common.evaluate(rlpd.make_player(agent), args)["success_rate"]
    return curve


def in_training(folder: Path, name: str, width: int) -> dict[int, float]:
    """The mean over the episodes that ended in each `width` steps."""
    bins = defaultdict(list)
    for step, _, tag, value in read_rows(folder / "metrics.csv"):
        if tag == f"charts/{name}":
            bins[math.ceil(step / width) * width].append(value)
    return {step: mean(values) for step, values in bins.items()}


def keep_curves(folder: Path) -> None:
    run = {"task": folder.parent.name, "seed": folder.name.removeprefix("seed-")}
    if run["task"] in MAZES:
        curves = {"success": unaided_success(folder), "overruled": in_training(folder, "intervention_rate", 1000)}
    else:
        curves = {"success": in_training(folder, "success_rate", 5000)}
    rows = [
        run | {"curve": name, "step": step, "score": round(curve[step], 3)}
        for name, curve in curves.items()
        for step in sorted(curve)
    ]
    replace_rows(rows, CURVES)


def draw(axes: Axes, task: str, curve: str, label: str, colour: str) -> None:
    for index, points in enumerate(by_seed(read_table(CURVES), task=task, curve=curve)):
        steps, scores = zip(*points, strict=True)
        axes.plot([step / 1000 for step in steps], scores, color=colour, alpha=0.8, label=None if index else label)


def main(published: Path, /, runs: Path = RUNS) -> None:
    for result in runs.glob("rlpd/*/seed-*/result.json"):
        keep_curves(result.parent)

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    maze, overruled, scene = figure.subplots(1, 3)
    for index, (task, label) in enumerate(MAZES.items()):
        draw(maze, task, "success", label, f"C{index}")
        draw(overruled, task, "overruled", "", f"C{index}")
    draw(scene, "scene", "success", "", "C0")
    (theirs,) = by_seed(read_table(published), task="scene-sparse-task1", method="rlpd")
    points = [(step / 1000, score) for step, score in theirs if step <= 100_000]
    scene.plot(*zip(*points, strict=True), "o", color="0.5", label="published, of a variant")

    maze.set(title="Zigzag", ylabel="success with no help")
    overruled.set(title="Zigzag", ylabel="share of steps overruled")
    scene.set(title="OGBench scene, task 1, sparse", ylabel="success in training episodes")
    for axes in figure.axes:
        axes.set(xlabel="thousand steps", ylim=(-0.05, 1.05))
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(IMAGES / "rlpd-curves.png", dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
