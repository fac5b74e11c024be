"""Rerunning a command continues it, and ends as if it had never been stopped."""

import dataclasses
import signal
from pathlib import Path

import pytest
import torch
from scripts import (
    DREAMER,
    ONLINE,
    SFBC,
    TOY,
    Killed,
    assert_same_run,
    checkpoint,
    die,
    metrics,
    only,
    refused,
    same_weights,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import common


@pytest.mark.parametrize("awkward", [False, True])
@only(ONLINE)
def test_each_scripts_checkpoint_holds_all_of_its_state(script, spy, monkeypatch, awkward):
    """It stops in the prefill, at an episode's end, at the end of a smaller budget, and after the replay wraps."""
    env_kwargs, stops, checkpoint_here = script.awkward if awkward else {}, [5, 14, 46], common.Run.checkpoint
    flags = "--gamma-warmup 0" if script.name == "sac_rnn" else ""  # a schedule would follow the smaller budget

    def interrupt(run):
        if stops and run.step >= stops[0]:
            signal.raise_signal(signal.SIGTERM)
        checkpoint_here(run)

    monkeypatch.setattr(common.Run, "checkpoint", interrupt)
    while stops:
        if stops == [46]:
            assert script.train(f"{flags} --total-timesteps 25", **env_kwargs)["steps"] == 25
        with pytest.raises(SystemExit):
            script.train(flags, **env_kwargs)
        assert checkpoint()["step"] == script.saved_after(stops.pop(0))

    spy.actions.clear()
    script.train(flags, **env_kwargs)
    rest = len(spy.actions)
    script.train(f"{flags} --run-dir whole", **env_kwargs)
    assert rest < len(spy.actions) - rest - 46  # it did not start again
    assert_same_run("run", "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("step", [5, 14, 46])  # in an episode, at its end, after the replay has wrapped
def test_a_signal_saves_and_the_rerun_continues(spy, capsys, number, step):
    handler = signal.getsignal(number)
    spy.at_step[step] = lambda: signal.raise_signal(number)
    with pytest.raises(SystemExit) as stop:
        TOY.train("--eval-every 0")
    assert stop.value.code == 128 + number and signal.getsignal(number) == handler
    assert checkpoint()["step"] == step and not Path("run/result.json").exists()

    capsys.readouterr()
    TOY.train("--eval-every 0")
    assert f"step {step} " in capsys.readouterr().err.splitlines()[0]
    assert len(spy.actions) == 60 + step % 7 + 2 * 7  # only the open episode is played twice

    TOY.train("--eval-every 0 --run-dir whole")
    assert_same_run("run", "whole")


def test_rows_logged_after_the_last_checkpoint_are_not_logged_twice(spy):
    spy.at_step = {20: lambda: signal.raise_signal(signal.SIGTERM), 85: die}
    with pytest.raises(SystemExit):
        TOY.train()
    with pytest.raises(Killed):
        TOY.train()
    assert checkpoint()["step"] == 20 and metrics()[-1][0] >= 50
    with Path("run/metrics.csv").open("a") as file:
        file.write("59,1.0,los")

    TOY.train()
    TOY.train("--run-dir whole")
    assert_same_run("run", "whole")
    assert len({row[:2] for row in metrics()}) == len(metrics())
    events = EventAccumulator("run").Reload()
    assert [event.step for event in events.Scalars("eval/return")] == [25, 50, 60]


@pytest.mark.parametrize("script, writes", [*((TOY, writes) for writes in (1, 2, 3, 14, 15)), (SFBC, 15)])
def test_a_kill_in_the_middle_of_a_write(script, monkeypatch, writes):
    left, save = iter(range(writes - 1, -1, -1)), torch.save

    def save_or_die(contents, path):
        if next(left, None) == 0:
            path.write_bytes(b"half a file")
            raise Killed
        save(contents, path)

    monkeypatch.setattr(torch, "save", save_or_die)
    with pytest.raises(Killed):
        script.train("--checkpoint-every 0")
    script.train()
    script.train("--run-dir whole")
    assert_same_run("run", "whole")


def test_a_finished_run_reports_again_and_a_larger_budget_continues_it(spy, capsys):
    result = TOY.train("--total-timesteps 25")
    steps = len(spy.actions)
    capsys.readouterr()
    assert TOY.train("--total-timesteps 25") == result == TOY.train("--total-timesteps 10")
    assert "finished" in capsys.readouterr().err and len(spy.actions) == steps

    TOY.train()
    TOY.train("--run-dir whole")
    assert_same_run("run", "whole")


def test_a_checkpoint_writes_only_new_rows_and_drops_overwritten_ones():
    TOY.train("--checkpoint-every 0")
    chunks = [checkpoint(path) for path in Path("run/replay").iterdir()]
    assert len(chunks) == 40 and all(len(column) == 1 for chunk in chunks for column in chunk.values())


def test_metrics_saved_again_by_a_spreadsheet_still_continue():
    TOY.train("--total-timesteps 25")
    path = Path("run/metrics.csv")
    path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    TOY.train()
    TOY.train("--run-dir whole")
    assert_same_run("run", "whole")


def test_a_checkpoint_that_predates_a_flag_continues_with_its_default():
    TOY.train("--total-timesteps 25")
    saved = checkpoint()
    del saved["args"]["seed"]
    common.files.save(saved, Path("run/last.pt"))
    TOY.train()
    TOY.train("--run-dir whole")
    assert same_weights("run/last.pt", "whole/last.pt")


def test_a_crash_in_the_final_evaluation_loses_no_training(spy):
    spy.at_step[62] = die
    with pytest.raises(Killed):
        TOY.train("--eval-every 0")
    assert checkpoint()["step"] == 60
    TOY.train("--eval-every 0")
    TOY.train("--eval-every 0 --run-dir whole")
    assert_same_run("run", "whole")


def test_the_stored_settings_are_a_resumed_runs_defaults(monkeypatch):
    TOY.train("--total-timesteps 25 --seed 2 --lr 0.02", length=5)
    later = dataclasses.make_dataclass("Args", [("buffer_size", common.Count, 7)], bases=(TOY.module.Args,))
    monkeypatch.setattr(TOY.module, "Args", later)  # a later release's default
    assert TOY.cli("--run-dir run")["steps"] == 25
    TOY.cli("--run-dir run --total-timesteps 50")
    TOY.module.train(TOY.module.Args(run_dir=Path("run"), total_timesteps=60))  # named, though it is the default
    TOY.train("--run-dir whole --seed 2 --lr 0.02 --buffer-size 40", length=5)
    assert_same_run("run", "whole")

    with refused("--seed 2 (now 1)"):
        TOY.cli("--run-dir run --seed 1")
    with refused("--lr 0.02 (now 0.01)"):
        TOY.module.train(TOY.module.Args(run_dir=Path("run"), lr=0.01))


def test_a_resumed_run_keeps_its_prefill_and_refuses_another_preset():
    flags = "--run-dir run --env probe_envs:Probe-v0 --eval-episodes 1 --batch-size 2 --batch-length 2 --units 4"
    DREAMER.cli(f"{flags} --total-timesteps 20")
    DREAMER.cli(f"{flags} --total-timesteps 30")
    assert checkpoint()["args"]["prefill"] == 12 and checkpoint()["parts"]["model"]["state"][0]["step"] == 4
    with refused("--preset None (now paper)"):
        DREAMER.cli(f"{flags} --preset paper")


def test_a_larger_budget_extends_a_run_whose_prefill_was_shortened(capsys):
    flags = "--env probe_envs:Probe-v0 --eval-episodes 1 --batch-size 2 --batch-length 2 --units 4"
    DREAMER.cli(f"{flags} --total-timesteps 20")
    assert DREAMER.cli(f"{flags} --total-timesteps 30")["steps"] == 30
    assert "Continuing from step 20" in capsys.readouterr().err
    DREAMER.cli(f"{flags} --total-timesteps 30 --prefill 12")
    assert len(list(Path("runs").rglob("last.pt"))) == 2
