"""Time a world model's update at the paper's size, plain, with --compile and with bf16 too, on pixel Pendulum.

python benchmarks/speed/update_time.py dreamer dreamer_v3 planet --device cuda    # prints CSV
"""

import importlib
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from threading import Barrier, Lock
from typing import Any, Literal, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
import tyro

import common

AGENTS = {"dreamer": "Dreamer", "dreamer_v3": "Dreamer", "planet": "PlaNet"}
MODES = [(False, "float32"), (True, "float32"), (True, "bf16")]  # --compile and --precision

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


def measure(name: str, compiled: bool, precision: str, device: str, all_warm: Barrier, turn: Lock) -> None:
    """The processes compile side by side, and are then timed one at a time."""
    try:
        script = importlib.import_module(name)
        args = script.Args(**script.PAPER, pixels=True, buffer_size=1000, compile=compiled, precision=precision)
        torch.set_num_threads(args.threads)
        work = world_model_work(name, args, device)
        first = seconds(work.update, 1)
        seconds(work.update, 3)
        print(f"{name} {compiled} {precision} is warm after {first:.0f} s", file=sys.stderr, flush=True)
    finally:
        all_warm.wait()  # also after a failure, or the others would wait in vain

    with turn:
        update_ms = 1e3 * seconds(work.update, 30)
        decision_ms = 1e3 * seconds(work.decide, 30)
        print(f"{name},{compiled},{precision},{first:.0f},{update_ms:.1f},{decision_ms:.1f}", flush=True)


def main(scripts: tuple[Literal["dreamer", "dreamer_v3", "planet"], ...], /, device: str = "cuda") -> None:
    common.require(scripts, f"Name scripts from: {' '.join(AGENTS)}")
    common.pick_device(device)
    cases = [(name, compiled, precision) for name in scripts for compiled, precision in MODES]

    print("script,compile,precision,first_update_seconds,update_ms,decision_ms", flush=True)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(cases)) as pool:
        all_warm = manager.Barrier(len(cases), timeout=1800)
        turn = manager.Lock()
        pool.starmap(measure, [(*case, device, all_warm, turn) for case in cases], chunksize=1)


if __name__ == "__main__":
    tyro.cli(main)
