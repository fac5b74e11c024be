"""Time and peak memory of each script's loop at two budgets, one ten times the other.

    python benchmarks/speed/scaling.py                  # every task; writes benchmarks/results/scaling-time.csv
    python benchmarks/speed/scaling.py gail pvn_sureal

An update costs the same at any step, so updates are few or small here, and whatever grows with a run stands out.
A checkpoint is taken every two seconds.
"""

import sys
from pathlib import Path
from string import Template
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro

from benchmarks.shared import RESULTS, RUNS, Row, read_table, run_script, write_table


class Task(NamedTuple):
    script: str
    budget: int  # the smaller one. It is the default, apart from PVN's and SfBC's
    flags: str  # $steps is the budget, and $rows 100 times that

    def flags_at(self, steps: int) -> str:
        own = Template(self.flags).substitute(steps=steps, rows=100 * steps)
        return f"--eval-every 0 --eval-episodes 1 --checkpoint-every 2 --total-timesteps {steps} {own}"


ENDLESS = """--env Pendulum-v1 --env-kwargs '{"max_episode_steps": -1}' --eval-max-steps 200"""
SMALL_FLOCK = """--updates 5 --env-kwargs '{"n_agents": 10}'"""
SFBC = """--behavior-updates 200 --critic-updates 400 --solver-calls 2 --env-kwargs '{"dataset_rows": $rows}'"""
PVN = "--channels 2 --image-layers 2 --units 2 --map-cells 8 --levels 2 --frames 2 --batch-size 1 --dev-episodes 2"
PHASE = f"{PVN} --init {RUNS}/scaling/pvn_supervised-300/last.pt"

TASKS = {
    "dreamer": Task("dreamer", 6000, "--update-every 200"),
    "dreamer_v3": Task("dreamer_v3", 6000, "--update-every 200"),
    "planet": Task("planet", 6000, "--update-every 200 --horizon 1 --iterations 1"),
    "dagger": Task("dagger", 6000, SMALL_FLOCK),
    "ctdagger": Task("ctdagger", 6000, SMALL_FLOCK),
    "gail": Task("gail", 100_000, "--epochs 1 --discriminator-steps 1"),
    "sac_rnn": Task("sac_rnn", 15_000, "--update-every 200"),
    "diayn": Task("diayn", 20_000, "--update-every 200"),
    "diffusion_critic": Task("diffusion_critic", 1000, SFBC),
    "pvn_supervised": Task("pvn_supervised", 300, f"{PVN} --control-updates 100 --visitation-updates $steps"),
    "pvn_dagger": Task("pvn_dagger", 2000, PHASE),
    "pvn_bidomain": Task("pvn_bidomain", 50, f"{PHASE} --sim-only 1 --critic-steps 1"),
    "pvn_sureal": Task("pvn_sureal", 2000, f"{PHASE} --rounds 1"),
    "dreamer-one-episode": Task("dreamer", 10_000, f"--update-every 200 {ENDLESS}"),
    "sac_rnn-one-episode": Task("sac_rnn", 10_000, f"--update-every 200 {ENDLESS}"),
    "gail-one-episode": Task("gail", 100_000, f"--algo rl --epochs 1 {ENDLESS}"),
}
TABLE = RESULTS / "scaling-time.csv"


def measure(name: str) -> Row:
    task = TASKS[name]
    row: Row = {"task": name}
    for steps, suffix in [(task.budget, ""), (10 * task.budget, "_10x")]:
        result = run_script(task.script, task.flags_at(steps), RUNS / "scaling" / f"{name}-{steps}")
        row |= {column + suffix: result[column] for column in ("steps", "seconds", "peak_mb")}
    return row


def main(tasks: tuple[str, ...] = (), /) -> None:
    """Run each task at both budgets, in a process of its own.

    Args:
        tasks: names from TASKS; none means all. PVN's later phases need pvn_supervised first
    """
    if not set(tasks) <= TASKS.keys():
        sys.exit(f"Choose tasks from: {' '.join(TASKS)}")
    old = read_table(TABLE) if TABLE.exists() else []
    rows = {row["task"]: row for row in old}
    for name in tasks or TASKS:
        rows[name] = measure(name)
        write_table(list(rows.values()), TABLE)


if __name__ == "__main__":
    tyro.cli(main)
