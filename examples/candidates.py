"""Draw PlaNet's candidate plans narrowing over the iterations of the cross-entropy method (CEM), at one decision.

    python planet.py --action-repeat 4 --run-dir runs/planet-pendulum
    python examples/candidates.py runs/planet-pendulum/last.pt

A column is an iteration. The upper rows show the plans' actions, and the last their predicted returns.
"""

import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
import tyro
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

import common
import planet

MOST_DIMENSIONS = 4


def state_at(agent: planet.PlaNet, seed: int, decision: int) -> Tensor:
    """The filtered state (1, S) at one decision of an evaluation episode, or at its last."""
    with common.make_env(agent.args) as env:
        *_, state = islice(common.play(planet.make_player(agent), env, seed), decision + 2)
    return state[None, : agent.model.state_size]


def in_env_units(agent: planet.PlaNet, plans: Tensor) -> np.ndarray:
    """(H, J, A) -> (H, J, the environment's action dimensions)"""
    actions = agent.actions.to_env(plans).reshape(plans[..., 0].numel(), -1).float()
    if isinstance(agent.actions, common.DiscreteActions):
        actions += 0.05 * torch.randn_like(actions)  # or equal plans would hide each other
    return actions.unflatten(0, plans.shape[:2]).numpy()


@torch.no_grad()
def main(
    checkpoint: Path, /, decision: int = 0, seed: int = 1000, iterations: int = 5, out: Path | None = None
) -> None:
    """Draw the planner's candidates narrowing over the iterations of one decision.

    Args:
        checkpoint: a last.pt, best.pt or step-N.pt written by planet.py
        decision: which decision of the episode, from 0
        seed: the episode's reset seed
        iterations: how many CEM iterations to run and draw
        out: the picture; None is candidates.png beside the checkpoint
    """
    common.require(decision >= 0 and iterations >= 1, "--decision must be at least 0, and --iterations at least 1.")
    args = common.resolve(planet.Args(evaluate=checkpoint))
    with common.make_env(args) as env:
        agent = planet.PlaNet(env.observation_space, env.action_space, args)
    common.load_weights(agent, checkpoint)

    torch.manual_seed(0)
    start = state_at(agent, seed, decision)
    searches = planet.plan(agent.model, start, agent.actions, replace(args, iterations=iterations - 1))

    dimensions = min(agent.actions.env_size, MOST_DIMENSIONS)
    figure = Figure(figsize=(2.2 * iterations + 0.6, 1.8 * (dimensions + 1) + 0.4), layout="constrained")
    grid = figure.subplots(dimensions + 1, iterations, sharex=True, sharey="row", squeeze=False)
    for number, (search, column) in enumerate(zip(searches, grid.T, strict=True), start=1):
        plans = search.sample(args.candidates, args.correlation**args.action_repeat)
        earned = planet.expected_rewards(agent.model, start, plans, args)[:, 0].cumsum(0)
        elites = earned[-1].topk(args.elites).indices.tolist()

        actions = in_env_units(agent, plans[:, 0])
        steps = np.arange(1, len(plans) + 1)
        panels = [actions[..., i] for i in range(dimensions)] + [earned.numpy()]  # each is (H, J)
        for axes, lines in zip(column, panels, strict=True):
            axes.plot(steps, lines, color="0.5", alpha=0.25, linewidth=0.6)
            axes.plot(steps, lines[:, elites], color="tab:orange", linewidth=0.9)
        column[0].set_title(f"iteration {number}", fontsize=10)
        column[-1].set_xlabel("decisions ahead")
        column[-1].xaxis.set_major_locator(MaxNLocator(integer=True))

    labels = [f"action[{i}]" for i in range(dimensions)] + ["score so far"]
    for axes, label in zip(grid[:, 0], labels, strict=True):
        axes.set_ylabel(label)
    figure.suptitle(f"{args.candidates} candidates; the best {args.elites} in orange", fontsize=10)

    out = out or checkpoint.with_name("candidates.png")
    with common.write_atomically(out) as partial:
        figure.savefig(partial, dpi=100)
    print(out)


if __name__ == "__main__":
    tyro.cli(main)
