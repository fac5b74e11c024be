"""On each of POPGym's tasks, train briefly, export, and play an episode with the exported policy.

python benchmarks/experiments/popgym_suite.py    # needs the popgym extra; writes benchmarks/results/popgym.csv
"""

import importlib
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import gymnasium as gym
import torch

import common
from benchmarks.shared import RESULTS, write_table

SCRIPTS = ("sac_rnn", "dreamer_v3")
BRIEFLY = {"total_timesteps": 240, "prefill": 200, "eval_episodes": 1, "device": "cpu"}  # ten updates


def play_export(folder: Path, env_id: str) -> None:
    """In the task's own spaces."""
    with gym.make(env_id) as env:
        policy, facts = common.load_policy(folder / "policy.pt2", env.observation_space)
        obs, _ = env.reset(seed=0)
        state = torch.zeros(facts["state_size"])
        ended = False
        while not ended:
            output, state = policy(common.as_tensors(obs, env.observation_space), state)
            action = output.numpy()[()]  # a scalar, if it has no axes
            assert env.action_space.contains(action), f"{action} is no action of {env_id}"
            obs, _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated


def outcome(name: str, env_id: str) -> str:
    script = importlib.import_module(name)
    with TemporaryDirectory() as folder:
        try:
            script.train(script.Args(env=f"popgym:{env_id}", run_dir=Path(folder), export=True, **BRIEFLY))
        except common.UserError as error:
            return str(error)
        play_export(Path(folder), env_id)
    return "works"


def main() -> None:
    importlib.import_module("popgym")
    tasks = sorted(name for name in gym.registry if name.startswith("popgym-"))
    rows = []
    for task in tasks:
        outcomes = {script: outcome(script, task) for script in SCRIPTS}
        rows.append({"task": task, **outcomes})
    write_table(rows, RESULTS / "popgym.csv")


if __name__ == "__main__":
    main()
