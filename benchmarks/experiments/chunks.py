"""Diffusion Policy's joins and delays, and its defaults on a log of torques. Rows go to benchmarks/results/chunks.csv.

python benchmarks/run.py diffusion_policy pusht pusht-90 routes
python benchmarks/experiments/chunks.py pusht                   # those runs again, under each variant
python benchmarks/experiments/chunks.py pusht-90 routes --variants unjoined
python benchmarks/experiments/chunks.py pendulum-log            # this one also trains
"""

import csv
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import gymnasium as gym
import torch
import tyro

import common
import diffusion_policy as dp
from benchmarks.shared import RESULTS, RUNS, Row, replace_rows, run_script, tasks_of
from folio_envs.data import make_env, open_demonstrations
from folio_envs.experts import pendulum

VARIANTS: dict[str, dict[str, Any]] = {
    "unjoined": {"candidates": 1, "fade": False},
    "delay-2": {"delay": 2},
    "delay-4": {"delay": 4},
}


def scored_again(path: Path, settings: dict[str, Any]) -> Row:
    """On the final evaluation's starts, and on any held-out episodes."""
    args = replace(common.resolve(dp.Args(evaluate=path, **settings)), evaluate=None)
    env, episodes, _ = open_demonstrations(args)
    assert episodes is not None
    agent = dp.DiffusionPolicy(env.observation_space, env.action_space, args)
    common.load_weights(agent, path)
    data = dp.Windows(episodes, agent.policy, args)

    scores = common.evaluate(dp.make_player(agent), args, make_env)
    if data.split.held_out:
        scores |= common.join_scores(dp.replay(agent, data, data.split.held_out), args.delay)
    return scores


def cloned_from_log(seed: int) -> Row:
    """With no flags and no environment, from 40 episodes of a controller that swings up a pendulum."""
    folder = RUNS / "diffusion_policy" / "pendulum-log"
    folder.mkdir(parents=True, exist_ok=True)
    env = gym.make("Pendulum-v1")
    with (folder / "log.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["episode", "obs_0", "obs_1", "obs_2", "action_0"])
        for episode in range(40):
            obs, _ = env.reset(seed=episode)
            for _ in range(200):
                torque = pendulum(obs)
                writer.writerow([episode, *obs, torque])
                obs, *_ = env.step([torque])

    result = run_script("diffusion_policy", f"--dataset {folder / 'log.csv'} --seed {seed}", folder / f"seed-{seed}")
    args = dp.Args(evaluate=folder / f"seed-{seed}" / "last.pt", env="Pendulum-v1", device="cpu")
    controller = common.Player(lambda envs, state: (torch.tensor([[pendulum(e.obs)] for e in envs]), state), {})
    controlled = common.evaluate(controller, common.resolve(args))
    return result | dp.train(args) | {"controller_return_mean": controlled["return_mean"]}


def main(tasks: tuple[str, ...], /, variants: tuple[str, ...] = tuple(VARIANTS), seeds: tuple[int, ...] = ()) -> None:
    """Score finished runs of benchmarks/run.py again.

    Args:
        tasks: names from benchmarks/tasks/diffusion_policy.toml, or pendulum-log
        variants: of unjoined, delay-2 and delay-4
        seeds: by default the task's own, and 1 for pendulum-log
    """

    def record(task: str, variant: str, seed: int, scores: Row) -> None:
        row = {"task": task, "variant": variant, "seed": seed}
        row |= {name: round(x, 3) if isinstance(x, float) else x for name, x in scores.items()}
        print(row, flush=True)
        replace_rows([row], RESULTS / "chunks.csv", by=("task", "variant", "seed"))

    torch.set_num_threads(1)
    for task in tasks:
        if task == "pendulum-log":
            for seed in seeds or [1]:
                record(task, "defaults", seed, cloned_from_log(seed))
            continue
        for seed in seeds or tasks_of("diffusion_policy", [task])[task]["seeds"]:
            path = RUNS / "diffusion_policy" / task / f"seed-{seed}" / "last.pt"
            for variant in variants:
                record(task, variant, seed, scored_again(path, VARIANTS[variant]))


if __name__ == "__main__":
    tyro.cli(main)
