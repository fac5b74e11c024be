"""Time six default GAIL runs in turn, two at a time and as a sweep, and then a report on 200 runs.

python benchmarks/speed/sweep_time.py    # on an idle machine; writes benchmarks/results/sweep-time.csv
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from run import RESULTS, ROOT, write_rows

SEEDS = [str(seed) for seed in range(1, 7)]


def seconds(commands: list[list[str]], at_once: int, folder: Path) -> float:
    def call(arguments: list[str]) -> None:
        variables = os.environ | {"PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, check=True, capture_output=True)

    folder.mkdir(exist_ok=True)
    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(call, commands))
    return round(time.perf_counter() - began, 1)


def main(folder: Path) -> None:
    plain = [[str(ROOT / "gail.py"), "--seed", seed] for seed in SEEDS]
    sweep = ["-m", "tools", "sweep", "gail", "--workers", "2", "--seeds", *SEEDS]
    times = {
        "in turn": seconds(plain, 1, folder / "turn"),
        "two at a time": seconds(plain, 2, folder / "two"),
        "sweep": seconds([sweep], 1, folder / "sweep"),
    }

    finished = [path.parent for path in folder.glob("sweep/**/result.json")]
    for index in range(200):  # copies, labelled as 20 settings of 10 seeds
        copy = Path(shutil.copytree(finished[index % 6], folder / "many" / str(index)))
        args = json.loads((copy / "args.json").read_text())
        (copy / "args.json").write_text(json.dumps(args | {"seed": index % 10, "units": index // 10}))
    times["report on 200 runs"] = seconds([["-m", "tools", "report", "many"]], 1, folder)
    write_rows([{"what": what, "seconds": value} for what, value in times.items()], RESULTS / "sweep-time.csv")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
