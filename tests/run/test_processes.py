"""The promises that only real processes can show."""

import io
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from scripts import (
    DREAMER,
    GAIL,
    PVN,
    PVN_SUREAL,
    ROOT,
    SFBC,
    assert_same_run,
    checkpoint,
    only,
    wait_until,
    weights,
)

pytestmark = pytest.mark.slow


def run(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@contextmanager
def running(command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_step(process, step):
    wait_until(process, lambda: Path("run/last.pt").exists() and checkpoint_step() >= step)


def checkpoint_step():
    with Path("run/last.pt").open("rb") as file:
        return checkpoint(file)["step"]


@only([DREAMER, GAIL, SFBC, PVN])  # test_resume.py checks what each script saves
def test_kills_and_signals_change_nothing(script):
    flags = "--total-timesteps 300 --eval-every 50"
    command = script.command(f"{flags} --run-dir run --checkpoint-every 0")
    for step, number, status in [(30, signal.SIGKILL, -9), (70, signal.SIGTERM, 143), (110, signal.SIGKILL, -9)]:
        with running(command) as process:
            wait_for_step(process, step)
            process.send_signal(number)
            assert process.wait(60) == status
    reached = checkpoint_step()

    final = run(command)
    assert f"Continuing from step {reached} " in final.stderr
    assert json.loads(final.stdout) == json.loads(Path("run/result.json").read_text())
    script.train(f"{flags} --run-dir whole")
    assert_same_run("run", "whole")


def test_a_second_process_is_refused_without_a_traceback():
    command = DREAMER.command("--run-dir run --total-timesteps 1000000")
    with running(command) as process:
        wait_for_step(process, 0)
        second = run(command)
    assert second.returncode == 1 and second.stderr.startswith("Another process")
    assert len(second.stderr.splitlines()) == 1


def test_importing_has_no_side_effects(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    imported = run([sys.executable, "-c", "import " + ", ".join(path.stem for path in ROOT.glob("*.py"))])
    assert (imported.returncode, imported.stdout, imported.stderr) == (0, "", "") and not list(Path().iterdir())


def test_a_script_copied_with_common_trains_on_an_environment_beside_it(script, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    shutil.copy(ROOT / f"{script.name}.py", ".")
    shutil.copytree(ROOT / "common", "common")
    shutil.copy(ROOT / "tests/support/probe_envs.py", "mine.py")
    if "from folio_envs" in script.path.read_text():  # it learns from recordings or an expert
        shutil.copytree(ROOT / "folio_envs", "folio_envs")

    trained = run(
        [sys.executable, f"{script.name}.py", *script.argv(f"--env {script.env.replace('probe_envs', 'mine')}")]
    )
    assert json.loads(trained.stdout)["steps"] == 60, trained.stderr


@only([DREAMER, SFBC])
def test_a_fresh_process_runs_the_export_and_opens_the_checkpoint_with_torch_alone(script, spy):
    script.train("--export --video --eval-episodes 1")
    program = """
import json, sys, torch
torch.load("run/last.pt", weights_only=True)
policy, state = torch.export.load("run/policy.pt2").module(), torch.zeros(json.load(open("run/policy.json"))["state_size"])
torch.manual_seed(0)
for _ in range(3):
    action, state = policy(torch.ones(2), state)
"""  # noqa: E501
    fresh = run([sys.executable, "-I", "-c", program + "print(action[0].item(), 'common' in sys.modules)"])
    here = {}
    exec(program, here)
    assert fresh.stdout.split() == [str(here["action"][0].item()), "False"], fresh.stderr


def test_the_compiled_update_trains_and_saves_ordinary_weights(script):
    script.train("--run-dir eager")
    result = script.train("--compile")
    torch.compiler.reset()
    assert weights().keys() == weights("eager/last.pt").keys()
    assert script.cli("--evaluate run/last.pt")["return_mean"] == pytest.approx(result["return_mean"])


def test_robot_and_trainer_share_a_folder_and_survive_a_kill():
    example = [sys.executable, str(ROOT / "examples/robot_trainer.py")]
    flags = DREAMER.argv("--run-dir run --total-timesteps 630 --buffer-size 1000 --checkpoint-every 0")
    with running([*example, "robot", *flags]) as robot:
        with running([*example, "trainer", *flags]) as trainer:
            wait_for_step(trainer, 100)
        assert json.loads(run([*example, "trainer", *flags]).stdout)["steps"] == 630
        assert robot.wait(60) == 0

    written = np.concatenate([np.load(path)["reward"] for path in sorted(Path("run/episodes").glob("episode-*"))])
    chunks = [checkpoint(f"run/replay/{start}-{stop}.pt") for start, stop in checkpoint()["chunks"]]
    taken = torch.cat([chunk["reward"][~chunk["first"]] for chunk in chunks])
    np.testing.assert_allclose(taken, written, rtol=1e-6)


def test_when_either_process_of_sureal_dies_the_other_saves_and_a_rerun_continues(pvn_start):
    command = PVN_SUREAL.command("--run-dir run --parallel --total-timesteps 1000000 --eval-every 0")

    def updates(name):
        saved = checkpoint(io.BytesIO(Path("run", name).read_bytes()))
        return (saved["parts"]["supervisor"] if name == "last.pt" else saved)["updates"]

    def helper_after(first, count):
        wait_for_step(first, 0)
        wait_until(first, lambda: updates("last.pt") > count)
        return next(child for child in psutil.Process(first.pid).children() if "spawn_main" in str(child.cmdline()))

    with running([*command, "--checkpoint-every", "0"]) as first:
        helper_after(first, 0)
        first.kill()
        deadline = time.monotonic() + 60
        while not Path("run/supervised.pt").exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert updates("supervised.pt") >= updates("last.pt")

    with running([*command, "--checkpoint-every", "0"]) as first:
        second = helper_after(first, updates("supervised.pt"))
        second.kill()
        assert first.wait(60) == 1
    step = checkpoint_step()
    assert not weights()["lingunet", "cells.0.weight"].equal(weights("start.pt")["lingunet", "cells.0.weight"])
    assert PVN_SUREAL.train(f"--parallel --total-timesteps {step + 1}")["steps"] > step
