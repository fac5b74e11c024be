"""folio-rl report, on run folders written by hand and by a script."""

import csv
import errno
import json
import os
import zipfile
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from scripts import DIAYN, ROOT

from tools.loader import load
from tools.reports import curves, estimates, report, runs, tables


def write_run(folder, seed, score, steps=(10, 20), **settings):
    folder = Path("runs", folder)
    folder.mkdir(parents=True)
    args = {"script": "s", "env": "E-v0", "env_kwargs": "{}", "lr": 1, "threads": seed, "total_timesteps": 20}
    (folder / "args.json").write_text(json.dumps(args | settings | {"seed": seed, "versions": {"torch": seed}}))
    (folder / "result.json").write_text(json.dumps({"return_mean": score, "steps": steps[-1], "seconds": 2.0 * seed}))
    rows = [f"{step},{step * seed / 10},eval/return,{score * step / steps[-1]}" for step in steps]
    (folder / "metrics.csv").write_text("\n".join(["step,seconds,tag,value", "1,0.1,losses/x,nan", *rows, ""]))
    return folder


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a report's time."""

    def figures(groups, names, tag, axis, stem, published=None):
        return {f"{stem}.{kind}": f"Matplotlib {tag}".encode() for kind in ("png", "pdf")}

    monkeypatch.setattr(report, "figures", figures, raising=False)


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def reported(*argv):
    report.main([*argv] or ["runs"])
    return list(csv.DictReader(Path("runs/report/table.csv").read_text(encoding="utf-8").splitlines()))


def test_groups_differ_in_what_is_learned_and_score_the_interquartile_mean():
    for seed, score in enumerate([0, 1, 2, 3, 4, 8, 50, 1000], 1):
        write_run(f"a/{seed}", seed, score, lr=15 if seed % 2 else 15.0)
    write_run("b", 1, -7, lr=5)
    few, many = reported("runs", "runs/a")

    assert list(many) == ["lr", "seeds", "return_mean IQM", "95% low", "95% high", "median seconds"]
    assert list(few.values()) == ["5", "1", "-7", "", "", "2"]
    assert (many["seeds"], many["return_mean IQM"], many["median seconds"]) == ("8", "4.25", "9")
    assert 0 < float(many["95% low"]) < 4.25 < float(many["95% high"]) < 1000
    assert reported() == [few, many]
    for name in ("steps", "seconds"):
        assert imageio.imread(f"runs/report/{name}.png").std() > 0
        assert Path(f"runs/report/{name}.pdf").read_bytes().startswith(b"%PDF")


def test_the_interval_is_as_wide_as_the_spread_of_the_estimate():
    random = np.random.default_rng(0)
    _, low, high = estimates.estimate(random.normal(size=400), 2000)
    assert high - low == pytest.approx(3.92 * estimates.iqm(random.normal(size=(400, 2000))).std(), rel=0.2)


def test_a_curve_begins_where_all_runs_have_and_holds_each_last_value():
    group = [runs.read_run(write_run(str(seed), seed, 4 * seed), "return_mean", "eval/return") for seed in (1, 2)]
    assert np.array(curves.mean_curve(group, 0)[:2]).tolist() == [[10, 20], [3, 6]]
    assert np.array(curves.mean_curve(group, 1)[:2]).tolist() == [[2, 4], [4, 6]]


@pytest.mark.parametrize(
    "name, contents, reason",
    [
        ("result.json", None, "unfinished"),
        ("result.json", '{"return_mean": 1', "result.json is damaged"),
        ("result.json", '{"return_mean": NaN, "steps": 20, "seconds": 1}', "no finite return_mean"),
        ("args.json", "[]", "args.json"),
        ("args.json", '{"env": "E", "seed": 2, "env_kwargs": "{"}', "args.json"),
        ("metrics.csv", None, "metrics.csv"),
        ("metrics.csv", "step,seconds,tag,value\n10,1,eval/return,3\n", "cut short"),
        ("metrics.csv", "step;seconds;tag;value\n20;1;eval/return;3\n", "damaged"),
    ],
)
def test_a_bad_run_is_listed_and_left_out(capsys, name, contents, reason):
    write_run("good", 1, 5)
    (path := write_run("bad", 2, 100) / name).unlink()
    if contents:
        path.write_text(contents)
    groups, left_out = runs.gather([Path("runs")], "return_mean", "eval/return")
    assert [[run.score for run in group] for group in groups] == [[5]] and reason in left_out[path.parent]


@pytest.mark.parametrize(
    "tag, rows, evaluated, is_whole",
    [
        ("losses/x", "5,1,losses/x,1\n20,2,eval/return,1\n", True, True),  # a first stage's loss
        ("losses/x", "5,1,losses/x,1\n10,1,eval/return,1\n", True, False),
        ("losses/x", "5,1,losses/x,1\n", True, False),
        ("eval/x", "10,1,eval/return,1\n10,1,eval/x,1\n20,2,eval/return,1\n", True, False),
        ("eval/return", "20,2,eval/return,1", True, False),
        ("losses/x", "9,1,losses/x,1\n18,2,losses/x,1\n", False, True),
        ("losses/x", "9,1,losses/x,1\n", False, False),
    ],
)
def test_a_log_that_is_cut_short_is_noticed_for_any_tag(tag, rows, evaluated, is_whole):
    folder = write_run("a", 1, 1, log_every=9)
    (folder / "metrics.csv").write_text(f"step,seconds,tag,value\n{rows}")
    if not evaluated:
        (folder / "result.json").write_text('{"steps": 20, "seconds": 1}')
    groups, left_out = runs.gather([folder], "seconds", tag)
    assert groups if is_whole else "cut short" in left_out[folder]


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--tag", "eval/retrun"], "The tags are: eval/return, losses/x"),
        (["--score", "nope"], "left out"),
        ([], "No space left"),
    ],
)
def test_a_misspelling_or_a_full_disk_leaves_the_last_report_whole(undrawn, monkeypatch, flags, message):
    def write_bytes(path, contents, write=Path.write_bytes):
        write(path, contents)
        if path.name.endswith("seconds.pdf"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_run("a", 1, 1), reported(), write_run("b", 2, 2)
    before = files_in("runs/report")
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(SystemExit, match=message):
        reported("runs", *flags)
    assert files_in("runs/report") == before


@pytest.mark.parametrize("name, after_a_report", [("table.csv", False), ("steps.png", False), ("table.tex", True)])
def test_the_users_own_file_is_not_overwritten(undrawn, name, after_a_report):
    write_run("a", 1, 1)
    reported() if after_a_report else Path("runs/report").mkdir()
    with Path("runs/report", name).open("a") as file:
        file.write("mine, drawn with Matplotlib")
    before = files_in("runs/report")
    with pytest.raises(SystemExit, match=name):
        reported()
    assert files_in("runs/report") == before


def test_a_report_replaces_the_releases_and_removes_only_its_own_outdated_curves(undrawn, monkeypatch):
    write_run("a", 1, 1), reported(), write_run("b", 2, 2)
    Path("runs/report/.folio-report").unlink()  # version 0.1 wrote none
    assert reported()[0]["seeds"] == "2"

    Path("runs/report/steps.png").write_text("mine")
    monkeypatch.setattr(report, "MOST_CURVES", 0)
    reported()
    assert [path.name for path in Path("runs/report").glob("s*")] == ["steps.png"]


def test_files_saved_by_windows_programs_give_the_same_report(undrawn):
    folder = write_run("a", 1, 5)
    clean = reported()
    for path in folder.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert reported() == clean


def test_copies_budgets_and_edited_code_are_not_mixed(undrawn, capsys):
    write_run("E-0000000a/seed-1", 1, 1), write_run("E-0000000b/seed-1", 1, 2)
    write_run("long", 1, 3, total_timesteps=40), write_run("long-copy", 1, 3, total_timesteps=40)
    write_run("long/.replaced", 2, 3, total_timesteps=40)
    rows = [(row["hash"], row["total_timesteps"], row["seeds"]) for row in reported()]
    assert sorted(rows) == [("", "40", "1"), ("0000000a", "20", "1"), ("0000000b", "20", "1")]
    assert "long-copy: the same settings and seed" in capsys.readouterr().err


def test_scripts_show_what_they_have_in_common_and_links_are_followed(undrawn):
    write_run("a", 1, 1, script="one", own=1), write_run("b", 1, 1, script="two", env_kwargs='{"g": 2}')
    Path("links").mkdir()
    for name, target in [("a", "../runs/a"), ("again", "../runs/a"), ("b", "../runs/b"), ("loop", ".")]:
        Path("links", name).symlink_to(target)
    assert [list(row.values())[:3] for row in reported("links")] == [["one", "{}", "1"], ["two", '{"g": 2}', "1"]]


def test_users_text_stays_text():
    text = "=a|b_c $\\x$ <i>&%\n[--]"
    write_run("a", 1, 1, env=text, expert=text), write_run("b", 1, 1, expert="-1")
    assert [row["expert"] for row in reported()] == ["'=a|b_c $\\x$ <i>&%\\n[--]", "-1"]
    assert r"=a\|b_c \$\\x\$ \<i\>\&%\\n\[--\]" in Path("runs/report/table.md").read_text()
    assert r"=a\textbar{}b\_c \$\textbackslash{}x\$ \textless{}i\textgreater{}\&\%" in tables.latex([[text]])
    assert "{[}-{}-]" in Path("runs/report/table.tex").read_text()


def test_a_real_run_with_a_score_and_a_tag_of_its_own():
    result = DIAYN.train()
    (row,) = reported("run", "--score", "skill_accuracy", "--tag", "eval/skill_accuracy")
    assert float(row["skill_accuracy IQM"]) == pytest.approx(result["skill_accuracy"])
    assert runs.read_run(Path("run"), "return_mean", "eval/return").settings["script"] == "diayn"


@pytest.mark.parametrize("folder, message", [("absent", "not a folder"), (".", "no finished run")])
def test_nothing_to_report_is_an_error(folder, message):
    with pytest.raises(SystemExit, match=message):
        report.main([folder])


def test_sampled_and_greedy_scores_are_not_pooled(undrawn):
    write_run("greedy", 1, 5)
    write_run("sampled", 2, 3, eval_sampled=True)
    assert [row["eval_sampled"] for row in reported()] == ["false", "true"]


STORED = sorted(ROOT.glob("tests/stored_runs/*/*.zip"))
FINISHED = [path for path in STORED if "run/result.json" in zipfile.ZipFile(path).namelist()]


@pytest.mark.parametrize("archive", FINISHED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_every_stored_run_is_shown_with_its_score(undrawn, capsys, archive):
    with zipfile.ZipFile(archive) as stored:
        stored.extractall()
    result = json.loads(Path("run/result.json").read_text())
    score = "return_mean" if "return_mean" in result else next(iter(result))
    (row,) = reported("run", "--score", score)
    assert float(row[f"{score} IQM"]) == pytest.approx(result[score]) and "Left out" not in capsys.readouterr().err


def test_a_renamed_flag_does_not_split_a_group_and_has_todays_name(undrawn):
    old = write_run("old", 1, 5, script="gail", rules=2, policy_lr=0.1)
    today = load("common").run_dir.read_args(old / "args.json")
    del today["seed"]
    write_run("new", 2, 3, **today)
    write_run("other", 1, 1, script="gail", rules=2, policy_lr=0.2)
    assert [(row["actor_lr"], row["seeds"]) for row in reported()] == [("0.1", "2"), ("0.2", "1")]


def test_the_table_has_the_final_score_and_the_curve_ends_at_validations(undrawn):
    folder = write_run("a", 1, 5)
    (folder / "metrics.csv").write_text("step,seconds,tag,value\n20,2,eval/return,9\n")
    assert reported()[0]["return_mean IQM"] == "5"
    assert runs.read_run(folder, "return_mean", "eval/return").curve.tolist() == [[20, 2, 9]]


def test_a_flag_that_was_added_since_does_not_split_a_group(undrawn):
    write_run("released", 1, 5, script="gail")
    write_run("continued", 2, 3, script="gail", obs_keys=[], wrappers=[])
    assert len(reported()) == 1
