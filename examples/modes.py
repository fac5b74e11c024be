"""Draw the behaviour model's actions against the state, beside the data's, and mark the ones that the critic picks.

    python diffusion_critic.py --run-dir runs/car
    python examples/modes.py runs/car/last.pt

The states come from the dataset. The picture shows those nearest to the line through the first evaluation episode's
state after `--steps` steps, along one entry of the observation.
"""

import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import tyro
from matplotlib.figure import Figure

import common
import diffusion_critic as sfbc


@torch.no_grad()
def main(checkpoint: Path, /, entry: int = 0, dimension: int = 0, steps: int = 20) -> None:
    """Writes modes.png beside the checkpoint.

    Args:
        checkpoint: a last.pt of diffusion_critic.py
        entry: index into the flattened observation, for the horizontal axis
        dimension: index into the action, for the vertical axis
        steps: environment steps before the state through which the line goes
    """
    args = replace(common.resolve(sfbc.Args(evaluate=checkpoint)), evaluate=None)
    common.require(args.env, f"{checkpoint} was trained with no environment, and the picture needs an episode.")
    env, data = sfbc.open_task(args)
    assert data is not None
    agent = sfbc.SfBC(env.observation_space, env.action_space, args)
    common.load_weights(agent, checkpoint)
    common.require(entry in range(data.obs.shape[1]), f"--entry goes from 0 to {data.obs.shape[1] - 1}.")
    common.require(dimension in range(data.action.shape[1]), f"--dimension goes from 0 to {data.action.shape[1] - 1}.")

    with sfbc.make_env(args) as env:
        path = [common.flat(env.obs) for _ in common.play(sfbc.make_player(agent), env, common.FIRST_SEED)]
    states = agent.units.standardise(data.obs)
    actions = agent.units.from_flat(data.action)
    offsets = states - agent.units.standardise(path[min(steps, len(path) - 1)])
    offsets[:, entry] = 0
    rows = offsets.norm(dim=1).argsort()[:3000]

    shown = rows[torch.randperm(len(rows), generator=torch.manual_seed(0))[:200]]
    candidates = agent.propose(states[shown, None], args.candidates)
    q = agent.critic(states[shown, None], candidates)
    picked = sfbc.select(candidates, q, args.sharpness, agent.picks)

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    left.plot(data.obs[rows, entry], actions[rows, dimension], ".", color="gray", markersize=2)
    left.set(title="the data", xlabel=f"entry {entry} of the state", ylabel="action, where the bounds are ±1")

    x = data.obs[shown, entry]
    advantage = q - q.mean(1, keepdim=True)
    dots = right.scatter(x.repeat_interleave(q.shape[1]), candidates[..., dimension].flatten(), 3, advantage.flatten())
    right.plot(x, picked[:, dimension], "x", color="crimson", markersize=4, label="picked")
    right.set(title="the behaviour model's candidates", xlabel=f"entry {entry} of the state")
    figure.legend(loc="outside lower center", frameon=False)
    figure.colorbar(dots, label="q, less its mean in that state")
    figure.savefig(checkpoint.with_name("modes.png"), dpi=100)
    print(checkpoint.with_name("modes.png"))


if __name__ == "__main__":
    tyro.cli(main)
