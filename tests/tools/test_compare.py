"""folio-rl report across tasks: its statistics, its labels, and the two kinds of CSV file that it reads."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scripts import ROOT, shared_file
from test_report import reported, write_run

from tools.reports import compare, curves, estimates, labels, published, references, report, runs

RLIABLE = json.loads((ROOT / "tests/reference/rliable/scores.json").read_text())
SCORES = "task,random,human\nA,-20.5,1719.5\nB-v1,0,2360\n"


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(report, "figures", lambda *_, **__: {})
    monkeypatch.setattr(report, "comparison_figures", lambda _: {})
    monkeypatch.setattr(compare, "RESAMPLES", 200)


def rows(name):
    return [list(row.values()) for row in csv.DictReader(Path("runs/report", name).read_text().splitlines())]


def write_method(folder, scores, **settings):
    for env, values in scores.items():
        for seed, score in enumerate(values, 1):
            write_run(f"{folder}/{env}/{seed}", seed, score, env=env, **settings)


def a_run(**settings):
    return runs.Run(Path(), 1, {"env_kwargs": "{}"} | settings, 0, 0, np.zeros((0, 3)))


def test_estimates_and_intervals_are_rliables():
    x, y, thresholds = np.array(RLIABLE["x"]).T, np.array(RLIABLE["y"]).T, np.array(RLIABLE["thresholds"])
    ours = {
        "aggregates": (estimates.stratified(estimates.aggregates, list(x), 10_000), 0.02),
        "profile": (estimates.stratified(lambda tasks: estimates.profile(tasks, thresholds), list(x), 2000), 0.03),
        "improvement": (estimates.stratified(estimates.improvement, [*x, *y], 10_000), 0.01),
    }
    for name, (values, noise) in ours.items():  # of resampling; a profile moves in steps of 1/35
        theirs = np.array(RLIABLE[name])
        assert values[..., 0] == pytest.approx(theirs[..., 0], abs=1e-12)
        assert values == pytest.approx(theirs, abs=noise)


def test_a_task_with_more_seeds_weighs_no_more():
    tasks = [np.zeros(2), np.ones(10)]
    assert estimates.aggregates(tasks) == pytest.approx([0.5] * 4)
    assert estimates.profile(tasks, np.array([0.0, 1])).tolist() == [0.5, 0]
    assert estimates.stratified(estimates.pooled_iqm, tasks, 100) == pytest.approx([0.5] * 3)  # tasks are not resampled


def test_two_methods_over_three_tasks(capsys):
    write_method("a", {"A-v0": [20, 30], "B-v1": [-50, 0], "C-v0": [1, 2]}, script="gail", algo="rl")
    write_method("b", {"A-v0": [10, 20], "B-v1": [-90, -80], "C-v0": [3, 4], "D-v0": [9, 9]}, script="dreamer")
    Path("scores.csv").write_text("env,expert,random\nA,30,10\nB-v1,0,-100\n")
    assert {row["method"] for row in reported("runs", "--reference", "scores.csv")} == {"PPO", "dreamer"}

    assert [row[:5] for row in rows("aggregate.csv")[:2]] == [
        ["IQM", "PPO", "2", "4", "0.75"],
        ["IQM", "dreamer", "2", "4", "0.15"],
    ]
    ((x, y, tasks, probability, low, high),) = rows("improvement.csv")
    assert (x, y, tasks, float(probability)) == ("PPO", "dreamer", "3", pytest.approx((7 / 8 + 1 + 0) / 3))
    assert float(low) < float(probability) < float(high)
    assert ["dreamer", "0.15", "0.5"] in [row[:3] for row in rows("profile.csv")]

    out, err = capsys.readouterr()
    assert "gail" not in out and "PPO has no run there: D-v0" in err and "reference scores: C-v0" in err
    for name in ("aggregate", "profile", "improvement"):
        assert Path(f"runs/report/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_report_on_one_task_removes_the_comparison_and_spares_the_users_files(undrawn):
    write_method("a", {"A": [1], "B": [2]}, lr=1), write_method("b", {"A": [2], "B": [3]}, lr=2)
    reported()
    assert rows("improvement.csv") == [["s, lr=1", "s, lr=2", "2", "0", "", ""]]
    Path("runs/report/improvement.tex").write_text("mine")
    reported("runs/a/A", "runs/b/A")
    assert [path.name for path in Path("runs/report").glob("improvement*")] == ["improvement.tex"]


def test_settings_chosen_per_task_make_one_method_and_are_named(undrawn, capsys):
    write_method("a", {"A": [1, 1]}, lr=1), write_method("a", {"B": [0, 0]}, lr=2)
    Path("scores.csv").write_text("task,low,high\nA,0,1\nB,0,1")
    reported("runs", "--reference", "scores.csv")
    assert rows("aggregate.csv")[0][:5] == ["IQM", "s", "2", "4", "0.5"]
    assert "differ between its tasks: lr" in capsys.readouterr().err


@pytest.mark.parametrize(
    "args, name",
    [
        ({"algo": "rl"}, "PPO"),
        ({"algo": "rl", "dataset": "x.npz"}, "BC + PPO"),
        ({"algo": "rl", "dataset": "x.npz", "bc_epochs": 0}, "PPO"),
        ({"algo": "bc"}, "BC"),
        ({"algo": "gail"}, "gail"),
        ({"script": "sac_rnn", "cell": "none"}, "SAC"),
    ],
)
def test_a_method_is_called_what_it_is(args, name):
    assert labels.method_of({"script": "gail"} | args) == name


def test_groups_are_named_by_folder_or_setting(undrawn):
    write_run("old/1", 1, 1), write_run("new/1", 1, 2), write_run("slow", 1, 3, lr=0.001, rnn=True)
    table = reported("runs", "--name", "a=b", "lr=1e-3", "rnn=True", "--name", "Ours", "runs/new")
    assert {row["method"]: row["return_mean IQM"] for row in table} == {"a=b": "3", "Ours": "2", "s": "1"}
    for words, message in [(["X", "lr=7"], "no run"), (["X"], "FLAG=VALUE"), (["X", "runs/nwe"], "FLAG=VALUE")]:
        with pytest.raises(SystemExit, match=message):
            reported("runs", "--name", *words)


def test_unequal_budgets_and_evaluations_are_warned_of(undrawn, capsys):
    write_run("a", 1, 1, script="one", eval_episodes=20), write_run("b", 1, 1, script="two", eval_episodes=20)
    write_run("elsewhere", 1, 1, script="one", env="F-v0", total_timesteps=90, eval_episodes=1)
    reported()
    assert "differ on" not in capsys.readouterr().err

    write_run("c", 1, 1, script="three", total_timesteps=40, eval_episodes=20)
    write_run("a2", 2, 1, script="one", eval_episodes=5)
    reported()
    err = capsys.readouterr().err
    assert "budgets differ on E-v0: 20 for one and two; 40 for three" in err and "; 5 for one" in err


@pytest.mark.parametrize(
    "settings, score, scale",
    [
        ({"env": "folio_envs:atari100k/UpNDown-v0"}, "return_mean", (533.4, 11693.2)),
        ({"env": "ale_py:ALE/Pong-v5"}, "return_mean", (-20.7, 14.6)),
        ({"env": "mine:Pong-v0"}, "return_mean", None),
        ({"env": "folio_envs:dmc-pixels/ball_in_cup-catch-v0"}, "return_mean", (0, 1000)),
        ({"env": "folio_envs:dmc/lqr-lqr_2_1-v0"}, "return_mean", None),
        ({"env": "Hopper-v5", "dataset": "hopper-medium-v2"}, "return_mean", (-20.272305, 3234.3)),
        ({"env": "Ant-v5"}, "return_mean", (-325.6, 3879.7)),
        ({"env": "AdroitHandDoor-v1", "dataset": "door-human-v1"}, "return_mean", None),
        ({"env": "Ant-v5"}, "success_rate", (0, 1)),
        ({"env": "Ant-v5"}, "seconds", None),
    ],
)
def test_built_in_reference_scores(settings, score, scale):
    assert references.scale_of(a_run(**settings), score, {}) == scale
    assert references.scale_of(a_run(**settings), score, {labels.spellings(a_run(**settings).task)[-1]: (1, 2)}) == (
        1,
        2,
    )


def mean_score(rows_of_the_file):
    """Of three tasks, on each of which the return is 6."""
    for name, kwargs in [("a", '{"g": 2.0, "m": 1}'), ("b", '{"g": 10}')]:
        write_run(name, 1, 6, env="A-v1", env_kwargs=kwargs)
    write_run("c", 1, 6, env="B-v1")
    Path("scores.csv").write_text("\n".join(["task;random;human", *rows_of_the_file]))
    reported("runs", "--reference", "scores.csv")
    return next(float(row[4]) for row in rows("aggregate.csv") if row[0] == "mean")


@pytest.mark.parametrize("kwargs", ['{"g": 2, "m": 1}', '{"m":1.0,"g":2.0}', '{"g": 2e0, "m": 1}'])
def test_a_reference_rows_kwargs_match_by_value(undrawn, capsys, kwargs):
    assert mean_score([f"A-v1 {kwargs};0;1", "A;0;2", "B-v0;0;9", "B-v1 {};0;3"]) == pytest.approx((6 + 3 + 2) / 3)
    assert "tasks that were not run: B-v0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "last_rows, message",
    [
        (["B;0;1", 'A-v1 {"g": 2};0;1'], 'line 4: A-v1 {"g": 2} matches no run'),
        (["B;0;1", "A-v1 {g: 10};0;1"], "line 4: A-v1 {g: 10} matches no run"),
        (["Z;0;1", "B-v0;0;1"], "line 4: B-v0 matches no run, while B-v1 has no row"),
    ],
)
def test_a_reference_row_that_misses_its_run_is_refused(undrawn, last_rows, message):
    with pytest.raises(SystemExit) as refusal:
        mean_score(["A;0;2", *last_rows])
    assert message in str(refusal.value) and not Path("runs/report").exists()


def test_ataris_scores_are_the_published_ones():
    assert references.read_references(shared_file("published/atari_random_human.csv")) == references.ATARI


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SCORES.replace("\n", "\r\n"),
        "Scores, from the paper\n\n Game ;Human;Random;note\nA;1.719,5;−20,5;x\n;;;\nB-v1;2.360;0\nSource: ours",
        'task,random,human\n"A", -20.5,"1,719.5"\nB-v1,0,"2,360",,\n',
        SCORES.replace(",", "\t") * 2,
        SCORES.replace("A", "\N{FULLWIDTH LATIN CAPITAL LETTER A}"),
    ],
)
def test_a_file_is_read_as_people_save_it(text):
    Path("scores.csv").write_text(text, encoding="utf-8", newline="")
    assert references.read_references(Path("scores.csv")) == {"a": (-20.5, 1719.5), "bv1": (0, 2360)}


@pytest.mark.parametrize(
    "text, message",
    [
        ("task,random\nA,1", "no column human"),
        ("task,random,human\nA,1,5,2,5", "line 2: there are 5 cells"),
        ("task;random;human\nA;0;2.360", "line 2: 2.360 may have decimals or thousands"),
        ("task;random;human\nA;0,5;2.5", "another decimal mark"),
        ("task,random,human\nA,0,high", "line 2: 'high' is not a number"),
        ("task,random,human\nA,0,", "both of its scores"),
        ("task,random,human\nA,3,3", "equal"),
        ("task,random,human\nA,0,1\na,0,2", "line 3: a has other scores"),
        ("t\0a\0s\0k\0", "CSV UTF-8"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line(text, message):
    Path("scores.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        references.read_references(Path("scores.csv"))


def test_published_curves_lie_under_ours_in_our_steps(monkeypatch):
    drawn: dict[str, Figure] = {}
    monkeypatch.setattr(curves, "as_files", lambda figure, stem: drawn.update({stem: figure}) or {})
    write_run("a", 1, 5, env="folio_envs:atari100k/BankHeist-v0")
    lines = [f"bank_heist,_theirs,0,{frames},{frames + offset}" for offset in (0, 2) for frames in (80, 40, 4000)]
    Path("paper.csv").write_text("\n".join(["task,method,seed,step,score", *lines, "pong,_theirs,0,1,1"]))
    reported("runs", "--published", "paper.csv")

    ours, theirs = (axes := drawn["steps"].axes[0]).lines
    assert theirs.get_xydata().tolist() == [[10, 41], [20, 81]] and theirs.zorder < ours.zorder
    assert [text.get_text() for text in axes.get_legend().texts] == ["s, n=1", "_theirs, from paper.csv, n=2"]
    assert len(drawn["seconds"].axes[0].lines) == 1

    with pytest.raises(SystemExit, match="no curve for E-v0"):
        reported(str(write_run("b", 1, 1)), "--published", "paper.csv")


def test_the_published_files_name_our_tasks():
    groups = [[a_run(env=f"folio_envs:dmc/{task}-v0")] for task in ("ball_in_cup-catch", "finger-turn_easy")]
    found = published.curves_under(groups, [shared_file("published/tdmpc2_dmc.csv")])
    assert [len(methods["tdmpc2, from tdmpc2_dmc.csv"]) for methods in found.values()] == [3, 3]
