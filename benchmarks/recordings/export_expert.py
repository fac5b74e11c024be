"""Export one of Berkeley CS 285's MuJoCo experts as runs/experts/ENV/policy.pt2, which --expert takes, and score it.

    python benchmarks/recordings/export_expert.py hopper_expert_mlp.npz Hopper-v5

The experts are in hw1/cs285/policies/experts of https://github.com/berkeleydeeprlcourse/homework_fall2023 (MIT).
Save one's arrays in an .npz as obs_mean, obs_std, and w0, b0, w1, b1, w2, b2, with weights as (inputs, outputs).
The score goes into benchmarks/results/experts.csv.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

import common
from benchmarks.shared import RESULTS, replace_rows

ENV_KWARGS: dict[str, dict] = {"Ant-v5": {"include_cfrc_ext_in_observation": False}}  # as its expert sees it


class Expert(nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.arrays = nn.ParameterDict({name: torch.tensor(value).float() for name, value in np.load(path).items()})

    def forward(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        arrays = self.arrays
        x = (obs - arrays["obs_mean"]) / arrays["obs_std"]
        x = (x @ arrays["w0"] + arrays["b0"]).tanh()
        x = (x @ arrays["w1"] + arrays["b1"]).tanh()
        action = (x @ arrays["w2"] + arrays["b2"]).clamp(-1, 1)
        return action.flatten(), state


def episode_return(expert: Expert, env: common.Recorder, seed: int) -> float:
    env.reset(seed=seed)
    while not env.ended:
        action, _ = expert(torch.tensor(env.obs).float(), torch.zeros(0))
        env.step(action.tolist())
    return env.episode_return


def main(weights: Path, env_id: str, /) -> None:
    torch.set_num_threads(1)
    expert = Expert(weights).requires_grad_(False)
    with common.Recorder(gym.make(env_id, **ENV_KWARGS.get(env_id, {}))) as env:
        returns = [episode_return(expert, env, common.FIRST_SEED + index) for index in range(20)]

    facts = {"state_size": 0, "action_repeat": 1}
    common.export_policy(expert, torch.tensor(env.obs).float(), facts, Path("runs", "experts", env_id))
    row = {
        "task": env_id,
        "seed": common.FIRST_SEED,
        "return_mean": np.mean(returns).round(1),
        "return_std": np.std(returns).round(1),
    }
    replace_rows([row], RESULTS / "experts.csv")


if __name__ == "__main__":
    tyro.cli(main)
