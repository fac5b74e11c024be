"""Time a simulator that takes 30 ms a step, in 8 processes against 1, on an idle machine.

python benchmarks/speed/parallel_time.py    # writes benchmarks/results/processes-time.csv
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.shared import RESULTS, run_script, write_table

RUN = "--algo rl --env benchmarks.speed.sleepy:Sleepy-v0 --total-timesteps 4096"


def main() -> None:
    rows = []
    for flags in ("--num-envs 1", "--num-envs 8 --env-processes"):
        with TemporaryDirectory() as folder:
            rows.append({"flags": flags, "seconds": run_script("gail", f"{RUN} {flags}", Path(folder))["seconds"]})
    write_table(rows, RESULTS / "processes-time.csv")


if __name__ == "__main__":
    main()
