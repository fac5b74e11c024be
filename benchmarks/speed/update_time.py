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
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import tyro

AGENTS = {"dreamer": "Dreamer", "dreamer_v3": "Dreamer", "planet": "PlaNet"}


def seconds(work: Callable[[], Any], repeats: int) -> float:
    """The median. Reading a result back waits for the GPU."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work().tolist()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def ready_to_update(name: str, args: Any, device: str) -> tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]:
    """A function that makes one update from four random episodes, and one that makes a decision."""
    script = importlib.import_module(name)
    with script.make_env(args) as env:
        agent = getattr(script, AGENTS[name])(env, args, device)
        policy, replay = script.Policy(agent), script.make_replay(agent, args)
        for seed in range(4):
            env.reset(seed=seed)
            while not env.ended:
                env.step(agent.actions.random().tolist())
                row = script.make_row(agent, env.obs, env.action, env.reward, env.terminated)
                replay.add(row)
                agent.model.track(row)

    def update() -> torch.Tensor:
        return agent.update(replay.sample(args.batch_size, args.batch_length, device))["losses/model"]

    return update, lambda: policy.act(row, torch.zeros(sum(policy.sizes), device=device), explore=True)[0]


def measure(name: str, compiled: bool, precision: str, device: str, all_warm: Any, turn: Any) -> None:
    script = importlib.import_module(name)
    args = script.Args(**script.PAPER, pixels=True, buffer_size=1000, compile=compiled, precision=precision)
    torch.set_num_threads(args.threads)
    update, decide = ready_to_update(name, args, device)

    first = seconds(update, 1)
    seconds(update, 3)
    print(f"{name} {compiled} {precision} is warm after {first:.0f} s", file=sys.stderr, flush=True)
    all_warm.wait()  # the processes compile side by side, and are then timed one at a time
    with turn:
        update_ms, decision_ms = 1e3 * seconds(update, 30), 1e3 * seconds(decide, 30)
        print(f"{name},{compiled},{precision},{first:.0f},{update_ms:.1f},{decision_ms:.1f}", flush=True)


def main(scripts: tuple[str, ...], /, device: str = "cuda") -> None:
    cases = [(name, *mode) for name in scripts for mode in [(False, "float32"), (True, "float32"), (True, "bf16")]]
    print("script,compile,precision,first_update_seconds,update_ms,decision_ms", flush=True)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(cases)) as pool:
        shared = (device, manager.Barrier(len(cases), timeout=1800), manager.Lock())
        pool.starmap(measure, [case + shared for case in cases], chunksize=1)


if __name__ == "__main__":
    tyro.cli(main)
