"""Draw a script's finished benchmarks over its authors' published curves, as docs/images/SCRIPT-curves.png.

    python benchmarks/figures/curves.py tdmpc2 PUBLISHED.csv
    python benchmarks/figures/curves.py dreamer_v3_nature DMC.csv ATARI.csv

The files have the columns task, method, seed, step and score, with the simulator's steps. Their rows come from
results/ in https://github.com/nicklashansen/tdmpc2 (MIT, Nicklas Hansen), and from scores/ in
https://github.com/danijar/dreamerv3 (MIT, Danijar Hafner).
Our curves are kept in benchmarks/results/curves.csv.
"""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.shared import IMAGES, RESULTS, RUNS, Row, read_table, replace_rows
from common.logger import read_rows

CURVES = RESULTS / "curves.csv"
WIDTH = 10_000  # our steps in each point
LAST = 100_000  # the authors' curves are drawn up to this many of our steps
FRAMES = {"boxing": 4}  # the simulator's steps in one of ours, where that is not 1


@dataclass
class Comparison:
    tasks: tuple[str, ...]  # named as in the published files
    method: str  # in the published files
    credit: str
    tag: str  # ours, which measures what the authors' curves do


COMPARISONS = {
    "tdmpc2": Comparison(
        tasks=("cartpole-swingup", "cup-catch", "reacher-easy", "walker-walk"),
        method="tdmpc2",
        credit="Hansen et al.",
        tag="eval/return",
    ),
    "dreamer_v3_nature": Comparison(
        tasks=("cartpole-swingup", "walker-walk", "boxing"),
        method="dreamerv3",
        credit="Hafner et al.",
        tag="charts/episodic_return",
    ),
}


def binned(folder: Path, tag: str) -> dict[int, float]:
    """The mean of a run's `tag` over each WIDTH steps, by the last of those steps."""
    bins = defaultdict(list)
    for step, _, logged_tag, value in read_rows(folder / "metrics.csv"):
        if logged_tag == tag:
            bins[math.ceil(step / WIDTH) * WIDTH].append(value)
    return {step: round(mean(bins[step]), 1) for step in sorted(bins)}


def keep_curves(script: str, task: str, comparison: Comparison, runs: Path) -> None:
    """Put the curves of a task's finished runs in the table, in place of any earlier ones."""
    for result in runs.glob(f"{script}/{task}/seed-*/result.json"):
        folder = result.parent
        run = {"script": script, "task": task, "seed": folder.name.removeprefix("seed-")}
        curve = binned(folder, comparison.tag)
        rows = [{**run, "step": step, "score": score} for step, score in curve.items()]
        replace_rows(rows, CURVES, by=("script", "task", "seed"))


def by_seed(rows: list[Row], **wanted: str) -> list[list[tuple[float, float]]]:
    curves = defaultdict(list)
    for row in rows:
        if wanted.items() <= row.items():
            curves[row["seed"]].append((float(row["step"]), float(row["score"])))
    return [sorted(curve) for curve in curves.values()]


def draw_published(axes: Axes, rows: list[Row], task: str, comparison: Comparison) -> None:
    frames = FRAMES.get(task, 1)
    for curve in by_seed(rows, task=task, method=comparison.method):
        points = [(step / frames / 1000, score) for step, score in curve if step / frames <= LAST]
        style = "o" if len(points) <= 3 else "-"  # no line is drawn through steps that were not measured
        axes.plot(*zip(*points, strict=True), style, color="0.6", label=f"{comparison.credit}, each seed")


def draw_ours(axes: Axes, script: str, task: str, colour: str) -> None:
    for curve in by_seed(read_table(CURVES), script=script, task=task):
        steps, scores = zip(*curve, strict=True)
        axes.plot([step / 1000 for step in steps], scores, ".-", color=colour, label=f"{script}.py")


def main(script: Literal["tdmpc2", "dreamer_v3_nature"], published: tuple[Path, ...], /, runs: Path = RUNS) -> None:
    comparison = COMPARISONS[script]
    theirs = [row for path in published for row in read_table(path)]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for task, axes in zip(comparison.tasks, figure.subplots(1, len(comparison.tasks)), strict=True):
        draw_published(axes, theirs, task, comparison)
        keep_curves(script, task, comparison, runs)
        draw_ours(axes, script, task, "C0")
        axes.set(title=task, xlabel="thousand steps")

    figure.axes[0].set_ylabel("return")
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(IMAGES / f"{script}-curves.png", dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
