"""Other libraries' entries in race.py. Each runs from its own virtual environment, and imports nothing of this project.

PYTHON benchmarks/speed/peers.py ENTRY SEED LIMIT    # prints the seconds and steps to the goal as JSON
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
import torch._dynamo  # the first optimiser would import it, which takes seconds, on the clock

DEMOS = "runs/demos/pendulum_expert_sb2.npz"
GOALS = {"Pendulum-v1": -250, "CartPole-v1": 475, "Hopper-v5": 1200}  # a hopper that stands still earns 1,000


class Finished(Exception):
    pass


def race_row(seconds: float, steps: int, score: float, goal: float) -> dict[str, Any]:
    return {"reached": bool(score >= goal), "seconds": round(seconds, 1), "steps": steps, "return": round(score)}


class Clock:
    """Counts the seconds of training, without those of evaluation. It ends the run at the goal or the limit."""

    def __init__(self, limit: float, env_id: str = "Pendulum-v1") -> None:
        self.limit = limit
        self.goal = GOALS[env_id]
        self.began = time.perf_counter()
        self.row: dict[str, Any] = {}

    def check(self, steps: int, evaluate: Callable[[], float]) -> None:
        paused = time.perf_counter()
        seconds = paused - self.began
        score = evaluate()
        self.began += time.perf_counter() - paused
        self.row = race_row(seconds, steps, score, self.goal)
        if self.row["reached"] or seconds > self.limit:
            raise Finished


def evaluate(model: Any, make: Callable[[], gym.Env], prepare: Callable = np.asarray) -> float:
    """The most likely actions, on the 20 starts that the scripts use."""
    envs = [make() for _ in range(20)]
    obs = [env.reset(seed=1000 + index)[0] for index, env in enumerate(envs)]
    playing = set(range(20))
    state = None
    total = 0.0
    while playing:
        starts = np.full(20, state is None)
        actions, state = model.predict(prepare(np.stack(obs)), state, starts, deterministic=True)
        for index in sorted(playing):
            obs[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total += float(reward)
            if terminated or truncated:
                playing.remove(index)
    return total / 20


def imitation_gail(seed: int, limit: float, like_ours: bool) -> Clock:
    """The defaults of imitation's train_adversarial with its `pendulum` config, or else settings like gail.py's."""
    from imitation.algorithms.adversarial.gail import GAIL
    from imitation.data.types import Transitions
    from imitation.policies.base import FeedForward32Policy, NormalizeFeaturesExtractor
    from imitation.rewards.reward_nets import BasicRewardNet, NormalizedRewardNet
    from imitation.util.networks import RunningNorm
    from imitation.util.util import make_vec_env
    from stable_baselines3 import PPO

    clock = Clock(limit)
    file = np.load(DEMOS)
    obs = file["obs"].astype(np.float32)
    actions = file["actions"].clip(-2, 2)
    infos = np.full(len(obs), {})
    next_obs = np.roll(obs, -1, 0)  # wrong at an episode's end, but GAIL ignores it
    ended = np.roll(file["episode_starts"], -1)
    demos = Transitions(obs, actions, infos, next_obs, ended)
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
        without_velocity = np.array([1, 1, 0], np.float32)
        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda obs: obs * without_velocity, None)

    clock = Clock(limit)
    envs = VecNormalize(make_vec_env(make, 4, seed), gamma=0.9)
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


def sb3_ppo(env_id: str, limit: float, every: int, build: Callable[[], Any]) -> Clock:
    clock = Clock(limit, env_id)
    ppo = build()
    prepare = getattr(ppo.get_vec_normalize_env(), "normalize_obs", np.asarray)

    def check(*_: object) -> bool:
        if ppo.num_timesteps % every == ppo.n_envs and ppo.num_timesteps > every:  # the first step after an update
            clock.check(ppo.num_timesteps - ppo.n_envs, lambda: evaluate(ppo, lambda: gym.make(env_id), prepare))
        return True

    with suppress(Finished):
        ppo.learn(100_000 if env_id == "CartPole-v1" else 1_000_000, check)
    return clock


def sb3_cartpole(seed: int, limit: float) -> Clock:
    """RL Zoo's settings for CartPole-v1, from hyperparams/ppo.yml in rl_zoo3 2.9.2."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def build() -> Any:
        return PPO(
            "MlpPolicy", make_vec_env("CartPole-v1", 8, seed), lambda left: 1e-3 * left, n_steps=32, batch_size=256,
            n_epochs=20, gamma=0.98, gae_lambda=0.8, clip_range=lambda left: 0.2 * left, seed=seed,
        )  # fmt: skip

    return sb3_ppo("CartPole-v1", limit, 2048, build)


def sb3_hopper(seed: int, limit: float) -> Clock:
    """RL Zoo's settings for Hopper, from the same file."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    def build() -> Any:
        envs = VecNormalize(make_vec_env("Hopper-v5", 1, seed), gamma=0.999)
        sizes = {"log_std_init": -2, "ortho_init": False, "net_arch": {"pi": [256, 256], "vf": [256, 256]}}
        return PPO(
            "MlpPolicy", envs, 9.80828e-05, n_steps=512, batch_size=32, n_epochs=5, gamma=0.999, gae_lambda=0.99,
            ent_coef=0.00229519, vf_coef=0.835671, max_grad_norm=0.7, seed=seed,
            policy_kwargs=sizes | {"activation_fn": torch.nn.ReLU},
        )  # fmt: skip

    return sb3_ppo("Hopper-v5", limit, 8192, build)


ENTRIES: dict[str, Callable[[int, float], Clock]] = {
    "imitation": lambda seed, limit: imitation_gail(seed, limit, like_ours=False),
    "imitation-like-ours": lambda seed, limit: imitation_gail(seed, limit, like_ours=True),
    "recurrent-ppo": recurrent_ppo,
    "sb3-cartpole": sb3_cartpole,
    "sb3-hopper": sb3_hopper,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    entry, seed, limit = sys.argv[1:]
    clock = ENTRIES[entry](int(seed), float(limit))
    print(json.dumps(clock.row))
