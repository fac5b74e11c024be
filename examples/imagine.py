"""Draw the open-loop predictions of Dreamer's world model beside the real trajectory.

    python dreamer.py --run-dir runs/pendulum
    python examples/imagine.py runs/pendulum/last.pt

The model observes the start of an evaluation episode. From then on it is given the actions alone.
"""

import sys
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import tyro
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

import common
import dreamer

MOST_TRACES = 8
MOST_FRAMES = 10


def record(agent: dreamer.Dreamer, args: dreamer.Args, seed: int, length: int) -> dreamer.Tensors:
    """The first time steps of one episode, stacked."""
    with common.make_env(args) as env:
        steps = islice(common.play(dreamer.make_player(agent), env, seed), length)
        rows = [dreamer.make_row(agent, env.obs, env.action, env.reward, env.terminated) for _ in steps]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


@torch.no_grad()
def predict(model: dreamer.WorldModel, episode: dreamer.Tensors, context: int) -> dreamer.Tensors:
    """Each observation entry and the reward, in the environment's units."""
    window = {name: column[:, None] for name, column in episode.items()}
    states = dreamer.open_loop(model, window, context)[:, 0]

    centre, unit = model.reward_moments.units()
    predicted = {"reward": model.reward_head(states)[:, 0] * unit + centre}
    for name, codec in model.observations.codecs.items():
        predicted[name] = codec.decode(states) * codec.moments.std() + codec.moments.mean
    return predicted


def draw_frames(panel: SubFigure, name: str, real: Tensor, imagined: Tensor, context: int) -> None:
    times = torch.linspace(0, len(real) - 1, min(MOST_FRAMES, len(real))).round().int().tolist()
    low, high = float(real.min()), float(real.max())
    grid = panel.subplots(2, len(times), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, label, frames in zip(grid, ("real", "model"), (real, imagined), strict=True):
        row[0].set_ylabel(label)
        for axes, t in zip(row, times, strict=True):
            image = ((frames[t] - low) / (high - low or 1)).clamp(0, 1).permute(1, 2, 0).numpy()
            axes.imshow(image if image.shape[-1] == 3 else image.mean(-1), cmap="gray", vmin=0, vmax=1)
    for axes, t in zip(grid[0], times, strict=True):
        axes.set_title(f"{t}, seen" if t < context else t, fontsize=9)
    panel.suptitle(name, fontsize=10, parse_math=False)


def draw_trace(panel: SubFigure, name: str, real: Tensor, imagined: Tensor, context: int, start: int = 0) -> None:
    axes = panel.subplots()
    times = range(start, len(real))
    axes.axvspan(0, context - 1, color="0.9", label="seen")
    axes.plot(times, real[start:].numpy(), color="black", label="real")
    axes.plot(times, imagined[start:].numpy(), "--", color="tab:orange", label="imagined")
    axes.set_ylabel(name, fontsize=8, parse_math=False)
    if name == "reward":
        axes.set_xlabel("decision")
        axes.legend(ncols=3, fontsize=8)


def main(checkpoint: Path, /, context: int = 5, horizon: int = 40, seed: int = 1000, out: Path | None = None) -> None:
    """Draw the world model's open-loop predictions beside the real trajectory.

    Args:
        checkpoint: a last.pt, best.pt or step-N.pt written by dreamer.py
        context: observations that the model sees
        horizon: length of the imagined rollout that follows, in decisions
        seed: the episode's reset seed
        out: the picture; None is imagined.png beside the checkpoint
    """
    common.require(context >= 1 and horizon >= 1, "--context and --horizon must be at least 1.")
    args = common.resolve(dreamer.Args(evaluate=checkpoint))
    with common.make_env(args) as env:
        agent = dreamer.Dreamer(env.observation_space, env.action_space, args)
    common.load_weights(agent, checkpoint)

    real = record(agent, args, seed, context + horizon)
    context = min(context, len(real["first"]) - 1)  # a short episode still leaves one step to imagine
    imagined = predict(agent.model, real, context)

    images = [name for name in imagined if real[name].ndim == 4]
    vectors = [name for name in agent.model.observations.codecs if name not in images]
    traces = [(name, i) for name in vectors for i in range(real[name].shape[1])][:MOST_TRACES]

    heights = [2.3] * len(images) + [1.2] * len(traces) + [1.6]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    panels = iter(figure.subfigures(len(heights), height_ratios=heights, squeeze=False).flat)
    for name in images:
        draw_frames(next(panels), name, real[name], imagined[name], context)
    for name, i in traces:
        draw_trace(next(panels), f"{name}[{i}]", real[name][:, i], imagined[name][:, i], context)
    draw_trace(next(panels), "reward", real["reward"], imagined["reward"], context, start=1)

    out = out or checkpoint.with_name("imagined.png")
    with common.write_atomically(out) as partial:
        figure.savefig(partial, dpi=110)
    print(out)


if __name__ == "__main__":
    tyro.cli(main)
