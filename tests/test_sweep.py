"""Sweeps on real schedulers and worker processes, all on loopback."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
import pytest
from distributed import LocalCluster
from scripts import DAGGER, ROOT, assert_same_run, wait_until

from tools import copy

pytestmark = pytest.mark.slow
ENDLESS = "--total-timesteps 100000000"

# It stalls at step 100 for as long as a file named `hold` exists, so that a test can meddle at a known point.
HELD = """
import os, time
import gymnasium as gym
import probe_envs

class Held(probe_envs.Probe):
    def step(self, action):
        if len(probe_envs.spy.actions) == 100 and os.path.exists("hold"):
            open(f"held-{os.getpid()}", "w").close()
            while os.path.exists("hold"):
                time.sleep(0.05)
        if self.bonus == 13:
            raise RuntimeError("unlucky")
        return super().step(action)

gym.register("Held-v0", Held)
"""
FLAGS = "--env held:Held-v0 --total-timesteps 200 --eval-every 0 --checkpoint-every 0"


@pytest.fixture(autouse=True)
def project(isolated, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("held.py").write_text(HELD)


@contextmanager
def sweeping(options, flags=FLAGS, script="dagger"):
    command = [sys.executable, "-m", "tools", "sweep", script, *options, "--", *DAGGER.argv(flags)]
    with (
        Path("output").open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def sweep(options, flags=FLAGS):
    with sweeping(options, flags) as process:
        return process.wait(300), Path("output").read_text()


def held(process, count):
    wait_until(process, lambda: len(list(Path().glob("held-*"))) >= count)
    return [psutil.Process(int(path.name[5:])) for path in Path().glob("held-*")]


def logs():
    return "".join(path.read_text() for path in Path("runs/sweeps").glob("*.log"))


def alive(processes, patience):
    deadline = time.monotonic() + patience
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    return True
                time.sleep(0.05)
    return False


def two_workers():
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=2, threads_per_worker=1, **addresses)


def test_runs_continue_after_their_worker_or_their_process_is_killed():
    Path("hold").touch()
    with (
        two_workers() as cluster,
        sweeping(["--seeds", "1", "2", "--address", cluster.scheduler_address], f"{FLAGS} --overwrite") as process,
    ):
        first, second = held(process, 2)
        first.parent().kill()
        second.kill()
        time.sleep(1)
        Path("hold").unlink()
        assert process.wait(300) == 0

    assert logs().count("Starting from step 0") == 2 and logs().count("Continuing from step") == 2
    for seed in (1, 2):
        DAGGER.train(f"{FLAGS} --seed {seed} --overwrite")
        assert_same_run("run", *Path().glob(f"runs/dagger/*/seed-{seed}"))


def test_bad_settings_fail_once_and_a_rerun_does_what_is_left():
    options = ["--seeds", "1", "--grid", "lr=0.01,-1,fast", "--grid", 'env-kwargs={},{"bonus": 13}']
    status, output = sweep(options)
    assert status == 1 and "1 of 6 runs finished" in output and "Traceback" not in output
    assert output.count("--lr must be finite and above 0") == 1 and "fast" in output.split("Failed: lr=fast")[1]
    assert "RuntimeError: unlucky" in output and logs().count("RuntimeError: unlucky") == 1

    (first,) = (path.with_name("last.pt") for path in Path("runs").rglob("result.json"))
    written = first.stat().st_mtime_ns
    assert sweep(["--seeds", "1", "2", "--grid", "lr=0.01"])[0] == 0
    assert first.stat().st_mtime_ns == written and len(list(Path("runs").rglob("result.json"))) == 2


def test_an_edited_copy_is_swept_by_its_file_name():
    copy.main(["dagger", "project"])
    edited = Path("project/mine.py")
    edited.write_text(
        Path("project/dagger.py").read_text().replace("import common\n", "import common\nprint('edited')\n")
    )
    with sweeping(["--seeds", "1"], script=str(edited)) as process:
        assert process.wait(300) == 0
    assert "edited" in logs() and list(Path("runs/mine").rglob("result.json"))


@pytest.mark.parametrize("joined", [False, True])
def test_ctrl_c_saves_and_leaves_no_process(joined):
    with (
        two_workers() if joined else nullcontext() as cluster,
        sweeping(["--address", cluster.scheduler_address] if joined else ["--workers", "2"], ENDLESS) as process,
    ):
        wait_until(process, lambda: len(list(Path("runs").rglob("metrics.csv"))) == 2)
        time.sleep(2)
        family = psutil.Process(process.pid).children(recursive=True)
        ports = [c.laddr.ip for p in [psutil.Process(process.pid), *family] for c in p.net_connections()]
        assert set(ports) == {"127.0.0.1"}

        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130 and logs().count("Stopped and saved") == 2
        assert not alive(family, patience=10) and "Traceback" not in Path("output").read_text()


def test_a_killed_sweep_leaves_no_process():
    with sweeping(["--seeds", "1"], ENDLESS) as process:
        wait_until(process, lambda: list(Path("runs").rglob("metrics.csv")))
        family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 2 and not alive(family, patience=60)


def stand_in_for_slurm(monkeypatch, admit="true"):
    start = 'cp "$1" job.sh; setsid bash job.sh &>job.out & echo $!'
    programs = {
        "sbatch": f'[ "$1" = --test-only ] && exit $REFUSE; {admit} || exit 1; {start}',
        "scancel": 'kill -9 -- "-$1"; true',
    }
    Path("bin").mkdir()
    for name, body in programs.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    monkeypatch.setenv("REFUSE", "0")


def test_a_sweep_goes_on_with_the_jobs_that_slurm_admits(monkeypatch):
    stand_in_for_slurm(monkeypatch, admit="mkdir only-one")
    status, output = sweep(["--seeds", "1", "2", "--slurm", "--interface", "lo"])
    assert status == 0 and "Slurm refused a job" in output and "Traceback" not in output
    assert len(list(Path("runs").rglob("result.json"))) == 2


def test_a_stand_in_for_slurm_runs_the_job_script_and_an_ended_job_is_replaced(monkeypatch):
    stand_in_for_slurm(monkeypatch)
    monkeypatch.setenv("DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT", "1s")
    options = ["--seeds", "1", "--slurm", "--interface", "lo"]

    monkeypatch.setenv("REFUSE", "1")
    assert "Slurm refuses" in sweep(options)[1]

    monkeypatch.setenv("REFUSE", "0")
    Path("hold").touch()
    with sweeping(options) as process:
        (run,) = held(process, 1)
        os.killpg(os.getpgid(run.ppid()), signal.SIGKILL)
        run.kill()
        Path("hold").unlink()
        assert process.wait(300) == 0
    (result,) = Path("runs").rglob("result.json")
    assert json.loads(result.read_text())["steps"] == 200 and "Continuing from step" in logs()
