"""Time updates and whole runs in this checkout and in an earlier one, in turn, with the same flags.

    git worktree add ../folio-rl-0.2.0 c18984f
    python benchmarks/speed/against_version.py ../folio-rl-0.2.0 pusht/pusht_cchi_v7_replay.zarr

An update's time is the difference between a longer and a shorter run, over the updates that the longer one adds.
"""

import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro

from benchmarks.shared import RESULTS, ROOT, RUNS, Row, replace_rows, run_script


class Update(NamedTuple):
    script: str
    flags: str  # {steps} stands for the budget
    short: int
    long: int
    per_step: float  # updates


NO_EVALUATION = "--total-timesteps {steps} --eval-every 0 --eval-episodes 1 --eval-max-steps 1 --log-every 100000"
PUSH_T = """--env folio_envs:PushT-v0 --env-kwargs '{{"images": true}}' --dataset {pusht} --num-demos 5"""
UPDATES = {
    "dreamer-paper": Update("dreamer", "--preset paper --prefill 120 --update-every 2", 122, 132, 0.5),
    "tdmpc2-1M": Update("tdmpc2", "--preset 1M --prefill {steps}", 20, 220, 0.5),
    "nature-1m": Update("dreamer_v3_nature", "--size 1m --train-ratio 128", 230, 350, 1),
    "diffusion-policy-images": Update("diffusion_policy", PUSH_T, 10, 130, 1),
}
WHOLE_RUNS = {
    "dreamer": ("dreamer", ""),
    "sac_rnn": ("sac_rnn", ""),
    "tdmpc2": ("tdmpc2", ""),
    "planet": ("planet", ""),
    "ppo": ("gail", "--algo rl --total-timesteps 50000 --num-envs 1"),
}
FOLDER = RUNS / "against-version"


def update_seconds(update: Update, project: Path, pusht: Path, more: str = "") -> float:
    def seconds(steps: int) -> float:
        flags = f"{update.flags} {NO_EVALUATION} {more}".format(steps=steps, pusht=f"'{pusht}'")
        return run_script(update.script, flags, FOLDER, project)["seconds"]

    return (seconds(update.long) - seconds(update.short)) / ((update.long - update.short) * update.per_step)


def measure(name: str, before: Path, pusht: Path) -> Row:
    if name in UPDATES:
        update = UPDATES[name]
        return {
            "seconds_before": update_seconds(update, before, pusht),
            "seconds": update_seconds(update, ROOT, pusht),
            "seconds_float32": update_seconds(update, ROOT, pusht, "--precision float32"),
        }
    then, now = (run_script(*WHOLE_RUNS[name], FOLDER, project) for project in (before, ROOT))
    return {
        "seconds_before": then["seconds"],
        "seconds": now["seconds"],
        "return_before": then["return_mean"],
        "return": now["return_mean"],
    }


def main(before: Path, pusht: Path, /, only: tuple[str, ...] = ()) -> None:
    """Time this checkout against another.

    Args:
        before: the other checkout
        pusht: the zarr folder of Push-T's demonstrations
        only: the rows to measure; none means all
    """
    for name in only or (*UPDATES, *WHOLE_RUNS):
        row = {"work": name} | {column: round(value, 4) for column, value in measure(name, before, pusht).items()}
        print(row, flush=True)
        replace_rows([row], RESULTS / "against-0.2.0-time.csv", by=["work"])


if __name__ == "__main__":
    tyro.cli(main)
