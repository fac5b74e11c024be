"""Other libraries' entries in race.py. Each runs from its own virtual environment, and imports nothing of this project.

PYTHON benchmarks/peers.py ENTRY SEED LIMIT    # prints the seconds and steps to the goal as JSON
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch

GOAL, DEMOS = -250, "runs/demos/pendulum_expert_sb2.npz"


class Finished(Exception):
    pass


class Clock:
    """Counts the seconds of training, without those of evaluation. It ends the run at the goal or the limit."""

    def __init__(self, limit: float) -> None:
        self.limit, self.began = limit, time.perf_counter()
        self.row: dict[str, Any] = {}

    def check(self, steps: int, evaluate: Callable[[], float]) -> None:
        paused = time.perf_counter()
        seconds, score = paused - self.began, evaluate()
        self.began += time.perf_counter() - paused
        self.row = {"reached": score >= GOAL, "seconds": round(seconds, 1), "steps": steps, "return": round(score)}
        if score >= GOAL or seconds > self.limit:
            raise Finished


def evaluate(model: Any, make: Callable[[], gym.Env], prepare: Callable = np.asarray) -> float:
    """The most likely actions, on the 20 starts that the scripts use."""
    envs, state, total = [make() for _ in range(20)], None, 0.0
    obs = [env.reset(seed=1000 + index)[0] for index, env in enumerate(envs)]
    for step in range(200):
        actions, state = model.predict(prepare(np.stack(obs)), state, np.full(20, step == 0), deterministic=True)
        outcomes = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        obs, total = [outcome[0] for outcome in outcomes], total + sum(float(outcome[1]) for outcome in outcomes)
    return total / 20


def imitation_gail(seed: int, limit: float, like_ours: bool) -> Clock:
    """The defaults of imitation's train_adversarial with its `pendulum` config, or else gail.py's settings."""
    from imitation.algorithms.adversarial.gail import GAIL
    from imitation.data.types import Transitions
    from imitation.policies.base import FeedForward32Policy, NormalizeFeaturesExtractor
    from imitation.rewards.reward_nets import BasicRewardNet, NormalizedRewardNet
    from imitation.util.networks import RunningNorm
    from imitation.util.util import make_vec_env
    from stable_baselines3 import PPO

    clock, file = Clock(limit), np.load(DEMOS)
    obs, acts, done = file["obs"].astype(np.float32), file["actions"].clip(-2, 2), np.roll(file["episode_starts"], -1)
    demos = Transitions(obs, acts, np.full(len(obs), {}), np.roll(obs, -1, 0), done)  # GAIL ignores the next state
    envs = make_vec_env("Pendulum-v1", rng=np.random.default_rng(seed), n_envs=8)
    spaces = envs.observation_space, envs.action_space

    if like_ours:
        ppo = PPO(
            "MlpPolicy", envs, learning_rate=2e-3, n_steps=128, batch_size=256, gamma=0.98, gae_lambda=0.8,
            ent_coef=0.01, policy_kwargs={"features_extractor_class": NormalizeFeaturesExtractor}, seed=seed,
        )  # fmt: skip
        net = BasicRewardNet(*spaces, hid_sizes=(64, 64), normalize_input_layer=RunningNorm)
        settings = {"demo_batch_size": 256, "n_disc_updates_per_round": 8, "disc_opt_kwargs": {"lr": 2e-3}}
    else:
        ppo = PPO(FeedForward32Policy, envs, n_steps=256, seed=seed)
        net = NormalizedRewardNet(BasicRewardNet(*spaces, normalize_input_layer=RunningNorm), RunningNorm)
        settings = {"demo_batch_size": 1024, "n_disc_updates_per_round": 4}

    trainer = GAIL(demonstrations=demos, venv=envs, gen_algo=ppo, reward_net=net, **settings)
    with suppress(Finished):
        while True:
            trainer.train(4096)
            clock.check(ppo.num_timesteps, lambda: evaluate(ppo, lambda: gym.make("Pendulum-v1")))
    return clock


def recurrent_ppo(seed: int, limit: float) -> Clock:
    """RL Zoo's settings for PendulumNoVel-v1, from hyperparams/ppo_lstm.yml in rl_zoo3 2.9.2."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def make() -> gym.Env:
        return gym.wrappers.TransformObservation(
            gym.make("Pendulum-v1"), lambda obs: obs * np.array([1, 1, 0], np.float32), None
        )

    clock, envs = Clock(limit), VecNormalize(make_vec_env(make, 4, seed), gamma=0.9)
    sizes = {"lstm_hidden_size": 64, "enable_critic_lstm": True, "net_arch": {"pi": [64], "vf": [64]}}
    ppo = RecurrentPPO(
        "MlpLstmPolicy", envs, learning_rate=1e-3, n_steps=1024, gamma=0.9, use_sde=True, sde_sample_freq=4,
        policy_kwargs=sizes | {"ortho_init": False, "activation_fn": torch.nn.ReLU}, seed=seed,
    )  # fmt: skip
    with suppress(Finished):
        while True:
            ppo.learn(4096, reset_num_timesteps=False)
            clock.check(ppo.num_timesteps, lambda: evaluate(ppo, make, envs.normalize_obs))
    return clock


ENTRIES: dict[str, Callable[[int, float], Clock]] = {
    "imitation": lambda seed, limit: imitation_gail(seed, limit, like_ours=False),
    "imitation-like-ours": lambda seed, limit: imitation_gail(seed, limit, like_ours=True),
    "recurrent-ppo": recurrent_ppo,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(ENTRIES[sys.argv[1]](int(sys.argv[2]), float(sys.argv[3])).row))
