"""A wrapper that overrules the agent, and reports info["intervene_action"]."""

import signal
from collections import defaultdict

import gymnasium as gym
import numpy as np
import pygame
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from scripts import (
    DAGGER,
    DIAYN,
    GAIL,
    NATURE,
    RLPD,
    SAC_RNN,
    TDMPC2,
    TOY,
    WORLD_MODELS,
    assert_same_run,
    checkpoint,
    metrics,
    only,
    refused,
)

import common
from common.env.adapter import Actions
from examples import take_over
from folio_envs import data
from folio_envs.zigzag import heading
from tools.datasets import record

OVERRULED = "--wrappers probe_envs:Overrule --eval-every 0"
CORRECTION = [2, 2.75]  # which a network sees as (0.5, -0.5)
pytestmark = pytest.mark.filterwarnings("ignore:The policy was overruled")


def stored():
    chunks = [torch.load(f"run/replay/{start}-{stop}.pt") for start, stop, *_ in checkpoint()["chunks"]]
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def is_correction(actions):
    return torch.isclose(actions, torch.tensor([0.5, -0.5])).all(-1)


@only([*WORLD_MODELS, NATURE, TDMPC2, SAC_RNN, DIAYN, RLPD])
def test_the_replay_buffer_holds_the_executed_action(script):
    """The probe's reward is the first number of the action that it got."""
    script.train(f"{OVERRULED} --total-timesteps 28 --num-envs 2 --eval-episodes 1")
    rows = stored()
    corrected = is_correction(rows["action"]) & ~rows.get("first", torch.tensor(False))
    assert corrected.sum() == 8 and ("reward" not in rows or (rows["reward"][corrected] == 2).all())


@only([*WORLD_MODELS, NATURE])
def test_a_world_model_filters_with_the_executed_action(script, monkeypatch):
    last_actions, act = [], script.module.Policy.act

    def watched(policy, rows, state, *args, **kwargs):
        last_actions.append(state.split(policy.sizes, -1)[1][0].tolist())
        return act(policy, rows, state, *args, **kwargs)

    monkeypatch.setattr(script.module.Policy, "act", watched)
    monkeypatch.setattr(common, "evaluate", lambda *_: {})
    script.train(f"{OVERRULED} --total-timesteps 21")
    assert CORRECTION in last_actions


def test_gails_discriminator_sees_the_executed_action_and_ppo_its_own_sample(monkeypatch):
    rollouts, update = [], GAIL.module.GAIL.update
    monkeypatch.setattr(GAIL.module.GAIL, "update", lambda *args: rollouts.append(args[1]) or update(*args))
    GAIL.train(f"{OVERRULED} --total-timesteps 7 --rollout-steps 7")
    seen = GAIL.module.discriminator_inputs(rollouts[0])[:, 2:4]
    assert is_correction(seen).nonzero().flatten().tolist() == [2, 3] and not is_correction(rollouts[0]["action"]).any()
    assert checkpoint()["parts"]["demos"]["action"][2:4].tolist() == [CORRECTION] * 2


@pytest.mark.parametrize("flags, recorded", [("", 0), ("--env-dataset", 35)])
def test_corrections_join_rlpds_recording(flags, recorded, monkeypatch):
    replays, sample = [], RLPD.module.Replay.sample
    monkeypatch.setattr(RLPD.module.Replay, "sample", lambda *args: replays.append(args[0]) or sample(*args))
    RLPD.train(f"{OVERRULED} {flags} --total-timesteps 70 --buffer-size 33")
    replay = replays[0]
    replay.args.batch_size = 8000
    batch = replay.minibatch()
    offline, online = is_correction(batch["action"]).float().chunk(2)

    assert replay.count == 70 and replay.columns["overruled"].equal(is_correction(replay.columns["action"]))
    assert offline.mean() == pytest.approx(10 / (10 + recorded), abs=0.03)
    assert online.mean() == pytest.approx(10 / 33, abs=0.03)
    assert (batch["cloning_weight"] > 0).equal(is_correction(batch["action"]))
    assert batch["cloning_weight"].sum() == pytest.approx(10 / 33, rel=1e-4)


@pytest.mark.parametrize("actions, label", [("box", [0.5, -0.5]), ("discrete", [0, 0, 1])])
def test_hg_dagger_learns_from_the_overruled_steps_alone(actions, label):
    DAGGER.train(f"{OVERRULED} --expert corrections --total-timesteps 21 --round-steps 2", actions=actions)
    rows = stored()
    assert rows["inputs"][:, 0].tolist() == [2, 3] * 3 and rows["label"].tolist() == [label] * 6
    assert checkpoint()["parts"]["optimizer"]["state"][0]["step"] == 2 * 10


def test_hg_dagger_says_when_nothing_was_corrected(capsys):
    DAGGER.train("--expert corrections --total-timesteps 10")
    assert "no step was overruled" in capsys.readouterr().err


@pytest.mark.parametrize("script, flags", [(RLPD, ""), (DAGGER, "--expert corrections")], ids=["rlpd", "dagger"])
def test_a_run_resumes_exactly_while_a_wrapper_is_in_control(script, flags, spy):
    """This wrapper takes over for what the agent proposes, and goes on for a step more."""
    flags += " --wrappers probe_envs:Veto --eval-every 0"
    script.train(f"{flags} --run-dir whole")
    vetoed = [step for step, action in enumerate(spy.actions[:60], 1) if action.tolist() == CORRECTION]
    spy.actions.clear()
    spy.at_step[next(step for step in vetoed if step - 1 not in vetoed and step % 7)] = lambda: signal.raise_signal(15)
    with pytest.raises(SystemExit):
        script.train(flags)
    script.train(flags)
    assert_same_run("run", "whole")


def test_the_share_of_overruled_steps_is_logged_and_reported_with_the_score(capsys):
    with pytest.warns(UserWarning, match="includes that help"):
        result = TOY.train(OVERRULED)
    assert result["intervention_rate"] == 2 / 7 and "intervention_rate 0.29" in capsys.readouterr().err
    assert [value for _, tag, value in metrics() if tag == "charts/intervention_rate"] == pytest.approx([2 / 7] * 8)
    assert "intervention_rate" not in TOY.cli("--evaluate run/last.pt --wrappers")


def test_an_action_repeat_passes_a_correction_on():
    env = common.Recorder(common.env.wrappers.ActionRepeat(common.make_env(TOY.args(OVERRULED)).env, 5))
    env.reset(seed=0)
    env.step([0, 3])
    assert env.overruled and (env.actions, env.proposals) == ([CORRECTION], [[0, 3]])
    env.step([0, 3])
    assert not env.overruled and env.scores["intervention_rate"] == 0.5


@pytest.mark.parametrize(
    "space, reported, action",
    [
        (Box(-1, 1, (2, 1)), [0.5, 7], [[0.5], [1]]),
        (Discrete(3, start=1), np.int64(3), 3),
        (MultiDiscrete([2, 3]), [1, 1], 4),
        (Dict(a=Box(0, 1, (1,)), b=Box(0, 9, (2,))), {"b": [2, 3], "a": [1]}, [1, 2, 3]),
    ],
)
def test_a_correction_is_in_the_environments_own_space(space, reported, action):
    assert Actions(space).from_env(reported).tolist() == action


@pytest.mark.parametrize(
    "actions, reported", [("box", [1]), ("box", [0, np.nan]), ("box", "up"), ("discrete", True), ("discrete", 4)]
)
def test_a_correction_that_is_no_action_is_refused(spy, actions, reported):
    env = common.make_env(TOY.args(actions=actions))
    spy.at_step[1] = lambda: {"info": {"intervene_action": reported}}
    env.reset(seed=0)
    with refused('info["intervene_action"] is', "not an action"):
        env.step(env.action_space.sample().tolist())


def test_a_wrapper_that_rescales_actions_must_lie_inside():
    rescale = "'gymnasium.wrappers:RescaleAction(-9.0, 9.0)'"
    with refused("RescaleAction", "before the overruling"):
        TOY.train(f"--wrappers probe_envs:Overrule {rescale}")
    assert TOY.train(f"--wrappers {rescale} probe_envs:Overrule --overwrite")["intervention_rate"] == 2 / 7


def test_a_recording_marks_the_corrections():
    record.main(["--env", "probe_envs:Probe-v0", "--wrappers", "probe_envs:Overrule", "--out", "demos.npz"])
    file = np.load("demos.npz")
    assert file["interventions"].tolist() == [step in (2, 3) for step in range(7)] * 20
    assert (file["actions"][file["interventions"]] == CORRECTION).all()
    assert data.read("demos.npz", gym.make("probe_envs:Probe-v0")).end.sum() == 20


def test_the_mazes_supervisor_brings_an_idle_agent_forward_and_leaves_a_good_one_alone():
    env = common.make_env(RLPD.args("--env folio_envs:Zigzag-v0 --wrappers folio_envs.zigzag:Supervisor"))
    for policy, rate in ((np.zeros_like, 0.6), (heading, 0)):
        env.reset(seed=0)
        while not env.ended:
            env.step(policy(env.obs).tolist())
        assert env.terminated and env.scores["intervention_rate"] == pytest.approx(rate, abs=0.1)


def test_the_keyboard_takes_over_while_a_key_is_held(monkeypatch, tmp_path):
    keys = iter([{}, {pygame.K_UP: True}, {pygame.K_LEFT: True, pygame.K_DOWN: True}])
    monkeypatch.setattr(pygame.key, "get_pressed", lambda: defaultdict(bool, next(keys, {})))
    monkeypatch.setattr("folio_envs.zigzag.Zigzag.metadata", {"render_modes": ["rgb_array"], "render_fps": 10_000})
    assert "intervention_rate" not in take_over.main(4, tmp_path / "run")
    rows = stored()
    assert rows["overruled"].tolist() == [False, True, True, False]
    assert rows["action"][1:3].tolist() == [[0, 1], [-1, -1]]
