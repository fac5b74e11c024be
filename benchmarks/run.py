"""Run a script's benchmarks, and keep one row per task and seed in benchmarks/results/SCRIPT.csv.

    python benchmarks/run.py dreamer                      # every task in benchmarks/tasks/dreamer.toml
    python benchmarks/run.py dagger flocking flocking-1-tap --seeds 1 2 --jobs 2

Each run starts afresh in a process of its own, under runs/benchmarks/, and replaces its old row. Beside its `flags`
and `seeds`, a task may have an `edit` of the script, as the old text and the new, and `tags` whose last values to keep.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tyro

from benchmarks.shared import RESULTS, RUNS, Row, last_logged, replace_rows, run_script, tasks_of


def measure(script: str, name: str, task: Row, seed: int) -> Row:
    """In the flags, SEED stands for the seed, so that each can start from a checkpoint of its own."""
    folder = RUNS / script / name / f"seed-{seed}"
    flags = task["flags"].replace("SEED", str(seed))
    result = run_script(script, f"{flags} --seed {seed}", folder, task.get("edit", ()))
    result |= {tag: last_logged(folder, tag) for tag in task.get("tags", ())}
    rounded = {key: round(value, 3) for key, value in result.items() if isinstance(value, float)}
    return {"task": name, "seed": seed} | result | rounded


def main(script: str, tasks: tuple[str, ...] = (), /, seeds: tuple[int, ...] = (), jobs: int = 1) -> None:
    """Run a script's benchmarks.

    Args:
        script: its name, without .py
        tasks: names from benchmarks/tasks/SCRIPT.toml; none means all
        seeds: in place of each task's own
        jobs: runs at a time; keep it at 1 where the seconds matter
    """
    chosen = tasks_of(script, tasks)
    later = {name: task for name, task in chosen.items() if f"/{script}/" in task["flags"]}  # they read another's run
    first = {name: task for name, task in chosen.items() if name not in later}
    failures = measure_all(script, first, seeds, jobs) + measure_all(script, later, seeds, jobs)
    if failures:
        sys.exit("\n".join(failures))


def measure_all(script: str, tasks: dict[str, Row], seeds: tuple[int, ...], jobs: int) -> list[str]:
    """Write each row as it comes, and return a line for each run that failed."""
    pool = ThreadPoolExecutor(jobs)
    runs = []
    for name, task in tasks.items():
        runs += [pool.submit(measure, script, name, task, seed) for seed in seeds or task["seeds"]]

    failures = []
    try:
        for run in as_completed(runs):
            try:
                row = run.result()
            except subprocess.CalledProcessError as error:
                failures.append(f"Failed, so its old row stays: {error.cmd}")
                continue
            print(row, flush=True)
            replace_rows([row], RESULTS / f"{script}.csv")
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, no further run starts
    return failures


if __name__ == "__main__":
    tyro.cli(main)
