"""folio-rl tune, on make-believe workers whose scores are a formula, and once on real ones."""

import csv
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import CancelledError
from contextlib import nullcontext
from pathlib import Path

import optuna
import psutil
import pytest
from scripts import DAGGER, ROOT, Killed, assert_same_run, wait_until
from test_sweep import HELD, alive

from tools.loader import parse
from tools.reports import runs
from tools.sweeps import cluster, search, sweep, tune
from tools.sweeps.search_space import Space

FLAGS = "--total-timesteps 40 --eval-every 10"


class Pretence:
    """The future of a run that logs one evaluation each time that it is polled."""

    def __init__(self, job, client):
        self.job, self.client, self.step = job, client, 0
        self.flags = dict(flag[2:].split("=", 1) for flag in job.argv if "=" in flag)
        self.lr, self.seed = float(self.flags.get("lr", 1e-3)), int(self.flags["seed"])
        self.folder, self.is_cancelled = Path(self.flags["run-dir"]), False

    def done(self):
        self.client.on_poll()
        self.step += 10
        self.score = self.client.formula(self.lr, self.seed)
        self.folder.mkdir(parents=True, exist_ok=True)
        validation = self.client.validation(self.score or 0, self.lr)
        rows = [f"{step + 3},1,eval/return,{validation}\n" for step in range(10, self.step + 1, 10)]
        (self.folder / "metrics.csv").write_text("".join(["step,seconds,tag,value\n", *rows, "50,1,eval/return,9"]))
        with self.job.file(".log").open("a") as log:
            log.write(f"Continuing from step {self.step} in {self.folder}\n\r|#| {self.step}/40 [00:00<?, ?step/s]")
        return self.step == 40 or self.score is None

    def status(self):
        return {"dir": str(self.folder), "step": self.step, "budget": 40, "begun": True}

    def result(self):
        if self.client.is_lost:
            raise CancelledError
        return self.status() | (
            {"error": "diverged"} if self.score is None else {"result": {"return_mean": self.score, "steps": 43}}
        )

    def cancel(self):
        self.is_cancelled = True


class Client:
    status, is_lost = "running", False

    def __init__(self):
        self.runs, self.on_poll = [], lambda: None
        self.formula = lambda lr, seed: seed - abs(lr - 0.5)
        self.validation = lambda score, lr: score

    def submit(self, _, job, *__, **___):
        self.runs.append(Pretence(job, self))
        return self.runs[-1]

    def nthreads(self):
        return {"first": 1, "second": 1}


@pytest.fixture
def client(monkeypatch):
    client = Client()
    monkeypatch.setattr(cluster, "connect", lambda *_: nullcontext(cluster.Workers(client, [], lambda: None)))
    monkeypatch.setattr(sweep, "POLL", 0)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return client


def table(name, folder="study"):
    return list(csv.DictReader(Path(folder, name).read_text().splitlines()))


def tuned(options, flags="", folder="study"):
    line = f"dagger --study {shlex.quote(folder)} --final-seeds 1 2 --search lr=1e-3:1 {options} -- {FLAGS} {flags}"
    tune.main(shlex.split(line))
    return table("trials.csv", folder)


def test_it_finds_the_peak_prunes_laggards_and_prints_only_fresh_scores(client, capsys):
    trials = tuned("--trials 20 --seeds 101 103")
    complete, pruned = ([row for row in trials if row["state"] == state] for state in ("complete", "pruned"))
    best = min(complete, key=lambda row: abs(float(row["lr"]) - 0.5))
    assert len(complete) + len(pruned) == len(trials) == 20 and trials[0]["lr"] == "0.001"
    assert float(best["lr"]) == pytest.approx(0.5, abs=0.06)
    assert float(best["search return_mean"]) == pytest.approx(102 - abs(float(best["lr"]) - 0.5))
    assert Path("study/best.txt").read_text() == f"--lr={best['lr']}\n"

    assert len(pruned) >= 3 and {row["last evaluation step"] for row in pruned} == {"10"} and trials[4] not in pruned
    assert {str(run.lr) for run in client.runs if run.is_cancelled} == {row["lr"] for row in pruned}

    fresh = [(row["settings"], row["seed"], float(row["return_mean"])) for row in table("final.csv")]
    gaps = {"best": abs(float(best["lr"]) - 0.5), "start": 0.499}
    assert fresh == [(name, str(seed), pytest.approx(seed - gaps[name])) for name in gaps for seed in (1, 2)]
    printed = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert printed[1:3] == [[name, "2", f"{1.5 - gap:.4g}"] for name, gap in gaps.items()]


def test_minimising_without_pruning_may_keep_the_starting_settings(client, capsys):
    trials = tuned("--trials 8 --minimize --no-prune", "--lr 1", folder="my 100%? study")
    assert {row["state"] for row in trials} == {"complete"} and "No trial beat" in capsys.readouterr().err
    assert {row["settings"] for row in table("final.csv", "my 100%? study")} == {"start"}


@pytest.mark.parametrize("lost", [False, True])
def test_a_stopped_search_takes_up_its_open_trials_and_draws_nothing_twice(client, lost):
    def stop():
        client.is_lost = len(client.runs) == 4
        if client.is_lost and not lost:
            raise Killed

    client.on_poll = stop
    with pytest.raises(SystemExit if lost else Killed):
        tuned("--trials 6")
    before, client.runs, client.on_poll, client.is_lost = client.runs, [], lambda: None, False
    trials = tuned("--trials 6 --no-baseline")

    assert [run.job.argv for run in client.runs[:2]] == [run.job.argv for run in before[2:]]
    assert len(client.runs) == 4 + 2 and len({row["lr"] for row in trials}) == len(trials) == 6
    with pytest.raises(SystemExit, match="other values of: eval-episodes, seeds"):
        tuned("--seeds 7", "--eval-episodes 3")


def test_failed_trials_do_not_count_and_a_failed_fresh_seed_is_not_hidden(client, capsys):
    client.formula = lambda lr, seed: None if lr < 0.01 or seed == 2 else lr
    with pytest.raises(SystemExit, match="Best settings seed=2\ndiverged"):
        tuned("--trials 2")
    assert [row["state"] for row in table("trials.csv")] == ["failed", "complete", "complete"]
    assert capsys.readouterr().out.splitlines()[1].split() == ["best", "2", "failed"]


def test_a_search_in_which_nothing_works_stops_and_its_flags_may_be_corrected(client):
    formula, client.formula = client.formula, lambda lr, seed: None
    with pytest.raises(SystemExit, match="5 trials in a row failed.*\ndiverged"):
        tuned("", "--env Misspelt-v0")
    client.formula = formula
    with pytest.raises(SystemExit, match="--score retrun is not in a run's result, which has return_mean"):
        tuned("--score retrun")
    assert [row["state"] for row in tuned("--trials 1")] == ["complete"]


def test_of_equal_scores_the_quickest_learner_wins():
    study = search.optuna.create_study(direction="maximize")
    for early, last in [(1, 500), (400, 500), (499, 499), (2, 500)]:
        study.add_trial(search.optuna.trial.create_trial(value=last, intermediate_values={1: early, 2: last}))
    assert search.best_trial(study).number == 1


def test_ranges_follow_their_flags_types():
    searches = ["actor_lr=1e-4:1e-2:log", "--bc-epochs=0:9", "rnn=true,false", 'env-kwargs={"a": 1, "b": 2},{}']
    space = Space("gail", searches, ["--actor-lr", "0.5"])
    values = {"actor-lr": 0.00123456789, "bc-epochs": 3, "rnn": "false", "env-kwargs": '{"a": 1, "b": 2}'}
    assert space.flags(values) == [
        "--actor-lr=0.00123457",
        "--bc-epochs=3",
        "--no-rnn",
        '--env-kwargs={"a": 1, "b": 2}',
    ]
    assert space.ranges["actor-lr"].log and type(space.ranges["bc-epochs"]).__name__ == "IntDistribution"
    assert space.at_start == {"rnn": "false", "env-kwargs": "{}"}


@pytest.mark.parametrize("every", [10, 0])
def test_trials_are_ranked_on_validation_and_never_on_the_reported_episodes(client, every):
    client.formula = lambda lr, seed: lr
    client.validation = lambda score, lr: 2 - lr
    trials = tuned("--trials 3 --no-prune", f"--lr=0.002 --eval-every {every}")
    assert [float(row["search return_mean"]) for row in trials] == [pytest.approx(2 - float(r["lr"])) for r in trials]
    assert Path("study/best.txt").read_text() == "--lr=0.002\n"
    assert table("final.csv")[0]["return_mean"] == "0.002"
    assert [parse("dagger", run.job.argv).eval_every > 0 for run in client.runs] == [True] * 3 + [every > 0] * 2


def default_folder(line):
    options, flags = tune.read_options(shlex.split(line))
    space = Space(options.script, options.search, flags)
    return tune.study.default_folder(tune.study.identity(space, flags, options))


@pytest.mark.parametrize(
    "name, matters",
    [
        ("searched.py", True),
        ("searched_entry.py", True),
        ("searched_physics.py", True),
        ("searched_expert.py", True),
        ("d.zarr/data/action/c/0/0", True),
        ("d.zarr/data/action/.zarray", True),
        ("robot/videos/top/file-000.mp4", True),
        ("minari/mine-v0/data/main_data.hdf5", True),
        ("robot/.cache/download", False),
        ("unrelated.py", False),
    ],
)
def test_edited_code_or_data_start_another_search_and_another_device_does_not(client, monkeypatch, name, matters):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).touch()
    Path("searched.py").write_text("import gymnasium\ngymnasium.register('Searched-v0', 'searched_entry:Env')\n")
    Path("searched_entry.py").write_text("import searched_physics\n")
    Path("searched_physics.py").touch()
    line = "gail --search dataset=d.zarr,robot,mine-v0 -- --env searched:Searched-v0 --expert searched_expert:act"

    first = default_folder(line)
    assert default_folder(f"{line} --device cpu") == first
    with Path(name).open("a") as file:
        file.write("edited = True")
    assert (default_folder(line) != first) == matters


def test_a_named_study_refuses_changed_code(client):
    Path("searched_expert.py").write_text("")
    before = tuned("--trials 1", "--expert searched_expert:act")
    Path("searched_expert.py").write_text("edited = True")
    with pytest.raises(SystemExit, match="before a change to the script, the environment's code or the data"):
        tuned("--trials 2", "--expert searched_expert:act")
    assert table("trials.csv") == before


def test_a_study_of_the_last_release_is_refused_and_kept(client):
    Path("study").mkdir()
    old = optuna.create_study(storage="sqlite:///study/study.db", study_name="folio-rl", direction="maximize")
    old.set_user_attr("settings", {"script": "dagger", "rules": 2, "seeds": [101], "minimize": False})
    old.add_trial(optuna.trial.create_trial(value=5))
    with pytest.raises(SystemExit, match="from version 0.2.*\nFinish it with that version"):
        tuned("")
    assert [trial.value for trial in old.trials] == [5] and not client.runs


def test_the_database_is_closed_whenever_it_is_renamed_or_replaced(client, monkeypatch):
    def replace(path, target, rename=Path.replace):
        if target.name == "study.db":
            held.append([file.path for file in psutil.Process().open_files() if file.path.startswith(folder)])
        return rename(path, target)

    held = []
    folder = str(Path("study").resolve())
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(SystemExit, match="--score retrun"):
        tuned("--score retrun")
    tuned("--trials 1")
    assert held == [[f"{folder}/.lock"]] * 2


@pytest.mark.parametrize(
    "line, message",
    [
        ("--search nope=1:2", "--help lists"),
        ("--search lr=0.1", "FLAG=LOW:HIGH"),
        ("--search lr=a:b", "FLAG=LOW:HIGH"),
        ("--search lr=2:1", "lower one first"),
        ("--search lr=0:1:log", "above 0"),
        ("--search lr=-1:1", "--lr must be"),
        ("--search units=1.5:4", "whole numbers"),
        ("--search env-kwargs=0:1", "takes choices"),
        ("--search total-timesteps=1:9", "cannot vary"),
        ("--search lr=1:2 --search lr=3:4", "twice"),
        ("--search lr=1:2 --seeds 5", "must be fresh"),
        ("--search lr=1:2 --trials 0", "at least 1"),
        ("--search lr=1:2 -- --overwrite", "Leave out --overwrite"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(line, message):
    with pytest.raises(SystemExit, match=message):
        tune.main(["dagger", *line.split()])
    assert not Path("runs").exists()


@pytest.mark.parametrize("name, message", [("trials.csv", "something other"), ("study.db", "not a database")])
def test_a_folder_of_the_users_or_a_damaged_study_is_left_alone(client, name, message):
    Path("study").mkdir()
    Path("study", name).write_text("mine")
    with pytest.raises(SystemExit, match=message):
        tuned("")
    assert Path("study", name).read_text() == "mine"


def test_two_commands_never_share_a_search(client):
    with tune.load("common").run_dir.locked(Path("study")), pytest.raises(SystemExit, match="change --study"):
        tuned("")


@pytest.mark.slow
def test_after_kill_9_a_trial_resumes_from_its_checkpoint(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("held.py").write_text(HELD)
    Path("hold").touch()
    flags = "--env held:Held-v0 --total-timesteps 200 --eval-every 0 --checkpoint-every 0"
    options = "dagger --search lr=0.01:0.1 --trials 1 --final-seeds 1 --no-baseline --study study --workers 1"
    command = [sys.executable, "-m", "tools", "tune", *options.split(), "--", *DAGGER.argv(flags)]

    with subprocess.Popen(command) as process:
        try:
            wait_until(process, lambda: list(Path().glob("held-*")))
            family = psutil.Process(process.pid).children(recursive=True)
            psutil.Process(int(next(Path().glob("held-*")).name[5:])).kill()
        finally:
            process.kill()
    Path("hold").unlink()
    assert not alive(family, patience=60)
    subprocess.run(command, check=True, timeout=300)

    (trial,) = table("trials.csv")
    assert "Continuing from step" in "".join(path.read_text() for path in Path("runs/sweeps").glob("*.log"))
    DAGGER.train(f"{flags} --eval-every 200 --seed 101 {Path('study/best.txt').read_text()}")
    assert_same_run("run", Path("study", trial["folder"], "seed-101"))
    assert runs.find_folders([Path("study")]) == [Path("study/final/trial-0/seed-1")]  # a report skips the trials
