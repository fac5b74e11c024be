"""Dreamer's maths, by value."""

import copy
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from maths import BY_HAND, close, gradient_size, make_constant, model_loss_by_hand
from scripts import DREAMER, DREAMER_V3, assert_same_run
from test_world_models import build_agent
from torch import distributions

import common
import dreamer
import dreamer_v3
from dreamer import Gaussian
from examples import imagine, plain_loop

build = partial(build_agent, DREAMER)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def dream_losses(agent, terminal=False):
    torch.manual_seed(1)
    losses = partial(dreamer.variant_losses, agent) if agent.args.has_variants else agent.behaviour_losses
    return losses(torch.randn(5, agent.model.state_size), torch.full((5,), terminal))[0]


# ---- Replay ----


@pytest.mark.parametrize("module", [dreamer, dreamer_v3])
def test_windows_are_uniform_and_never_cross_the_write_head(module):
    replay = module.Replay(10, {"t": torch.tensor(0), "first": torch.tensor(False)})
    for t in range(23):
        replay.add({"t": torch.tensor(t), "first": torch.tensor(False)})
    t = replay.sample(7000, 4)["t"]
    assert (t.diff(dim=0) == 1).all() and not replay.columns["first"].any()
    starts, counts = t[0].unique(return_counts=True)
    assert starts.tolist() == list(range(13, 20)) and counts.min() > 850


def test_action_repeat_sums_rewards_and_stops_at_the_end():
    env = common.make_env(DREAMER.args("--action-repeat 3"))
    env.reset()
    outcomes = [env.step([2.0, 3.0]) for _ in range(3)]
    assert [(reward, truncated, info["repeated_steps"]) for _, reward, _, truncated, info in outcomes] == [
        (6, False, 3),
        (6, False, 3),
        (2, True, 1),
    ]


@pytest.mark.parametrize("script", [DREAMER, DREAMER_V3], ids=lambda script: script.name)
def test_the_budget_and_the_updates_count_environment_steps(script, monkeypatch):
    updates = []

    def update(agent, batch, before):
        updates.append(batch)
        agent.last_states = before
        return {}

    monkeypatch.setattr(script.module.Dreamer, "update", update)
    assert script.train("--action-repeat 3 --total-timesteps 63 --update-every 0.5")["steps"] == 63
    assert len(updates) == 2 * (63 - 12)


def test_images_are_stored_small_and_as_bytes():
    agent, replay = build("--image-size 20 --grayscale", observations="image")
    assert (replay.columns["observation"].shape[1:], replay.columns["observation"].dtype) == ((1, 9, 20), torch.uint8)
    image = torch.tensor([[10, 20, 30], [30, 40, 50]], dtype=torch.uint8).repeat(9, 20, 1)
    assert (agent.model.observations.prepare(image)["observation"] == 30).all()


def test_running_moments():
    data = 1e4 + 50 * torch.randn(500, 3) * torch.tensor([1.0, 0.1, 0.0])
    moments = dreamer.Moments((3,))
    for x in data:
        moments.track(x)
    close(moments.mean, data.mean(0))
    close(moments.std(), torch.cat([data.std(0, correction=0)[:2], torch.tensor([0.01])]), rtol=1e-3, atol=0)


# ---- The world model ----


def filtered(rssm, actions, embeds, firsts):
    torch.manual_seed(1)
    return rssm.observe(actions, embeds, firsts)


def test_nothing_crosses_a_reset_and_nothing_flows_backwards():
    rssm = build()[0].model.rssm
    actions, embeds, firsts = torch.randn(6, 2, 2), torch.randn(6, 2, 8), torch.zeros(6, 2, dtype=torch.bool)
    firsts[3] = True
    states = filtered(rssm, actions, embeds, firsts)

    t = torch.arange(6)[:, None, None]
    other_past = filtered(rssm, actions + (t <= 3), embeds + (t < 3), firsts)
    assert torch.equal(other_past[3:], states[3:]) and not torch.equal(other_past[2], states[2])

    other_sight = filtered(rssm, actions, embeds + (t == 4), firsts)
    assert torch.equal(other_sight[:4], states[:4]) and torch.equal(other_sight[4, :, :8], states[4, :, :8])
    assert not torch.equal(other_sight[4, :, 8:], states[4, :, 8:])

    other_action = filtered(rssm, actions + (t == 4), embeds, firsts)
    assert torch.equal(other_action[:4], states[:4]) and not torch.equal(other_action[4, :, :8], states[4, :, :8])


def test_kl_and_log_density_match_torch():
    q, p = (Gaussian(torch.randn(4, 3), torch.rand(4, 3) + 0.1) for _ in range(2))
    normal_q, normal_p = distributions.Normal(*q), distributions.Normal(*p)
    close(dreamer.kl_divergence(q, p), distributions.kl_divergence(normal_q, normal_p).sum(-1))
    close(q.log_prob(p.mean), normal_q.log_prob(p.mean).sum(-1))

    rssm = build()[0].model.rssm
    make_constant(rssm.prior_net, *[-1e4] * 6)
    make_constant(rssm.posterior_net, *[1e4] * 6)
    h = torch.zeros(8)
    assert dreamer.kl_divergence(rssm.posterior(h, h), rssm.prior(h)).isfinite()


def test_the_model_loss_by_hand():
    agent, replay = build(BY_HAND, ending="terminated")
    batch = replay.sample(20, 4)
    expected = model_loss_by_hand(agent.model, replay, batch)
    close(dreamer.model_loss(agent.model, batch, agent.args)[0], expected)


def test_free_nats_floor_each_step():
    agent, replay = build()
    batch = replay.sample(20, 4)

    def loss_at(free_nats):
        torch.manual_seed(1)
        agent.args.free_nats = free_nats
        return dreamer.model_loss(agent.model, batch, agent.args)

    unfloored, _, metrics = loss_at(0)
    assert gradient_size(unfloored, agent.model.rssm.prior_net) > 0
    assert gradient_size(loss_at(1000)[0], agent.model.rssm.prior_net) == 0
    assert loss_at(metrics["losses/kl"].item())[0] > unfloored + 1e-4  # a floor on the mean would change nothing


def test_open_loop_prediction_reads_actions_but_no_later_observation():
    agent, replay = build()
    batch = replay.sample(2, 6)
    states = dreamer.open_loop(agent.model, batch, context=3)
    batch["observation"][3:] += 1
    assert torch.equal(dreamer.open_loop(agent.model, batch, context=3), states)
    batch["action"][4] += 1
    assert (dreamer.open_loop(agent.model, batch, context=3) != states).any(-1).all(-1).tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_the_mean_reward_counts_only_where_episodes_terminate(ending):
    agent, replay = build(ending=ending, bonus=100)
    paid = replay.columns["reward"][:30][~replay.columns["first"][:30]]
    make_constant(agent.model.reward_head, 1.0)  # one standard deviation above the mean
    make_constant(agent.critic.live[0], 0.0)

    mean, std, state = paid.mean().item(), paid.std(correction=0).item(), torch.zeros(11)
    rms = paid.square().mean().sqrt().item()
    reward, value = (mean + std) / rms, mean / rms / (1 - agent.args.gamma)
    assert agent.model.reward(state).item() == pytest.approx(reward if ending == "terminated" else 1, rel=1e-4)
    assert agent.values(state).item() == pytest.approx(value if ending == "terminated" else 0, rel=1e-4)


# ---- Behaviour ----


def test_lambda_returns_and_weights():
    rewards, values, discounts = column(1, 2, 3), column(10, 20, 30), column(0.9, 0.9, 0.9)
    close(dreamer.lambda_return(rewards, discounts, values, 0.5), column(16.525, 24.5, 30))
    close(dreamer.lambda_return(rewards, discounts, values, 0), rewards + 0.9 * values)
    close(dreamer.lambda_return(rewards, discounts, values, 1)[0, 0].item(), 1 + 1.8 + 2.43 + 0.729 * 30)

    ending = column(0.9, 0, 0.9).requires_grad_()
    close(dreamer.lambda_return(rewards, ending, values, 0.5), column(6.4, 2, 30))
    weights = dreamer.reach_weights(torch.tensor([False]), ending)
    close(weights, column(1, 0.9, 0))
    assert not weights.requires_grad


def test_a_dream_pays_for_arriving_and_discounts_once():
    agent, _ = build("--gamma 0.5")
    start = torch.randn(5, 11)
    dream = dreamer.imagine(agent.model, agent.actor, start, agent.args)
    assert dream.states.shape == (4, 5, 11) and torch.equal(dream.states[0], start)
    close(dream.rewards, agent.model.reward(dream.states[1:]))
    close(dream.discounts, 0.5 * agent.model.continue_head(dream.states[1:]).sigmoid()[..., 0])
    assert gradient_size(dream.log_probs.sum(), agent.model) == 0  # the actor reads sg(s)

    agent, _ = build("--gamma 0.5 --no-continue-head")
    assert (dreamer.imagine(agent.model, agent.actor, start, agent.args).discounts == 0.5).all()


def test_actor_and_critic_losses_by_hand():
    log_probs, returns, values = (column(*x).requires_grad_() for x in [(-1, -2), (4, 6), (1, 2)])
    dream, weights = dreamer.Dream(None, log_probs, column(1, 3), None, None), column(1, 0.5)
    assert dreamer.actor_loss(dream, returns, values, weights, True, 2).item() == -(6 + 0.5 * 12) / 2

    reinforce = dreamer.actor_loss(dream, returns, values, weights, False, 0)
    reinforce.backward()
    close(log_probs.grad, -column(3, 0.5 * 4) / 2)
    assert returns.grad is None and values.grad is None

    critic = dreamer.critic_loss(values, returns, weights)
    critic.backward()
    assert critic.item() == (0.5 * 9 + 0.5 * 0.5 * 16) / 2 and returns.grad is None


@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_the_losses_pair_each_step_with_its_own_value(monkeypatch, actions):
    """One step from a state worth 3 to one worth 10, paying 1 at a discount of 0.5: the return is 6."""
    agent, _ = build("--entropy-bonus 0", actions=actions)
    dream = dreamer.Dream(column(3, 10)[..., None], column(-3), column(0), column(1), column(0.5))
    monkeypatch.setattr(agent, "imagine", lambda *_: dream)
    monkeypatch.setattr(agent, "values", lambda states: states[..., 0])
    losses, _ = agent.behaviour_losses(None, torch.tensor([False]))
    assert losses["critic"] == 0.5 * (3 - 6) ** 2
    assert losses["actor"] == (-6 if actions == "box" else 3 * (6 - 3))


@pytest.mark.parametrize(
    "flags, actions, ending, is_capped",
    [
        ("", "box", "terminated", True),
        ("", "box", "truncated", False),
        ("", "discrete", "terminated", False),
        ("--temperature 1", "box", "terminated", False),
    ],
)
def test_where_episodes_end_a_value_is_capped_at_the_best_reward_for_ever(flags, actions, ending, is_capped):
    agent, replay = build(f"--gamma 0.5 {flags}", actions=actions, ending=ending, length=2)
    for best in (1000.0, 3.0):
        batch = replay.sample(3, 4)
        agent.update(batch | {"reward": torch.full_like(batch["reward"], best)})
    ceiling = 2 * 1000 / torch.hypot(*agent.model.reward_moments.units())
    close(agent.capped(torch.tensor([-5, 1e9])), torch.tensor([-5, ceiling if is_capped else 1e9]))


def test_the_actor_gains_nothing_from_values_above_the_cap():
    agent, _ = build("--entropy-bonus 0 --lam 0", ending="terminated", length=2)
    make_constant(agent.model.reward_head, 0.0)
    make_constant(agent.model.continue_head, 1.0)
    agent.critic.live[0][-1].bias.data.fill_(1e4)
    assert gradient_size(dream_losses(agent)["actor"], agent.actor) == 0
    agent.critic.best_reward.fill_(1e4)
    assert gradient_size(dream_losses(agent)["actor"], agent.actor) > 0


@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_each_step_changes_its_own_network_only(actions):
    flags = "--twin-critics --target-critic-every 5 " + ("--auto-temperature" if actions == "box" else "")
    agent, _ = build(flags, actions=actions)
    for name, loss in dream_losses(agent).items():
        before = copy.deepcopy(dict(agent.named_parameters()))
        agent.descend(name, loss)
        changed = {key for key, value in agent.named_parameters() if not torch.equal(value, before[key])}
        assert changed and all(key.startswith("critic.live" if name == "critic" else name) for key in changed)
        assert name != "critic" or {key.split(".")[2] for key in changed} == {"0", "1"}
    assert all(parameter.grad is None for parameter in agent.model.parameters())


def test_gradient_routes():
    agent, _ = build("--auto-temperature")
    make_constant(agent.critic.live[0], 1.0)
    losses = dream_losses(agent)
    parts = ("model", "actor", "critic", "temperature")
    reached = {name: {p for p in parts if gradient_size(loss, getattr(agent, p))} for name, loss in losses.items()}
    assert reached == {"actor": {"actor", "model", "critic"}, "critic": {"critic"}, "temperature": {"temperature"}}

    agent, _ = build("--entropy-bonus 0 --no-continue-head")
    make_constant(agent.critic.live[0], 1.0)
    assert gradient_size(dream_losses(agent)["actor"], agent.actor) > 0  # through the dynamics and the reward head
    make_constant(agent.model.reward_head, 1.0)
    assert gradient_size(dream_losses(agent)["actor"], agent.actor) == 0
    assert all(loss == 0 for loss in dream_losses(agent, terminal=True).values())


def test_dreams_start_from_detached_posteriors_with_their_own_terminal_flags(monkeypatch):
    agent, replay = build("--dream-every 2", length=2, ending="terminated")
    batch, starts = replay.sample(3, 4), []
    monkeypatch.setattr(agent, "behaviour_losses", lambda *start: starts.extend(start) or ({}, {}))
    torch.manual_seed(1)
    states = dreamer.model_loss(agent.model, batch, agent.args)[1]
    torch.manual_seed(1)
    agent.update(batch)
    assert torch.equal(starts[0], states[[1, 3]].flatten(0, 1)) and not starts[0].requires_grad
    assert torch.equal(starts[1], batch["terminal"][[1, 3]].flatten()) and starts[1].any()


@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_with_no_variant_on_the_variants_losses_are_the_papers(actions):
    agent, _ = build(actions=actions, ending="terminated")
    start = torch.randn(5, 11)
    terminal = torch.tensor([False, True, False, False, False])
    torch.manual_seed(1)
    papers = agent.behaviour_losses(start, terminal)
    torch.manual_seed(1)
    close(dreamer.variant_losses(agent, start, terminal), papers)


@pytest.mark.parametrize("flag", ["--twin-critics", "--target-critic-every 2", "--temperature 1", "--auto-temperature"])
def test_each_variant_alone_reaches_the_update(monkeypatch, flag):
    agent, replay = build(flag)
    monkeypatch.setattr(dreamer, "variant_losses", lambda *_: ({}, {"variant": torch.tensor(1.0)}))
    assert "variant" in agent.update(replay.sample(3, 4))


def test_twins_believe_the_lower_and_only_the_critics_targets_use_frozen_copies():
    flags = "--twin-critics --target-critic-every 3 --horizon 1 --gamma 0.5 --no-continue-head --entropy-bonus 0"
    agent, replay = build(flags)
    assert not torch.equal(agent.critic.live[0][0].weight, agent.critic.live[1][0].weight)
    make_constant(agent.model.reward_head, 1.0)
    for net, value in zip([*agent.critic.live, *agent.critic.frozen], (8.0, 4.0, 10.0, 20.0), strict=True):
        make_constant(net, value)
    losses = dream_losses(agent)
    assert losses["actor"].item() == pytest.approx(-(1 + 0.5 * 4))
    assert losses["critic"].item() == pytest.approx(0.5 * (8 - 6) ** 2 + 0.5 * (4 - 6) ** 2)

    copied = []
    for _ in range(6):
        agent.update(replay.sample(3, 4))
        copied.append(torch.equal(agent.critic.live[1][-1].bias, agent.critic.frozen[1][-1].bias))
    assert copied == [False, False, True] * 2


def test_the_soft_return_charges_log_pi_to_every_reward(monkeypatch):
    returns, real = [], dreamer.lambda_return
    monkeypatch.setattr(dreamer, "lambda_return", lambda *a: returns.append(real(*a)) or returns[-1])
    constant = (torch.zeros(5, 2), torch.full((5,), -2.0), torch.full((5,), 2.0))
    monkeypatch.setattr(dreamer.ContinuousActor, "sample", lambda *_: constant)
    for temperature in (0, 0.3):
        torch.manual_seed(0)
        agent, _ = build(f"--temperature {temperature} --gamma 0.9 --lam 1 --no-continue-head")
        loss = dream_losses(agent)["actor"]
    close(returns[1][0] - returns[0][0], torch.full((5,), 0.3 * 2 * (1 + 0.9 + 0.81)))
    close(loss, -(column(1, 0.9, 0.81) * returns[1]).mean())  # no bonus beside it
    assert agent.actor.noise == 0


@pytest.mark.parametrize("init_std, rises", [(0.05, True), (0.2, False)])
def test_alpha_rises_while_entropy_is_under_target(init_std, rises):
    """With one free dimension the target is -1; the two σ have entropies of about -1.6 and -0.2."""
    flags = f"--auto-temperature --temperature 0.5 --init-std {init_std} --action-low -1 4 --action-high 3 4"
    agent, replay = build(flags)
    make_constant(agent.actor.net, 0.0, 0.0)
    assert agent.temperature["log_alpha"].exp().item() == pytest.approx(0.5)
    agent.update(replay.sample(20, 4))
    assert (agent.temperature["log_alpha"].exp() > 0.5) == rises and agent.args.temperature == 0.5


def test_the_continuous_actor(monkeypatch):
    actor, states = build("--init-std 0.5")[0].actor, torch.zeros(100, 11)
    make_constant(actor.net, 0.3, -0.3, 0, 0)
    close(actor(states).std, torch.full((100, 2), 0.5001))
    action, log_prob, _ = actor.sample(states)
    squashed = distributions.TransformedDistribution(
        distributions.Normal(*actor(states)), distributions.TanhTransform()
    )
    close(log_prob, squashed.log_prob(action).sum(-1), atol=1e-4, rtol=0)

    monkeypatch.setattr(Gaussian, "sample", lambda self: torch.tensor([50.0, -50.0]))
    assert actor.sample(states)[1].isfinite().all()
    monkeypatch.setattr(Gaussian, "sample", lambda self: torch.zeros(5000))
    assert actor.explore(states).std().item() == pytest.approx(0.3, abs=0.02)


def test_the_discrete_actor():
    actor, probs = build(actions="discrete")[0].actor, torch.tensor([0.1, 0.6, 0.3])
    make_constant(actor.net, *probs.log())
    action, log_prob, entropy = actor.sample(torch.zeros(10_000, 11))
    close(action.mean(0), probs, atol=0.02, rtol=0)
    close(log_prob, (action @ probs).log())
    close(entropy[0], distributions.Categorical(probs).entropy())
    assert actor.best(torch.zeros(11)).tolist() == [0, 1, 0]


# ---- Whole runs ----


@pytest.mark.parametrize(
    "flags, actions, phrase",
    [
        ("--action-low 0", "box", "2 number"),
        ("--action-low -2 2", "box", "within"),
        ("--action-low 1 3 --action-high 0 4", "box", "order"),
        ("--action-low 1 3 --action-high 1 3", "box", "one free"),
        ("--action-low 1", "discrete", "Box"),
        ("--auto-temperature", "discrete", "Box"),
        ("--gamma 1", "box", "below 1"),
    ],
)
def test_impossible_settings_are_refused(flags, actions, phrase):
    with pytest.raises(common.UserError, match=phrase):
        DREAMER.train(flags, actions=actions)


def test_training_leaves_an_export_alone_and_exporting_leaves_training_alone(tmp_path):
    agent, replay = build()
    policy = dreamer.Policy(agent)
    common.export(policy, agent.observation_space, tmp_path, step=0, **policy.facts)
    inputs = (torch.ones(2), torch.zeros(14))
    before = dreamer.Policy(agent)(*inputs)[0]
    agent.update(replay.sample(3, 4))
    close(torch.export.load("policy.pt2").module()(*inputs)[0], before)
    assert not torch.equal(dreamer.Policy(agent)(*inputs)[0], before)


def test_every_option_resumes_exactly():
    flags = "--twin-critics --target-critic-every 5 --auto-temperature --action-repeat 2 --pixels --image-size 8"
    DREAMER.train(f"{flags} --total-timesteps 25")
    DREAMER.train(flags)
    DREAMER.train(f"{flags} --run-dir whole")
    assert_same_run("run", "whole")


def test_the_paper_preset_updates():
    args = dreamer.Args(**dreamer.PAPER | {"env": "probe_envs:Probe-v0", "pixels": True})
    with common.make_env(args) as env:
        agent = dreamer.Dreamer(env.observation_space, env.action_space, args)
    row = dreamer.make_row(agent, common.blank_obs(agent.observation_space))
    metrics = agent.update({name: value.expand(2, 2, *value.shape) for name, value in row.items()})
    assert agent.model.state_size == 230 and all(value.isfinite() for value in metrics.values())


# ---- Examples ----


def test_the_plain_loop_trains_a_policy_and_writes_nothing(monkeypatch):
    batches = []
    update = dreamer.Dreamer.update
    monkeypatch.setattr(dreamer.Dreamer, "update", lambda *inputs: batches.append(inputs[1]) or update(*inputs))
    env = gym.make("Pendulum-v1", max_episode_steps=10)
    args = dreamer.Args(total_timesteps=36, prefill=20, batch_length=4, horizon=2, units=8, buffer_size=50)
    torch.manual_seed(1)
    untrained = dreamer.Dreamer(env.observation_space, env.action_space, args)
    torch.manual_seed(1)
    policy = plain_loop.train(env, args)

    assert len(batches) == 4 and not any(batch["terminal"].any() for batch in batches)  # a time limit bootstraps
    assert policy.observations.nets[0].moments.count == 36 + 4  # every step, and every reset
    assert not policy.actor.net[0].weight.equal(untrained.actor.net[0].weight)
    assert -163 < plain_loop.episode_return(env, policy, seed=0) < 0  # a step costs at most 16.3
    assert not list(Path().iterdir())


def test_imagine_gives_a_sparse_reward_in_the_environments_units():
    agent, replay = build()
    moments = agent.model.reward_moments = dreamer.RewardMoments()
    for reward in torch.tensor([0.0] * 199 + [5.0]):
        moments.track(reward)
    make_constant(agent.model.reward_head, moments.standardise(torch.tensor(5.0)).item())
    episode = {name: column[:4] for name, column in replay.columns.items()}
    close(imagine.predict(agent.model, episode, context=2)["reward"], torch.full((4,), 5.0))
