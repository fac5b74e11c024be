"""Decode a POMDP's hidden state from recurrent SAC's memory, with a linear probe.

    python sac_rnn.py --run-dir runs/sac
    python examples/read_memory.py runs/sac/last.pt

The environment must put that number in info["hidden"], as PendulumNoVelocity and CueRecall do. The probe is fitted on
20 episodes and drawn on 4 others. Beside it is the same fit from the observation alone.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import tyro
from matplotlib.figure import Figure

import common
import sac_rnn

SHOWN, SHOWN_STEPS = 4, 50


def record(agent: sac_rnn.SAC, env: common.Recorder, seed: int) -> dict[str, np.ndarray]:
    """For each step, the hidden number, the observation, and the actor's recurrent state after reading that."""
    rows = []
    for decision in common.play(sac_rnn.make_player(agent), env, seed):
        common.require("hidden" in env.info, 'The environment must put a number in info["hidden"].')
        arrival = sac_rnn.make_rows(agent, common.Batch([env]), decision)
        rows.append((env.info["hidden"], arrival["obs"][0], sac_rnn.decide(agent, arrival, "mode")["actor_state"][0]))
    return dict(zip(("hidden", "observation", "memory"), map(np.stack, zip(*rows, strict=True)), strict=True))


def join(episodes: list[dict[str, np.ndarray]], name: str, steps: int | None = None) -> np.ndarray:
    return np.concatenate([episode[name][:steps] for episode in episodes]).astype(float)


def main(checkpoint: Path, /) -> None:
    """Writes memory.png beside the checkpoint.

    Args:
        checkpoint: a last.pt or best.pt of sac_rnn.py
    """
    args = common.resolve(sac_rnn.Args(evaluate=checkpoint))
    with sac_rnn.make_env(args) as env:
        agent = sac_rnn.SAC(env, args)
        common.load_weights(agent, checkpoint)
        episodes = [record(agent, env, seed) for seed in range(1000, 1020 + SHOWN)]
    shown, fitted = episodes[:SHOWN], episodes[SHOWN:]

    figure = Figure(figsize=(9, 3.3), layout="constrained")
    axes, truth = figure.subplots(), join(shown, "hidden", SHOWN_STEPS)
    axes.plot(truth, color="silver", lw=5, label="hidden")
    for name in ("memory", "observation"):
        known, new = join(fitted, name), join(shown, name, SHOWN_STEPS)
        known, new = (np.c_[inputs, np.ones(len(inputs))] for inputs in (known, new))
        guess = new @ np.linalg.lstsq(known, join(fitted, "hidden"), rcond=None)[0]
        axes.plot(guess, label=f"from the {name}: R² = {1 - np.mean((guess - truth) ** 2) / truth.var():.2f}")

    for edge in np.cumsum([len(episode["hidden"][:SHOWN_STEPS]) for episode in shown[:-1]]):
        axes.axvline(edge - 0.5, color="black", ls=":", lw=1)
    axes.set(xlabel=f"the first steps of {SHOWN} new episodes", title=args.env.replace("$", r"\$"))
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(checkpoint.with_name("memory.png"), dpi=100)
    print(checkpoint.with_name("memory.png"))


if __name__ == "__main__":
    tyro.cli(main)
