"""Run a script's benchmarks, and keep one row per task and seed in benchmarks/results/SCRIPT.csv.

    python benchmarks/run.py dreamer                      # every task in benchmarks/tasks/dreamer.toml
    python benchmarks/run.py dreamer pendulum cartpole --jobs 2

Each run starts afresh in a process of its own, under runs/benchmarks/, and replaces its old row.
"""

import csv
import importlib
import multiprocessing
import resource
import shlex
import statistics
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # the scripts, and the awkward environments

import tyro

import common

RESULTS = ROOT / "benchmarks" / "results"


def measure(job: tuple[str, str, str, int]) -> dict[str, Any]:
    name, task, flags, seed = job
    script, folder = importlib.import_module(name), Path("runs", "benchmarks", name, task, f"seed-{seed}")
    argv = [*shlex.split(flags), "--seed", str(seed), "--run-dir", str(folder), "--overwrite", "--device", "cpu"]

    costs, save = [], common.Run.save

    def timed_save(run: common.Run) -> None:
        began = time.time()
        save(run)
        written = sum(path.stat().st_size for path in folder.rglob("*.pt") if path.stat().st_mtime >= began)
        costs.append((time.time() - began, written))

    common.Run.save = timed_save  # type: ignore[method-assign, assignment]
    presets = getattr(script, "PRESETS", {"paper": getattr(script, "PAPER", {})})
    result = script.train(common.parse_args(script.Args, argv, **presets))

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    row = {"task": task, "seed": seed, **{key: round(value, 3) for key, value in result.items()}}
    row["peak_mb"] = round(peak / 1e6)
    if costs:  # --evaluate saves nothing
        row["checkpoint_ms"] = round(1e3 * statistics.median(seconds for seconds, _ in costs[1:]))
        row["checkpoint_mb"] = round(statistics.median(size for _, size in costs[1:]) / 1e6, 2)
    return row


def record(row: dict[str, Any], path: Path) -> None:
    old = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    rows = {(entry["task"], int(entry["seed"])): entry for entry in [*old, row]}
    write_rows([rows[key] for key in sorted(rows)], path)


def write_rows(rows: list[dict[str, Any]], path: Path) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with common.write_atomically(path) as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main(script: str, tasks: tuple[str, ...] = (), /, jobs: int = 1) -> None:
    """Run a script's benchmarks.

    Args:
        script: its name, without .py
        tasks: names from benchmarks/tasks/SCRIPT.toml; none means all
        jobs: runs at a time; keep it at 1 where the seconds matter
    """
    table = ROOT / "benchmarks" / f"{script}.toml"
    common.require(table.is_file(), f"{table} does not exist.")
    known = tomllib.loads(table.read_text())
    common.require(set(tasks) <= known.keys(), f"Choose tasks from: {' '.join(known)}")

    work = [(script, task, known[task]["flags"], seed) for task in tasks or known for seed in known[task]["seeds"]]
    with multiprocessing.get_context("spawn").Pool(jobs, maxtasksperchild=1) as pool:
        for row in pool.imap_unordered(measure, work):
            record(row, RESULTS / f"{script}.csv")


if __name__ == "__main__":
    tyro.cli(main)
