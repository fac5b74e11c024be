"""--track, with the real client in offline mode."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest
from scripts import TOY, Killed, assert_same_run, die, metrics, refused

wandb = pytest.importorskip("wandb")


@pytest.fixture(autouse=True)
def offline(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    yield
    wandb.teardown()


def records(kind):
    """Of every W&B log under ./run. A log has a 7-byte header, and then 32 KiB blocks of LevelDB's fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")):
        data, at, message = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            length, part = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            message, at = message + data[at + 7 : at + 7 + length], at + 7 + length
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if part in (1, 4):  # a whole record, or the last fragment of one
                record, message = Record.FromString(message), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history():
    rows = [as_dict(record.item) for record in records("history")]
    logged = [(row["global_step"], tag, value) for row in rows for tag, value in row.items() if "/" in tag]
    return sorted(entry for entry in logged if entry[1] != "charts/SPS")


@pytest.mark.slow
def test_a_killed_run_goes_on_in_the_same_wandb_run_with_each_row_once(spy, monkeypatch, capsys):
    flags = "--track --wandb-project-name study --wandb-entity lab --video --eval-every 0"
    TOY.train(f"{flags} --total-timesteps 20 --no-track --no-video")  # W&B is given these rows later
    spy.at_step[len(spy.actions) + 30] = die
    with pytest.raises(Killed):
        TOY.train(flags)
    assert max(metrics())[0] > 20 == max(history())[0]

    monkeypatch.setattr("time.time", lambda now=time.time: now() + 5)  # a log's folder is named by it
    result = TOY.train(flags)
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == result and history() == sorted(metrics())
    assert len(list(records("run"))) == 2
    ((_, project, entity),) = {(run.run_id, run.project, run.entity) for run in records("run")}
    assert (project, entity) == ("study", "lab")

    assert {"lr": 0.01, "script": "toy"}.items() <= as_dict(next(records("config")).update).items()
    assert any(as_dict(summary.update).get("return_mean") == result["return_mean"] for summary in records("summary"))
    (video,) = Path("run/wandb").glob("offline-run-*/files/media/videos/*.mp4")
    assert video.read_bytes() == Path("run/video.mp4").read_bytes()

    TOY.train(f"{flags} --overwrite")
    assert len({run.run_id for run in records("run")}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["init", "Run.log", "Run.finish"])
def test_a_failure_of_wandb_changes_nothing(broken, monkeypatch, capsys):
    def fail(*_, **__):
        raise wandb.errors.CommError("no network")

    with monkeypatch.context() as patch:
        patch.setattr(f"wandb.{broken}", fail)
        TOY.train("--track --checkpoint-every 0")
    assert capsys.readouterr().err.count("goes on without it: no network") == 1
    TOY.train("--run-dir plain")
    assert_same_run("run", "plain")


@pytest.mark.slow
def test_rows_that_a_kill_kept_from_the_offline_log_are_sent_again(spy):
    TOY.train("--track --total-timesteps 20 --eval-every 0")
    receipt, logs = Path("run/tracked.json").read_bytes(), set(Path("run/wandb").glob("offline-run-*"))
    time.sleep(1)  # a log's folder is named by the second
    TOY.train("--track --total-timesteps 40 --eval-every 0")
    Path("run/tracked.json").write_bytes(receipt)  # kill -9 leaves no receipt, and here nothing of the log either
    for log in set(Path("run/wandb").glob("offline-run-*")) - logs:
        shutil.rmtree(log)

    time.sleep(1)
    TOY.train("--track --eval-every 0")
    assert history() == sorted(metrics())


@pytest.mark.slow
def test_tracking_a_finished_run_leaves_its_checkpoint_alone():
    TOY.train()
    before = Path("run/last.pt").read_bytes()
    TOY.train("--track")
    assert Path("run/last.pt").read_bytes() == before and history() == sorted(metrics())


def test_without_the_package_it_says_how_to_install_it(monkeypatch):
    with monkeypatch.context() as patch, refused("--track", "pip install wandb"):
        patch.setitem(sys.modules, "wandb", None)
        TOY.train("--track")
    assert not Path("run").exists()
