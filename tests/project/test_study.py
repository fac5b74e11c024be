"""The commands of the study in docs/experiments.md, at a tiny size."""

import csv
import importlib
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from scripts import ROOT

TINY = {
    r"--trials \d+": "--trials 2 --final-seeds 1 --no-baseline",
    r"--seeds (\d+)[ \d]+": r"--seeds \1 ",
    r"--total-timesteps \d+": "--total-timesteps 64 --rollout-steps 32 --eval-episodes 1 --num-demos 1",
    r"--eval-every \d+": "--eval-every 32",
}


@pytest.mark.slow
def test_the_study_goes_from_a_search_to_an_exported_policy(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    commands = importlib.import_module("benchmarks.experiments.study").commands()
    for pattern, small in TINY.items():
        commands = re.sub(pattern, small, commands)
    done = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "6 of 6 runs finished" in done.stdout, done.stdout + done.stderr

    aggregate = csv.DictReader(Path("figures/aggregate.csv").read_text().splitlines())
    assert {(row["method"], row["tasks"]) for row in aggregate} == {("PPO", "3"), ("GAIL", "3")}
    assert all(Path("figures", f"{name}.pdf").exists() for name in ("steps", "aggregate", "profile", "improvement"))

    tuned = shlex.split(Path("runs/tune/ppo/best.txt").read_text())
    assert [word.partition("=")[0] for word in tuned] == ["--actor-lr", "--epochs"]
    assert len(list(Path("runs/gail").rglob("policy.onnx"))) == 1
    assert "Already finished" in done.stderr  # the export took the sweep's run, and trained nothing
