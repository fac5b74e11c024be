"""Draw every skill's trajectories, one colour each, and print where each ends and how far apart the closest two are.

    python diayn.py --run-dir runs/diayn
    python examples/skills.py runs/diayn/last.pt

The axes are the first two entries that the skills were asked to differ in, or time and the only one. Thin paths sample
their actions, as in training. The thick one takes the most likely actions, as in evaluation.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import tyro
from matplotlib import colormaps
from matplotlib.figure import Figure

import common
import diayn


def main(checkpoint: Path, /, paths: int = 8) -> None:
    """Writes skills.png beside the checkpoint.

    Args:
        checkpoint: a last.pt or step-N.pt of diayn.py
        paths: sampled episodes per skill
    """
    args = common.resolve(diayn.Args(evaluate=checkpoint))
    figure = Figure(figsize=(5.6, 4.4), layout="constrained")
    axes = figure.subplots()
    ends = []

    with common.make_env(args) as env, common.own_random_state(0):
        agent = diayn.DIAYN(env.observation_space, env.action_space, args)
        common.load_weights(agent, checkpoint)
        entries = agent.classifier.entries[:2]

        def path_of(skill: int, seed: int, sampled: bool) -> torch.Tensor:
            steps = common.play(diayn.make_player(agent, [skill], sampled), env, seed)
            return torch.stack([common.flat(env.obs) for _ in steps])[:, entries]

        for skill in range(args.skills):
            colour = colormaps["turbo"]((skill + 0.5) / args.skills)
            for index in range(paths):
                path = path_of(skill, common.FIRST_SEED + 1 + index, sampled=True)
                axes.plot(*path.T, color=colour, lw=0.6, alpha=0.5)

            path = path_of(skill, common.FIRST_SEED, sampled=False)
            axes.plot(*path.T, "o-", color=colour, lw=2.5, markevery=[-1], label=f"skill {skill}")
            ends.append(path[-1])
            print(f"Skill {skill}: ends at {path[-1].numpy().round(2)}, with mean {path.mean(0).numpy().round(2)}")

    print(f"The closest two end {torch.pdist(torch.stack(ends)).min():.2f} apart.")
    labels = ["step", *(f"entry {entry}" for entry in entries)]
    axes.set(xlabel=labels[-2], ylabel=labels[-1])
    axes.locator_params(nbins=5)
    figure.legend(loc="outside right center")
    figure.savefig(checkpoint.with_name("skills.png"), dpi=100)
    print(checkpoint.with_name("skills.png"))


if __name__ == "__main__":
    tyro.cli(main)
