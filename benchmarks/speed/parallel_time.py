"""Time parallel environments and batched evaluation on an idle machine, and write benchmarks/results/PART-time.csv.

python benchmarks/speed/parallel_time.py processes    # a simulator that takes 30 ms a step: 8 processes against 1

git worktree add /tmp/folio-0.1.0 4900359
python benchmarks/speed/parallel_time.py evaluation --release /tmp/folio-0.1.0    # 20 episodes, against version 0.1.0
python benchmarks/speed/parallel_time.py collection --release /tmp/folio-0.1.0    # PPO, against its policy in NumPy
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import tyro
from run import RESULTS, ROOT, write_rows

Rows = Iterator[dict[str, Any]]

EVALUATE = """
import statistics, timeit, torch, {script} as script
torch.set_num_threads(1)
args = script.Args()
agent = script.{agent}(script.make_env(args), args)
print(statistics.median(timeit.repeat(lambda: script.evaluate(agent, args), number=1, repeat={repeats})))
"""


def last_line(tree: Path, *words: str) -> Any:
    paths = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    output = subprocess.check_output([sys.executable, *words], cwd=tree, env=paths, text=True)
    return json.loads(output.splitlines()[-1])


def ppo_seconds(tree: Path, flags: str) -> float:
    folder = Path("runs/benchmarks/parallel").resolve()
    shared = ["--algo", "rl", "--device", "cpu", "--overwrite", "--run-dir", str(folder / tree.name)]
    return last_line(tree, "gail.py", *shared, *flags.split())["seconds"]


def processes(_: Path) -> Rows:
    """A whole run: start-up, 1,000 random steps, 4,096 training steps and 20 evaluation episodes."""
    for flags in ("--num-envs 1", "--num-envs 8 --env-processes"):
        seconds = ppo_seconds(ROOT, f"--env parallel_envs:Sleepy-v0 --total-timesteps 4096 {flags}")
        yield {"flags": flags, "seconds": seconds}


def evaluation(release: Path) -> Rows:
    """Untrained networks of the default size on Pendulum, with the opening of the environments."""
    for script, agent, repeats in [("dreamer", "Dreamer", 5), ("planet", "PlaNet", 1)]:
        code = EVALUATE.format(script=script, agent=agent, repeats=repeats)
        then, now = (last_line(tree, "-c", code) for tree in (release, ROOT))
        yield {"script": script, "release_seconds": round(then, 3), "seconds": round(now, 3)}


def collection(release: Path) -> Rows:
    """50,000 steps of PPO on Pendulum."""
    flags = "--total-timesteps 50000 --eval-every 0 --eval-episodes 1"
    yield {"code": "release", "num_envs": 1, "seconds": ppo_seconds(release, flags)}
    for count in (1, 2, 8, 16):
        yield {"code": "now", "num_envs": count, "seconds": ppo_seconds(ROOT, f"{flags} --num-envs {count}")}


def main(part: Literal["processes", "evaluation", "collection"], /, release: Path = Path("/tmp/folio-0.1.0")) -> None:
    measure = {"processes": processes, "evaluation": evaluation, "collection": collection}[part]
    write_rows(list(measure(release)), RESULTS / f"{part}-time.csv")


if __name__ == "__main__":
    tyro.cli(main)
