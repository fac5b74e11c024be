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

FITTED = 20  # episodes
SHOWN = 4
SHOWN_STEPS = 50  # of each


def record(agent: sac_rnn.SAC, env: common.Recorder, seed: int) -> dict[str, np.ndarray]:
    """For each step, the hidden number, the observation, and the actor's recurrent state after reading that."""
    steps: dict[str, list] = {"hidden": [], "observation": [], "memory": []}
    for last_decision in common.play(sac_rnn.make_player(agent), env, seed):
        common.require("hidden" in env.info, 'The environment must put a number in info["hidden"].')
        rows = sac_rnn.make_rows(agent, common.Batch([env]), last_decision)
        decision = sac_rnn.decide(agent, rows, "mode")
        steps["hidden"].append(env.info["hidden"])
        steps["observation"].append(rows["obs"][0])
        steps["memory"].append(decision["actor_state"][0])
    return {name: np.stack(values) for name, values in steps.items()}


def join(episodes: list[dict[str, np.ndarray]], name: str, steps: int | None = None) -> np.ndarray:
    return np.concatenate([episode[name][:steps] for episode in episodes]).astype(float)


def with_bias(inputs: np.ndarray) -> np.ndarray:
    return np.c_[inputs, np.ones(len(inputs))]


def main(checkpoint: Path, /) -> None:
    """Writes memory.png beside the checkpoint.

    Args:
        checkpoint: a last.pt or best.pt of sac_rnn.py
    """
    args = common.resolve(sac_rnn.Args(evaluate=checkpoint))
    with common.make_env(args) as env:
        agent = sac_rnn.SAC(env.observation_space, env.action_space, args)
        common.load_weights(agent, checkpoint)
        episodes = [record(agent, env, common.FIRST_SEED + index) for index in range(SHOWN + FITTED)]
    shown = episodes[:SHOWN]
    fitted = episodes[SHOWN:]

    figure = Figure(figsize=(9, 3.3), layout="constrained")
    axes = figure.subplots()
    truth = join(shown, "hidden", SHOWN_STEPS)
    axes.plot(truth, color="silver", lw=5, label="hidden")
    for name in ("memory", "observation"):
        probe, *_ = np.linalg.lstsq(with_bias(join(fitted, name)), join(fitted, "hidden"), rcond=None)
        guess = with_bias(join(shown, name, SHOWN_STEPS)) @ probe
        r_squared = 1 - np.mean((guess - truth) ** 2) / truth.var()
        axes.plot(guess, label=f"from the {name}: R² = {r_squared:.2f}")

    for edge in np.cumsum([len(episode["hidden"][:SHOWN_STEPS]) for episode in shown[:-1]]):
        axes.axvline(edge - 0.5, color="black", ls=":", lw=1)
    axes.set(xlabel=f"the first steps of {SHOWN} new episodes", title=args.env.replace("$", r"\$"))
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(checkpoint.with_name("memory.png"), dpi=100)
    print(checkpoint.with_name("memory.png"))


if __name__ == "__main__":
    tyro.cli(main)
