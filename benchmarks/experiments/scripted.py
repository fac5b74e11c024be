"""Score the scripted experts, and random actions, on the first 20 and the first 50 evaluation episodes.

python benchmarks/experiments/scripted.py    # writes benchmarks/results/scripted.csv
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import gymnasium as gym
import numpy as np

import common
from benchmarks.shared import RESULTS, Row, write_table
from folio_envs import experts

EPISODES = (20, 50)  # a script's default, and the reference scores of the worked study


def mean_return(env: common.Recorder, policy: Callable[[np.ndarray], Any], episodes: int) -> float:
    total = 0.0
    for index in range(episodes):
        env.reset(seed=common.FIRST_SEED + index)
        while not env.ended:
            action = policy(env.obs)
            if isinstance(env.action_space, gym.spaces.Box):
                action = np.reshape(action, -1).tolist()
            env.step(action)
        total += env.episode_return
    return round(total / episodes, 1)


def measure(env_id: str, expert: str, episodes: int) -> Row:
    with common.make_env(common.RunArgs(env_id)) as env:
        env.action_space.seed(0)
        return {
            "env": env_id,
            "episodes": episodes,
            "expert": mean_return(env, getattr(experts, expert), episodes),
            "random": mean_return(env, lambda _: env.action_space.sample(), episodes),
        }


if __name__ == "__main__":
    rows = [measure(env_id, expert, episodes) for env_id, expert in experts.SCRIPTED.items() for episodes in EPISODES]
    write_table(rows, RESULTS / "scripted.csv")
