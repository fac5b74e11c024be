"""--num-envs and --env-processes, and evaluation as a batch."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import parallel_envs
import psutil
import pytest
import torch
from scripts import (
    DAGGER,
    DIAYN,
    DREAMER,
    GAIL,
    ONLINE,
    PLANET,
    PVN,
    SAC_RNN,
    TOY,
    WORLD_MODELS,
    Killed,
    assert_same_run,
    checkpoint,
    die,
    metrics,
    only,
    refused,
    same_weights,
    wait_until,
)

import common
import gail

NUMBERED = "--env parallel_envs:Numbered-v0 --num-envs 3 --eval-every 0"
ENDINGS = pytest.mark.parametrize("ending", ["terminated", "truncated"])


@pytest.fixture(autouse=True)
def numbered_from_0(monkeypatch):
    monkeypatch.setattr(parallel_envs.Numbered, "opened", 0)


def sampled(script, monkeypatch, flags="", **env_kwargs):
    """Every batch that a run on three numbered environments draws from a replay that wraps around."""
    method = "read" if script.name in ("dreamer", "dreamer_v3") else "sample"
    batches, sample = [], getattr(script.module.Replay, method)

    def spied(*args):
        batches.append(sample(*args))
        return batches[-1]

    monkeypatch.setattr(script.module.Replay, method, spied)
    script.train(f"{NUMBERED} --total-timesteps 150 {flags}", **env_kwargs)
    assert len(batches) > 20
    return batches


@ENDINGS
@only(WORLD_MODELS)
def test_a_window_is_one_environments_steps_in_order(script, ending, monkeypatch):
    flags = "--rewarded-windows 2" if script.name == "dreamer_v3" else ""
    batches = sampled(script, monkeypatch, flags, ending=ending)
    batch = {name: torch.cat([each[name] for each in batches], 1) for name in batches[0]}
    number, step = batch["observation"].unbind(-1)
    assert (number == number[0]).all() and number.unique().tolist() == [0, 1, 2]

    last = step == parallel_envs.length_of(number)
    assert step[1:].equal(torch.where(last[:-1], 0, step[:-1] + 1)) and batch["first"][1:].equal(last[:-1])
    assert batch["terminal"].equal(last & (ending == "terminated"))
    assert torch.allclose(batch["reward"], batch["action"][..., 0], atol=1e-6) and not batch["action"][step == 0].any()


@ENDINGS
def test_a_recurrent_window_stays_in_one_episode(ending, monkeypatch):
    for batch, _ in sampled(SAC_RNN, monkeypatch, "--buffer-size 41", ending=ending):
        number, step = batch["obs"].unbind(-1)
        assert (number == number[0]).all() and step.equal(batch["step"].float())

        last = step == parallel_envs.length_of(number)
        trained = step[2] + torch.arange(1, 4)[:, None] <= parallel_envs.length_of(number[0])
        assert batch["mask"].bool().equal(trained) and (step[3:] == step[2:-1] + 1)[trained].all()
        assert step[:2].equal((step[2] + torch.tensor([[-2], [-1]])).clamp(min=0))  # the burn-in
        assert batch["terminal"].equal(last & (ending == "terminated")) and not batch["actor_state"][step == 0].any()


@ENDINGS
def test_a_transition_crosses_no_reset_and_an_episode_keeps_its_skill(ending, monkeypatch):
    batches = sampled(DIAYN, monkeypatch, ending=ending)
    for batch in batches:
        number, step = batch["next_obs"].unbind(-1)
        assert batch["next_obs"].equal(batch["obs"] + torch.tensor([0, 1]))
        assert batch["terminal"].equal((step == parallel_envs.length_of(number)) & (ending == "terminated"))

    rows = torch.load(max(Path("run/replay").iterdir()))
    changes = rows["skill"][3:] != rows["skill"][:-3]
    assert changes.any() and not rows["obs"][3:, 1][changes].any()


def test_each_label_is_that_of_its_own_environment(monkeypatch):
    for batch in sampled(DAGGER, monkeypatch, "--expert parallel_envs:expert"):
        labels = [parallel_envs.expert(obs) for obs in batch["inputs"].numpy()]
        assert batch["label"][:, 0].tolist() == pytest.approx(labels, abs=1e-6)


@ENDINGS
@pytest.mark.parametrize("flags", ["", "--rnn"])
def test_advantages_and_states_stay_with_their_environment(ending, flags, monkeypatch):
    rollouts, advantages = [], gail.advantages
    monkeypatch.setattr(
        gail, "advantages", lambda rollout, *rest: rollouts.append(rollout) or advantages(rollout, *rest)
    )
    GAIL.train(f"{NUMBERED} --algo rl --rollout-steps 15 --critic-lr 1e-30 --actor-lr 1e-30 {flags}", ending=ending)
    for rollout in rollouts:
        number, step = rollout["raw_obs"].unbind(-1)
        last = step + 1 == parallel_envs.length_of(number)
        assert number.tolist() == [0] * 5 + [1] * 5 + [2] * 5 and rollout["start"].equal(step == 0)
        assert rollout["end"].equal(last | (torch.arange(15) % 5 == 4))
        assert rollout["terminal"].equal(last & (ending == "terminated"))
        for name in ("state", "critic_state") if flags else ():
            assert rollout[name].any(-1)[rollout["first"]].equal(step[rollout["first"]] > 0)


@only(ONLINE)
def test_a_killed_run_resumes_exactly_in_mid_episode(script, spy):
    flags = "--num-envs 3 --checkpoint-every 0 --eval-every 0"
    spy.at_step[script.prelude + 41] = die
    with pytest.raises(Killed):
        script.train(flags, **script.awkward)
    saved = checkpoint()
    assert 20 < saved["step"] < 60 and all(len(env["actions"]) for env in saved["parts"]["env"]["episodes"])

    script.train(flags, **script.awkward), script.train(f"{flags} --run-dir whole", **script.awkward)
    assert_same_run("run", "whole")
    logged = [row[:2] for row in metrics()]
    assert len(set(logged)) == len(logged) and spy.most_open == 3 and spy.open_now == 0


def test_budgets_and_updates_count_the_steps_of_all(spy):
    assert DREAMER.train("--num-envs 4 --eval-every 0 --eval-episodes 1")["steps"] == len(spy.actions) - 7 == 60
    assert checkpoint()["parts"]["model"]["state"][0]["step"] == (60 - 12) / 4
    assert [step for step, tag, _ in metrics() if tag == "charts/episodic_length"] == [25, 26, 27, 28, 53, 54, 55, 56]
    with refused("--num-envs 4 (now 2)"):
        DREAMER.train("--num-envs 2")


@pytest.mark.parametrize("draw", ["numpy", "gaussian", "python"])
def test_environments_that_draw_from_the_global_generators_do_not_disturb_each_other(draw):
    flags = "--env parallel_envs:GlobalDraws-v0 --num-envs 3 --eval-episodes 5"
    TOY.train(f"{flags} --total-timesteps 30", draw=draw)
    result = TOY.train(flags, draw=draw)
    TOY.train(f"{flags} --run-dir whole", draw=draw)
    assert [row for row in metrics() if row[0] > 30] == [row for row in metrics("whole") if row[0] > 30]
    alone = TOY.cli("--evaluate run/last.pt --eval-envs 1")
    assert alone["return_std"] == pytest.approx(result["return_std"]) and result["return_std"] > 0


@pytest.mark.parametrize("flags", ["", "--eval-sampled"])
def test_a_score_does_not_depend_on_the_size_of_the_batch(script, flags, spy):
    result = script.train(f"--total-timesteps 50 --eval-every 100 --eval-episodes 5 {flags}", length=0)
    assert spy.seeds[-5:] == [*range(1000, 1005)]
    for at_once in (1, 2):
        again = script.cli(f"--evaluate run/last.pt --device cpu --eval-envs {at_once}")
        assert again == pytest.approx(
            {key: result[key] for key in again} | {"seconds": again["seconds"]}, rel=1e-4, abs=1e-5
        )


@pytest.mark.parametrize("flags, most", [("", 6), ("--eval-envs 2", 3), ("--eval-every 0 --num-envs 2", 5)])
def test_how_many_are_open_at_once(flags, most, spy):
    TOY.train(f"--eval-episodes 5 {flags}")
    TOY.cli("--evaluate run/last.pt")
    assert (spy.most_open, spy.open_now) == (most, 0)


def plain_loop(env, episodes):
    """The exported policy's mean return, as a user would measure it."""
    policy, total = torch.export.load("run/policy.pt2").module(), 0
    for episode in range(episodes):
        obs, ended = env.reset(seed=1000 + episode)[0], False
        while not ended:
            action, _ = policy(torch.tensor(obs).float(), torch.zeros(0))
            obs, reward, terminated, truncated, _ = env.step(action.numpy())
            total, ended = total + reward, terminated or truncated
    return total / episodes


@pytest.mark.parametrize("name", ["OneWorld", "Levels", "SelfSeeded"])
def test_a_score_is_that_of_a_plain_loop_over_one_environment(name, spy):
    result = TOY.train(f"--env parallel_envs:{name}-v0 --eval-episodes 5 --export")
    assert spy.most_open == 1
    assert result["return_mean"] == pytest.approx(plain_loop(getattr(parallel_envs, name)(), 5), rel=1e-5)


@pytest.mark.parametrize("flags", ["", "--eval-envs 1"])
def test_an_evaluation_waits_for_a_shared_simulators_episode_to_end(flags):
    TOY.train(f"--env parallel_envs:OneWorld-v0 {flags}")
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [28, 56, 60]
    TOY.train("--env parallel_envs:OneWorld-v0 --eval-every 0 --run-dir quiet")
    assert same_weights("run/last.pt", "quiet/last.pt")


@pytest.mark.parametrize(
    "flags, independent",
    [
        ("--env Pendulum-v1", True),
        ("--env folio_envs:Point-v0 --wrappers gymnasium.wrappers:ClipAction", True),
        ("--env Pendulum-v1 --wrappers space_envs:Pay", False),
        ("--env folio_envs.awkward:RescaledPendulum-v0", True),
        ("--env space_envs:Careless", False),
        ("--env probe_envs:Probe-v0", True),  # its metadata says so
    ],
)
def test_which_environments_are_known_to_be_independent(flags, independent):
    with common.make_env(TOY.args(flags)) as env:
        assert env.independent == independent


def test_an_expert_that_draws_from_numpy_gets_new_numbers_and_resumes_exactly():
    flags = "--expert parallel_envs:shaky --num-envs 2"
    DAGGER.train(f"{flags} --total-timesteps 30")
    assert len(torch.load("run/replay/0-30.pt")["label"].unique(dim=0)) == 30
    DAGGER.train(flags), DAGGER.train(f"{flags} --run-dir whole")
    assert same_weights("run/last.pt", "whole/last.pt")


def test_recurrent_windows_count_decisions_under_a_wrapper_that_repeats_them():
    SAC_RNN.train("--wrappers 'common.env.wrappers:ActionRepeat(repeat=2)'")
    assert torch.load(max(Path("run/replay").iterdir()))["step"].unique().tolist() == [0, 1, 2, 3, 4]


def test_refusals():
    with refused("--num-envs", "1,024"):
        TOY.train("--num-envs 5000")
    with refused("--buffer-size", "--num-envs"):
        PLANET.train("--num-envs 20")
    with refused("--num-envs"):
        PVN.train("--num-envs 2")


def test_a_non_finite_reward_is_named_with_the_step_of_the_whole_run(spy):
    spy.at_step[8] = lambda: {"reward": float("nan")}
    with refused("training step 8", "reward"):
        TOY.train("--num-envs 3")


@pytest.mark.parametrize("differs_at, sent", [(0, 0), (2, 2), (5, 5), (None, 5)])
def test_an_old_action_is_sent_again_only_while_the_observations_are_those_that_it_answered(differs_at, sent, capsys):
    args = TOY.args()
    with common.make_env(args) as env:
        envs = common.Envs(env, args)
        envs.reset()
        for step in range(5):
            envs.step(torch.tensor([[0.1 * step, 3]]))
        saved, actions = envs.state_dict(), env.actions

    with common.make_env(TOY.args(f"--wrappers 'parallel_envs:Nudge({differs_at})'")) as env:
        common.Envs(env, args).load_state_dict(saved)
        assert env.actions == actions[:sent] and env.total_steps == 5
        assert (env.ended, env.terminated) == (differs_at is not None, False)
    assert ("ends as truncated" in capsys.readouterr().err) == env.ended


@pytest.mark.parametrize("name, sent", [("probe_envs:Probe-v0", 3), ("parallel_envs:OneWorld-v0", 0)])
def test_with_no_record_of_the_observations_only_a_known_simulator_is_sent_actions(name, sent, spy):
    old = {"seed": 5, "actions": [[0, 3]] * 3, "total_steps": 3}
    args = TOY.args(f"--env {name}")
    with common.make_env(args) as env:
        common.Envs(env, args).load_state_dict(common.migrations.episodes_from_1(old))
        assert len(spy.actions) == sent and env.ended == (sent == 0)


@only(ONLINE)
def test_every_checkpoint_of_a_run_with_ragged_episodes_resumes_exactly(script, monkeypatch):
    flags, save = "--num-envs 3 --eval-every 0 --eval-episodes 1 --total-timesteps 45", common.Run.save

    def save_and_copy(run):
        save(run)
        shutil.copytree(run.dir, f"at-{run.step}", dirs_exist_ok=True)

    with monkeypatch.context() as patch:
        patch.setattr(common.Run, "save", save_and_copy)
        script.train(f"{flags} --checkpoint-every 0", length=0)
    monkeypatch.setattr(common.logger.Logger, "draw_curve", lambda *_: None)  # which would be most of the time
    folders = [folder for folder in Path().glob("at-*") if not checkpoint(folder / "last.pt")["result"]]
    for folder in folders:
        script.train(f"{flags} --run-dir {folder}", length=0)
        assert_same_run("run", folder)
    assert len(folders) >= 8


# ---- With processes ----


def workers(process):
    """Those of the fork server."""
    return [worker for child in process.children() for worker in child.children()]


@pytest.mark.slow
@pytest.mark.parametrize("script, flags", [(GAIL, "--bc-epochs 1"), (DAGGER, "--pixels --expert parallel_envs:corner")])
def test_processes_change_nothing(script, flags):
    script.train(f"{flags} --num-envs 2 --env-processes --eval-every 0 --video")
    assert not workers(psutil.Process())
    script.train(f"{flags} --num-envs 2 --run-dir here --eval-every 0")
    assert_same_run("run", "here")


@pytest.mark.slow
def test_a_workers_exception_keeps_its_type_and_traceback():
    with pytest.raises(ZeroDivisionError) as caught:
        TOY.train("--env parallel_envs:Failing-v0 --num-envs 2 --env-processes", how="raise")
    assert "parallel_envs.py" in caught.value.__notes__[0] and "1 / 0" in caught.value.__notes__[0]
    assert not workers(psutil.Process())


@pytest.mark.slow
def test_a_dead_worker_gives_a_message_and_leaves_the_checkpoint():
    flags = "--env parallel_envs:Failing-v0 --num-envs 2 --env-processes --checkpoint-every 0 --eval-every 0"
    with refused("died with exit status 7", "intact"):
        TOY.train(flags, how="exit")
    assert checkpoint()["step"] == 8 and not workers(psutil.Process())
    Path("mended").touch()
    assert TOY.train(flags, how="exit")["steps"] == 60


@pytest.mark.slow
def test_a_dead_worker_is_noticed_though_its_simulator_lives_on():
    try:
        with refused("died with exit status 7"):
            TOY.train("--env parallel_envs:Failing-v0 --env-processes --eval-every 0", how="orphan")
        assert psutil.Process(int(Path("simulator").read_text())).status() != psutil.STATUS_ZOMBIE
    finally:
        os.kill(int(Path("simulator").read_text()), signal.SIGKILL)


@pytest.mark.slow
def test_sigterm_ends_a_run_whose_worker_hangs():
    flags = "--env parallel_envs:Gated-v0 --eval-every 0 --checkpoint-every 0 --env-processes --run-dir run"
    Path("gate").touch()
    with subprocess.Popen(DREAMER.command(flags), stderr=subprocess.PIPE, text=True) as run:
        wait_until(run, lambda: Path("waiting").exists())
        run.terminate()
        try:
            assert "does not answer" in run.communicate(timeout=120)[1]
        finally:
            Path("gate").unlink()
    assert run.returncode == 143 and checkpoint()["step"] == 9


@pytest.mark.slow
def test_a_shared_simulator_is_evaluated_in_its_own_worker():
    TOY.train("--env parallel_envs:OneWorld-v0 --env-processes")
    TOY.train("--env parallel_envs:OneWorld-v0 --run-dir here")
    assert_same_run("run", "here")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "interrupt", "terminate"])
def test_no_worker_outlives_its_run_and_the_run_resumes_exactly(how):
    flags = "--env parallel_envs:Gated-v0 --num-envs 3 --eval-every 0 --checkpoint-every 0"
    command = DREAMER.command(f"{flags} --env-processes --run-dir run")
    Path("gate").touch()
    run = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_until(run, lambda: Path("waiting").exists())
    family = psutil.Process(run.pid).children(recursive=True)
    assert len(workers(psutil.Process(run.pid))) == 3

    if how == "kill":  # while the workers are stuck in a step
        run.kill()
    else:  # a terminal and Slurm signal the whole group
        os.killpg(run.pid, signal.SIGINT if how == "interrupt" else signal.SIGTERM)
        Path("gate").unlink()
    stderr = run.communicate(timeout=120)[1]  # which ends when all that hold the pipe have
    psutil.wait_procs(family, timeout=1)
    assert not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in family)
    assert how == "kill" or ("Stopped and saved" in stderr and "Traceback" not in stderr)

    Path("gate").unlink(missing_ok=True)
    assert 0 < checkpoint()["step"] < 60
    DREAMER.train(f"{flags} --env-processes"), DREAMER.train(f"{flags} --run-dir whole")
    assert_same_run("run", "whole")
    assert json.loads(Path("run/args.json").read_text())["env_processes"]


@pytest.mark.slow
def test_a_pre_empted_run_waits_for_its_workers_to_close_their_environments():
    flags = "--env parallel_envs:SlowToClose-v0 --num-envs 2 --env-processes --eval-every 0 --run-dir run"
    Path("gate").touch()
    run = subprocess.Popen(DREAMER.command(flags), start_new_session=True)
    wait_until(run, lambda: Path("waiting").exists())
    os.killpg(run.pid, signal.SIGTERM)
    Path("gate").unlink()
    run.wait(timeout=120)
    assert len(list(Path().glob("closed-*"))) == 2


def test_a_player_sees_only_the_episodes_that_go_on():
    sizes = []

    def act(envs, state):
        sizes.append(len(envs))
        assert state[:, 0].tolist() == envs.vectors()[:, 1].tolist()
        return torch.zeros(len(envs), 1), state + 1

    args = TOY.args("--env parallel_envs:Numbered-v0 --eval-episodes 3 --eval-envs 3")
    assert common.evaluate(common.Player(act, torch.zeros(1)), args)["episodes_cut"] == 0
    assert sizes == [3, 3, 3, 2, 2, 1, 1]


@only(WORLD_MODELS)
def test_each_environments_state_is_zero_at_its_own_resets_alone(script, monkeypatch):
    seen, act = [], script.module.Policy.act

    def spied(policy, rows, state, explore):
        seen.extend(zip(rows["first"].tolist(), state.any(-1).tolist(), strict=True) if explore else ())
        return act(policy, rows, state, explore)

    monkeypatch.setattr(script.module.Policy, "act", spied)
    script.train(f"{NUMBERED} --prefill 0 --no-seek-signal")
    assert set(seen) == {(True, False), (False, True)}
