"""Time the updates of wide networks, in the precision that a script chooses and in float32.

    python benchmarks/speed/precision_time.py pusht/pusht_cchi_v7_replay.zarr

An update's time is the difference between a longer and a shorter run, over the updates that the longer one adds.
"""

import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro

from benchmarks.shared import RESULTS, RUNS, replace_rows, run_script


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


def update_seconds(update: Update, pusht: Path, precision: str) -> float:
    def seconds(steps: int) -> float:
        flags = f"{update.flags} {NO_EVALUATION} --precision {precision}".format(steps=steps, pusht=f"'{pusht}'")
        return run_script(update.script, flags, RUNS / "precision")["seconds"]

    updates = (update.long - update.short) * update.per_step
    return round((seconds(update.long) - seconds(update.short)) / updates, 4)


def main(pusht: Path, /, only: tuple[str, ...] = ()) -> None:
    """Write benchmarks/results/precision-time.csv.

    Args:
        pusht: the zarr folder of Push-T's demonstrations
        only: the rows to measure; none means all
    """
    for name in only or UPDATES:
        chosen, plain = (update_seconds(UPDATES[name], pusht, precision) for precision in ("auto", "float32"))
        row = {"work": name, "seconds": chosen, "seconds_float32": plain}
        print(row, flush=True)
        replace_rows([row], RESULTS / "precision-time.csv", by=["work"])


if __name__ == "__main__":
    tyro.cli(main)
