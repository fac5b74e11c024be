"""Other libraries' entries in race.py. Each runs from its own virtual environment, and imports nothing of this project.

PYTHON benchmarks/speed/peers.py ENTRY ENV SEED LIMIT    # prints the seconds and steps to the goal as JSON
"""

import importlib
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


def imitation_gail(seed: int, limit: float) -> Clock:
    """The defaults of imitation's train_adversarial with its `pendulum` config."""
    from imitation.algorithms.adversarial.gail import GAIL
    from imitation.data.types import Transitions
    from imitation.policies.base import FeedForward32Policy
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


def on_defaults(entry: str, env_id: str, seed: int, limit: float) -> Clock:
    """An entry such as sbx.PPO.16 names the library, the algorithm and the number of environments."""
    from stable_baselines3.common.env_util import make_vec_env

    library, algorithm, count = entry.split(".")
    agent_class = getattr(importlib.import_module(library), algorithm)
    clock = Clock(limit, env_id)
    model = agent_class("MlpPolicy", make_vec_env(env_id, int(count), seed), seed=seed)
    with suppress(Finished):
        while True:
            model.learn(500, reset_num_timesteps=False)  # PPO finishes its rollout
            clock.check(model.num_timesteps, lambda: evaluate(model, lambda: gym.make(env_id)))
    return clock


if __name__ == "__main__":
    torch.set_num_threads(1)
    entry, env_id, seed, limit = sys.argv[1:]
    if entry == "imitation":
        clock = imitation_gail(int(seed), float(limit))
    elif entry == "recurrent-ppo":
        clock = recurrent_ppo(int(seed), float(limit))
    else:
        clock = on_defaults(entry, env_id, int(seed), float(limit))
    print(json.dumps(clock.row))
