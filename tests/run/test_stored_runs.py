"""Runs that earlier code wrote still open. Never rewrite one: a new format adds a folder, and a migration.

    python tests/run/test_stored_runs.py    # stores a tiny run of each script that has none in today's format

format-1 and format-1-entries are of version 0.1.0, and the folders with v0.2.0 in their names of that version.
"""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

if __name__ == "__main__":
    sys.path[:0] = [str(Path(__file__).resolve().parents[2] / folder) for folder in (".", "tests/support")]

from scripts import ONLINE, PHASES, PVN, ROOT, SCRIPTS, TOY, changed, checkpoint, metrics

import common

STORED = ROOT / "tests" / "stored_runs"
BY_NAME = {script.name: script for script in (*SCRIPTS, PVN, *PHASES)}
CURRENT = STORED / f"format-{common.migrations.FORMAT}"
SINCE_FORMAT_2 = {"rlpd", "fql"}  # scripts that no earlier format had
FINISHED = [path for path in sorted(STORED.glob("*/*.zip")) if "run/result.json" in zipfile.ZipFile(path).namelist()]


def each_of(archives):
    return pytest.mark.parametrize("archive", archives, ids=lambda path: f"{path.parent.name}-{path.stem}")


@pytest.mark.parametrize("folder", [STORED / "format-1", STORED / "format-1-v0.2.0", CURRENT], ids=lambda x: x.name)
def test_every_script_has_one(folder):
    scripts = BY_NAME.keys() if folder == CURRENT else BY_NAME.keys() - SINCE_FORMAT_2
    assert {path.stem for path in folder.glob("*.zip")} == scripts


@each_of(FINISHED)
def test_a_stored_run_scores_the_same_exports_and_resumes(archive):
    shutil.unpack_archive(archive)
    script, result, rows = BY_NAME[archive.stem], json.loads(Path("run/result.json").read_text()), metrics()
    shutil.copy("run/last.pt", "stored.pt")
    if script in PHASES and not Path("start.pt").exists():
        shutil.copy("run/last.pt", "start.pt")

    exports = script in SCRIPTS  # PVN has no --export
    scored = script.cli("--evaluate run/last.pt --device cpu" + " --export" * exports)
    key = "loss" if "loss" in result else "return_mean"
    if archive == STORED / "format-1/planet.zip":  # its episodes shared the planner's noise, so only the first repeats
        first = pytest.approx(script.cli("--evaluate run/last.pt --device cpu --eval-episodes 1")[key], rel=0.01)
        assert first in (result[key] - result["return_std"], result[key] + result["return_std"])
    else:
        assert scored[key] == pytest.approx(result[key], rel=0.01)
    if exports:
        program = torch.export.load("run/policy.pt2")
        action, state = program.module()(*program.example_inputs[0])
        facts = json.loads(Path("run/policy.json").read_text())
        assert (facts["step"], facts["state_size"]) == (result["steps"], len(state))
        assert action.equal(action.clamp(torch.tensor(facts["action_low"]), torch.tensor(facts["action_high"])))

    assert script.cli("--run-dir run --device cpu") == result
    assert Path("run/last.pt").read_bytes() == Path("stored.pt").read_bytes()
    budget = result["steps"] + 10
    script.cli(f"--run-dir run --device cpu --total-timesteps {budget}")
    assert checkpoint()["step"] >= budget and changed(start="stored.pt") and metrics()[: len(rows)] == rows
    assert checkpoint()["format"] == json.loads(Path("run/args.json").read_text())["format"] == common.migrations.FORMAT


@each_of([path for path in FINISHED if path.parent.name in ("format-1", "format-1-v0.2.0")])
def test_the_migration_gives_every_setting_a_value_and_the_old_command_agrees_with_it(archive):
    """So no later change of a default can reach a stored run."""
    shutil.unpack_archive(archive)
    script = BY_NAME[archive.stem]
    stored = common.read_checkpoint(Path("run/last.pt"))["args"]
    assert stored.keys() == common.flags.plain(script.module.Args()).keys()
    assert common.run_dir.read_args(Path("run/args.json")).items() >= stored.items()

    argv = [word.replace("--window", "--batch-length") for word in json.loads(Path("argv.json").read_text())]
    assert common.flags.settings(common.flags.plain(script.parse(argv))) == common.flags.settings(stored)


@each_of([path for path in FINISHED if path.parent.name == "format-1-v0.2.0" and BY_NAME[path.stem] in SCRIPTS])
def test_a_stored_best_policy_is_scored_and_fine_tuned(archive, capsys):
    shutil.unpack_archive(archive)
    script, path = BY_NAME[archive.stem], "run/last.pt" if archive.stem == "diayn" else "run/best.pt"
    scores = {step: value for step, tag, value in metrics() if tag == "eval/return"}
    scored = script.cli(f"--evaluate {path} --device cpu")
    assert scored["return_mean"] == pytest.approx(scores[checkpoint(path)["step"]], rel=0.01)
    script.train(f"--init {path} --run-dir tuned --total-timesteps 4 --eval-every 0")
    assert "Found no place" not in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["format-1", "format-1-v0.2.0"])
def test_overwrite_knows_all_of_a_stored_runs_files(folder):
    shutil.unpack_archive(STORED / folder / "diffusion_critic.zip")
    theirs = {path.relative_to("run") for path in Path("run").rglob("[!.]*") if path.is_file()}
    Path("run/notes.txt").write_text("mine")
    TOY.train("--overwrite --total-timesteps 2")
    assert all(Path("run/.replaced", path).exists() for path in theirs) and Path("run/notes.txt").exists()


def test_a_run_that_was_tracked_keeps_its_wandb_run():
    shutil.unpack_archive(STORED / "format-1-v0.2.0/gail.zip")
    torch.save(checkpoint() | {"tracking": {"id": "abc", "rows": 9}}, "run/last.pt")
    assert common.read_checkpoint(Path("run/last.pt"))["tracking"] == {"id": "abc", "rows": 9}


def store(script):
    flags = "--num-envs 2" if script in ONLINE else ""
    if script in PHASES:
        PVN.train("--run-dir start")
        shutil.copy("start/best.pt", "start.pt")
    if script.name == "pvn_dagger":
        flags = "--total-timesteps 5 --memory-size 1"
    script.train(flags)
    with zipfile.ZipFile(CURRENT / f"{script.name}.zip", "x", zipfile.ZIP_LZMA) as archive:
        archive.writestr("argv.json", json.dumps(script.argv(f"--run-dir run {flags}")))
        for pattern in ("start.pt", "run/last.pt", "run/*.json", "run/metrics.csv", "run/.written", "run/replay/*"):
            for path in Path().glob(pattern):
                archive.write(path)


if __name__ == "__main__":
    CURRENT.mkdir(parents=True, exist_ok=True)
    for script in BY_NAME.values():
        if not (CURRENT / f"{script.name}.zip").exists():
            with TemporaryDirectory() as folder:
                os.chdir(folder)
                store(script)
