"""Race a script against another library to a score, and write benchmarks/results/race-RACE.csv.

    python -m venv /tmp/sb3 && /tmp/sb3/bin/pip install torch==2.13.0 sbx-rl==0.28.0 mujoco==3.11.0 imageio
    taskset -c 0 python benchmarks/speed/race.py ppo-cartpole /tmp/sb3/bin/python --limit 30
    python -m venv /tmp/imitation && /tmp/imitation/bin/pip install torch==2.13.0 imitation==1.0.1
    taskset -c 0 python benchmarks/speed/race.py gail /tmp/imitation/bin/python --limit 60

Each side has its defaults, but for RecurrentPPO, which has RL Zoo's settings. The clock runs from building the agent to
the first policy that scores the goal, and leaves out evaluation. The entries take turns. Run it on an idle machine,
and on one core, since JAX would take them all.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro

from benchmarks.shared import RESULTS, Row, write_table
from benchmarks.speed import peers
from benchmarks.timed_scores import timed_scores


class Entry(NamedTuple):
    script: str
    flags: str
    every: int  # steps between the policies that are scored
    env: str = "Pendulum-v1"  # the peers', and the key of the goal


# Our PPO takes 16 environments, and the peers' one. So each peer runs with both.
PPO = [f"{library}.PPO.{count}" for library in ("stable_baselines3", "sbx") for count in (1, 16)]
RACES = {  # our entry, and those of peers.py
    "gail": (Entry("gail", f"--dataset {peers.DEMOS} --env Pendulum-v1", 4096), ["imitation"]),
    "sac": (Entry("rlpd", "--env Pendulum-v1", 500), ["stable_baselines3.SAC.1", "sbx.SAC.1"]),
    "sac_rnn": (Entry("sac_rnn", "", 1000), ["recurrent-ppo"]),
    "ppo-cartpole": (Entry("gail", "--algo rl --env CartPole-v1", 2048, "CartPole-v1"), PPO),
    "ppo-hopper": (Entry("gail", "--algo rl --env Hopper-v5", 8192, "Hopper-v5"), PPO),
}


def ours(entry: Entry, seed: int, limit: float) -> Row:
    """The row of the first policy at the goal or past the limit, or else of the last."""
    row: Row = {}
    for result in timed_scores(entry.script, f"{entry.flags} --seed {seed}", entry.every, limit):
        row = peers.race_row(result["seconds"], int(result["steps"]), result["return_mean"], peers.GOALS[entry.env])
        if row["reached"] or row["seconds"] > limit:
            break
    return {"entry": entry.script, "seed": seed} | row


def theirs(python: Path, name: str, env: str, seed: int, limit: float) -> Row:
    output = subprocess.check_output([python, peers.__file__, name, env, str(seed), str(limit)], text=True)
    return {"entry": name, "seed": seed} | json.loads(output.splitlines()[-1])


def main(race: str, python: Path, /, limit: float = 300) -> None:
    """Race on seeds 1 to 3.

    Args:
        race: one of RACES; peers.GOALS has the scores
        python: of the peer's virtual environment
        limit: seconds of training after which an entry gives up
    """
    entry, rivals = RACES[race]
    rows = []
    for seed in (1, 2, 3):
        rows.append(ours(entry, seed, limit))
        rows += [theirs(python, name, entry.env, seed, limit) for name in rivals]
        write_table(rows, RESULTS / f"race-{race}.csv")


if __name__ == "__main__":
    tyro.cli(main)
