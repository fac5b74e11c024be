"""PlaNet's maths, by value."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from maths import BY_HAND, BY_HAND_KL, close, gradient_size, make_constant, model_loss_by_hand
from scripts import PLANET, assert_same_run, refused
from test_world_models import build_agent

import common
import planet
from planet import Gaussian

build = partial(build_agent, PLANET)
EVERY_OPTION = (
    "--overshooting-distance 3 --overshooting-reward-scale 1 --global-kl-beta 0.1 --collision-head --detach-reward"
    " --sample-states --bit-depth 5"
)


def losses(agent, batch):
    torch.manual_seed(1)
    return planet.model_loss(agent.model, batch, agent.args)


# ---- The world model ----


def test_the_model_loss_by_hand():
    agent, replay = build(f"{BY_HAND} --global-kl-beta 11 --collision-head --foresight 0.5", ending="terminated")
    batch = replay.sample(20, 4)
    make_constant(agent.model.collision_head, -math.log(4))  # a probability of 0.2
    collision = -(torch.where(batch["collision"], 0.2, 0.8).log() * ~batch["first"]).mean()
    expected = model_loss_by_hand(agent.model, replay, batch) + 11 * BY_HAND_KL + 3 * collision

    make_constant(agent.model.ending_head, -math.log(3))  # e = 0.25
    target = 0.5 * torch.where(batch["terminal"][1:], 1, 0.25)
    expected -= ((target * math.log(0.25) + (1 - target) * math.log(0.75)) * ~batch["first"][1:]).sum() / 80
    assert agent.model.ends_soon(torch.zeros(11)).item() == pytest.approx(0.25)
    loss, _ = losses(agent, batch)
    assert batch["collision"].any()
    close(loss, expected)


def test_the_ending_head_learns_lambda_to_the_steps_left():
    first, terminal = torch.tensor([[1, 0, 0, 0, 1, 0], [0, 0, 0, 1, 0, 0]]).bool()[..., None]
    logits = torch.zeros(6, 1, 1, requires_grad=True)
    optimizer = torch.optim.SGD([logits], 3)
    for _ in range(100):
        optimizer.zero_grad()
        planet.ending_error(logits, {"first": first, "terminal": terminal}, 0.8).sum().backward()
        optimizer.step()
    expected = [0.8**3, 0.8**2, 0.8, 0.5, 0.8 * 0.5, 0.5]  # a row with no successor in the window is not trained
    assert logits.sigmoid().flatten().tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_the_ending_head_shapes_nothing_else_and_counts_only_after_a_termination(ending):
    agent, replay = build("--vector-scale 0 --reward-scale 0 --continue-scale 0 --kl-scale 0", ending=ending)
    model, batch = agent.model, replay.sample(5, 6)
    loss = losses(agent, batch)[0]
    assert batch["first"][0].all() and gradient_size(loss, model.rssm) == 0 < gradient_size(loss, model.ending_head)
    assert (model.ends_soon(torch.zeros(11)) > 0) == (ending == "terminated")


def test_the_floor_stops_the_priors_gradient_but_not_the_global_kls():
    agent, replay = build("--free-nats 1000 --vector-scale 0 --reward-scale 0 --no-continue-head --global-kl-beta 1")
    loss = losses(agent, replay.sample(3, 4))[0]
    assert gradient_size(loss, agent.model.rssm.prior_net) == 0 < gradient_size(loss, agent.model.rssm.posterior_net)


@pytest.mark.parametrize("distance, free_nats", [(2, 0), (4, 0.2), (50, 0)])
def test_overshooting_equals_a_double_loop(monkeypatch, distance, free_nats):
    monkeypatch.setattr(Gaussian, "sample", lambda self: self.mean + 0.7 * self.std)
    agent, replay = build(f"--overshooting-distance {distance} --free-nats {free_nats}", length=5)
    model, batch = agent.model, replay.sample(4, 9)
    embeds = model.observations.encode(batch)
    states = model.rssm.observe(batch["action"], embeds, batch["first"])

    kls, errors = [], []
    for b, t in np.ndindex(4, 9):
        state = states[t, b]
        for u in range(t + 1, min(t + distance, 8) + 1):
            if batch["first"][u, b]:
                break
            state = model.rssm.imagine_step(state, batch["action"][u, b])
            if u - t >= 2:
                posterior = model.rssm.posterior(states[u, b, :8], embeds[u, b])
                kls.append(planet.kl_divergence(posterior, model.rssm.prior(state[:8])).clamp(min=free_nats))
                errors.append(
                    0.5 * (model.reward_head(state) - model.reward_moments.standardise(batch["reward"][u, b])) ** 2
                )

    metrics = losses(agent, batch)[1]
    close(metrics["losses/overshooting_kl"], torch.stack(kls).mean())
    close(metrics["losses/overshooting_reward"], torch.stack(errors).mean())


def test_overshooting_adds_its_terms_and_changes_no_other():
    agent, replay = build("--overshooting-kl-beta 2 --overshooting-reward-scale 3")
    batch = replay.sample(5, 6)
    loss, plain = losses(agent, batch)
    agent.args.overshooting_distance = 3
    new_loss, metrics = losses(agent, batch)
    assert all(metrics[tag] == value for tag, value in plain.items())
    close(new_loss, loss + 2 * metrics["losses/overshooting_kl"] + 3 * metrics["losses/overshooting_reward"])


@pytest.mark.parametrize("distance, length, pairs", [(1, 7, False), (3, 1, False), (3, 7, True)])
def test_overshooting_needs_pairs_and_never_pulls_at_its_targets(distance, length, pairs):
    agent, replay = build(f"--overshooting-distance {distance} --free-nats 0", length=length)
    states, mean = torch.randn(6, 3, 11, requires_grad=True), torch.randn(6, 3, 3, requires_grad=True)
    kl, error = planet.overshoot(agent.model, states, Gaussian(mean, mean.exp()), replay.sample(3, 6), agent.args)
    assert (bool(kl), bool(error)) == (pairs, pairs)
    if pairs:
        kl.backward()
        assert mean.grad is None and states.grad.any()


@pytest.mark.parametrize("detach", [False, True])
def test_detached_reward_heads_learn_without_shaping_the_model(detach):
    flags = "--collision-head --overshooting-distance 3 --overshooting-reward-scale 1"
    agent, replay = build(f"{flags} --detach-reward" if detach else flags)
    batch = replay.sample(5, 6)
    _, metrics = losses(agent, batch)
    for term in ("reward", "collision", "overshooting_reward"):
        assert (gradient_size(metrics[f"losses/{term}"], agent.model.rssm) == 0) == detach
    assert len(agent.optimizers) == 1 + detach

    before = copy.deepcopy(agent.model)
    agent.update(batch)
    for name in ("reward_head", "collision_head", "continue_head"):
        assert getattr(agent.model, name)[-1].bias != getattr(before, name)[-1].bias


def test_each_kind_of_entry_has_its_own_weight():
    def loss(image, vector):
        torch.manual_seed(0)
        agent, replay = build(f"--image-scale {image} --vector-scale {vector}", observations="dict")
        return losses(agent, replay.sample(3, 4))[1]["losses/observation"]

    assert loss(1, 0) > 0 and loss(0, 1) > 0
    close(loss(2, 3), 2 * loss(1, 0) + 3 * loss(0, 1))


def test_bit_depth_replaces_the_low_bits_with_noise():
    codec = build("--bit-depth 5", observations="grey")[0].model.observations.codecs["observation"]
    standardised = codec.standardise(torch.full((100, 1, 5, 3), 45, dtype=torch.uint8))
    pixels = standardised * codec.moments.std() + codec.moments.mean
    assert (pixels.min().item(), pixels.max().item()) == pytest.approx((40, 48), abs=0.1)


def test_a_collision_in_any_repeated_step_is_labelled():
    """The probe collides in the second step of each episode."""
    _, replay = build("--action-repeat 3", rows=8)
    assert replay.columns["collision"][:8].tolist() == [False, True, False, False] * 2
    assert replay.columns["reward"][:8].nonzero().flatten().tolist() == [1, 2, 3, 5, 6, 7]


# ---- The planner ----


def stub(reward, continues=None, collides=None, ends_soon=None):
    """A model whose state is [target, last action, the one before, the one before that]."""
    return SimpleNamespace(
        rssm=SimpleNamespace(imagine_step=lambda s, a, _: torch.cat([s[:, :1], a[:, :1], s[:, 1:3]], -1)),
        reward=reward,
        continues=continues or (lambda s: torch.ones_like(s[..., 0])),
        ends_soon=ends_soon or (lambda s: torch.zeros_like(s[..., 0])),
        collides=collides or (lambda s: torch.zeros_like(s[..., 0])),
    )


def decide(model, targets=(0.0,), space=None, **settings):
    args = planet.Args(**settings)
    start = torch.tensor([[target, 0, 0, 0] for target in targets])
    searches = planet.plan(model, start, common.make_actions(space or Box(-1, 1)), args)
    return searches[-1].first_action(noise=0)


def test_each_state_gets_its_own_optimum_or_the_nearest_bound():
    model, targets = stub(lambda s: -((s[..., 1] - s[..., 0]) ** 2)), torch.tensor([0.3, -0.6, 2.0, -5.0]).repeat(25)
    best = targets.clamp(-1, 1)[:, None]
    paper = {name: planet.PAPER[name] for name in ("candidates", "elites", "iterations", "gamma")}
    close(decide(model, targets, horizon=3, **paper), best, atol=0.05, rtol=0)
    assert (decide(model, targets, horizon=3) - best).abs().mean() < 0.05  # the default search is 30 times smaller


def test_a_delayed_payoff_needs_the_horizon_to_reach_it():
    model = stub(lambda s: 5 * s[..., 3] - s[..., 1] ** 2)
    assert decide(model, horizon=3, iterations=6).item() > 0.9
    assert abs(decide(model, horizon=2, iterations=6).item()) < 0.05


def test_a_plans_rewards_by_hand():
    model = stub(lambda s: s[..., 1], continues=lambda s: s[..., 1] / 4, collides=lambda s: s[..., 1] / 10)
    plans, args = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1, 1), planet.Args(gamma=0.5, collision_weight=5)
    expected = [0.5, 0.5 * (1 / 4) * 1.0, 0.25 * (1 / 4) * (2 / 4) * 1.5]
    assert planet.expected_rewards(model, torch.zeros(1, 4), plans, args).flatten().tolist() == pytest.approx(expected)


def test_the_planner_stays_alive_and_avoids_collisions():
    alive = stub(lambda s: torch.ones_like(s[..., 0]), continues=lambda s: 0.5 + 0.5 * s[..., 1])
    assert decide(alive, space=Discrete(3), horizon=3).tolist() == [[1, 0, 0]]

    risky = stub(lambda s: s[..., 1], collides=lambda s: (s[..., 1] > 0.5).float())
    assert decide(risky, horizon=1, collision_weight=0).item() == pytest.approx(1)
    assert decide(risky, horizon=1, collision_weight=2).item() == pytest.approx(0.5, abs=0.05)


def test_the_planner_feels_an_ending_beyond_its_horizon():
    model = stub(lambda s: torch.ones_like(s[..., 0]), ends_soon=lambda s: 1 - s[..., 1])
    assert decide(model, space=Discrete(3), horizon=2).tolist() == [[1, 0, 0]]
    args = planet.Args(gamma=0.5, foresight=0.8)
    rewards = planet.expected_rewards(model, torch.zeros(1, 4), torch.full((2, 1, 1, 1), 0.5), args)
    assert rewards.flatten().tolist() == pytest.approx([1, 0.5 * (1 - 0.2 * 0.5)])


def test_refitting_and_exploration_noise():
    elites = torch.tensor([[0.0, 1.0], [0.0, 1.0], [0.0, 1.0], [1.0, 0.0]]).view(1, 1, 4, 2)
    gaussian = planet.ContinuousSearch(None, None).refit(elites)
    close(torch.cat(gaussian).flatten(), torch.tensor([0.25, 0.75] + [math.sqrt(3 / 16 + 1e-6)] * 2))
    categorical = planet.DiscreteSearch(None).refit(elites)
    close(categorical.probs.flatten(), torch.tensor([0.2525, 0.7475]))
    close(categorical.sample(10_000).mean(2, keepdim=True), categorical.probs, atol=0.02, rtol=0)

    many = planet.DiscreteSearch(categorical.probs.expand(1, 5000, 1, 2))
    assert many.first_action(noise=0.3)[:, 0].mean().item() == pytest.approx(0.15, abs=0.02)
    many = planet.ContinuousSearch(torch.zeros(1, 5000, 1, 1), None)
    assert many.first_action(noise=0.3).std().item() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("rho", [0, 0.9])
def test_a_plan_s_noise_is_correlated_in_time_and_keeps_its_variance(rho):
    torch.manual_seed(0)
    plans = planet.ContinuousSearch(torch.zeros(4, 1, 1, 1), torch.full((4, 1, 1, 1), 0.1)).sample(20_000, rho)
    lags = (torch.arange(4) - torch.arange(4)[:, None]).abs()
    close(torch.cov(10 * plans.flatten(1)), (rho**lags).float(), atol=0.04, rtol=0)


def test_correlated_noise_finds_a_sustained_push():
    model = stub(lambda s: s[..., 1])
    start, actions = torch.zeros(1, 4), common.make_actions(Box(-1, 1, (1,)))
    pushes = []
    for flags in [{"correlation": 0}, {"action_repeat": 8}, {}]:
        torch.manual_seed(0)
        searches = planet.plan(model, start.expand(20, -1), actions, planet.Args(horizon=16, iterations=1, **flags))
        pushes.append(searches[-1].mean.mean().item())
    assert pushes[0] + 0.05 < pushes[1] < pushes[2] - 0.05


# ---- Whole runs ----


def test_every_option_resumes_exactly_and_exports():
    flags = f"{EVERY_OPTION} --env folio_envs:Navigation-v0 --env-kwargs '{{\"max_episode_steps\": 9}}'"
    PLANET.train(f"{flags} --total-timesteps 25")
    result = PLANET.train(f"{flags} --export")
    PLANET.train(f"{flags} --run-dir whole")
    assert_same_run("run", "whole")
    assert result.keys() >= {"success_rate", "collisions"}


def test_a_score_with_dequantisation_noise_does_not_depend_on_how_many_episodes_run_at_once():
    together = PLANET.train("--bit-depth 2 --total-timesteps 20", observations="grey")
    assert PLANET.cli("--evaluate run/last.pt --eval-envs 1")["return_mean"] == together["return_mean"]


def test_an_ending_head_is_evaluated_with_its_own_foresight_or_none():
    PLANET.train("--total-timesteps 5 --foresight 0.5")
    assert PLANET.cli("--evaluate run/last.pt --foresight 0")["steps"] == 5
    with refused("--foresight 0.5"):
        PLANET.cli("--evaluate run/last.pt --foresight 0.9")


def test_collisions_are_counted_per_episode():
    assert PLANET.train("--total-timesteps 5")["collisions"] == 1
    assert "collisions" not in PLANET.train("--total-timesteps 5 --env folio_envs.awkward:Recall-v0 --overwrite")


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--elites 11 --candidates 10", "--elites"),
        ("--bit-depth 9", "--bit-depth"),
        ("--collision-head --env Pendulum-v1", 'info."collision"'),
    ],
)
def test_impossible_settings_are_refused(flags, phrase):
    with pytest.raises(common.UserError, match=phrase):
        PLANET.train(flags)


@pytest.mark.parametrize(
    "transition, remembers, draws", [("rssm", 1, 1), ("stochastic", 0, 1), ("deterministic", 1, 0)]
)
def test_the_ablated_transitions(transition, remembers, draws):
    agent, replay = build(f"--transition {transition} --overshooting-distance 3")
    rssm, state, action = agent.model.rssm, torch.randn(2, 11), torch.zeros(2, 2)
    other_h = state + torch.tensor([1.0] * 8 + [0.0] * 3)
    assert rssm.advance(state, action).equal(rssm.advance(other_h, action)) != remembers

    batch = replay.sample(3, 4)
    first, second = (planet.model_loss(agent.model, batch, agent.args)[0] for _ in range(2))
    assert first.equal(second) != draws
    if not draws:
        q, p = rssm.posterior(state[:, :8], torch.ones(2, 8)), rssm.prior(state[:, :8])
        close(planet.kl_divergence(q, p), 0.5 * (q.mean - p.mean).square().sum(-1))
