"""Draw a learned flock's paths and links beside the expert's, from the same start.

    python dagger.py --run-dir runs/flocking
    python examples/flock.py runs/flocking/last.pt

It takes a checkpoint of dagger.py or ctdagger.py. Paths are drawn as seen from the flock's centre, so a flock that
agrees stands still.
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

import common
import ctdagger
import dagger
from folio_envs.experts import from_info


def fly(axes: Axes, name: str, player: common.Player, env: Any, seed: int) -> None:
    frames = [env.unwrapped.positions for _ in common.play(player, env, seed)]
    paths = np.stack([frame - frame.mean(0) for frame in frames], 1)  # (N, T, 2)

    axes.add_collection(LineCollection(paths[:, -1][env.obs.edge_links], color="silver", lw=0.6, label="final links"))
    axes.add_collection(LineCollection(list(paths), color="C1", lw=1, label="paths"))
    axes.plot(*paths[:, -1].T, ".", color="navy", label="robots, at the end")
    axes.set(title=f"{name}: cost {-env.episode_return:.0f}", aspect="equal")


def main(checkpoint: Path, /, seed: int = 1000) -> None:
    """Writes flock.png beside the checkpoint.

    Args:
        checkpoint: a last.pt or best.pt, trained on Flocking
        seed: the episode's reset seed
    """
    script: Any = ctdagger if common.read_checkpoint(checkpoint)["script"] == "ctdagger" else dagger
    args = common.resolve(script.Args(evaluate=checkpoint))

    with common.make_env(args) as env:
        common.require(env.has_wrapper_attr("comm_radius"), f"{checkpoint} was trained on {args.env}, not on Flocking.")
        agent = script.DAgger(env.observation_space, env.action_space, args)
        common.load_weights(agent, checkpoint)

        flights = {"Expert": from_info("expert_action"), "Learned": script.make_player(agent)}
        if script is ctdagger:
            flights["Learned, online"] = ctdagger.make_online_player(agent)

        figure = Figure(figsize=(4 * len(flights), 4.5), layout="constrained")
        panels = figure.subplots(1, len(flights), sharex=True, sharey=True)
        for axes, (name, player) in zip(panels, flights.items(), strict=True):
            fly(axes, name, player, env, seed)

    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(checkpoint.with_name("flock.png"), dpi=100)
    print(checkpoint.with_name("flock.png"))


if __name__ == "__main__":
    tyro.cli(main)
