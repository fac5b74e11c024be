"""Time parallel environments and batched evaluation on an idle machine, and write benchmarks/results/PART-time.csv.

python benchmarks/speed/parallel_time.py processes    # a simulator that takes 30 ms a step: 8 processes against 1

git worktree add /tmp/folio-0.1.0 4900359
python benchmarks/speed/parallel_time.py evaluation --release /tmp/folio-0.1.0    # 20 episodes, against version 0.1.0
python benchmarks/speed/parallel_time.py collection --release /tmp/folio-0.1.0    # PPO, against its policy in NumPy
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro

from benchmarks.shared import RESULTS, ROOT, Row, run_script, write_table

SLOW_RUN = "--env benchmarks.speed.sleepy:Sleepy-v0 --total-timesteps 4096"
FAST_RUN = "--total-timesteps 50000 --eval-every 0 --eval-episodes 1"

# A program for each version, which prints the median seconds of an evaluation.
EVALUATE_IN_RELEASE = """
import statistics, timeit, torch, {script} as script
torch.set_num_threads(1)
args = script.Args()
agent = script.{agent}(script.make_env(args), args)
times = timeit.repeat(lambda: script.evaluate(agent, args), number=1, repeat={repeats})
print(statistics.median(times))
"""
EVALUATE_NOW = """
import statistics, timeit, torch, common, {script} as script
torch.set_num_threads(1)
args = script.Args()
env = common.make_env(args)
agent = script.{agent}(env.observation_space, env.action_space, args)
times = timeit.repeat(lambda: common.evaluate(script.make_player(agent), args), number=1, repeat={repeats})
print(statistics.median(times))
"""


def ppo_seconds(project: Path, flags: str) -> float:
    with TemporaryDirectory() as scratch:
        return run_script("gail", f"--algo rl {flags}", Path(scratch, "run"), project)["seconds"]


def evaluation_seconds(project: Path, program: str) -> float:
    output = subprocess.check_output([sys.executable, "-c", program], cwd=project, text=True)
    return round(float(output.splitlines()[-1]), 3)


def processes() -> Iterator[Row]:
    """A whole run: start-up, 1,000 random steps, 4,096 training steps and 20 evaluation episodes."""
    for flags in ("--num-envs 1", "--num-envs 8 --env-processes"):
        yield {"flags": flags, "seconds": ppo_seconds(ROOT, f"{SLOW_RUN} {flags}")}


def evaluation(release: Path) -> Iterator[Row]:
    """Untrained networks of the default size on Pendulum, with the opening of the environments."""
    for script, agent, repeats in [("dreamer", "Dreamer", 5), ("planet", "PlaNet", 1)]:
        fields = {"script": script, "agent": agent, "repeats": repeats}
        then = evaluation_seconds(release, EVALUATE_IN_RELEASE.format(**fields))
        now = evaluation_seconds(ROOT, EVALUATE_NOW.format(**fields))
        yield {"script": script, "release_seconds": then, "seconds": now}


def collection(release: Path) -> Iterator[Row]:
    """50,000 steps of PPO on Pendulum."""
    yield {"code": "release", "num_envs": 1, "seconds": ppo_seconds(release, FAST_RUN)}
    for count in (1, 2, 8, 16):
        yield {"code": "now", "num_envs": count, "seconds": ppo_seconds(ROOT, f"{FAST_RUN} --num-envs {count}")}


def main(part: Literal["processes", "evaluation", "collection"], /, release: Path = Path("/tmp/folio-0.1.0")) -> None:
    if part == "processes":
        rows = processes()
    elif not (release / "gail.py").is_file():
        sys.exit(f"{release} is no checkout of version 0.1.0. Make one: git worktree add {release} 4900359")
    elif part == "evaluation":
        rows = evaluation(release)
    else:
        rows = collection(release)
    write_table(list(rows), RESULTS / f"{part}-time.csv")


if __name__ == "__main__":
    tyro.cli(main)
