"""On each of POPGym's tasks, train briefly, export, and play an episode with the exported policy.

python benchmarks/experiments/popgym_suite.py    # needs the popgym extra; writes benchmarks/results/popgym.csv
"""

import importlib
import tempfile
from pathlib import Path

import gymnasium as gym
import torch
from run import RESULTS, write_rows

import common

SCRIPTS = ("sac_rnn", "dreamer_v3")
BRIEFLY = {"total_timesteps": 240, "prefill": 200, "eval_episodes": 1, "device": "cpu"}  # ten updates


def play_export(folder: Path, env_id: str) -> None:
    """In the task's own spaces."""
    with gym.make(env_id) as env:
        policy, facts = common.load_policy(folder / "policy.pt2", env.observation_space)
        (obs, _), state, ended = env.reset(seed=0), torch.zeros(facts["state_size"]), False
        while not ended:
            action, state = policy(common.as_tensors(obs, env.observation_space), state)
            assert env.action_space.contains(action.numpy()[()]), f"{action} is no action of {env_id}"
            obs, _, terminated, truncated, _ = env.step(action.numpy()[()])
            ended = terminated or truncated


def outcome(name: str, env_id: str) -> str:
    script = importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            script.train(script.Args(env=f"popgym:{env_id}", run_dir=Path(folder), export=True, **BRIEFLY))
        except common.UserError as error:
            return str(error)
        play_export(Path(folder), env_id)
    return "works"


def main() -> None:
    importlib.import_module("popgym")
    tasks = sorted(name for name in gym.registry if name.startswith("popgym-"))
    rows = [{"task": task} | {script: outcome(script, task) for script in SCRIPTS} for task in tasks]
    write_rows(rows, RESULTS / "popgym.csv")


if __name__ == "__main__":
    main()
