"""GAIL's maths, by value. test_demos.py has the demonstration files."""

import copy
import math
import signal
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from maths import close, make_constant, moved
from scripts import GAIL, Killed, assert_same_run, checkpoint, die, metrics, refused, same_weights
from torch.distributions import Independent, Normal

import common
import gail

KINDS = [("", "box"), ("", "discrete"), ("--rnn", "box"), ("--rnn", "discrete")]


def build(flags="", **env_kwargs):
    """A tiny agent, and a function that collects its next rollout."""
    args = GAIL.args(flags, **env_kwargs)
    envs = common.Envs(common.make_env(args), args)
    agent = gail.GAIL(envs[0].observation_space, envs[0].action_space, args)
    agent.policy.moments.track(3 * torch.randn(50, 2) + 1)
    memory = common.Memory(state=torch.zeros(1, agent.policy.net.state_size))
    run = SimpleNamespace(step=0, log_episodes=lambda envs: None)
    return agent, lambda steps: gail.collect(agent, envs, memory, steps, run)


# ---- The discriminator ----


@pytest.mark.parametrize("gap", [1, 0])
def test_the_logit_becomes_the_log_ratio_of_the_densities(gap):
    discriminator, args = gail.mlp(1, 16, 1, 1), gail.Args(gradient_penalty=0)
    optimizer = torch.optim.Adam(discriminator.parameters(), 0.02)
    for _ in range(200):
        loss, _ = gail.discriminator_loss(discriminator, torch.randn(2000, 1) + gap, torch.randn(2000, 1), args)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    x = torch.linspace(-1, 2, 20)[:, None]
    close(discriminator(x), gap * (x - 0.5), atol=0.25, rtol=0)
    assert gap or loss.item() == pytest.approx(math.log(2), abs=0.005)


def test_the_discriminators_loss_by_hand():
    def logit(x):  # ln 3 for the expert, and 0 for the learner
        return math.log(3) * x[..., :1] ** 2 + 9 * x[..., 1:]  # the slope along the absorbing flag costs nothing

    args = gail.Args(gradient_penalty=2, discriminator_entropy=5)
    expert = torch.tensor([1.0, 0]).expand(100_000, 2)
    loss, accuracies = gail.discriminator_loss(logit, expert, torch.zeros_like(expert), args)
    cross_entropy = -(math.log(0.75) + math.log(0.5)) / 2
    entropy = -(0.75 * math.log(0.75) + 0.25 * math.log(0.25) + math.log(0.5)) / 2
    penalty = (2 * math.log(3)) ** 2 / 3  # the mean of x² on [0, 1] is a third
    assert loss.item() == pytest.approx(cross_entropy - 5 * entropy + 2 * penalty, abs=0.03)
    assert [value.item() for value in accuracies.values()] == [1, 0]


def test_the_penalty_has_a_gradient():
    linear, rows = torch.nn.Linear(3, 1), torch.zeros(4, 3)
    gail.discriminator_loss(linear, rows, rows, gail.Args(gradient_penalty=5))[0].backward()
    close(linear.weight.grad, 2 * 5 * linear.weight * torch.tensor([1, 1, 0]))


def test_the_reward_forms():
    logits = torch.tensor([-1e4, -3, -0.1, 0, 2, 1e4])
    softplus, logit, logd = (gail.learned_reward(logits, form) for form in ("softplus", "logit", "logd"))
    assert all(rewards.isfinite().all() and (rewards.diff() >= 0).all() for rewards in (softplus, logit, logd))
    close(softplus + logd, logit)
    assert [softplus[3].item(), logd[3].item(), logit[3].item()] == pytest.approx([math.log(2), -math.log(2), 0])


def test_the_discriminator_sees_clipped_actions_and_a_flag():
    rows = {"obs": torch.tensor([[5.0]]), "action": torch.tensor([[-3, 0.5]])}
    assert gail.discriminator_inputs(rows, absorbed=2).tolist() == [[5, -1, 0.5, 0], [0, 0, 0, 1], [0, 0, 0, 1]]


@pytest.mark.filterwarnings("ignore:With --no-absorbing")
@pytest.mark.parametrize(
    "flags, ending, extra",
    [
        ("", "terminated", 1),
        ("--subsample 7", "terminated", 1),
        ("", "truncated", 0),
        ("--no-absorbing", "terminated", 0),
    ],
)
def test_each_termination_adds_one_absorbing_row(monkeypatch, flags, ending, extra):
    shares, loss = [], gail.discriminator_loss

    def measuring(discriminator, expert, learner, args):
        shares[:] = expert[:, -1].mean().item(), learner[:, -1].mean().item()
        return loss(discriminator, expert, learner, args)

    monkeypatch.setattr(gail, "discriminator_loss", measuring)
    GAIL.train(f"--num-demos 3 --rollout-steps 16 --total-timesteps 16 --batch-size 20000 {flags}", ending=ending)
    assert shares == pytest.approx([3 * extra / 24, 2 * extra / 18], abs=0.01)  # beside 21 and 16 real rows


@pytest.mark.parametrize("subsample", [1, 7, 1000])
def test_subsampling_keeps_the_absorbing_states_share_of_the_experts_samples(monkeypatch, subsample):
    shares = []
    monkeypatch.setattr(
        gail.GAIL, "update_discriminator", lambda _, expert, rollout: shares.append(expert[:, -1].mean().item()) or {}
    )
    GAIL.train(f"--num-demos 3 --rollout-steps 16 --total-timesteps 16 --subsample {subsample}", ending="terminated")
    assert shares == [pytest.approx(1 / 8)]  # an episode has 7 transitions


def test_the_transitions_that_subsampling_drops_are_not_in_the_statistics(monkeypatch):
    tracked, cloned, loss = [], [], gail.cloning_loss
    monkeypatch.setattr(gail.Moments, "track", lambda _, rows: tracked.append(rows))  # so nothing is rescaled
    monkeypatch.setattr(gail, "cloning_loss", lambda policy, rows: cloned.append(rows["obs"]) or loss(policy, rows))
    GAIL.train("--algo bc --bc-epochs 1 --num-demos 3 --subsample 7", ending="terminated")
    assert len(tracked[-1]) == 3
    assert sorted(tracked[-1].tolist()) == sorted(cloned[0].tolist())


def test_the_discriminator_learns_to_call_the_experts_rows_expert():
    agent, collect = build("--discriminator-steps 60 --discriminator-lr 0.02 --batch-size 16")
    rollout = collect(16)
    learner = gail.discriminator_inputs(rollout)
    expert = learner + torch.tensor([9.0, 0, 0, 0, 0])
    agent.update_discriminator(expert, rollout)
    assert agent.discriminator(expert).min() > 0 > agent.discriminator(learner).max()


@pytest.mark.parametrize("flags, absorbing_reward", [("", math.log(4)), ("--no-absorbing", 0)])
def test_the_absorbing_states_reward_is_the_discriminators(flags, absorbing_reward):
    agent, collect = build(flags)
    agent.discriminator.forward = lambda inputs: math.log(3) * inputs[:, -1:]
    rewards, absorbed = agent.rewards(collect(4))
    assert [*rewards.tolist(), float(absorbed)] == pytest.approx([math.log(2)] * 4 + [absorbing_reward])


def test_without_absorbing_a_termination_gets_a_warning():
    with pytest.warns(UserWarning, match="--no-absorbing"):
        GAIL.train("--no-absorbing --total-timesteps 10", ending="terminated")


def test_the_discriminators_update_moves_nothing_else():
    agent, collect = build()
    before = copy.deepcopy(agent.state_dict())
    agent.update_discriminator(torch.randn(9, 5), collect(9))
    assert moved(agent, before) == {"discriminator"}
    assert all(parameter.grad is None for parameter in agent.policy.parameters())


def test_gail_never_trains_on_a_reward_and_rl_does(spy):
    GAIL.train()
    GAIL.train("--algo rl --run-dir rl")
    spy.at_step = dict.fromkeys(range(10_000), lambda: {"reward": np.random.default_rng(len(spy.actions)).normal()})
    GAIL.train("--run-dir noise")
    GAIL.train("--algo rl --run-dir rl-noise")
    assert same_weights("run/last.pt", "noise/last.pt") and not same_weights("rl/last.pt", "rl-noise/last.pt")


# ---- Advantages ----


def two_steps(terminal, shift=0):
    columns = {
        "reward": [1 + shift] * 2,
        "value": [0.5 + 10 * shift] * 2,
        "next_value": [0.5 + 10 * shift, 2 + 10 * shift],
    }
    return {
        name: torch.tensor(x) for name, x in (columns | {"terminal": [False, terminal], "end": [False, True]}).items()
    }


@pytest.mark.parametrize(
    "terminal, absorbing_reward, expected",
    [(False, -0.1, [2.606, 2.3]), (True, 0, [1.31, 0.5]), (True, -0.1, [0.662, -0.4])],
)
def test_advantages_by_hand_and_within_each_episode(terminal, absorbing_reward, expected):
    twice = {name: column.repeat(2) for name, column in two_steps(terminal).items()}
    assert gail.advantages(twice, absorbing_reward, 0.9, 0.8).tolist() == pytest.approx(2 * expected, abs=1e-5)


def test_the_absorbing_state_is_shifted_and_scaled_like_every_reward(monkeypatch, spy):
    seen, advantages = [], gail.advantages
    monkeypatch.setattr(gail, "advantages", lambda *args: seen.append(args) or advantages(*args))
    spy.at_step = {7 + step: lambda step=step: {"reward": [1.0, 7.0][step % 2]} for step in range(1, 5)}
    GAIL.train("--algo rl --total-timesteps 4")
    rollout, absorbing_reward, *_ = seen[0]  # the rewards' mean is 4, and their root mean square 5
    assert [*rollout["reward"][:2].tolist(), absorbing_reward.item()] == pytest.approx([0.6, -0.6, -0.8])


def test_a_shift_of_all_rewards_matters_only_without_absorbing():
    plain = gail.advantages(two_steps(True), -0.1, 0.9, 0.8)
    close(gail.advantages(two_steps(True, shift=3), 2.9, 0.9, 0.8), plain)
    assert (gail.advantages(two_steps(True, shift=3), -0.1, 0.9, 0.8) < plain - 10).all()


@pytest.mark.parametrize("flags", ["", "--rnn"])
def test_values_follow_whole_episodes_across_rollouts_and_look_ahead_at_their_ends(flags):
    (agent, collect), parts = build(flags), []
    state = torch.zeros(1, agent.critic.state_size)
    for steps in (10, 11):
        rollout = collect(steps)
        values, state = gail.estimate_values(agent.critic, rollout, state)
        close(agent.critic.unroll(rollout["obs"], rollout["first"], values["critic_state"])[:, 0], values["value"])
        parts.append(rollout | values)

    names = ("obs", "next_obs", "value", "next_value")
    episodes = zip(*(torch.cat([part[name] for part in parts]).split(7) for name in names), strict=True)
    for obs, next_obs, value, next_value in episodes:
        whole = agent.critic(torch.cat([obs, next_obs[-1:]]), torch.zeros_like(state[0]))[0][:, 0]
        close((value, next_value), (whole[:-1], whole[1:]))


# ---- The generator ----


def test_the_policys_memory_is_empty_just_when_an_episode_starts():
    rollout = build("--rnn", length=3)[1](8)
    assert torch.equal(~rollout["state"].any(1), rollout["start"]) and rollout["start"].sum() == 3


def test_no_row_spans_a_reset_and_a_last_row_holds_the_final_observation():
    agent, collect = build(length=3)
    collect(1)
    rollout, moments = collect(6), agent.policy.moments
    close((rollout["next_obs"] * moments.std + moments.mean)[:, 0], torch.tensor([2.0, 3, 1, 2, 3, 1]))
    assert rollout["raw_obs"][:, 0].tolist() == [1, 2, 0, 1, 2, 0] and not rollout["terminal"].any()
    assert [rollout[name].nonzero().flatten().tolist() for name in ("end", "start", "first")] == [
        [1, 4, 5],
        [2, 5],
        [0, 2, 5],
    ]


@pytest.mark.parametrize("flags, actions", KINDS)
def test_before_an_update_the_ratio_is_1_and_the_environment_got_the_clipped_action(spy, flags, actions):
    agent, collect = build(f"{flags} --batch-size 8", actions=actions)
    collect(3)
    rollout, policy = collect(30), agent.policy
    for batch in gail.minibatches(rollout, agent.args):
        close(policy.net.unroll(batch["obs"], batch["first"], batch["state"]), batch["outputs"], atol=1e-5, rtol=0)

    np.testing.assert_allclose(policy.actions.to_env(rollout["action"]), spy.actions[3:], atol=1e-5)
    assert actions == "discrete" or rollout["action"].abs().max() > 1


@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_actions_are_drawn_from_the_distribution_that_scores_them(actions):
    agent, collect = build("--first-log-std -1", actions=actions)
    make_constant(agent.policy.net.mlp, *[0.5, -1.0, 0.0][: agent.policy.actions.size])
    rollout = collect(3000)
    distribution = agent.policy.distribution(rollout["outputs"][0])
    if actions == "discrete":
        close(rollout["action"].mean(0), distribution.probs, atol=0.03, rtol=0)
    else:
        close(torch.std_mean(rollout["action"], 0), (distribution.stddev, distribution.mean), atol=0.03, rtol=0)


def test_an_earlier_episode_changes_no_later_output():
    network, obs, states = build("--rnn")[0].critic, torch.randn(8, 2), torch.zeros(8, 16)
    first = torch.arange(8) % 6 == 0
    close(network.unroll(obs, first, states)[6:], network(obs[6:], states[0])[0])


@pytest.mark.parametrize("flags", ["", "--rnn"])
def test_minibatches_hold_every_row_once(flags):
    rows = {"first": torch.arange(23) % 4 == 0, "index": torch.arange(23)}
    order = torch.cat([batch["index"] for batch in gail.minibatches(rows, GAIL.args(f"{flags} --batch-size 6"))])
    assert sorted(order.tolist()) == list(range(23)) != order.tolist()


def test_both_objectives_by_hand():
    old, new = (Independent(Normal(torch.full((4, 1), mean), std), 1) for mean, std in [(0.0, 2), (2.0, 1)])
    action, ratio = torch.zeros(4, 1), torch.tensor([2, 2, 0.5, 0.5])
    batch = {
        "action": action,
        "log_prob": new.log_prob(action) - ratio.log(),
        "advantage": torch.tensor([1, -1, 3, -1]),
    }
    clipped = gail.policy_loss(new, old, batch, 7, gail.Args(clip=0.2, entropy_bonus=0.5))
    assert clipped.item() == pytest.approx(-(1.2 - 2 + 1.5 - 0.8) / 4 - 0.5 * math.log(2 * math.pi * math.e) / 2)
    penalised = gail.policy_loss(new, old, batch, 7, gail.Args(generator="ppo_kl", entropy_bonus=0))
    assert penalised.item() == pytest.approx(-(2 - 2 + 1.5 - 0.5) / 4 + 7 * (3.5 - math.log(2)))


def test_a_first_update_has_a_ratio_of_1_and_the_critics_error_is_the_advantage():
    agent, collect = build("--epochs 1 --batch-size 9 --entropy-bonus 0 --generator ppo_kl")
    rollout, advantage, objective = collect(9), torch.randn(9), agent.policy_loss
    rollout |= gail.estimate_values(agent.critic, rollout, torch.zeros(1, 0))[0]

    def checked(new, old, batch, *rest):
        close(new.log_prob(batch["action"]), batch["log_prob"])
        return objective(new, old, batch, *rest)

    agent.policy_loss = checked
    losses = agent.update_generator(rollout, advantage, hold_policy=False)
    close(losses["losses/critic"], advantage.square().mean() / 2)
    assert losses["losses/policy"].item() == pytest.approx(0, abs=1e-5)  # the advantages' mean


def test_beta_adapts_and_carries_across_iterations():
    assert [gail.adapt_beta(1, kl, 0.01) for kl in (0.02, 0.01, 0.005)] == [1.5, 1, 1 / 1.5]
    GAIL.train("--generator ppo_kl --target-kl 100 --total-timesteps 15")
    assert checkpoint()["parts"]["progress"]["beta"] == pytest.approx(1.5**-3)


# ---- Cloning, and whole runs ----


def test_after_cloning_the_policy_may_explore_and_waits_for_the_critic():
    result = GAIL.train("--bc-epochs 2 --first-log-std -3 --warmup-iterations 2 --keep-every 5 --total-timesteps 15")
    cloned, waited, moved = (checkpoint(f"run/{name}.pt")["networks"] for name in ("bc", "step-10", "step-15"))
    assert cloned["policy"]["log_std"].max() < -2.9 and waited["policy"]["log_std"].tolist() == [-1.5, -1.5]
    key = "net.mlp.0.weight"
    assert cloned["policy"][key].equal(waited["policy"][key]) and not cloned["policy"][key].equal(moved["policy"][key])
    assert not cloned["critic"]["mlp.0.weight"].equal(waited["critic"]["mlp.0.weight"])
    assert GAIL.cli("--evaluate run/bc.pt")["return_mean"] == result["bc_return_mean"]


@pytest.mark.parametrize("stop_at", [3, 25, 30, 60])  # in a demonstration, the random steps, the clone's score, PPO
@pytest.mark.parametrize("flags", ["--rnn --generator ppo_kl", "--algo rl --subsample 2"])
def test_every_stage_resumes_exactly(spy, flags, stop_at):
    flags += " --num-demos 3 --bc-epochs 3 --warmup-iterations 1 --anneal-lr --total-timesteps 30"
    spy.at_step[stop_at] = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        GAIL.train(flags)
    result = GAIL.train(flags)
    assert GAIL.train(f"{flags} --run-dir whole") | {"seconds": 0} == result | {"seconds": 0}
    assert_same_run("run", "whole")
    assert same_weights("run/bc.pt", "whole/bc.pt")


def test_the_surrogate_return_sums_whole_episodes():
    def returns(start, ended):
        rollout = {"start": torch.tensor(start), "ended": torch.tensor(ended)}
        return gail.surrogate_return(torch.tensor([1.0, 2, 4]), rollout, sums)

    sums = [0.0]
    assert returns([1, 0, 0], [0, 0, 0]) == {}
    assert returns([0, 1, 1], [1, 1, 0]) == {"charts/surrogate_return": (8 + 2) / 2}
    assert returns([1, 0, 0], [0, 1, 0]) == {"charts/surrogate_return": 3}  # a resumed run left the last one unfinished


def test_an_episode_that_does_not_repeat_is_never_joined_to_the_next(monkeypatch, spy):
    rollouts, advantages = [], gail.advantages
    monkeypatch.setattr(gail, "advantages", lambda *args: rollouts.append(args[0]) or advantages(*args))
    GAIL.train("--rnn --total-timesteps 5")
    spy.at_step[len(spy.actions) + 2] = lambda: {"obs": np.array([50.0, 50])}
    GAIL.train("--rnn --total-timesteps 10")

    before, after = rollouts
    assert before["end"][-1] and not before["terminal"].any()
    assert after["start"][0] and after["raw_obs"][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert not after["state"][0].any() and not after["critic_state"][0].any()


def test_a_shared_simulator_is_evaluated_between_episodes_and_trains_as_if_it_were_not(spy):
    flags = "--env swarms:Shared-v0 --rnn --bc-epochs 1 --warmup-iterations 1 --total-timesteps 40"
    GAIL.train(f"{flags} --eval-every 10")
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [0, 14, 21, 35, 40]
    GAIL.train(f"{flags} --eval-every 0 --run-dir unwatched")
    assert same_weights("run/last.pt", "unwatched/last.pt") and spy.most_open == 1

    flags += " --eval-every 10 --checkpoint-every 0 --run-dir killed"
    spy.at_step[len(spy.actions) + GAIL.prelude + 14 + 14 + 14 + 8] = die  # in the evaluation at step 21
    with pytest.raises(Killed):
        GAIL.train(flags)
    assert checkpoint("killed/last.pt")["step"] == 20
    GAIL.train(flags)
    assert_same_run("run", "killed")


def test_the_clones_score_is_that_of_one_environment_and_chooses_nothing(spy):
    result = GAIL.train("--env swarms:Shared-v0 --bc-epochs 2 --num-envs 2 --total-timesteps 4 --warmup-iterations 0")
    assert result["bc_return_mean"] == GAIL.cli("--evaluate run/bc.pt")["return_mean"] != result["return_mean"]
    (step, validated), _ = [(step, value) for step, tag, value in metrics() if tag == "eval/return"]
    assert step == 0 and validated != pytest.approx(result["bc_return_mean"])
    assert checkpoint()["best"] != result["bc_return_mean"]


def test_cloning_alone_ends_with_one_policy_and_one_score(capsys):
    result = GAIL.train("--algo bc --bc-epochs 2 --first-log-std -3 --eval-sampled")
    assert "bc_return_mean" not in result and capsys.readouterr().err.count("evaluation") == 1
    assert [value for _, tag, value in metrics() if tag == "eval/return"] == [pytest.approx(result["return_mean"])]
    assert same_weights("run/bc.pt", "run/last.pt") and same_weights("run/best.pt", "run/last.pt")


@pytest.mark.parametrize("event", [None, {"reward": 2.0}])
def test_plain_ppo_moves_its_policy_only_from_the_first_signal_on(spy, capsys, event):
    random_steps = GAIL.args().random_steps
    spy.at_step |= {step: lambda: {"reward": 1.0} for step in range(100)}
    spy.at_step[random_steps + 12] = lambda: event or {"reward": 1.0}
    GAIL.train("--algo rl --bc-epochs 0 --keep-every 5 --total-timesteps 20 --eval-every 0")
    layers = [checkpoint(f"run/step-{step}.pt")["networks"]["policy"]["net.mlp.0.weight"] for step in (5, 10, 15, 20)]
    assert [not before.equal(after) for before, after in pairwise(layers)] == [False, bool(event), bool(event)]
    assert ("nothing to learn from" in capsys.readouterr().err) == (event is None)


def test_a_termination_is_a_signal():
    rewards = torch.ones(2)
    assert gail.has_signal({"reward": rewards, "terminal": torch.tensor([False, True])})
    assert not gail.has_signal({"reward": rewards, "terminal": torch.tensor([False, False])})


def test_noise_is_held_only_while_seeking_and_each_environment_keeps_its_own():
    noise = torch.arange(32.0)[:, None, None] + 100 * torch.arange(200)[:, None]
    held = gail.held(noise)[..., 0]
    assert (held // 100 == torch.arange(200)).all()
    assert {len(column.unique()) for column in held.T} == {2, 4, 8, 16, 32}

    agent, collect = build("--algo rl")

    def repeats():
        rollouts = [collect(8) for _ in range(10)]
        return any(((rows["action"] - rows["outputs"]).diff(dim=0).abs() < 1e-5).all(1).any() for rows in rollouts)

    assert not repeats()
    agent.progress.iterations = agent.progress.silent_iterations = 1
    assert repeats()
    agent.progress.iterations = 2
    assert not repeats()


def test_a_run_whose_policy_never_leaves_the_warm_up_says_so(capsys):
    GAIL.train("--bc-epochs 1 --warmup-iterations 1 --total-timesteps 5")
    assert "PPO made no update" in capsys.readouterr().err
    GAIL.train("--total-timesteps 10")
    assert "PPO made no update" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("wrapper", ["RescaleObservation(min_obs=-1.0, max_obs=1.0)", "FrameStackObservation(2)"])
def test_the_default_expert_scores_the_same_under_a_wrapper(one_pendulum_start, wrapper):
    flags = "--env Pendulum-v1 --total-timesteps 5 --eval-episodes 1"
    bare = GAIL.train(f"{flags} --run-dir bare")
    wrapped = GAIL.train(f"{flags} --wrappers 'gymnasium.wrappers:{wrapper}'")
    assert wrapped["demo_return_mean"] == bare["demo_return_mean"] > -400


@pytest.mark.parametrize("rnn", [False, True])
def test_the_agent_learns_from_a_plain_gymnasium_loop(rnn):
    env = gym.make("Pendulum-v1")
    agent = gail.GAIL(env.observation_space, env.action_space, gail.Args(units=8, epochs=1, rnn=rnn))
    before = copy.deepcopy(agent.state_dict())
    expert = gail.discriminator_inputs({"obs": torch.randn(20, 3), "action": torch.zeros(20, 1)})

    (obs, _), steps = env.reset(seed=0), []
    state = critic_state = torch.zeros(1, agent.critic.state_size)
    for t in range(10):
        step, state = agent.explore(torch.from_numpy(obs)[None], state, agent.policy.noise(1))
        action = agent.policy.actions.to_env(step["action"])[0].numpy()
        assert action in env.action_space
        obs, reward, terminated, truncated, _ = env.step(action)
        outcome = {"reward": np.float32(reward), "next_obs": obs, "terminal": terminated}
        outcome |= {"start": t == 0, "ended": terminated or truncated}
        steps.append(step | {name: torch.tensor(value)[None] for name, value in outcome.items()})

    agent.update(gail.make_rollout(steps, agent.policy), expert, critic_state)
    assert moved(agent, before) >= {"policy", "critic", "discriminator"}


def test_the_tags():
    GAIL.train()
    losses = {f"losses/{name}" for name in ("discriminator", "policy", "critic", "kl", "entropy", "explained_variance")}
    charts = {f"charts/{name}" for name in ("expert_accuracy", "policy_accuracy", "surrogate_return", "demo_episodes")}
    assert losses | charts <= {tag for _, tag, _ in metrics()}


@pytest.mark.parametrize(
    "flags, phrases",
    [
        ("--rnn --subsample 2", ["--rnn", "--subsample"]),
        ("--bc-epochs -1", ["--bc-epochs"]),
        ("--units 60000", ["parameters"]),
        ("--dataset a.npz --expert b:c", ["not both"]),
        ("--env MountainCar-v0", ["no expert", "--dataset"]),
    ],
)
def test_impossible_settings_are_refused(flags, phrases):
    with refused(*phrases):
        GAIL.train(flags)
    assert not Path("run").exists()


def test_plain_ppo_trains_an_expert_for_gail():
    GAIL.train("--env MountainCar-v0 --algo rl --rnn --export --run-dir teacher", max_episode_steps=5)
    result = GAIL.train("--env MountainCar-v0 --expert teacher/policy.pt2", max_episode_steps=5)
    assert (result["demo_episodes"], result["demo_return_mean"]) == (1, -5)


# ---- Learning ----


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, goal",
    [
        ("--total-timesteps 8000", 3.6),  # at random about 2; at best 5.85
        ("--total-timesteps 8000 --algo rl --bc-epochs 0 --generator ppo_kl", 3.6),
        ("--total-timesteps 1 --bc-epochs 200", 5),
    ],
)
def test_it_learns_in_odd_units_from_short_episodes(flags, goal):
    task = "--env folio_envs.awkward:Lopsided-v0 --expert folio_envs.awkward:lopsided_expert --rollout-steps 256"
    assert GAIL.cli(f"{task} {flags}")["return_mean"] > goal


@pytest.mark.slow
def test_a_recurrent_policy_learns_to_recall():
    flags = "--env folio_envs.awkward:Recall-v0 --algo rl --rnn --rollout-steps 256 --total-timesteps 12000"
    assert GAIL.cli(flags)["return_mean"] > 0.9  # without memory 0.5
