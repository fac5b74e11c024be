"""Export one of Berkeley CS 285's MuJoCo experts as a policy that --expert takes, and score it.

    python benchmarks/recordings/export_expert.py hopper_expert_mlp.npz Hopper-v5    # writes runs/experts/Hopper-v5/policy.pt2

The experts are in hw1/cs285/policies/experts of https://github.com/berkeleydeeprlcourse/homework_fall2023 (MIT).
Save one's arrays in an .npz as obs_mean, obs_std, and w0, b0, w1, b1, w2, b2, with weights as (inputs, outputs).
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gymnasium as gym
import numpy as np
import torch
import tyro
from run import RESULTS, record
from torch import Tensor, nn

import common


class Expert(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.arrays = nn.ParameterDict({name: torch.tensor(value).float() for name, value in np.load(path).items()})

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        arrays = self.arrays
        x = (obs - arrays["obs_mean"]) / arrays["obs_std"]
        x = (x @ arrays["w0"] + arrays["b0"]).tanh()
        x = (x @ arrays["w1"] + arrays["b1"]).tanh()
        return (x @ arrays["w2"] + arrays["b2"]).clamp(-1, 1).flatten(), state


def main(weights: Path, env_id: str, /) -> None:
    torch.set_num_threads(1)
    kwargs: dict = {"include_cfrc_ext_in_observation": False} if env_id == "Ant-v5" else {}  # as its expert sees it
    expert, env, returns = Expert(weights).requires_grad_(False), common.Recorder(gym.make(env_id, **kwargs)), []
    for seed in range(1000, 1020):
        env.reset(seed=seed)
        while not env.ended:
            env.step(expert(torch.tensor(env.obs).float(), torch.zeros(0))[0].tolist())
        returns.append(env.episode_return)

    facts = {"state_size": 0, "action_repeat": 1}
    common.export_policy(expert, torch.tensor(env.obs).float(), facts, Path("runs", "experts", env_id))
    row = {
        "task": env_id,
        "seed": 1000,
        "return_mean": np.mean(returns).round(1),
        "return_std": np.std(returns).round(1),
    }
    record(row, RESULTS / "experts.csv")


if __name__ == "__main__":
    tyro.cli(main)
