"""Run a script's benchmarks, and keep one row per task and seed in benchmarks/results/SCRIPT.csv.

    python benchmarks/run.py dreamer                      # every task in benchmarks/tasks/dreamer.toml
    python benchmarks/run.py dreamer pendulum cartpole --jobs 2

Each run starts afresh in a process of its own, under runs/benchmarks/, and replaces its old row.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tyro

from benchmarks.shared import RESULTS, RUNS, Row, replace_rows, run_script, tasks_of


def measure(script: str, task: str, flags: str, seed: int) -> Row:
    result = run_script(script, f"{flags} --seed {seed}", RUNS / script / task / f"seed-{seed}")
    rounded = {name: round(value, 3) for name, value in result.items() if isinstance(value, float)}
    return {"task": task, "seed": seed} | result | rounded


def main(script: str, tasks: tuple[str, ...] = (), /, jobs: int = 1) -> None:
    """Run a script's benchmarks.

    Args:
        script: its name, without .py
        tasks: names from benchmarks/tasks/SCRIPT.toml; none means all
        jobs: runs at a time; keep it at 1 where the seconds matter
    """
    pool = ThreadPoolExecutor(jobs)
    runs = []
    for name, task in tasks_of(script, tasks).items():
        runs += [pool.submit(measure, script, name, task["flags"], seed) for seed in task["seeds"]]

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
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    tyro.cli(main)
