"""What the benchmarks of updates share: a timer, and a world model that is ready to update."""

import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import common

AGENTS = {"dreamer": "Dreamer", "dreamer_v3": "Dreamer", "planet": "PlaNet"}

Work = Callable[[], torch.Tensor]


class WorldModelWork(NamedTuple):
    update: Work
    decide: Work


def seconds(work: Work, repeats: int) -> float:
    """The median. Reading a result back waits for the GPU."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work().tolist()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def world_model_work(name: str, args: Any, device: str) -> WorldModelWork:
    """An update and a decision of a new agent, whose replay buffer holds four random episodes."""
    script = importlib.import_module(name)
    agent_class = getattr(script, AGENTS[name])
    with common.make_env(args) as env:
        agent = agent_class(env.observation_space, env.action_space, args, device)
        replay = script.make_replay(agent, args)
        for seed in range(4):
            env.reset(seed=seed)
            while not env.ended:
                env.step(agent.actions.random().tolist())
                row = script.make_row(agent, env.obs, env.action, env.reward, env.terminated)
                replay.add(row)
                agent.model.track(row)
    policy = script.Policy(agent)

    def update() -> torch.Tensor:
        batch = replay.sample(args.batch_size, args.batch_length, device)
        return agent.update(batch)["losses/model"]

    def decide() -> torch.Tensor:
        state = torch.zeros(policy.state_size, device=device)
        action, _ = policy.act(row, state, explore=True)
        return action

    return WorldModelWork(update, decide)
