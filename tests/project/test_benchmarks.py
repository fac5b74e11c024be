"""The benchmarks' programs import, their flags exist, and the runners record what a script reports."""

import importlib
import json
import re
import shlex
from pathlib import Path

import gymnasium as gym
import pytest
import tyro
from scripts import GAIL, PHASES, PVN, ROOT, SCRIPTS, only

from benchmarks import outdated, run, shared, timed_scores
from benchmarks.speed import race, scaling
from common.parsing import with_checked_values

PROGRAMS = sorted(path.relative_to(ROOT) for path in ROOT.glob("benchmarks/**/*.py") if path.stem != "__init__")
TINY_PPO = f"{GAIL.tiny} --algo rl --env CartPole-v1 --eval-episodes 2"


def check_flags(script, flags):
    """Without reading the checkpoints and data that they name, which earlier tasks make."""
    module = importlib.import_module(script)
    args = with_checked_values(tyro.cli(module.Args, args=shlex.split(flags)))
    package, _, name = args.env.rpartition(":")
    if package.startswith(("folio_envs", "benchmarks")):
        importlib.import_module(package)
        assert name in gym.registry


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_imports_and_is_documented(path):
    module = importlib.import_module(".".join(path.with_suffix("").parts))
    source = (ROOT / path).read_text()
    assert path.name in (ROOT / "benchmarks/README.md").read_text()
    if '__name__ == "__main__"' in source:
        assert path.as_posix() in module.__doc__
    for level in re.findall(r"\.parents\[(\d)\]", source):
        assert (ROOT / path).parents[int(level)] == ROOT


@only([*SCRIPTS, PVN, *PHASES])
def test_every_task_has_its_scripts_flags(script):
    tasks = shared.tasks_of(script.name)
    assert tasks
    for task in tasks.values():
        assert task["seeds"]
        check_flags(script.name, task["flags"])
        if "edit" in task:
            assert task["edit"][1] in shared.edited_copy(script.name, task["edit"], Path()).read_text()


def test_the_programs_have_their_scripts_flags():
    for entry, _ in race.RACES.values():
        check_flags(entry.script, entry.flags)
    for task in scaling.TASKS.values():
        check_flags(task.script, task.flags_at(task.budget))


def test_new_rows_replace_only_those_of_their_task_and_seed():
    path = Path("table.csv")
    shared.write_table([{"task": "a", "seed": seed, "score": 1, "commit": "old"} for seed in (2, 10)], path)
    shared.replace_rows([{"task": "a", "seed": 2, "score": 5, "steps": 7}], path)
    assert path.read_text() == f"task,seed,score,steps,commit\na,2,5,7,{shared.commit_of(ROOT)}\na,10,1,,old\n"


def test_a_result_is_outdated_by_a_changed_default_that_its_flags_leave_alone():
    before = outdated.defaults_in("class Args:\n    lr: float = 1e-3  # old\n    units: int = 8\n    tau: float = 1\n")
    source = "class Args:\n    lr: Positive = 1e-3\n    units: int = 9\n    tau: float = 2\n    fade: bool = True\n"
    after = outdated.defaults_in(f'{source}def task_defaults(env):\n    """New."""\n    return {{"lr": 1}}')
    assert outdated.changes(before | {"task_defaults": ""}, after, "--tau 3") == ["task_defaults", "units"]


def test_a_task_that_was_checked_is_listed_only_after_a_further_change(monkeypatch, capsys):
    now = outdated.defaults_in((ROOT / "gail.py").read_text())
    history = {"old": now | {"units": "1"}, "checked": now}
    monkeypatch.setattr(outdated, "defaults_at", lambda commit, _: history[commit])
    monkeypatch.setattr(outdated, "results", lambda _: [("gail a", "", "old"), ("gail b", "", "old")])
    monkeypatch.setattr(outdated, "checked_at", lambda task: ["checked"] if task == "gail a" else [])
    outdated.main(("gail",))
    assert capsys.readouterr().out == "gail b, at old: units\n"

    history["checked"] = now | {"units": "2"}
    outdated.main(("gail",))
    assert "gail a" in capsys.readouterr().out


def test_a_race_ends_at_the_goal_or_past_the_limit(monkeypatch):
    curve = [{"steps": 10 * i, "seconds": 2.0 * i, "return_mean": score} for i, score in enumerate([1, 5, 3, 9], 1)]
    monkeypatch.setattr(race, "timed_scores", lambda *_: curve)

    def outcome(goal, limit):
        monkeypatch.setitem(race.peers.GOALS, "Pendulum-v1", goal)
        row = race.ours(race.Entry("gail", "", 10), 1, limit)
        return row["reached"], row["steps"], row["seconds"], row["return"]

    assert outcome(goal=5, limit=100) == (True, 20, 4, 5)
    assert outcome(goal=9, limit=5) == (False, 30, 6, 3)
    assert outcome(goal=10, limit=100) == (False, 40, 8, 9)


@pytest.mark.slow
def test_the_runners_give_the_scripts_own_scores():
    flags = f"{TINY_PPO} --total-timesteps 20"
    row = run.measure("gail", "tiny", {"flags": flags}, 3)
    result = json.loads(Path("runs/benchmarks/gail/tiny/seed-3/result.json").read_text())
    assert (row["task"], row["seed"], row["steps"]) == ("tiny", 3, 20)
    assert row["return_mean"] == result["return_mean"] and row["peak_mb"] > 0

    curve = list(timed_scores.timed_scores("gail", f"{flags} --seed 3", every=5))
    assert [point["steps"] for point in curve] == [5, 10, 15, 20]
    assert curve[-1]["return_mean"] == result["return_mean"]


@pytest.mark.slow
def test_a_task_runs_its_edit_and_keeps_its_tags():
    edit = [
        "            run.log(metrics)\n        if run.eval",
        "            run.log({'charts/seven': 7})\n        if run.eval",
    ]
    task = {"flags": f"{TINY_PPO} --total-timesteps 20 --log-every 1", "edit": edit, "tags": ["charts/seven"]}
    assert run.measure("gail", "edited", task, 1)["charts/seven"] == 7


@pytest.mark.slow
def test_a_timed_run_is_stopped_at_its_limit():
    first = next(timed_scores.timed_scores("gail", f"{TINY_PPO} --total-timesteps 1000000000", every=50, limit=0))
    assert first["steps"] == 50
