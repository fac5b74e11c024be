"""Time six default GAIL runs in turn, two at a time and as a sweep, and then a report on 200 runs.

python benchmarks/speed/sweep_time.py    # on an idle machine; writes benchmarks/results/sweep-time.csv
"""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.shared import RESULTS, ROOT, with_project, write_table

SEEDS = [str(seed) for seed in range(1, 7)]


def seconds(commands: list[list[str]], at_once: int, folder: Path) -> float:
    def call(arguments: list[str]) -> None:
        subprocess.run([sys.executable, *arguments], cwd=folder, env=with_project(), check=True, capture_output=True)

    folder.mkdir(exist_ok=True)
    began = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(call, commands))
    return round(time.perf_counter() - began, 1)


def copy_runs(source: Path, target: Path, count: int) -> None:
    """Copies of the finished runs in `source`, labelled as settings of 10 seeds each."""
    finished = [path.parent for path in source.rglob("result.json")]
    for index in range(count):
        copy = target / str(index)
        shutil.copytree(finished[index % len(finished)], copy)
        args = json.loads((copy / "args.json").read_text(encoding="utf-8"))
        args |= {"seed": index % 10, "units": index // 10}
        (copy / "args.json").write_text(json.dumps(args), encoding="utf-8")


def main(folder: Path) -> None:
    plain = [[str(ROOT / "gail.py"), "--seed", seed] for seed in SEEDS]
    sweep = ["-m", "tools", "sweep", "gail", "--workers", "2", "--seeds", *SEEDS]
    times = {
        "in turn": seconds(plain, 1, folder / "turn"),
        "two at a time": seconds(plain, 2, folder / "two"),
        "sweep": seconds([sweep], 1, folder / "sweep"),
    }

    copy_runs(folder / "sweep", folder / "many", 200)
    times["report on 200 runs"] = seconds([["-m", "tools", "report", "many"]], 1, folder)
    write_table([{"what": what, "seconds": value} for what, value in times.items()], RESULTS / "sweep-time.csv")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
