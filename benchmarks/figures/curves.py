"""Draw a script's finished benchmarks over its authors' published curves, as docs/images/SCRIPT-curves.png.

    python benchmarks/figures/curves.py tdmpc2 PUBLISHED.csv
    python benchmarks/figures/curves.py dreamer_v3_nature DMC.csv ATARI.csv
    python benchmarks/figures/curves.py dreamer PUBLISHED.csv    # with PlaNet's runs too

The files have the columns task, method, seed, step and score, with the simulator's steps. Their rows come from
results/ in https://github.com/nicklashansen/tdmpc2 (MIT, Nicklas Hansen), and from scores/ in
https://github.com/danijar/dreamer and https://github.com/danijar/dreamerv3 (MIT, Danijar Hafner).
Our curves are kept in benchmarks/results/curves.csv.
"""

import csv
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import tyro
from matplotlib.figure import Figure
from run import RESULTS, ROOT, write_rows

import common

CURVES = RESULTS / "curves.csv"
FRAMES = {"boxing": 4}  # the simulator's steps in one of ours, where that is not 1


@dataclass
class Comparison:
    tasks: tuple[str, ...]  # named as in the published files, but for a closing -pixels
    method: str  # in the published files
    credit: str
    tag: str  # ours, which measures what the authors' curves do
    width: int = 10_000  # our steps in each point
    last: int = 100_000  # the authors' curves are drawn up to this many of our steps
    rivals: tuple[str, ...] = ()  # other scripts that run the same tasks


COMPARISONS = {
    "tdmpc2": Comparison(
        ("cartpole-swingup", "cup-catch", "reacher-easy", "walker-walk"), "tdmpc2", "Hansen et al.", "eval/return"
    ),
    "dreamer_v3_nature": Comparison(
        ("cartpole-swingup", "walker-walk", "boxing"), "dreamerv3", "Hafner et al.", "charts/episodic_return"
    ),
    "dreamer": Comparison(
        ("cartpole-balance-pixels", "cartpole-swingup-pixels"), "dreamer", "Hafner et al.'s Dreamer", "eval/return",
        width=25_000, last=205_000, rivals=("planet",),
    ),
}  # fmt: skip


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def replace_rows(rows: list[dict[str, Any]], path: Path) -> None:
    """Add the rows of one run to a file of curves, in place of any earlier ones."""

    def run_of(row: dict[str, Any]) -> tuple[str, str, int]:
        return row["script"], row["task"], int(row["seed"])

    others = [row for row in read(path) if run_of(row) != run_of(rows[0])] if path.exists() else []
    write_rows(sorted([*others, *rows], key=run_of), path)


def keep(script: str, task: str, tag: str, folder: Path, width: int = 10_000) -> None:
    """Keep a run's curve, as the mean of `tag` over each `width` steps."""
    bins = defaultdict(list)
    for row in read(folder / "metrics.csv"):
        if row["tag"] == tag:
            bins[-(-int(row["step"]) // width) * width].append(float(row["value"]))
    run = {"script": script, "task": task, "seed": folder.name.removeprefix("seed-")}
    replace_rows([run | {"step": step, "score": round(mean(bins[step]), 1)} for step in sorted(bins)], CURVES)


def by_seed(rows: list[dict[str, str]], **wanted: str) -> list[list[tuple[float, float]]]:
    curves = defaultdict(list)
    for row in rows:
        if wanted.items() <= row.items():
            curves[row["seed"]].append((float(row["step"]), float(row["score"])))
    return [sorted(curve) for curve in curves.values()]


def main(script: str, published: tuple[Path, ...], /, runs: Path = Path("runs/benchmarks")) -> None:
    common.require(script in COMPARISONS, f"Choose a script from: {' '.join(COMPARISONS)}")
    comparison, theirs = COMPARISONS[script], [row for path in published for row in read(path)]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for task, axes in zip(comparison.tasks, figure.subplots(1, len(comparison.tasks)), strict=True):
        for curve in by_seed(theirs, task=task.removesuffix("-pixels"), method=comparison.method):
            points = [(step / FRAMES.get(task, 1) / 1000, score) for step, score in curve]
            points = [point for point in points if point[0] <= comparison.last / 1000]
            style = "o" if len(points) <= 3 else "-"  # no line is drawn through steps that were not measured
            axes.plot(*zip(*points, strict=True), style, color="0.6", label=f"{comparison.credit}, each seed")

        for colour, name in enumerate([script, *comparison.rivals]):
            for result in runs.glob(f"{name}/{task}/seed-*/result.json"):
                keep(name, task, comparison.tag, result.parent, comparison.width)
            for curve in by_seed(read(CURVES), script=name, task=task):
                steps, scores = zip(*curve, strict=True)
                axes.plot([step / 1000 for step in steps], scores, f"C{colour}.-", label=f"{name}.py")
        axes.set(title=task, xlabel="thousand steps")

    figure.axes[0].set_ylabel("return")
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.get_lines()}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(ROOT / "docs" / "images" / f"{script}-curves.png", dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
