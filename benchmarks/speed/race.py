"""Race a script against another library to a score, and write benchmarks/results/race-RACE.csv.

    python -m venv /tmp/imitation && /tmp/imitation/bin/pip install torch==2.13.0 imitation==1.0.1
    python benchmarks/speed/race.py gail /tmp/imitation/bin/python --limit 25
    python -m venv /tmp/sb3 && /tmp/sb3/bin/pip install torch==2.13.0 sb3-contrib==2.9.2 mujoco==3.11.0 imageio
    python benchmarks/speed/race.py sac_rnn /tmp/sb3/bin/python --limit 240
    python benchmarks/speed/race.py ppo-cartpole /tmp/sb3/bin/python
    python benchmarks/speed/race.py ppo-hopper /tmp/sb3/bin/python --limit 180

The clock runs from building the agent to the first policy that scores the goal, and leaves out evaluation. The entries
take turns, on one thread. Run it on an idle machine.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro

from benchmarks.shared import RESULTS, Row, write_table
from benchmarks.speed import peers
from benchmarks.timed_scores import timed_scores


class Entry(NamedTuple):
    script: str
    flags: str
    every: int  # steps between the policies that are scored
    goal: float = peers.GOALS["Pendulum-v1"]


# These settings were chosen on seeds from 101, as the peers' are their libraries' tuned ones.
GAIL = f"""--dataset {peers.DEMOS} --num-envs 16 --batch-size 512 --actor-lr 4e-3 --critic-lr 5e-3
    --discriminator-lr 4e-3 --discriminator-steps 6 --entropy-bonus 0.01 --first-log-std 0"""
PPO = "--algo rl --num-envs 16 --lam 0.95 --actor-lr 2e-3"
CARTPOLE = f"{PPO} --env CartPole-v1 --gamma 0.99 --total-timesteps 100000"
HOPPER = f"""{PPO} --env Hopper-v5 --gamma 0.995 --total-timesteps 1000000 --rollout-steps 2048 --batch-size 512
    --first-log-std -0.5"""

RACES = {  # our entry, and those of peers.py
    "gail": (Entry("gail", GAIL, 4096), ["imitation", "imitation-like-ours"]),
    "sac_rnn": (Entry("sac_rnn", "", 1000), ["recurrent-ppo"]),
    "ppo-cartpole": (Entry("gail", CARTPOLE, 2048, peers.GOALS["CartPole-v1"]), ["sb3-cartpole"]),
    "ppo-hopper": (Entry("gail", HOPPER, 8192, peers.GOALS["Hopper-v5"]), ["sb3-hopper"]),
}


def ours(entry: Entry, seed: int, limit: float) -> Row:
    """The row of the first policy at the goal or past the limit, or else of the last."""
    row: Row = {}
    for result in timed_scores(entry.script, f"{entry.flags} --seed {seed}", entry.every, limit):
        row = peers.race_row(result["seconds"], int(result["steps"]), result["return_mean"], entry.goal)
        if row["reached"] or row["seconds"] > limit:
            break
    return {"entry": entry.script, "seed": seed} | row


def theirs(python: Path, name: str, seed: int, limit: float) -> Row:
    output = subprocess.check_output([python, peers.__file__, name, str(seed), str(limit)], text=True)
    return {"entry": name, "seed": seed} | json.loads(output.splitlines()[-1])


def main(race: Literal["gail", "sac_rnn", "ppo-cartpole", "ppo-hopper"], python: Path, /, limit: float = 300) -> None:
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
        rows += [theirs(python, name, seed, limit) for name in rivals]
        write_table(rows, RESULTS / f"race-{race}.csv")


if __name__ == "__main__":
    tyro.cli(main)
