"""Score the scripted experts, and random actions, on the 50 evaluation episodes: benchmarks/results/scripted.csv."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from run import RESULTS, write_rows

import gail
from folio_envs import experts


def mean_return(name: str, expert: Callable[[np.ndarray], Any] | None) -> float:
    env, total = gail.make_env(gail.Args(env=name)), 0.0
    env.action_space.seed(0)
    for seed in range(1000, 1050):
        env.reset(seed=seed)
        while not env.ended:
            action = expert(env.obs) if expert else env.action_space.sample()
            env.step(np.reshape(action, -1).tolist() if isinstance(env.action_space, gym.spaces.Box) else action)
        total += env.episode_return
    return round(total / 50, 1)


if __name__ == "__main__":
    rows = [
        {"env": name, "expert": mean_return(name, getattr(experts, expert)), "random": mean_return(name, None)}
        for name, expert in gail.SCRIPTED.items()
    ]
    write_rows(rows, RESULTS / "scripted.csv")
