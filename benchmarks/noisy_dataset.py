"""Record an exported expert with noise on its actions, under D4RL's keys.

python benchmarks/noisy_dataset.py runs/experts/Hopper-v5/policy.pt2 Hopper-v5 runs/data/hopper_noisy.hdf5
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gymnasium as gym
import h5py
import numpy as np
import torch
import tyro

import common


def main(expert: Path, env_id: str, output: Path, /, rows: int = 100_000, noise: float = 0.2, copies: int = 1) -> None:
    """Record a data set.

    Args:
        expert: a policy.pt2 without memory, with actions in [-1, 1]
        env_id: its environment
        output: the HDF5 file to write
        rows: steps to record
        noise: the standard deviation of the Gaussian noise
        copies: write the rows this many times, for a large file in little time
    """
    torch.set_num_threads(1)
    env, random, steps = common.Recorder(gym.make(env_id)), np.random.default_rng(0), []
    policy, _ = common.load_policy(expert, env.observation_space)
    for row in range(rows):
        if env.ended:
            env.reset(seed=10_000 + row)
        obs = env.obs
        action = policy(torch.tensor(obs).float(), torch.zeros(0))[0].numpy()
        action = np.clip(action + random.normal(0, noise, action.shape), -1, 1)
        _, reward, terminated, truncated, _ = env.step(action.tolist())
        steps.append((obs, action, reward, terminated, truncated or row == rows - 1))

    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    output.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(output, "w") as file:
        for key, column in zip(keys, zip(*steps, strict=True), strict=True):
            file[key] = np.array(copies * column)


if __name__ == "__main__":
    tyro.cli(main)
