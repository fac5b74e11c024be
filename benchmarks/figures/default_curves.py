"""Draw the return and the losses of a script's default task, a line for each seed, as docs/images/SCRIPT-default.png.

python benchmarks/scoreboard.py dreamer/Pendulum    # or benchmarks/run.py, if the scoreboard lacks the default task
python benchmarks/figures/default_curves.py dreamer
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import numpy as np
import tyro
from matplotlib.figure import Figure

import common
from benchmarks import scoreboard
from benchmarks.shared import IMAGES, RUNS, tasks_of
from common.logger import read_rows

POINTS = 30  # in a line, at most
RETURN = "charts/episodic_return"
TAGS = {
    "dreamer": (RETURN, "losses/observation", "losses/open_loop", "losses/kl"),
    "dreamer_v3": (RETURN, "losses/observation", "losses/kl", "charts/entropy"),
    "dreamer_v3_nature": (RETURN, "losses/observation", "losses/dynamics", "charts/entropy"),
    "planet": (RETURN, "losses/observation", "losses/open_loop", "losses/kl"),
    "tdmpc2": (RETURN, "losses/consistency", "losses/value", "losses/q"),
    "dagger": (RETURN, "losses/imitation", "charts/expert_share"),
    "ctdagger": (RETURN, "losses/imitation", "charts/singular_value_1"),
    "sac_rnn": (RETURN, "losses/critic", "losses/q_mean", "losses/alpha"),
    "diayn": ("charts/skill_accuracy", "losses/classifier", "losses/q_mean", "losses/entropy"),
    "diffusion_critic": ("eval/return", "losses/behavior", "losses/critic"),
    "diffusion_policy": ("losses/imitation", "charts/learning_rate"),
    "gail": (RETURN, "losses/discriminator", "losses/kl", "losses/entropy"),
    "rlpd": (RETURN, "losses/critic", "losses/q_mean", "losses/alpha"),
    "fql": ("eval/return", "losses/flow", "losses/critic", "losses/distill"),
    "pvn_supervised": ("losses/control", "losses/visitation", "dev/goal_accuracy"),
    "pvn_bidomain": ("dev/success_rate", "losses/real", "losses/sim", "charts/gap"),
}
LOGARITHMIC = {"losses/observation", "losses/open_loop"}


def smoothed(folder: Path, tag: str) -> np.ndarray:
    """(points, 2): the mean step and the mean value of each stretch of a tag's rows."""
    rows = np.array([(step, value) for step, _, logged, value in read_rows(folder / "metrics.csv") if logged == tag])
    return np.array([stretch.mean(0) for stretch in np.array_split(rows, min(POINTS, len(rows)))])


def default_runs(script: str, runs: Path) -> list[Path]:
    """The finished runs of the script's task that has no flags, or is called "default"."""
    on_board = {
        f"scoreboard/{name}": task for name, task in scoreboard.tasks().items() if name.startswith(f"{script}/")
    }
    tasks = on_board | {f"{script}/{name}": task for name, task in tasks_of(script).items()}
    name = next(name for name, task in tasks.items() if not task["flags"] or name.endswith("/default"))
    folders = sorted(path.parent for path in (runs / name).glob("seed-*/result.json"))
    common.require(folders, f"First run the task {name}.")
    return folders


def main(script: str, /, runs: Path = RUNS) -> None:
    common.require(script in TAGS, f"Choose from: {' '.join(TAGS)}")
    folders = default_runs(script, runs)
    tags = TAGS[script]
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for tag, axes in zip(tags, figure.subplots(1, len(tags), sharex=True), strict=True):
        for folder in folders:
            steps, values = smoothed(folder, tag).T
            axes.plot(steps / 1000, values, linewidth=1)
        axes.set(title=tag, xlabel="thousand steps", yscale="log" if tag in LOGARITHMIC else "linear")
    figure.savefig(IMAGES / f"{script}-default.png", dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
