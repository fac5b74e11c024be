"""Each score in the README's table of scripts is the median of its rows in benchmarks/results."""

import re
import statistics

import pytest
from scripts import ROOT

from benchmarks.shared import RESULTS, read_table

# A script's result file, the column, and the task that is its default run.
SOURCES = {
    "dreamer": ("scoreboard", "score", "dreamer/Pendulum"),
    "dreamer_v3": ("scoreboard", "score", "dreamer_v3/Pendulum"),
    "dreamer_v3_nature": ("scoreboard", "score", "dreamer_v3_nature/Pendulum"),
    "tdmpc2": ("tdmpc2", "return_mean", "pendulum"),
    "planet": ("planet", "return_mean", "pendulum-no-flags"),
    "sac_rnn": ("scoreboard", "score", "sac_rnn/PendulumNoVelocity"),
    "diayn": ("diayn", "skill_accuracy", "point"),
    "dagger": ("dagger", "return_mean", "flocking"),
    "ctdagger": ("ctdagger", "return_mean", "flocking"),
    "gail": ("scoreboard", "score", "gail/Pendulum"),
    "gail --algo rl": ("scoreboard", "score", "gail/PPO-Pendulum"),
    "gail --algo bc": ("scoreboard", "score", "gail/BC-Pendulum"),
    "rlpd --env Pendulum-v1": ("scoreboard", "score", "rlpd/SAC-Pendulum"),
    "diffusion_policy": ("diffusion_policy", "success_rate", "routes"),
    "diffusion_critic": ("scoreboard", "score", "diffusion_critic/Car"),
    "fql": ("scoreboard", "score", "fql/Stitch"),
    "rlpd": ("scoreboard", "score", "rlpd/Zigzag"),
    "pvn_supervised": ("pvn_supervised", "success_rate", "default"),
    "pvn_dagger": ("pvn_dagger", "success_rate", "default"),
    "pvn_bidomain": ("pvn_bidomain", "success_rate", "default"),
    "pvn_sureal": ("pvn_sureal", "success_rate", "default"),
}
FACTORS = {"Return": 1, "Cost": -1, "Success": 100, "Accuracy": 100}
ROW = r"\[`(\w+)\.py([^`]*)`\].*\| (Return|Cost|Success|Accuracy) (-?\d+)%?(, on one seed)? \|"
ROWS = re.findall(ROW, (ROOT / "README.md").read_text(encoding="utf-8"))


def test_every_script_has_a_score():
    assert {script for script, *_ in ROWS} == {path.stem for path in ROOT.glob("*.py")}


@pytest.mark.parametrize("script, flags, kind, figure, one_seed", ROWS, ids=[row[0] + row[1] for row in ROWS])
def test_a_score_is_the_median_of_its_seeds_and_a_single_seed_is_marked(script, flags, kind, figure, one_seed):
    name, column, task = SOURCES[script + flags]
    scores = [float(row[column]) for row in read_table(RESULTS / f"{name}.csv") if row["task"] == task]
    assert int(figure) == round(FACTORS[kind] * statistics.median(scores))
    assert bool(one_seed) == (len(scores) == 1)
