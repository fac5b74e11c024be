"""The launcher, copying, and what a sweep decides before it starts a cluster."""

import inspect
import shlex
import sys
from pathlib import Path

import dask
import pytest
import tyro
from scripts import DAGGER, ROOT, assert_same_run

import common
from tools import cli, loader
from tools.sweeps import grid


@pytest.fixture
def folio(monkeypatch):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["folio-rl", *shlex.split(line)])
        cli.main()

    return run


def test_alone_it_lists_every_script(folio, capsys):
    folio("")
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")}
    commands = {"copy", "data", "record", "ogbench", "sweep", "tune", "report"}
    assert listed == {path.stem for path in ROOT.glob("*.py")} | commands


def test_a_launched_script_trains_as_the_file_does(folio):
    folio(shlex.join(["dagger", *DAGGER.argv("--run-dir launched")]))
    DAGGER.train()
    assert_same_run("run", "launched")


def test_scripts_import_their_own_neighbours_and_nobody_elses():
    from tools import pvn_dagger, pvn_supervised

    assert pvn_dagger.pvn is pvn_supervised and pvn_dagger.common is loader.load("common") is not common
    assert sys.modules["common"] is common and inspect.getfile(pvn_dagger.Args) == str(ROOT / "pvn_dagger.py")


def test_a_loaded_script_may_import_from_commons_modules():
    scope = {"__builtins__": {"__import__": loader.import_beside}}
    exec("from common.files import save\nimport common.flags\nfrom common import signals", scope)
    ours = loader.load("common")
    assert (scope["save"], scope["common"], scope["signals"]) == (ours.files.save, ours, ours.signals)


def test_copying_adds_what_is_missing(folio):
    folio("copy gail project")
    Path("project/gail.py").write_text("edited")
    folio("copy pvn_dagger project")
    assert Path("project/gail.py").read_text() == "edited" and not Path("project/dreamer.py").exists()
    tests = ("tests/test_gail.py", "tests/conftest.py", "tests/support/scripts.py")
    for name in ("pvn_supervised.py", "common/run.py", "common/env/envs.py", "folio_envs/drone/env.py", *tests):
        assert Path("project", name).read_bytes() == (ROOT / name).read_bytes()


@pytest.mark.parametrize(
    "name", ["gail.py", "common/__init__.py", "common/mine.py", "common.py", "tests", "tests/test_mine.py"]
)
def test_copying_writes_nothing_where_the_users_file_is_in_the_way(folio, name):
    (mine := Path("project", name)).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(SystemExit, match=name):
        folio("copy gail project")
    assert [path for path in Path("project").rglob("*") if path.is_file()] == [mine] and mine.read_text() == "mine"


def test_a_grid_takes_json_switches_lists_and_negative_numbers():
    grids = ['env-kwargs={"a": [1, 2], "b": "},"},{}', "reward_input=true,False", "--obs-keep=0 1", "gamma=-1,-1"]
    runs = grid.expand("sac_rnn", grids, [4, 5, 4], ["--gamma", "0.5", "--reward-input"])
    parsed = [tyro.cli(loader.load("sac_rnn").Args, args=flags) for _, flags in runs]
    assert [(args.seed, args.env_kwargs, args.reward_input) for args in parsed] == [
        (seed, kwargs, on) for seed in (4, 5) for kwargs in ('{"a": [1, 2], "b": "},"}', "{}") for on in (True, False)
    ]
    assert {(args.obs_keep, args.gamma) for args in parsed} == {((0, 1), -1)} and len(dict(runs)) == 8


@pytest.mark.parametrize(
    "line, message",
    [
        ("dreemer", "no script dreemer"),
        ("sweep gail --grid nope=1", "FLAG=A,B"),
        ("sweep gail --grid rnn=maybe", "true and false"),
        ("sweep gail --grid total-timesteps=1,2", "share a folder"),
        ("sweep gail -- --run-dir=x", "Leave out --run-dir"),
        ("sweep gail --partition a", "needs --slurm"),
        ("sweep gail --workers 0", "at least 1"),
        ("sweep gail --slurm --dry-run --memory lots", "like 4GB"),
        ("sweep gail --slurm --memory 4000", "needs a unit"),
        ("sweep gail --slurm --interface nope0", "not one of"),
        (f"sweep gail --seeds {' '.join(map(str, range(10_001)))}", "at most 10,000"),
    ],
    ids=lambda text: text[:40],
)
def test_mistakes_are_refused_before_anything_is_written(folio, line, message):
    with pytest.raises(SystemExit, match=message):
        folio(line)
    assert not Path("runs").exists()


def test_the_job_script_for_slurm(folio, capsys, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my envs/python")
    flags = "--partition gpu --account lab --time 01:30:00 --memory 8GiB --gpus 1"
    folio(f"sweep dreamer --slurm --dry-run {flags} -- --threads 4 --wandb-entity 'a; b'")
    script = capsys.readouterr().out
    for directive in ("-p gpu", "-A lab", "-t 01:30:00", "--mem=8G", "--gres=gpu:1", "--cpus-per-task=4"):
        assert f"#SBATCH {directive}\n" in script
    assert "'/my envs/python' -m distributed.cli.dask_worker" in script and "--nthreads 1 " in script
    assert "a; b" not in script


@pytest.mark.parametrize(
    "configured, flags, walltime",
    [("queue: a", "", "04:00:00"), ("walltime: '00:30:00'", "", "00:30:00"), ("walltime: '9'", "--time 7", "7")],
)
def test_the_time_limit_is_the_flags_or_else_the_users_configuration(
    folio, capsys, monkeypatch, configured, flags, walltime
):
    Path("jobqueue.yaml").write_text(f"jobqueue:\n  slurm:\n    {configured}\n")
    monkeypatch.setattr(dask.config, "paths", [str(Path.cwd())])
    folio(f"sweep dagger --slurm --dry-run {flags}")
    assert f"#SBATCH -t {walltime}\n" in capsys.readouterr().out


def test_slurm_is_refused_where_there_is_none(folio, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="needs sbatch"):
        folio("sweep gail --slurm")
