"""Sweeps on real schedulers and worker processes, all on loopback."""

import errno
import fcntl
import json
import os
import shlex
import signal
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from distributed import LocalCluster
from scripts import DAGGER, ROOT, assert_same_run, wait_until

from tools.copying import copy
from tools.sweeps import cluster as clusters
from tools.sweeps import job
from tools.sweeps import sweep as sweeps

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


def sweep(options, flags=FLAGS, script="dagger"):
    with sweeping(options, flags, script) as process:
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


def assert_strangers_are_turned_away(address):
    """A Dask server greets whoever it accepts, before they say anything."""
    assert address.startswith("tls://127.0.0.1:")
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    with (
        socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=60) as plain,
        anonymous.wrap_socket(plain) as connection,
        suppress(ssl.SSLError, ConnectionError),
    ):
        assert connection.recv(1) == b""


def new_job(script="dagger", argv=()):
    Path("runs/sweeps").mkdir(parents=True, exist_ok=True)
    return job.Job(script, list(argv), "label", str(Path.cwd()), "sweep", {})


def outcome_of(one, launch):
    """What a sweep makes of it, with no cluster."""

    def submit(*_, **__):
        (future := Future()).set_result(launch())
        return future

    workers = clusters.Workers(SimpleNamespace(submit=submit, nthreads=lambda: 1), [], lambda: None)
    return sweeps.run_all([one], workers)["label"]


@pytest.mark.slow
def test_a_local_cluster_turns_away_a_client_without_its_credentials():
    with clusters.on_this_machine(1) as workers:
        for address in (workers.client.scheduler.address, *workers.client.nthreads()):
            assert_strangers_are_turned_away(address)
        assert workers.client.submit(abs, -1).result() == 1


CRASH = """
import os, signal, subprocess, time
with open("helpers", "a") as file:
    print(subprocess.Popen(["sleep", "600"]).pid, file=file)
open("ready", "w").close()
while os.path.exists("ready"):
    time.sleep(0.01)
signal.raise_signal(signal.SIGSEGV)
"""


@pytest.mark.slow
def test_a_crash_is_named_and_leaves_no_process_even_without_killpg(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    monkeypatch.setattr(sweeps, "ATTEMPTS", 1)
    monkeypatch.setattr(job, "CENSUS", 0, raising=False)
    Path("crash.py").write_text(CRASH)
    crash, helpers = new_job(str(Path("crash.py").resolve())), []

    def is_wanted():
        if helpers:  # the worker has had a look since the helper started
            Path("ready").unlink(missing_ok=True)
        elif Path("ready").exists():
            helpers.append(psutil.Process(int(Path("helpers").read_text())))
        return True

    error = outcome_of(crash, lambda: job.launch(crash, {}, is_wanted))["error"]
    assert "SIGSEGV (Segmentation fault" in error and "memory" not in error.splitlines()[0] and "crash.py" in logs()
    assert helpers and not alive(helpers, patience=10)


def test_without_flock_no_marker_is_left_to_outlive_a_kill(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    with new_job().locked(0) as first, new_job().locked(0) as second:  # as if the first had been killed on another node
        assert not first and not second


def test_a_full_disk_is_named_and_leaves_no_part_of_a_file(monkeypatch):
    def fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    one = new_job()
    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in outcome_of(one, lambda: {"error": "The run exited with status 1."})["error"]
    with pytest.raises(SystemExit, match="No space left"):
        copy.main(["dagger", "runs/project"])
    assert [path for path in Path.cwd().glob("runs/**/*") if path.is_file()] == []


def test_a_retry_overwrites_unless_the_run_itself_had_begun(monkeypatch):
    given = []
    monkeypatch.setattr(job, "run", lambda script, argv: given.append(argv))
    one = new_job("pvn_dagger", ["--overwrite", "--seed=2"])
    one.file(".log").write_text("Starting from step 0 in runs/pvn_supervised/Drone-0000000a/seed-2\n")
    job.train(one)
    assert "not overwritten yet: label" in sweeps.how_to_resume([one], True)

    with one.file(".log").open("a") as log:
        log.write("Starting from step 0 in runs/pvn_dagger/Drone-0000000b/seed-2\n")
    job.train(one)
    assert given == [["--overwrite", "--seed=2"], ["--seed=2"]] and "label" not in sweeps.how_to_resume([one], True)
    assert sweeps.failure("Pass --overwrite.", [new_job(argv=["--seed=2"])], False).endswith("--seed=2 --overwrite")


def test_progress_is_read_from_output_that_arrives_in_any_pieces():
    one = new_job()
    text = "\r 50%|#| 1/2 [00:00<?, ?step/s]\rContinuing from step 30 in my é. runs/a\n"
    text += "\r 15%|#| 30/200 [00:00<?, ?step/s]\r\rStep 50: evaluation return 1.0 ± 0.0\n"
    text += "\r 35%|#| 70/200 [00:10<00:30, 4.00step/s]\r 90%|#| 900/1000 [00:00<?, ?step/s]"
    steps = []
    with one.file(".log").open("ab", buffering=0) as log:
        for byte in text.encode():
            log.write(bytes([byte]))
            steps.append(one.status().get("step"))
    assert list(dict.fromkeys(steps)) == [None, 30, 50, 70]
    assert one.status() == {"dir": "my é. runs/a", "step": 70, "budget": 200, "begun": True, "caveats": []}


# As little as a copy from any version has: its `common` can parse flags, and it prints and writes what a run does.
OLD_COMMON = """
import tyro
def parse_args(cls, argv=None, **presets):
    return tyro.cli(cls, args=argv)
def resolve(args):
    return args
"""
OLD_SCRIPT = """
import dataclasses, json, pathlib, sys
import common

@dataclasses.dataclass
class Args:
    env: str = "E-v0"
    env_kwargs: str = "{}"
    seed: int = 1
    policy_lr: float = 0.1
    run_dir: pathlib.Path | None = None
    overwrite: bool = False
    eval_every: int = 0
    threads: int = 1

if __name__ == "__main__":
    args = common.parse_args(Args)
    folder = args.run_dir or pathlib.Path(f"runs/old/{args.policy_lr}/seed-{args.seed}")
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Starting from step 0 in {folder}", file=sys.stderr)
    (folder / "result.json").write_text(json.dumps({"return_mean": args.seed + args.policy_lr, "steps": 1}))
"""


@pytest.mark.slow
def test_a_copy_with_another_common_is_swept_and_tuned():
    Path("copy/common").mkdir(parents=True)
    Path("copy/common/__init__.py").write_text(OLD_COMMON)
    Path("copy/common/run.py").touch()
    Path("copy/old.py").write_text(OLD_SCRIPT)

    def folio(line):
        return subprocess.run([sys.executable, "-m", "tools", *line.split()], capture_output=True, text=True)

    swept = folio("sweep copy/old.py --seeds 3 --grid policy-lr=0.25,0.5 --workers 1")
    assert swept.returncode == 0 and "policy-lr=0.5 seed=3: return 3.5 in runs/old/0.5/seed-3" in swept.stderr
    tuned = folio("tune copy/old.py --search policy-lr=0.5,0.6 --trials 1 --final-seeds 1 --workers 1")
    assert tuned.returncode == 0, tuned.stderr
    (final,) = Path("runs/tune/old").glob("*/final.csv")
    assert final.read_text().split()[1:] in (["best,1,1.5", "start,1,1.1"], ["best,1,1.6", "start,1,1.1"])


def test_a_grid_keeps_a_wrappers_call_whole():
    runs = sweeps.expand("dagger", ["wrappers=a:B(low=0, high=1) a:C,a:D"], [1], [])
    assert [flags[1:-1] for _, flags in runs] == [["a:B(low=0, high=1)", "a:C"], ["a:D"]]


def test_a_sweep_says_what_a_stored_result_is_of(monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    flags = ["--env=Pendulum-v1", "--expert=folio_envs.experts:pendulum", "--total-timesteps=2", "--updates=1"]
    for episodes in "12":
        one = new_job(argv=[*flags, "--eval-episodes", episodes])
        with one.file(".log").open("w", buffering=1, encoding="utf-8") as log, redirect_stderr(log):
            ending = job.train(one)
    assert ending["result"]["steps"] == 2 and "--eval-episodes 1 (now 2)" in sweeps.headline(one.status() | ending)


def test_the_size_of_a_sweep_costs_nothing_before_its_runs_start(monkeypatch):
    values = ",".join(map(str, range(1000)))
    with pytest.raises(SystemExit, match="3,000,000,000 runs.*at most 10,000"):
        sweeps.main(["dagger", *(f"--grid={name}={values}" for name in ("lr", "env", "env-kwargs"))])

    queue = iter([new_job()] * 10_000)
    assert sweeps.under_way(queue) == [] and len(list(queue)) > 9000


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_edited_copy_is_swept_on_the_jobs_that_slurm_admits(monkeypatch):
    copy.main(["dagger", "project"])
    source = Path("project/dagger.py").read_text()
    Path("project/mine.py").write_text(source.replace("import common\n", "import common\nprint('edited')\n"))
    stand_in_for_slurm(monkeypatch, admit="mkdir only-one")
    status, output = sweep(["--seeds", "1", "2", "--slurm", "--interface", "lo"], script="project/mine.py")
    assert status == 0 and "Slurm refused a job" in output and "Traceback" not in output
    assert "edited" in logs() and len(list(Path("runs/mine").rglob("result.json"))) == 2


@pytest.mark.slow
def test_a_stand_in_for_slurm_runs_the_job_script_and_an_ended_job_is_replaced(monkeypatch):
    Path("my project").mkdir()
    monkeypatch.chdir("my project")
    Path("held.py").write_text(HELD)
    stand_in_for_slurm(monkeypatch)
    monkeypatch.setenv("DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT", "1s")
    options = ["--seeds", "1", "--slurm", "--interface", "lo"]

    monkeypatch.setenv("REFUSE", "1")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="Slurm refuses"):
        patch.setattr(signal, "signal", lambda *_: None)
        sweeps.main(["dagger", *options])

    monkeypatch.setenv("REFUSE", "0")
    Path("hold").touch()
    with sweeping(options) as process:
        (run,) = held(process, 1)
        words = shlex.split(Path("job.sh").read_text(), comments=True)
        key = Path(words[words.index("--tls-key") + 1])
        assert "PRIVATE KEY" in key.read_text() and key.stat().st_mode & 0o077 == 0
        assert "-----BEGIN" not in Path("job.sh").read_text()
        assert_strangers_are_turned_away(words[words.index("distributed.cli.dask_worker") + 1])

        os.killpg(os.getpgid(run.ppid()), signal.SIGKILL)
        run.kill()
        Path("hold").unlink()
        assert process.wait(300) == 0
    (result,) = Path("runs").rglob("result.json")
    assert json.loads(result.read_text())["steps"] == 200 and "Continuing from step" in logs()
    assert not key.exists()
