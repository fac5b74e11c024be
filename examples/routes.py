"""Draw the action chunks that Diffusion Policy samples at the start of TwoRoutes-v0, and the episodes that follow.

    python diffusion_policy.py --run-dir runs/routes
    python diffusion_policy.py --run-dir runs/routes-regression --method regression
    python examples/routes.py runs/routes/last.pt runs/routes-regression/last.pt

Each checkpoint gets a panel, beside one of the demonstrations.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

import common
import diffusion_policy as dp
from folio_envs import two_routes as task


def draw_policy(axes: Axes, checkpoint: Path, samples: int) -> None:
    args = common.resolve(dp.Args(evaluate=checkpoint))
    common.require(args.env == "folio_envs:TwoRoutes-v0", f"{checkpoint} was not trained on folio_envs:TwoRoutes-v0.")
    with common.make_env(args) as env:
        agent = dp.DiffusionPolicy(env.observation_space, env.action_space, args)
        common.load_weights(agent, checkpoint)
        collisions = 0
        for episode in range(samples):
            path = np.array([env.obs for _ in common.play(dp.make_player(agent), env, common.FIRST_SEED + episode)])
            (played,) = axes.plot(*path.T, color="gray", alpha=0.4, linewidth=0.8)
            if env.terminated:
                collisions += 1
                axes.plot(*path[-1], "x", color="crimson", zorder=4)

    start = torch.tensor(task.START).float()
    with common.own_random_state(0):
        chunks = agent.average.predict(start.expand(samples, args.obs_horizon, 2))
    for chunk in chunks:
        positions = torch.cat([start[None], task.SPEED * chunk]).cumsum(0)
        (sampled,) = axes.plot(*positions.T, color="tab:blue", alpha=0.5)
    axes.legend([sampled, played], ["first chunks", "episodes"], loc="upper left")
    axes.set_title(f"{args.method}: {collisions} of {samples} collide")


def main(checkpoints: tuple[Path, ...], /, samples: int = 40) -> None:
    """Writes routes.png beside the first checkpoint.

    Args:
        checkpoints: each a last.pt of diffusion_policy.py
        samples: action chunks, and episodes, in each panel
    """
    common.require(checkpoints and samples > 0, "Name at least one checkpoint, and at least one of --samples.")
    figure = Figure(figsize=(3.4 * (1 + len(checkpoints)), 3.9), layout="constrained")
    panels = figure.subplots(1, 1 + len(checkpoints))
    for axes in panels:
        axes.add_patch(Circle((0, 0), task.OBSTACLE_RADIUS, color="lightgray"))
        axes.add_patch(Circle(tuple(task.GOAL), task.GOAL_RADIUS, color="lightgreen"))
        axes.set(xlim=(-1, 1), ylim=(-0.9, 1.1), aspect="equal", xticks=[], yticks=[])

    for path in task.TwoRoutes().get_dataset()["observations"].reshape(-1, task.TIME_LIMIT, 2)[:samples]:
        panels[0].plot(*path.T, color="gray", alpha=0.4, linewidth=0.8)
    panels[0].set_title("the demonstrations")
    for axes, checkpoint in zip(panels[1:], checkpoints, strict=True):
        draw_policy(axes, checkpoint, samples)

    figure.savefig(checkpoints[0].with_name("routes.png"), dpi=100)
    print(checkpoints[0].with_name("routes.png"))


if __name__ == "__main__":
    tyro.cli(main)
