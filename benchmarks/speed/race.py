"""Race a script against another library to a score, and write benchmarks/results/race-RACE.csv.

    python -m venv /tmp/imitation && /tmp/imitation/bin/pip install torch==2.13.0 imitation==1.0.1
    python benchmarks/speed/race.py gail /tmp/imitation/bin/python --limit 25
    python -m venv /tmp/sb3 && /tmp/sb3/bin/pip install torch==2.13.0 sb3-contrib==2.9.2 mujoco==3.11.0 imageio
    python benchmarks/speed/race.py sac_rnn /tmp/sb3/bin/python --limit 240
    python benchmarks/speed/race.py ppo-cartpole /tmp/sb3/bin/python
    python benchmarks/speed/race.py ppo-hopper /tmp/sb3/bin/python --limit 180

The clock runs from building the agent to the first evaluation at the goal, and stops during evaluations. The entries
take turns, on one thread. Run it on an idle machine.
"""

import importlib
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import peers
import tyro
from run import RESULTS, write_rows

# These settings were chosen on seeds from 101, as the peers' are their libraries' tuned ones.
GAIL: dict[str, Any] = {
    "num_envs": 16, "batch_size": 512, "policy_lr": 4e-3, "critic_lr": 5e-3,
    "discriminator_lr": 4e-3, "discriminator_steps": 6,
}  # fmt: skip
PPO: dict[str, Any] = {"algo": "rl", "num_envs": 16, "gamma": 0.99, "lam": 0.95, "entropy_bonus": 0.0}
HOPPER: dict[str, Any] = {
    "env": "Hopper-v5", "total_timesteps": 10**6, "gamma": 0.995, "rollout_steps": 2048, "batch_size": 512,
    "first_log_std": -0.5,
}  # fmt: skip
RACES: dict[str, tuple[str, dict[str, Any], list[str]]] = {  # our script, its settings, and the peers
    "gail": ("gail", GAIL | {"demos": peers.DEMOS, "eval_every": 4096}, ["imitation", "imitation-like-ours"]),
    "sac_rnn": ("sac_rnn", {"eval_every": 1000}, ["recurrent-ppo"]),
    "ppo-cartpole": ("gail", PPO | {"env": "CartPole-v1", "eval_every": 2048}, ["sb3-cartpole"]),
    "ppo-hopper": ("gail", PPO | HOPPER | {"eval_every": 8192}, ["sb3-hopper"]),
}


def ours(name: str, seed: int, limit: float, **settings: Any) -> dict[str, Any]:
    script, folder = importlib.import_module(name), Path("runs/benchmarks/race", name)
    args = script.Args(**settings, seed=seed, run_dir=folder, overwrite=True, device="cpu")
    clock, evaluate, scores = (
        peers.Clock(limit, args.env if args.env in peers.GOALS else "Pendulum-v1"),
        script.evaluate,
        {},
    )

    def timed(*arguments: Any) -> dict[str, float]:
        def score() -> float:
            scores.update(evaluate(*arguments))
            return scores["return_mean"]

        clock.check(clock.row.get("steps", 0) + args.eval_every, score)
        return scores

    with patch.object(script, "evaluate", timed), suppress(peers.Finished):
        script.train(args)
    return clock.row


def main(race: Literal["gail", "sac_rnn", "ppo-cartpole", "ppo-hopper"], python: Path, /, limit: float = 300) -> None:
    """Race on seeds 1 to 3.

    Args:
        race: one of RACES; peers.GOALS has the scores
        python: of the peer's virtual environment
        limit: seconds of training after which an entry gives up
    """
    rows, (script, settings, entries) = [], RACES[race]
    for seed in (1, 2, 3):
        rows.append({"entry": script, "seed": seed} | ours(script, seed, limit, **settings))
        for entry in entries:
            output = subprocess.check_output([python, peers.__file__, entry, str(seed), str(limit)], text=True)
            rows.append({"entry": entry, "seed": seed} | json.loads(output.splitlines()[-1]))
        write_rows(rows, RESULTS / f"race-{race}.csv")


if __name__ == "__main__":
    tyro.cli(main)
