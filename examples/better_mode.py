"""Draw the actions of Stitch-v0's data, of the flow that imitates them, and of the one-step policy that does better.

python fql.py --run-dir runs/fql
python examples/better_mode.py runs/fql/offline.pt
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import tyro
from matplotlib.figure import Figure

import common
import fql
from folio_envs.stitch import Stitch


@torch.no_grad()
def main(checkpoint: Path, /) -> None:
    """Writes better_mode.png beside the checkpoint.

    Args:
        checkpoint: of fql.py on its default task
    """
    args = common.resolve(fql.Args(evaluate=checkpoint))
    common.require(args.env == "folio_envs:Stitch-v0", f"{checkpoint} was not trained on folio_envs:Stitch-v0.")
    env = Stitch()
    agent = fql.FQL(env.observation_space, env.action_space, args)
    common.load_weights(agent, checkpoint)

    recording = env.get_dataset()
    obs, recorded = (torch.tensor(recording[name][::4]).float().view(-1, 1) for name in ("observations", "actions"))
    state = agent.units.standardise(obs)
    with common.own_random_state(0):
        noise = torch.randn(len(obs), args.horizon)
    actions = {
        "the data": recorded,
        "the flow": agent.offsets.to_chunk(state, fql.euler(agent.flow, state, noise, args.flow_steps)),
        "the one-step policy": agent.offsets.to_chunk(state, agent.onestep(state, noise)),
    }

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (title, action) in zip(panels, actions.items(), strict=True):
        axes.axvspan(-0.1, 0.1, color="lightgray", linewidth=0)
        axes.scatter(obs[:, 0], action[:, 0], s=4, alpha=0.4)
        axes.set(title=title, xlabel="position", xticks=[-1, 0, 1], xticklabels=["pays 0.2", "start", "pays 1"])
    panels[0].set_ylabel("action: left or right")
    figure.savefig(checkpoint.with_name("better_mode.png"), dpi=100)
    print(checkpoint.with_name("better_mode.png"))


if __name__ == "__main__":
    tyro.cli(main)
