"""The scoreboard's page follows from its results, by its stated rule."""

import shlex

import pytest
from scripts import SCRIPTS

from benchmarks import scoreboard


def test_the_page_has_the_table_of_the_results():
    assert scoreboard.page_with_table() == scoreboard.PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize("name, task", scoreboard.tasks().items(), ids=scoreboard.tasks())
def test_a_command_only_names_its_task(name, task):
    (script,) = (script for script in SCRIPTS if script.name == name.partition("/")[0])
    assert script.parse(shlex.split(task["flags"])).named <= {"env", "dataset", "expert", "pixels", "algo", "num_demos"}


@pytest.mark.parametrize(
    "scores, verdict",
    [([500, 480, 260], "Yes"), ([500, 480, 240], "No"), ([500, 470, 470], "No"), ([500], "Yes so far")],
)
def test_the_median_must_reach_the_target_and_every_seed_half_of_the_way(scores, verdict):
    rows = [{"task": "dreamer/CartPole", "score": x, "random": 25, "steps": 1, "cpu_seconds": 1} for x in scores]
    (line,) = (line for line in scoreboard.table_lines(rows) if "`dreamer.py` | CartPole" in line)
    assert f"| 475 | {verdict} | {len(scores)} | {min(scores)} |" in line
