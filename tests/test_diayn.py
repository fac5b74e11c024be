"""DIAYN's reward and skills, by value. What it repeats from sac_rnn.py is tested there."""

import copy
import json
import math
from itertools import combinations
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import probe_envs
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from maths import close, make_constant, moved
from scripts import DIAYN, checkpoint, metrics, refused, same_weights

import common
import diayn


def make_agent(args):
    with common.make_env(args) as env:
        return diayn.DIAYN(env.observation_space, env.action_space, args)


def build(flags=""):
    """A tiny agent with two skills, and a batch."""
    agent = make_agent(DIAYN.args(flags))
    for obs in torch.randn(20, 2):
        agent.inputs.moments.track(obs)
    batch = {name: torch.randn(4, 2) for name in ("obs", "next_obs", "action")}
    return agent, batch | {"skill": torch.tensor([0, 1, 1, 1]), "terminal": torch.tensor([True, False, False, True])}


def test_the_reward_is_at_most_log_k_zero_at_chance_and_finite():
    logits, skill = 30 * torch.randn(1000, 5), torch.randint(5, (1000,))
    assert diayn.skill_reward(logits, skill).max().item() == pytest.approx(math.log(5))
    close(diayn.skill_reward(torch.ones(1000, 5), skill), torch.zeros(1000))
    extreme = diayn.skill_reward(torch.tensor([[1e4, -1e4]] * 2), torch.tensor([0, 1]))
    assert extreme.tolist() == pytest.approx([math.log(2), math.log(2) - 2e4])


@pytest.mark.parametrize("flags, counts", [("", [True, True]), ("--skill-entries 1", [False, True])])
def test_the_classifier_sees_the_chosen_entries_of_the_next_observation_and_nothing_else(flags, counts):
    agent, batch = build(flags)

    def logits(**changes):
        learner, seen = copy.deepcopy(agent), []
        learner.classifier.register_forward_hook(lambda _, __, output: seen.append(output))
        learner.update(batch | changes)
        return seen[0]

    assert logits(skill=1 - batch["skill"], action=-batch["action"], obs=-batch["obs"]).equal(logits())
    assert [not logits(next_obs=batch["next_obs"] + shift).equal(logits()) for shift in torch.eye(2)] == counts


def test_an_update_by_hand(monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda *shape, device=None: torch.zeros(shape) if device else torch.rand(shape))
    agent, batch = build("--gamma 0.5 --alpha 0.3 --critic-lr 1e-30")
    make_constant(agent.classifier.net, 0, math.log(3))  # q = (1/4, 3/4)
    make_constant(agent.actor.net, 0, 0, 0, 0)
    for net, value in zip([*agent.critic.nets, *agent.target.nets], [2, 1, 5, 7], strict=True):
        make_constant(net, value)

    log_prob, reward = -math.log(2 * math.pi), torch.tensor([0.5, 1.5, 1.5, 1.5]).log()
    target = reward + 0.5 * ~batch["terminal"] * (5 - 0.3 * log_prob)
    losses = agent.update(batch)
    close(losses["losses/critic"], ((2 - target).square() + (1 - target).square()).mean() / 2)
    close(losses["losses/classifier"], math.log(2) - reward.mean())
    assert losses["losses/actor"].item() == pytest.approx(0.3 * log_prob - 1)
    assert losses["charts/skill_accuracy"] == 0.75


def test_the_target_reads_the_next_observation_and_both_losses_the_current_one(monkeypatch):
    agent, batch = build("--gamma 0.5 --alpha 0.3 --critic-lr 1e-30")
    monkeypatch.setattr(torch, "randn", torch.zeros)
    make_constant(agent.classifier.net, 0, 0)  # no reward
    agent.target.nets[0][-1].bias -= 1
    now, after = (agent.inputs(batch[name], batch["skill"]) for name in ("obs", "next_obs"))

    def soft_value(critic, features):
        action, log_prob = agent.actor.sample(features)
        return critic(features, action).amin(0) - 0.3 * log_prob

    errors = agent.critic(now, batch["action"]) - 0.5 * ~batch["terminal"] * soft_value(agent.target, after)
    expected = errors.square().mean(), -soft_value(agent.critic, now).mean()
    losses = agent.update(batch)
    close((losses["losses/critic"], losses["losses/actor"]), expected)


def test_old_steps_get_todays_reward_and_sac_leaves_the_classifier_alone():
    agent, batch = build()
    assert agent.update(batch)["charts/skill_reward"] < agent.update(batch)["charts/skill_reward"]

    before, descend = copy.deepcopy(agent.state_dict()), agent.descend
    agent.classifier.zero_grad()
    agent.descend = lambda name, loss: {} if name == "classifier" else descend(name, loss)
    agent.update(batch)
    assert moved(agent, before) == {"actor", "critic", "target"}
    assert all(parameter.grad is None for parameter in agent.classifier.parameters())


def test_a_skill_lasts_one_episode_and_is_drawn_uniformly():
    DIAYN.train("--skills 3 --total-timesteps 1800 --prefill 1800 --buffer-size 1800 --eval-every 0", length=3)
    skills = checkpoint("run/replay/0-1800.pt")["skill"].view(600, 3)
    assert (skills == skills[:, :1]).all()
    assert skills[:, 0].bincount().tolist() == pytest.approx([200] * 3, abs=35)
    assert {f"charts/skill_{skill}_return" for skill in range(3)} <= {tag for _, tag, _ in metrics()}


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_a_time_limit_is_not_terminal(ending):
    DIAYN.train("--total-timesteps 6 --prefill 6", length=3, ending=ending)
    assert checkpoint("run/replay/0-6.pt")["terminal"].tolist() == [False, False, ending == "terminated"] * 2


def test_the_environments_reward_is_never_trained_on(spy):
    plain = DIAYN.train()
    spy.at_step = dict.fromkeys(range(1000), lambda: {"reward": np.random.default_rng(len(spy.actions)).normal()})
    assert DIAYN.train("--run-dir noise")["return_mean"] != plain["return_mean"]
    assert same_weights("run/last.pt", "noise/last.pt")


def test_skills_take_turns_unless_one_is_chosen():
    result = DIAYN.train("--skills 3 --skill None --video")
    assert result["return_mean"] == pytest.approx(np.mean([result[f"skill_{skill}_return"] for skill in range(3)]))
    with imageio.get_reader("run/video.mp4") as video:
        assert video.count_frames() == 3 * 8

    chosen = DIAYN.cli("--evaluate run/last.pt --skill 2 --export")
    assert chosen["return_mean"] == chosen["skill_2_return"] and "skill_0_return" not in chosen
    assert json.loads(Path("run/policy.json").read_text())["skill"] == 2


def test_the_point_moves_a_tenth_and_stays_in_its_square():
    env = gym.make("folio_envs:Point-v0")
    check_env(env.unwrapped, skip_render_check=True)
    env.reset(seed=0)
    steps = [env.step([1, -0.2]) for _ in range(30)]
    np.testing.assert_allclose([steps[0][0], steps[-1][0]], [[0.1, -0.02], [1, -0.6]], atol=1e-6)
    assert [step[3] for step in steps] == [False] * 29 + [True]


@pytest.mark.slow
def test_it_finds_skills_that_end_apart():
    assert DIAYN.cli("--total-timesteps 4000 --run-dir run --device cpu")["skill_accuracy"] > 0.9
    agent = make_agent(diayn.Args())
    common.load_weights(agent, Path("run/last.pt"))
    ends = []
    with common.make_env(diayn.Args()) as env:
        for skill in range(4):
            list(common.play(diayn.make_player(agent, [skill], sampled=False), env, common.FIRST_SEED))
            ends.append(common.flat(env.obs))
    assert min(torch.dist(*pair) for pair in combinations(ends, 2)) > 0.4


def test_with_discrete_actions_the_expectations_are_exact():
    """π = (1/2, 1/4, 1/4), Q = (1, 2, 4), Q̄ = Q + 10, and the classifier is at chance, so r = 0."""
    args = DIAYN.args("--alpha 2 --gamma 0.5 --tau 0 --critic-lr 1e-12", actions="discrete")
    agent = make_agent(args)
    nets = [agent.classifier.net, agent.actor.net, *agent.critic.nets, *agent.target.nets]
    for net, values in zip(nets, [[0, 0], [math.log(2), 0, 0], *[[1, 2, 4]] * 2, *[[11, 12, 14]] * 2], strict=True):
        net[-1].weight.data.zero_()
        net[-1].bias.data.copy_(torch.tensor(values))

    batch = {"obs": torch.zeros(1, 2), "next_obs": torch.zeros(1, 2), "skill": torch.tensor([0])}
    losses = agent.update(batch | {"action": torch.tensor([[0.0, 1, 0]]), "terminal": torch.tensor([False])})
    entropy = 1.5 * math.log(2)
    assert losses["losses/critic"] == pytest.approx((2 - 0.5 * (12 + 2 * entropy)) ** 2, rel=1e-5)
    assert losses["losses/actor"] == pytest.approx(-2 * entropy - 2, rel=1e-5)


@pytest.mark.parametrize(
    "wrappers, late", [("", [7, 8, 9]), ("--wrappers 'common.env.wrappers:ActionRepeat(repeat=3)'", [9])]
)
def test_a_skill_is_judged_on_its_episodes_last_third(monkeypatch, wrappers, late):
    judged = []
    monkeypatch.setattr(diayn, "judge", lambda _, obs, skill: judged.append((skill, obs[:, 0].tolist())) or {})
    args = DIAYN.args(wrappers, length=9)
    diayn.evaluate(make_agent(args), args)
    assert judged == [(0, late), (1, late)]


# ---- In a run, and without one ----


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_it_trains_from_a_plain_gymnasium_loop(name):
    env = gym.make(name, max_episode_steps=9)
    args = diayn.Args(skills=2, batch_size=8, buffer_size=100)
    agent = diayn.DIAYN(env.observation_space, env.action_space, args)
    replay = diayn.make_replay(agent, args)
    before = copy.deepcopy(agent.state_dict())

    for skill in torch.arange(2):
        obs = torch.tensor(env.reset(seed=0)[0])
        terminated = truncated = False
        while not (terminated or truncated):
            action = diayn.decide(agent, obs[None], skill[None], "sample")[0]
            assert env.action_space.contains(agent.actions.to_env(action).numpy())
            next_obs, _, terminated, truncated, _ = env.step(agent.actions.to_env(action).numpy())
            next_obs = torch.tensor(next_obs)
            replay.add({"obs": obs, "skill": skill, "action": action, "next_obs": next_obs, "terminal": terminated})
            agent.inputs.moments.track(next_obs)
            obs = next_obs
        assert all(value.isfinite() for value in agent.update(replay.sample(args.batch_size)).values())

    assert moved(agent, before) == {"inputs", "classifier", "actor", "critic", "target"}
    assert not any(Path().iterdir())


def test_an_episode_that_resuming_cannot_repeat_is_not_joined_to_the_next(spy):
    DIAYN.train("--total-timesteps 4")
    spy.at_step[len(spy.actions) + 2] = lambda: {"obs": np.array([-1.0, -1.0])}  # at the second repeated action
    DIAYN.train("--total-timesteps 7")

    chunks = [checkpoint(f"run/replay/{name}.pt") for name in ("0-4", "4-7")]
    rows = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
    assert rows["obs"][:, 0].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert rows["next_obs"][:, 0].tolist() == [1, 2, 3, 4, 1, 2, 3]
    assert not rows["terminal"].any()


@pytest.mark.parametrize(
    "flags, updated", [("--total-timesteps 40", True), ("--total-timesteps 40 --prefill 40", False)]
)
def test_the_default_prefill_fits_the_budget_and_a_run_without_updates_says_so(capsys, flags, updated):
    for _ in range(2):  # the second finds the run finished
        DIAYN.cli(f"--env probe_envs:Probe-v0 --run-dir run --device cpu --eval-episodes 1 {flags}")
    assert checkpoint()["args"]["prefill"] == (24 if updated else 40)
    assert bool(checkpoint()["parts"]["critic"]["state"]) == updated
    assert capsys.readouterr().err.count("made no update") == (0 if updated else 1)


def test_evaluating_in_the_only_copy_of_an_environment_leaves_training_alone(monkeypatch, spy):
    monkeypatch.setitem(probe_envs.Probe.metadata, "independent", False)
    DIAYN.train()
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [28, 56, 60]  # episodes have 7 steps
    assert spy.most_open == 1

    DIAYN.train("--run-dir quiet --eval-every 0")
    assert same_weights("run/last.pt", "quiet/last.pt")


def test_absurd_sizes_are_refused():
    with refused("parameters", "Lower the sizes"):
        DIAYN.train("--units 60000")


@pytest.mark.parametrize("body, axes", [("HalfCheetah", 1), ("Hopper", 1), ("Ant", 2)])
def test_a_bodys_skills_differ_by_default_in_its_velocity_along_the_ground(body, axes):
    pytest.importorskip("mujoco")
    args = diayn.Args(env=f"{body}-v5")
    with common.make_env(args) as env:
        entries = diayn.task_defaults(env, args)["skill_entries"]
        obs, _ = env.reset(seed=0)
        assert obs[list(entries)] == pytest.approx(env.unwrapped.data.qvel[:axes])


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "InvertedPendulum-v5"},
        {"env": "Hopper-v5", "env_kwargs": '{"exclude_current_positions_from_observation": false}'},
        {"env": "Hopper-v5", "wrappers": ("gymnasium.wrappers:FrameStackObservation(stack_size=2)",)},
    ],
)
def test_with_no_hidden_position_or_another_layout_the_discriminator_sees_everything(settings):
    pytest.importorskip("mujoco")
    args = diayn.Args(**settings)
    with common.make_env(args) as env:
        assert "skill_entries" not in diayn.task_defaults(env, args)
