"""Does latent overshooting improve long predictions? Writes benchmarks/results/overshooting.csv.

    python benchmarks/experiments/overshooting.py 1 2 3    # the seeds; about five minutes each

Each of PlaNet's three transition models is fitted, with and without overshooting, to the same 30 episodes of random
actions on Pendulum with an action repeat of 4. It then sees 5 decisions of 200 new episodes, and predicts the next
from the actions alone. The error is the mean squared one, as a share of the observations' variance.
"""

from typing import Any

import torch
import tyro
from run import RESULTS, record

import planet

UPDATES, CONTEXT = 1200, 5


def random_episode(agent: planet.PlaNet, env: Any, seed: int, decisions: int) -> list[planet.Tensors]:
    rows = [planet.make_row(agent, env.reset(seed=seed)[0])]
    for _ in range(decisions):
        env.step(agent.actions.random().tolist())
        rows.append(planet.make_row(agent, env.obs, env.action, env.reward, env.terminated))
    return rows


def errors(transition: Any, distance: int, seed: int) -> dict[str, float]:
    free_nats = 0.0 if transition == "deterministic" else 1.0
    args = planet.Args(action_repeat=4, transition=transition, overshooting_distance=distance, free_nats=free_nats)
    torch.manual_seed(seed)
    with planet.make_env(args) as env:
        agent = planet.PlaNet(env, args)
        replay = planet.make_replay(agent, args)
        for row in (row for episode in range(30) for row in random_episode(agent, env, 30 * seed + episode, 50)):
            replay.add(row)
            agent.model.track(row)
        unseen = [random_episode(agent, env, 100_000 + episode, CONTEXT + 11) for episode in range(200)]

    for _ in range(UPDATES):
        agent.update(replay.sample(args.batch_size, args.batch_length))

    batch = {name: torch.stack([torch.stack([row[name] for row in rows]) for rows in unseen], 1) for name in row}
    codec, truth = agent.model.observations.codecs["observation"], batch["observation"]
    with torch.no_grad():
        standardised = codec.decode(planet.open_loop(agent.model, batch, CONTEXT))
    error = (
        ((standardised * codec.moments.std() + codec.moments.mean - truth) / truth.std((0, 1))).square().mean((1, 2))
    )
    return {f"error_{ahead}": round(float(error[CONTEXT - 1 + ahead]), 4) for ahead in (1, 6, 12)}


def main(seeds: tuple[int, ...], /) -> None:
    torch.set_num_threads(1)
    for seed in seeds:
        for transition in planet.TRANSITIONS:
            for distance in (1, 6):
                row = {"task": f"{transition}-distance-{distance}", "seed": seed} | errors(transition, distance, seed)
                record(row, RESULTS / "overshooting.csv")


if __name__ == "__main__":
    tyro.cli(main)
