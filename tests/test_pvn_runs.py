"""What docs/runs.md promises, for the four PVN scripts; and pvn_supervised.py's own flags."""

import functools
import json
import shutil
import signal
from pathlib import Path

import imageio.v2 as imageio
import pytest
import torch
from scripts import (
    DAGGER,
    PHASES,
    PVN,
    PVN_BIDOMAIN,
    PVN_DAGGER,
    PVN_SUREAL,
    assert_same_run,
    changed,
    checkpoint,
    metrics,
    only,
    refused,
    same_weights,
    weights,
)

import common
import pvn_supervised as pvn

pytestmark = pytest.mark.usefixtures("pvn_start")


@only([PVN, *PHASES])
def test_a_stopped_run_ends_as_a_whole_one_and_its_checkpoint_scores_the_same(script, monkeypatch, capsys):
    checkpoint_here, stops = common.Run.checkpoint, [10, 30]

    def interrupt(run):
        if stops and run.step >= stops[0]:
            signal.raise_signal(signal.SIGTERM)
            del stops[0]
        checkpoint_here(run)

    monkeypatch.setattr(common.Run, "checkpoint", interrupt)
    for _ in range(2):
        with pytest.raises(SystemExit):
            script.train()
    step = checkpoint()["step"]
    capsys.readouterr()
    result = script.train("--video")
    printed = capsys.readouterr()
    assert f"step {step} " in printed.err.splitlines()[0] and json.loads(printed.out) == result
    assert {"success_rate", "stop_distance", "emd", "baseline_average_emd", "goal_accuracy"} <= result.keys()
    assert ("success_rate_before" in result) == (script in PHASES)
    assert all(Path("run", name).exists() for name in ("curve.png", "video.mp4", "args.json", "result.json"))

    script.train("--run-dir whole")
    assert_same_run("run", "whole")
    assert script.cli("--evaluate run/last.pt --device cpu") | {"seconds": 0} == result | {"seconds": 0}


def test_reporting_changes_nothing_and_best_has_the_least_dev_loss():
    PVN.train("--eval-every 5 --keep-every 5 --lr 0.3")
    losses = {step: value for step, tag, value in metrics() if tag == "dev/loss" and step > 25}
    assert same_weights("run/best.pt", f"run/step-{min(losses, key=losses.get)}.pt")
    PVN.train("--run-dir quiet --eval-every 0 --lr 0.3")
    assert same_weights("run/last.pt", "quiet/last.pt")


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--stages control", {"controller"}),
        ("--stages visitation --freeze text heads", {"image", "grounding", "lingunet"}),
        ("--stages overhead", {"overhead", "image", *pvn.SHARED}),  # image is only marked as untrained
    ],
)
def test_each_stage_trains_its_own_networks(flags, expected):
    PVN.train(f"--init start.pt --total-timesteps 2 {flags}")
    assert changed() == expected


def test_named_modules_come_from_another_run_and_a_missing_stage_is_said(capsys):
    flags = "--init start.pt --modules text lingunet --freeze text lingunet --stages visitation --total-timesteps 1"
    result = PVN.train(flags)
    assert changed() == {"image", "grounding", "heads", "controller"}
    assert "nothing is flown" in capsys.readouterr().err and "success_rate" not in result and "goal_accuracy" in result


def test_parts_and_caps_go_by_layout():
    def layouts(**settings):
        return set((pvn.Data(pvn.Args(layouts=10, **settings)).training // 4).tolist())

    assert (layouts(), layouts(part="major"), layouts(part="minor")) == (set(range(10)), set(range(8)), {8, 9})


def test_ablations_take_away_what_they_name():
    whole, no_text, no_images, paired = (
        pvn.Data(pvn.Args(ablate=what)) for what in ("nothing", "text", "images", "pairing")
    )
    tasks = whole.held_out("test", 8)
    assert no_text.describe(tasks)["tokens"].tolist() == [[1]] * 8 and whole.describe(tasks)["tokens"][:, 0].min() > 1
    assert not no_images.overheads(tasks).any()
    swapped = paired.held_out("test", 8)[0]
    assert swapped.instruction == tasks[4].instruction and swapped.path is tasks[0].path


@pytest.mark.parametrize("text, unknown", [("Go behind the $MAUVE$ cone!", "mauve"), ("?", "")])
def test_the_users_sentence_is_filmed_and_unknown_words_are_listed(capsys, text, unknown):
    result = PVN.cli(f"--evaluate start.pt --instruction '{text}'")
    assert (f"does not know: {unknown}\n" in capsys.readouterr().err) == bool(unknown) and "success_rate" not in result
    with imageio.get_reader("video.mp4") as video:
        assert video.get_data(0).shape == (320, 672, 3)


@pytest.mark.parametrize("flag", ["--video", "--instruction go"])
def test_a_video_is_the_runs_own_file_and_replaces_none_of_the_users(pvn_run, flag):
    shutil.copytree(pvn_run, "run")
    video = Path("run/video.mp4")
    video.write_text("mine")
    with refused("video.mp4", "Move it"):
        PVN.cli(f"--evaluate run/last.pt {flag}")
    assert video.read_text() == "mine"

    video.unlink()
    for _ in range(2):  # the second replaces the first
        PVN.cli(f"--evaluate run/last.pt {flag}")
    assert {"video.mp4", "best.pt"} <= common.run_dir.own_files(Path("run")).keys()


def test_the_second_processs_file_is_the_runs_own_and_replaces_none_of_the_users():
    orphan = Path("run/supervised.pt")
    orphan.parent.mkdir()
    orphan.write_text("mine")
    with refused("supervised.pt", "Move it"):
        PVN_SUREAL.train("--parallel")
    PVN_SUREAL.train("--total-timesteps 1")  # which has no such file
    assert orphan.read_text() == "mine"


@pytest.mark.slow
def test_a_parallel_run_lists_that_file_and_spares_one_put_there_before_it_was_listed():
    PVN_SUREAL.train("--parallel --total-timesteps 1")
    assert "supervised.pt" in common.run_dir.listed(Path("run"))

    Path("run/.written").write_text("best.pt\n")
    Path("run/supervised.pt").write_text("mine")
    with refused("supervised.pt", "Move it"):
        PVN_SUREAL.train("--parallel --total-timesteps 200")
    assert Path("run/supervised.pt").read_text() == "mine"


def test_render_shows_the_flights(monkeypatch):
    shown = []
    monkeypatch.setattr("gymnasium.wrappers.HumanRendering._render_frame", lambda self: shown.append(self.env.render()))
    PVN.cli("--evaluate start.pt --render --eval-episodes 1")
    assert len(shown) >= 2


def test_the_papers_sizes_run():
    flags = "--preset paper --stages visitation --total-timesteps 1 --eval-episodes 1 --dev-episodes 1 --frames 2"
    assert PVN.cli(f"{flags} --device cpu")["loss"] > 0


@pytest.mark.parametrize(
    "flags, phrases",
    [
        ("--env Pendulum-v1", ["Drone-v0"]),
        ("""--env-kwargs '{"split": "val"}'""", ["split", "dev"]),
        ("--export", ["--export"]),
        ("--instruction go", ["--evaluate"]),
        ("--modules text", ["--init"]),
        ("--map-cells 4", ["--map-cells"]),
        ("--units 60000", ["parameters", "Lower the sizes"]),
        ("--image-layers 60000", ["--image-layers", "256"]),
        ("--stages control --freeze controller", ["--freeze"]),
        ("--stages visitation --video", ["--stages"]),
        ("--part minor", ["--part", "empty"]),
        ("--dataset nowhere", ["nowhere", "train_annotations"]),
        ("--init nothing.pt", ["nothing.pt", "missing"]),
        ("--init start.pt --modules image --channels 3", ["start.pt does not fit"]),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(flags, phrases):
    with refused(*phrases):
        PVN.train(flags)
    assert not Path("run").exists()


@only(PHASES)
def test_a_start_that_is_not_pvns_or_has_other_sizes_is_refused_by_name(script):
    with refused("start.pt", "--units 2"):
        script.train("--units 4")
    DAGGER.train("--run-dir other --total-timesteps 5")
    with refused("other/last.pt", "not a checkpoint of PVN"):
        script.train("--init other/last.pt")


def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint():
    with refused("losses/", "not finite"):
        PVN.train("--checkpoint-every 0 --lr 1e30")
    assert all(torch.isfinite(value).all() for value in weights().values())


def test_without_a_start_the_supervised_run_is_made_once(monkeypatch, capsys):
    monkeypatch.setattr(
        pvn, "Args", functools.partial(pvn.Args, control_updates=2, visitation_updates=2, eval_episodes=1)
    )
    for folder, phrase in [("run", "Starting from step 0 in runs/pvn_supervised"), ("again", "Already finished")]:
        result = PVN_DAGGER.train(f"--init '' --total-timesteps 1 --run-dir {folder}")
        printed = capsys.readouterr()
        assert "no --init" in printed.err and phrase in printed.err and json.loads(printed.out) == result
    assert changed(start=next(Path("runs").rglob("last.pt"))) == {"controller"}

    step = checkpoint()["step"]
    assert PVN_DAGGER.cli(f"--run-dir run --total-timesteps {step + 1} --device cpu")["steps"] > step
    assert "no --init" not in capsys.readouterr().err  # its start is among its stored settings


@pytest.mark.parametrize(
    "flags, remedy",
    [("--blend 0.2", "--blend 0.5"), ("--no-unobserved", "--unobserved"), ("--env-kwargs '{\"width\": 32}'", "64")],
)
def test_a_start_fitted_to_other_settings_is_refused_with_the_flags_to_give(flags, remedy):
    with refused(remedy):
        PVN_DAGGER.train(flags)


def test_scores_from_before_are_not_set_beside_other_episodes():
    PVN_DAGGER.train("--total-timesteps 1")
    assert "emd_before" in PVN_DAGGER.cli("--evaluate run/last.pt")
    assert "emd_before" not in PVN_DAGGER.cli("--evaluate run/last.pt --eval-episodes 1")

    assert "emd_before" in PVN_DAGGER.train(f"--total-timesteps {checkpoint()['step'] + 1}")
    assert "emd_before" not in PVN_DAGGER.train(f"--total-timesteps {checkpoint()['step'] + 1} --eval-episodes 1")
    assert "emd_before" not in PVN_DAGGER.cli("--evaluate run/last.pt")


def test_a_later_phases_best_has_the_highest_dev_success(monkeypatch):
    rates = iter([0.2, 0.9, 0.9, 0.1])
    monkeypatch.setattr(pvn, "summarise", lambda flights: {"success_rate": next(rates, 0)})
    PVN_BIDOMAIN.train("--total-timesteps 4 --eval-every 1")
    assert checkpoint("run/best.pt")["step"] == 2


def test_an_untrained_stage_1_is_marked_and_reads_no_sentence():
    assert PVN.train("--init start.pt --modules image --stages control --total-timesteps 1")["true_distributions"]
    with refused("cannot read"):
        PVN.cli("--evaluate run/last.pt --instruction go")


def test_a_flight_on_weights_that_have_diverged_is_stopped():
    with refused("not finite"):
        PVN_SUREAL.train("--lr 1e30 --minibatches 1")


def test_the_two_clause_preset_trains_every_stage_on_two_clauses():
    flags = "--preset two-clauses --control-updates 1 --overhead-updates 1 --visitation-updates 1 --run-dir run"
    args = pvn.common.parse_args(pvn.Args, f"{flags} --eval-episodes 2 --dev-episodes 2".split(), **pvn.PRESETS)
    assert pvn.train(args)["steps"] == 3
    assert all(" then " in task.instruction for task in pvn.Data(args).held_out("dev", 8))
