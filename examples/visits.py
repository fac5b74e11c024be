"""Draw one of PVN's flights: what the drone sees, its predicted visitation distributions, and the path flown.

python pvn_supervised.py --run-dir runs/pvn
python examples/visits.py runs/pvn/last.pt --episode 3
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch
import tyro
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import common
import pvn_supervised as pvn


def main(checkpoint: Path, /, episode: int = 0) -> None:
    """Writes visits.png beside the checkpoint.

    Args:
        checkpoint: written by any PVN script
        episode: index of the unseen task
    """
    stored = pvn.read_pvn(checkpoint)["args"]
    shared = (vars(pvn.SharedArgs()).keys() & stored.keys()) - common.flags.PER_COMMAND
    args = pvn.SharedArgs(evaluate=checkpoint, **{name: stored[name] for name in shared})
    agent, data = pvn.build(args)
    common.require(agent.controller.trained, f"{checkpoint} has no trained stage 2, so there is no flight to draw.")

    tasks = data.world.tasks[data.world.split]
    common.require(0 <= episode < len(tasks), f"--episode must be from 0 to {len(tasks) - 1}.")
    task = tasks[episode]
    style = pvn.scored_style(agent, data)
    fleet = pvn.Fleet(agent, data, [task], style, agent.source)
    moments = []
    while fleet.flying:
        view = fleet.look()
        assert fleet.memory is not None
        moments.append((fleet.visits[0], fleet.memory.coverage[0, 0]))
        with torch.no_grad():
            fleet.step(agent.controller.act(view, args.stop_threshold))

    poses = np.array(fleet.flights[0].poses)
    steps = np.linspace(0, len(moments) - 1, 4).round().astype(int)
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    figure.suptitle(f'"{task.instruction}"', parse_math=False, wrap=True)
    for (eye, ground), step in zip(figure.subplots(2, 4, height_ratios=(3, 4)).T, steps, strict=True):
        eye.imshow(data.world.view(task, tuple(poses[step]), style))
        eye.set_title(f"step {step}")

        visits, coverage = moments[step]
        path, goal = visits / visits.amax((1, 2), keepdim=True).clamp(min=0.01)
        ground.imshow(np.rot90(data.world.overhead(task, 256)), extent=(0, pvn.SIDE, 0, pvn.SIDE))
        for colour, alpha in [("black", 0.6 * (1 - coverage)), ("yellow", 0.8 * path), ("magenta", goal)]:
            tint = np.dstack([np.broadcast_to(to_rgb(colour), (*alpha.shape, 3)), alpha])
            ground.imshow(np.rot90(tint), extent=(0, pvn.SIDE, 0, pvn.SIDE))
        ground.plot(*task.path.T, "k:")
        ground.plot(*poses[: step + 1, :2].T, "wo-", markevery=[-1])
        ground.set_title(f"goal unobserved: {pvn.unseen(visits[None])[0, 1]:.0%}", fontsize="medium")

    for axes in figure.axes:
        axes.set_axis_off()
    key = "yellow: where to pass    magenta: where to stop    dark: unobserved    white: flown    dotted: meant"
    figure.supxlabel(key, fontsize="medium")
    figure.savefig(checkpoint.with_name("visits.png"), dpi=100)
    print(checkpoint.with_name("visits.png"))


if __name__ == "__main__":
    tyro.cli(main)
