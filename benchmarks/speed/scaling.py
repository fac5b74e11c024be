"""Time and peak memory of each script's loop at two budgets, one ten times the other.

    python benchmarks/speed/scaling.py                  # every task; writes benchmarks/results/scaling-time.csv
    python benchmarks/speed/scaling.py gail pvn_sureal

An update costs the same at any step, so updates are few or small here, and whatever grows with a run stands out.
A checkpoint is taken every two seconds.
"""

import csv
import multiprocessing

import tyro
from run import RESULTS, measure, write_rows

SHARED = "--eval-every 0 --eval-episodes 1 --checkpoint-every 2"
ENDLESS = """--env Pendulum-v1 --env-kwargs '{"max_episode_steps": -1}' --eval-max-steps 200"""
PVN = "--channels 2 --image-layers 2 --units 2 --map-cells 8 --levels 2 --frames 2 --batch-size 1 --dev-episodes 2"
PHASE = f"{PVN} --init runs/benchmarks/pvn_supervised/scaling-300/seed-1/last.pt"

# The script, the smaller budget, and flags, in which {n} is the budget. It is the default, apart from PVN's and SfBC's.
# SfBC's data grow with it, from the default 100,000 rows.
TASKS = {
    "dreamer": ("dreamer", 6000, "--update-every 200"),
    "dreamer_v3": ("dreamer_v3", 6000, "--update-every 200"),
    "planet": ("planet", 6000, "--update-every 200 --horizon 1 --iterations 1"),
    "dagger": ("dagger", 6000, """--updates 5 --env-kwargs '{"n_agents": 10}'"""),
    "ctdagger": ("ctdagger", 6000, """--updates 5 --env-kwargs '{"n_agents": 10}'"""),
    "gail": ("gail", 100_000, "--epochs 1 --discriminator-steps 1"),
    "sac_rnn": ("sac_rnn", 15_000, "--update-every 200"),
    "diayn": ("diayn", 20_000, "--update-every 200"),
    "diffusion_critic": (
        "diffusion_critic",
        1000,
        """--behavior-updates 200 --critic-updates 400 --solver-calls 2 --env-kwargs '{"dataset_rows": {n}00}'""",
    ),
    "pvn_supervised": ("pvn_supervised", 300, f"{PVN} --control-updates 100 --visitation-updates {{n}}"),
    "pvn_dagger": ("pvn_dagger", 2000, PHASE),
    "pvn_bidomain": ("pvn_bidomain", 50, f"{PHASE} --sim-only 1 --critic-steps 1"),
    "pvn_sureal": ("pvn_sureal", 2000, f"{PHASE} --rounds 1"),
    "dreamer-one-episode": ("dreamer", 10_000, f"--update-every 200 {ENDLESS}"),
    "sac_rnn-one-episode": ("sac_rnn", 10_000, f"--update-every 200 {ENDLESS}"),
    "gail-one-episode": ("gail", 100_000, f"--algo rl --epochs 1 {ENDLESS}"),
}
TABLE = RESULTS / "scaling-time.csv"


def main(tasks: tuple[str, ...] = (), /) -> None:
    """Run each task at both budgets, in a process of its own.

    Args:
        tasks: names from TASKS; none means all. PVN's later phases need pvn_supervised first
    """
    rows = {row["task"]: row for row in csv.DictReader(TABLE.read_text().splitlines())} if TABLE.exists() else {}
    for task in tasks or TASKS:
        script, budget, flags = TASKS[task]
        row = {"task": task}
        for steps, suffix in ((budget, ""), (10 * budget, "_10x")):
            all_flags = f"{SHARED} --total-timesteps {steps} {flags.replace('{n}', str(steps))}"
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                result = pool.apply(measure, [(script, f"scaling-{steps}", all_flags, 1)])
            row |= {name + suffix: result[name] for name in ("steps", "seconds", "peak_mb")}
        rows[task] = row
        write_rows(list(rows.values()), TABLE)


if __name__ == "__main__":
    tyro.cli(main)
