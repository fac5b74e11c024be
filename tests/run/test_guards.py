"""No run is destroyed, no result is mislabelled, and what cannot fit is refused."""

import errno
import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from scripts import DAGGER, DREAMER, GAIL, PVN_DAGGER, SAC_RNN, SFBC, TOY, Killed, checkpoint, die, refused

import common

resource = pytest.importorskip("resource")


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


@contextmanager
def nothing_lost(*phrases):
    before = contents()
    with refused(*phrases):
        yield
    assert contents() == before


# ---- Lost data ----


@pytest.mark.parametrize("name", ["curve.png", "result.json", "best.pt", "last.pt", "args.json", "metrics.csv"])
def test_overwrite_refuses_a_folder_that_never_held_a_run(name):
    Path("run").mkdir()
    Path("run", name).write_text('{"mine": 1}')
    with nothing_lost(name, "Move it"):
        TOY.train("--overwrite")


def test_overwrite_leaves_the_users_file_under_a_runs_name():
    TOY.train()
    Path("run/video.mp4").write_text("mine")
    with nothing_lost("video.mp4"):
        TOY.train("--overwrite --video")
    assert TOY.train("--overwrite --total-timesteps 5")["steps"] == 5
    assert Path("run/video.mp4").read_text() == "mine"


@pytest.mark.parametrize("damaged", ["last.pt", "args.json"])
def test_a_run_with_no_list_of_its_files_is_known_by_either_of_two(damaged):
    TOY.train("--keep-every 30")
    Path("run/.written").unlink()
    Path("run", damaged).write_text("")
    assert TOY.train("--overwrite --total-timesteps 5")["steps"] == 5 and not Path("run/step-30.pt").exists()


@pytest.mark.parametrize("script", [DAGGER, GAIL], ids=lambda script: script.name)
def test_overwrite_never_removes_the_expert(script):
    DAGGER.train("--export --total-timesteps 5")
    Path("link").symlink_to("run")
    with nothing_lost("policy.", "belongs to the run"):
        script.train("--overwrite --expert link/policy.pt2")


def test_overwrite_never_removes_the_weights_to_start_from(pvn_run):
    shutil.copytree(pvn_run, "run")
    with nothing_lost("last.pt", "belongs to the run"):
        PVN_DAGGER.train("--overwrite --init run/last.pt")


def test_the_overwritten_run_is_a_backup_that_resumes():
    result = TOY.train("--total-timesteps 25 --export")
    before = {path.relative_to("run"): data for path, data in contents().items()}
    TOY.train("--overwrite --lr 0.5")
    assert {path.relative_to("run/.replaced"): data for path, data in contents("run/.replaced").items()} == before
    assert TOY.cli("--run-dir run/.replaced --device cpu") == result

    TOY.train("--overwrite --lr 0.1")
    assert checkpoint("run/.replaced/last.pt")["args"]["lr"] == 0.5 and not Path("run/.replaced/policy.pt2").exists()


def test_a_run_that_never_saved_progress_does_not_replace_the_backup(spy):
    TOY.train()
    for _ in range(2):
        spy.at_step[len(spy.actions) + 3] = die
        with pytest.raises(Killed):
            TOY.train("--overwrite --lr 0.5")
    assert (checkpoint()["step"], checkpoint("run/.replaced/last.pt")["step"]) == (0, 60)


def test_a_kill_while_a_run_is_set_aside_loses_none_of_it():
    result = TOY.train()
    Path("run/.replaced").mkdir()
    Path("run/last.pt").rename("run/.replaced/last.pt")
    with nothing_lost("no last.pt"):
        TOY.train()
    TOY.train("--overwrite --lr 0.5")
    assert TOY.cli("--run-dir run/.replaced --device cpu") == result


def test_a_file_that_the_script_will_write_is_not_the_users_to_lose():
    Path("run").mkdir()
    Path("run/bc.pt").write_text("mine")
    with nothing_lost("bc.pt", "Move it"):
        GAIL.train("--algo bc --bc-epochs 1")
    assert TOY.train()["steps"] == TOY.train("--overwrite")["steps"] == 60 and Path("run/bc.pt").read_text() == "mine"


@pytest.mark.parametrize("flag, name", [("--video", "video.mp4"), ("--export", "policy.json")])
def test_continuing_and_evaluating_replace_no_file_of_the_users(flag, name):
    TOY.train()
    Path("run", name).write_text("mine")
    with nothing_lost(name, "Move it"):
        TOY.train(flag)
    with nothing_lost(name, "Move it"):
        TOY.cli(f"--evaluate run/last.pt {flag}")


@contextmanager
def full_disk(room):
    """No file grows past `room` bytes, in this process or a child."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("flag, name", [("--video", "video.mp4"), ("--export", "policy.pt2")])
def test_a_full_disk_keeps_the_old_video_and_export(flag, name, capsys):
    TOY.train(flag)
    with nothing_lost(name, "File too large"), full_disk(Path("run", name).stat().st_size - 200):
        TOY.cli(f"--evaluate run/last.pt {flag}")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_keeps_the_checkpoint(capsys):
    TOY.train("--total-timesteps 25")
    with refused("last.pt", "File too large"), full_disk(5000):
        TOY.train()
    assert checkpoint()["step"] == 25 and not list(Path("run").rglob(".partial*"))
    assert TOY.train()["steps"] == 60


def test_a_partial_file_that_a_kill_left_is_removed():
    TOY.train()
    for name in ("run/.partial.best.pt", "run/replay/.partial.3-9.pt", "run/.partial.mine"):
        Path(name).touch()
    TOY.train()
    assert list(Path("run").rglob(".partial*")) == [Path("run/.partial.mine")]


def test_numpy_settings_become_plain_and_a_run_that_stored_them_opens():
    args = TOY.args("--run-dir run --total-timesteps 25")
    args.lr, args.seed, args.video, args.buffer_size = np.float64(0.01), np.int64(1), np.False_, 4e1
    TOY.module.train(args)
    saved = checkpoint()

    saved["parts"]["optimizer"]["param_groups"][0]["lr"] = np.float64(0.01)
    torch.save(saved | {"best": np.float32(saved["best"]), "step": np.int64(25)}, "run/last.pt")
    assert TOY.train()["return_mean"] == TOY.train("--run-dir whole")["return_mean"] and checkpoint()["step"] == 60

    for other in (np.zeros(2), np.array(Fraction(1, 2)), np.datetime64("2020")):
        torch.save(saved | {"best": other}, "other.pt")
        with refused("other.pt", "not a checkpoint"):
            TOY.cli("--evaluate other.pt")


# ---- Silently wrong ----


@pytest.mark.parametrize(
    "script, settings, phrases",
    [
        (SAC_RNN, {"state_init": "zeros"}, ["--state-init", "stored, zero", "zeros"]),
        (DREAMER, {"preset": "papers"}, ["--preset", "paper"]),
        (SAC_RNN, {"auto_temperature": "False"}, ["--auto-temperature", "True or False"]),
        (SAC_RNN, {"batch_length": 2.5}, ["--batch-length", "whole number"]),
        (SAC_RNN, {"batch_length": float("inf")}, ["--batch-length", "whole number"]),
        (SAC_RNN, {"gamma": "0.9"}, ["--gamma", "a number"]),
        (SAC_RNN, {"obs_keep": 1}, ["--obs-keep", "tuple"]),
        (SFBC, {"critic_units": [8, 0]}, ["--critic-units", "at least 1"]),
        (TOY, {"wrappers": "a:B"}, ["--wrappers", "tuple"]),
        (TOY, {"env_kwargs": {"g": 1}}, ["--env-kwargs", "JSON"]),
        (TOY, {"seed": None}, ["--seed", "None"]),
    ],
)
def test_settings_from_python_are_checked_as_flags_are(script, settings, phrases):
    with refused(*phrases):
        script.module.train(script.module.Args(**settings))


def test_a_stored_result_says_what_it_is_of(capsys):
    TOY.train()
    capsys.readouterr()
    TOY.train()
    assert len(capsys.readouterr().err.splitlines()) == 2  # finished, and the curve
    TOY.train("--total-timesteps 10 --eval-episodes 5")
    said = capsys.readouterr().err
    assert "past the budget of 10: the result is that of step 60" in said and "--eval-episodes 2 (now 5)" in said


def test_args_json_describes_the_result_beside_it(spy):
    def filed():
        flags = json.loads(Path("run/args.json").read_text())
        return flags["total_timesteps"], flags["eval_sampled"]

    TOY.train("--total-timesteps 10")
    spy.at_step[len(spy.actions) + 9] = die
    with pytest.raises(Killed):
        TOY.train("--eval-sampled")
    assert TOY.train("--total-timesteps 10")["steps"] == 10 and filed() == (10, False)

    spy.at_step[len(spy.actions) + 9] = die
    with pytest.raises(Killed):
        TOY.train("--checkpoint-every 0")
    steps = TOY.train("--total-timesteps 12")["steps"]
    assert steps > 12 and filed() == (steps, False)


def test_where_evaluation_cuts_an_episode_does_not_change_the_demonstrations():
    with pytest.warns(UserWarning, match="evaluation cuts"):
        cut = GAIL.train("--eval-max-steps 3 --run-dir cut")
    assert cut["demo_return_mean"] == GAIL.train()["demo_return_mean"]


@pytest.mark.parametrize("script", [GAIL, SFBC], ids=lambda script: script.name)
@pytest.mark.parametrize("budget", [5, 10])
def test_a_changed_recording_is_refused(script, budget):
    def record(reward):
        rows = {"observations": np.arange(8.0).reshape(4, 2), "actions": np.full((4, 2), 2.5)}
        np.savez("data.npz", **rows, rewards=np.full(4, reward), terminals=np.arange(4) == 3, timeouts=np.zeros(4))

    record(1)
    script.train("--dataset data.npz --total-timesteps 5")
    record(2)
    with nothing_lost("data.npz has changed"):
        script.train(f"--dataset data.npz --total-timesteps {budget}")


def test_a_run_that_starts_beside_an_unfinished_twin_says_how_to_continue_it(spy, capsys):
    def train(source, flags=""):
        Path("twin_env.py").write_text(f"from probe_envs import Probe as Twin  # {source}")
        capsys.readouterr()
        TOY.module.train(TOY.args(f"--env twin_env:Twin --checkpoint-every 0 {flags}"))
        return capsys.readouterr().err

    spy.at_step[9] = die
    with pytest.raises(Killed):
        train("first")
    (unfinished,) = Path("runs").glob("*/*/seed-1")
    assert f"--run-dir {unfinished}" in train("second")
    assert "resumes it" not in train("third", "--lr 0.5") + train("third", "--seed 2")
    assert train("third", f"--run-dir {unfinished}").startswith("Continuing from step 8")
    assert "resumes it" not in train("fourth")


def test_no_remedy_for_a_wrong_file_destroys_a_run():
    Path("notes.txt").write_text("mine")
    with pytest.raises(common.UserError) as caught:
        TOY.cli("--evaluate notes.txt")
    assert "notes.txt" in str(caught.value) and "--overwrite" not in str(caught.value)


# ---- The machine ----


def test_an_outdated_driver_does_not_stop_a_cpu_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *_: 1 / 0)
    assert TOY.train()["steps"] == TOY.train("--device auto --overwrite")["steps"] == 60
    with refused("cuda:0 is not available"):
        TOY.train("--device cuda:0")


def test_without_flock_another_nodes_marker_does_not_lock_the_run(monkeypatch, capsys):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    TOY.train("--total-timesteps 25")
    Path("run/.lock").write_text("1\nanother-node\n")
    monkeypatch.setattr("fcntl.flock", missing)
    assert TOY.train()["steps"] == 60 and "has no locks" in capsys.readouterr().err


@pytest.mark.parametrize(
    "listing, files, variables",
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 2**27}, {}),
        ("0::/", {"memory.max": 2**27}, {"SLURM_MEM_PER_NODE": "0"}),
        ("5:cpu:/a\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 2**27, "a/memory.max": 1}, {}),
        ("", {}, {"SLURM_MEM_PER_NODE": "128"}),
        ("", {}, {"SLURM_MEM_PER_CPU": "32", "SLURM_CPUS_ON_NODE": "4"}),
    ],
)
def test_memory_is_the_jobs_and_not_the_hosts(monkeypatch, listing, files, variables):
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert common.machine.memory_limit(Path()) == 2**27
    if variables and not files:
        with refused("0.2 GB", "this job has 0.1", "--buffer-size"):
            DREAMER.train("--buffer-size 10000000")


# ---- Limits ----


@pytest.mark.parametrize("text", ["[" * 100_000, '{"a": ' + "[" * 700 + "]" * 700 + "}"], ids=len)
def test_env_kwargs_that_are_nested_too_deeply_are_refused(text):
    with refused("--env-kwargs must be JSON"):
        TOY.module.train(TOY.module.Args(env_kwargs=text))


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--units 1000000000", "at most 65,536"),
        ("--actor-layers 60000", "at most 256"),
        ("--units 60000", "2,000,000,000 parameters"),
        ("--units 9000", "GB of memory"),
    ],
)
def test_networks_past_the_limit_are_refused(monkeypatch, flags, phrase):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    with refused(phrase):
        DREAMER.train(flags)
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
@pytest.mark.parametrize("flags", ["--units 65536", "--batch-size 10000000000"])
def test_under_a_cap_on_memory_there_is_no_traceback(flags):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (8 * 2**30, 8 * 2**30))

    stopped = subprocess.run(DREAMER.command(flags), preexec_fn=cap, capture_output=True, text=True)
    assert stopped.returncode == 1 and "Lower the sizes" in stopped.stderr and "Traceback" not in stopped.stderr
