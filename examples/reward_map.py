"""Draw the expert's and the learner's states, and under them the reward that GAIL's discriminator gives.

    python gail.py --run-dir runs/gail --keep-every 3000
    python examples/reward_map.py runs/gail/step-3072.pt runs/gail/last.pt

Each checkpoint gets a column. The reward depends on the action too, so the colour is that of the learner's most likely
action. Pendulum is drawn as angle against speed; any other task as two entries, with the rest at the expert's mean.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import common
import gail
from folio_envs.data import Demonstrations


class Plane:
    """Between observations and two coordinates to draw."""

    def __init__(self, env: str, entries: tuple[int, int], mean: Tensor) -> None:
        common.require(all(0 <= entry < len(mean) for entry in entries), f"--entries go from 0 to {len(mean) - 1}.")
        self.pendulum = env == "Pendulum-v1"
        self.entries = list(entries)
        self.mean = mean
        self.labels = ["angle from the top", "speed"] if self.pendulum else [f"entry {entry}" for entry in entries]

    def project(self, obs: Tensor) -> Tensor:
        return torch.stack([obs[:, 1].atan2(obs[:, 0]), obs[:, 2]], 1) if self.pendulum else obs[:, self.entries]

    def lift(self, points: Tensor) -> Tensor:
        if self.pendulum:
            return torch.stack([points[:, 0].cos(), points[:, 0].sin(), points[:, 1]], 1)
        return self.mean.repeat(len(points), 1).index_copy(1, torch.tensor(self.entries), points)


def reward(agent: gail.GAIL, obs: Tensor) -> Tensor:
    """With --rnn, each observation counts as an episode's first."""
    policy = agent.policy
    first = torch.ones(len(obs), dtype=torch.bool)
    obs = policy.moments.standardise(obs)
    outputs = policy.net.unroll(obs, first, torch.zeros(len(obs), policy.net.state_size))
    return agent.rewards({"obs": obs, "action": policy.distribution(outputs).mode})[0]


@torch.no_grad()
def draw(above: Axes, below: Axes, checkpoint: Path, entries: tuple[int, int]) -> None:
    args = common.resolve(gail.Args(evaluate=checkpoint))
    common.require(
        args.algo == "gail", f"{checkpoint} was trained with --algo {args.algo}, so it has no learned reward."
    )
    with common.make_env(args) as env, common.own_random_state(0):
        agent = gail.GAIL(env.observation_space, env.action_space, args)
        demos = Demonstrations(env, args)
        step = common.load_weights(agent, checkpoint)["step"]
        while demos.missing():
            demos.play_episode()
        player = gail.make_player(agent)
        seen = [common.flat(env.obs) for seed in range(1000, 1010) for _ in common.play(player, env, seed)]

    plane = Plane(args.env, entries, demos.rows["obs"].mean(0))
    expert = plane.project(demos.rows["obs"][:4000])
    learner = plane.project(torch.stack(seen))
    x, y = (torch.linspace(column.min(), column.max(), 80) for column in torch.cat([expert, learner]).T)
    rewards = reward(agent, plane.lift(torch.cartesian_prod(x, y))).view(80, 80)

    above.plot(*expert.T, ".", color="0.6", markersize=2, label="expert")
    above.plot(*learner.T, ".", color="C1", markersize=2, label="learner")
    above.set(title=f"step {step:,}", ylabel=plane.labels[1])
    below.figure.colorbar(below.pcolormesh(x, y, rewards.T, cmap="Greens"), label="learned reward")
    below.set(xlabel=plane.labels[0], ylabel=plane.labels[1])


def main(checkpoints: tuple[Path, ...], /, entries: tuple[int, int] = (0, 1)) -> None:
    """Writes reward_map.png beside the last checkpoint.

    Args:
        checkpoints: written by gail.py
        entries: indices into the flattened observation, for the two axes
    """
    common.require(checkpoints, "Name at least one checkpoint of gail.py.")
    figure = Figure(figsize=(5 * len(checkpoints), 6), layout="constrained")
    columns = figure.subplots(2, len(checkpoints), sharex="col", sharey="col", squeeze=False).T
    for (above, below), checkpoint in zip(columns, checkpoints, strict=True):
        draw(above, below, checkpoint, entries)

    figure.legend(*above.get_legend_handles_labels(), loc="outside upper center", ncols=2, markerscale=5, frameon=False)
    figure.savefig(checkpoint.with_name("reward_map.png"), dpi=100)
    print(checkpoint.with_name("reward_map.png"))


if __name__ == "__main__":
    tyro.cli(main)
