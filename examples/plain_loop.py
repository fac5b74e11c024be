"""Dreamer learns Pendulum from a plain Gymnasium loop, with no Run and no run directory.

    python examples/plain_loop.py

The agent, its replay buffer and its update need only two spaces and an Args, so they fit into a loop of your own.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gymnasium as gym
import torch

import dreamer


def train(env: gym.Env, args: dreamer.Args) -> dreamer.Policy:
    agent = dreamer.Dreamer(env.observation_space, env.action_space, args)
    policy = dreamer.Policy(agent)
    replay = dreamer.make_replay(agent, args)

    def store(row: dreamer.Tensors) -> None:
        replay.add(row)
        agent.model.track(row)  # the statistics that standardise observations and rewards

    ended = True
    for step in range(1, args.total_timesteps + 1):
        if ended:
            obs, _ = env.reset(seed=int(torch.randint(2**31, ())))
            state = torch.zeros(policy.state_size)
            row = dreamer.make_row(agent, obs)
            store(row)

        if step <= args.prefill:
            action = agent.actions.random()
        else:
            action, state = policy.act(row, state, explore=True)
        obs, reward, terminated, truncated, _ = env.step(action.numpy())
        ended = terminated or truncated
        row = dreamer.make_row(agent, obs, action, float(reward), terminated)
        store(row)

        if step > args.prefill and step % args.update_every == 0:
            agent.update(replay.sample(args.batch_size, args.batch_length))
    return policy


def episode_return(env: gym.Env, policy: dreamer.Policy, seed: int) -> float:
    obs, _ = env.reset(seed=seed)
    state = torch.zeros(policy.state_size)
    total = 0.0
    while True:
        action, state = policy(torch.tensor(obs), state)
        obs, reward, terminated, truncated, _ = env.step(action.numpy())
        total += float(reward)
        if terminated or truncated:
            return total


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(1)
    with gym.make("Pendulum-v1") as env:
        policy = train(env, dreamer.Args())
        returns = [episode_return(env, policy, seed) for seed in range(1000, 1020)]
    print(f"Mean return over {len(returns)} episodes: {sum(returns) / len(returns):.0f}")
