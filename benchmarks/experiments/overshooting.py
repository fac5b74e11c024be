"""Does latent overshooting improve long predictions? Writes benchmarks/results/overshooting.csv.

    python benchmarks/experiments/overshooting.py 1 2 3    # the seeds; about five minutes each

Each of PlaNet's three transition models is fitted, with and without overshooting, to the same 30 episodes of random
actions on Pendulum with an action repeat of 4. It then sees 5 decisions of 200 new episodes, and predicts the next
from the actions alone. The error is the mean squared one, as a share of the observations' variance.
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
import tyro

import common
import planet
from benchmarks.shared import RESULTS, replace_rows

UPDATES = 1200
CONTEXT = 5  # time steps that the model sees before it predicts
AHEAD = (1, 6, 12)  # decisions after those, at which the error is reported


def random_episode(agent: planet.PlaNet, env: common.Recorder, seed: int, decisions: int) -> list[planet.Tensors]:
    obs, _ = env.reset(seed=seed)
    rows = [planet.make_row(agent, obs)]
    for _ in range(decisions):
        env.step(agent.actions.random().tolist())
        rows.append(planet.make_row(agent, env.obs, env.action, env.reward, env.terminated))
    return rows


def stack(rows: list[planet.Tensors], axis: int = 0) -> planet.Tensors:
    return {name: torch.stack([row[name] for row in rows], axis) for name in rows[0]}


@torch.no_grad()
def prediction_errors(model: planet.WorldModel, batch: planet.Tensors) -> torch.Tensor:
    """For each time step of a batch (L, B, ...). (L,)"""
    codec = model.observations.codecs["observation"]
    standardised = codec.decode(planet.open_loop(model, batch, CONTEXT))
    predicted = standardised * codec.moments.std() + codec.moments.mean
    truth = batch["observation"]
    return ((predicted - truth) / truth.std((0, 1))).square().mean((1, 2))


def measure(transition: Any, distance: int, seed: int) -> dict[str, float]:
    free_nats = 0.0 if transition == "deterministic" else 1.0
    args = planet.Args(action_repeat=4, transition=transition, overshooting_distance=distance, free_nats=free_nats)
    torch.manual_seed(seed)
    with common.make_env(args) as env:
        agent = planet.PlaNet(env.observation_space, env.action_space, args)
        replay = planet.make_replay(agent, args)
        for episode in range(30):
            for row in random_episode(agent, env, 30 * seed + episode, 50):
                replay.add(row)
                agent.model.track(row)
        decisions = CONTEXT - 1 + max(AHEAD)
        unseen = [stack(random_episode(agent, env, 100_000 + episode, decisions)) for episode in range(200)]

    for _ in range(UPDATES):
        agent.update(replay.sample(args.batch_size, args.batch_length))

    errors = prediction_errors(agent.model, stack(unseen, axis=1))
    return {f"error_{ahead}": round(float(errors[CONTEXT - 1 + ahead]), 4) for ahead in AHEAD}


def main(seeds: tuple[int, ...], /) -> None:
    torch.set_num_threads(1)
    for seed in seeds:
        for transition in planet.TRANSITIONS:
            for distance in (1, 6):
                row = {"task": f"{transition}-distance-{distance}", "seed": seed} | measure(transition, distance, seed)
                replace_rows([row], RESULTS / "overshooting.csv")


if __name__ == "__main__":
    tyro.cli(main)
