"""Draw fql.py's finished runs on OGBench's scene beside the published curves, as docs/images/fql-curves.png.

    python benchmarks/figures/fql_curves.py PUBLISHED.csv

The file is that of rlpd_curves.py. Our curves are kept in benchmarks/results/curves.csv.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro
from matplotlib.figure import Figure

from benchmarks.figures.curves import CURVES, by_seed
from benchmarks.shared import IMAGES, RUNS, read_table, replace_rows
from common.logger import read_rows

RUNS_BY_LABEL = {"chunks of 5": ("scene", "qc-fql"), "no chunks": ("scene-no-chunks", "fql")}  # our task, their method
OFFLINE_UPDATES = (30_000, 1_000_000)  # ours and theirs


def keep_curve(folder: Path) -> None:
    run = {"script": "fql", "task": folder.parent.name, "seed": folder.name.removeprefix("seed-")}
    logged = read_rows(folder / "metrics.csv")
    rows = [run | {"step": step, "score": score} for step, _, tag, score in logged if tag == "eval/success_rate"]
    replace_rows(rows, CURVES, by=("script", "task", "seed"))


def main(published: Path, /, runs: Path = RUNS) -> None:
    for result in runs.glob("fql/scene*/seed-*/result.json"):
        keep_curve(result.parent)

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (label, (task, method)) in enumerate(RUNS_BY_LABEL.items()):
        for curve in by_seed(read_table(CURVES), script="fql", task=task):
            axes.plot(*zip(*curve, strict=True), "o-", color=f"C{index}", label=label)
        (theirs,) = by_seed(read_table(published), task="scene-sparse-task1", method=method)
        axes.plot(*zip(*theirs[1:], strict=True), "--", color=f"C{index}", label=f"{label}, published")
    for step in OFFLINE_UPDATES:
        axes.axvline(step, color="0.8", zorder=0)

    axes.set(title="OGBench scene, task 1, sparse", ylabel="success", ylim=(-0.05, 1.05), xscale="log")
    axes.set_xlabel("offline updates, and from each grey line on, environment steps")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(IMAGES / "fql-curves.png", dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
