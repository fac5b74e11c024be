"""The tutorials' files, edits and commands as they are written, with tiny budgets."""

import csv
import importlib
import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TINY = {
    r"--total-timesteps \d+": "--total-timesteps 60 --eval-episodes 1",
    r"--dataset reach": "--dataset reach --total-timesteps 60",
    r"steps=90": "steps=12",
    r"--seeds 1 2 3": "--seeds 1",
    r"--eval-every \d+": "--eval-every 30",
}


@pytest.fixture
def follow():
    tutorials = importlib.import_module("benchmarks.experiments.tutorials")

    def follow(name):
        script = tutorials.commands(name)
        for pattern, small in TINY.items():
            script = re.sub(pattern, small, script)
        return tutorials.follow(script, Path.cwd()).splitlines()

    return follow


def test_from_a_simulator_to_an_exported_policy(follow):
    *results, deployed = follow("simulator")
    trained, heavier, exported = (json.loads(line)["distance"] for line in results if line.startswith("{"))
    assert trained == exported != heavier
    assert re.fullmatch(r"Stopped \d+\.\d\d m from the buoy", deployed)


def test_from_a_recording_to_an_arm(follow):
    *description, trained, exported, controlled = follow("recording")
    assert "Episodes    50 (0 terminated)" in description
    assert all(json.loads(result)["held_out_error/wrist"] > 0 for result in (trained, exported))
    assert re.fullmatch(r"The furthest joint ends \d+\.\d from its target", controlled)


def test_changing_a_loss(follow):
    assert any(re.match(r"\d+ passed", line) for line in follow("loss"))
    table = Path("my_project/figures/table.csv").read_text()
    assert "Squared error" in table and "Absolute error" in table and len(list(csv.reader(table.splitlines()))) == 3

    squared, absolute = Path("my_project/runs").glob("*/*/seed-1/result.json")
    assert json.loads(squared.read_text())["return_mean"] != json.loads(absolute.read_text())["return_mean"]
