"""Runs that earlier code wrote still open. Never rewrite one: a new format adds a folder, and a migration.

PYTHONPATH=. python tests/run/test_stored_runs.py    # stores a tiny run of each script that has none in today's format
"""

import json
import os
import shutil
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from scripts import PHASES, PVN, ROOT, SCRIPTS, changed, checkpoint, metrics

import common

STORED = ROOT / "tests" / "stored_runs"
BY_NAME = {script.name: script for script in (*SCRIPTS, PVN, *PHASES)}
CURRENT = STORED / f"format-{common.migrations.FORMAT}"


def test_every_script_has_one_in_todays_format():
    assert {path.stem for path in CURRENT.glob("*.zip")} == BY_NAME.keys()


@pytest.mark.parametrize("archive", sorted(STORED.glob("*/*.zip")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_run_scores_the_same_exports_and_continues(archive):
    shutil.unpack_archive(archive)
    script, result, rows = BY_NAME[archive.stem], json.loads(Path("run/result.json").read_text()), metrics()
    shutil.copy("run/last.pt", "stored.pt")
    if script in PHASES:
        shutil.copy("run/last.pt", "start.pt")

    exports = script in SCRIPTS  # PVN has no --export
    scored = script.cli("--evaluate run/last.pt --device cpu" + " --export" * exports)
    key = "loss" if "loss" in result else "return_mean"
    if script.name == "planet":  # its episodes once shared the planner's noise, so only the first of the two repeats
        first = pytest.approx(script.cli("--evaluate run/last.pt --device cpu --eval-episodes 1")[key], rel=0.01)
        assert first in (result[key] - result["return_std"], result[key] + result["return_std"])
    else:
        assert scored[key] == pytest.approx(result[key], rel=0.01)
    if exports:
        program = torch.export.load("run/policy.pt2")
        action, state = program.module()(*program.example_inputs[0])
        facts = json.loads(Path("run/policy.json").read_text())
        assert (facts["step"], facts["state_size"]) == (result["steps"], len(state))
        assert (torch.tensor(facts["action_low"]) <= action).all() and (
            action <= torch.tensor(facts["action_high"])
        ).all()

    budget = result["steps"] + 10
    assert script.module.train(
        script.parse([*json.loads(Path("argv.json").read_text()), f"--total-timesteps={budget}"])
    )
    assert checkpoint()["step"] >= budget and changed(start="stored.pt") and metrics()[: len(rows)] == rows


def store(script):
    if script in PHASES:
        PVN.train("--run-dir start")
        shutil.copy("start/last.pt", "start.pt")
    flags = "--total-timesteps 5 --memory-size 1" if script.name == "pvn_dagger" else ""
    script.train(flags)
    with zipfile.ZipFile(CURRENT / f"{script.name}.zip", "x", zipfile.ZIP_LZMA) as archive:
        archive.writestr("argv.json", json.dumps(script.argv(f"--run-dir run {flags}")))
        for pattern in ("last.pt", "*.json", "metrics.csv", "replay/*"):
            for path in Path("run").glob(pattern):
                archive.write(path)


if __name__ == "__main__":
    CURRENT.mkdir(parents=True, exist_ok=True)
    for script in BY_NAME.values():
        if not (CURRENT / f"{script.name}.zip").exists():
            with TemporaryDirectory() as folder:
                os.chdir(folder)
                store(script)
