"""DreamerV3's maths, by value. The pieces that it repeats from dreamer.py are tested there."""

import copy
import math
from functools import partial

import pytest
import torch
from maths import close, gradient_size, make_constant, moved
from scripts import DREAMER_V3, assert_same_run, refused
from test_world_models import build_agent
from torch import distributions

import common
import dreamer_v3
from dreamer_v3 import Categorical, Dream, symexp, symlog, unimix

build = partial(build_agent, DREAMER_V3)


def predict(head, value):
    """Make a two-hot head put all its weight on the bins around `value`."""
    log_probs = torch.zeros(len(head.bins), requires_grad=True)
    head.loss(log_probs, torch.tensor(float(value))).backward()
    make_constant(head.net, *(-log_probs.grad).log().clamp(min=-1e3))


def dream_losses(agent, terminal=False):
    return agent.behaviour_losses(torch.randn(5, agent.model.state_size), torch.full((5,), terminal))[0]


# ---- Symlog and two-hot ----


def test_symlog():
    x = torch.tensor([-1e6, -1, 0, 1e-4, math.e - 1])
    close(symlog(x), torch.tensor([-math.log(1e6 + 1), -math.log(2), 0, 1e-4, 1]))
    close(symexp(symlog(x)), x)


@pytest.mark.parametrize("value", [0, 0.3, -0.3, 1e6, -1e6, 1e12, -1e12])
def test_two_hot_weights_decode_to_their_target(value):
    head = dreamer_v3.TwoHotHead(4, 1, dreamer_v3.Args(**dreamer_v3.PAPER))
    assert head.mean(head(torch.randn(4))) == 0  # exactly, although the outer bins are ±4.9e8

    log_probs, target = torch.zeros(255, requires_grad=True), torch.tensor(float(value), requires_grad=True)
    head.loss(log_probs, target).backward()
    weights = -log_probs.grad
    assert weights.sum().item() == pytest.approx(1) and weights.min() == 0 and weights.count_nonzero() <= 2
    assert head.mean(weights.log()).item() == pytest.approx(target.clamp(*head.bins[[0, -1]]).item(), rel=1e-4)
    assert target.grad is None


def test_an_even_number_of_bins_is_refused():
    with refused("--bins", "odd"):
        DREAMER_V3.train("--bins 40")


# ---- The latent ----


def test_samples_are_one_hot_and_pass_the_gradient_straight_through():
    probs = torch.tensor([[0.1, 0.6, 0.3], [0.8, 0.1, 0.1]], requires_grad=True)
    samples = Categorical(probs.expand(10_000, 2, 3)).sample()
    assert set(samples.unique().tolist()) == {0, 1} and (samples.unflatten(-1, (2, 3)).sum(-1) == 1).all()
    close(samples.mean(0), probs.flatten(), atol=0.02, rtol=0)
    (samples[0] * torch.arange(6)).sum().backward()
    close(probs.grad.flatten(), torch.arange(6.0))


def test_kl_entropy_and_log_density_match_torch():
    q, p = (unimix(torch.randn(4, 6), 3, 0.01) for _ in range(2))
    torch_q, torch_p = (distributions.OneHotCategorical(x.probs) for x in (q, p))
    close(dreamer_v3.kl_divergence(q.probs, p.probs), distributions.kl_divergence(torch_q, torch_p).sum(-1))
    close(q.entropy(), torch_q.entropy().sum(-1))
    value = p.sample()
    close(q.log_prob(value), torch_q.log_prob(value.view(4, 2, 3)).sum(-1))

    gaussian = dreamer_v3.Gaussian(torch.randn(4, 3), torch.rand(4, 3) + 0.1)
    close(gaussian.entropy(), distributions.Normal(*gaussian).entropy().sum(-1))


def test_unimix_bounds_the_kl():
    rssm, h = build()[0].model.rssm, torch.zeros(8)
    make_constant(rssm.prior_net, 1e4, -1e4, -1e4)
    make_constant(rssm.posterior_net, -1e4, 1e4, -1e4)
    close(rssm.prior(h).probs[0], torch.tensor([0.99, 0, 0]) + 0.01 / 3)
    close(dreamer_v3.kl_divergence(rssm.posterior(h, h).probs, rssm.prior(h).probs).item(), 0.99 * math.log(298))


@pytest.mark.parametrize("dynamics, representation", [(1, 0), (0, 1)])
def test_each_kl_term_moves_one_side_and_only_on_steps_above_the_floor(dynamics, representation):
    q = torch.tensor([[[0.9, 0.1]], [[0.2, 0.8]]], requires_grad=True)
    p = torch.tensor([[[0.1, 0.9]], [[0.3, 0.7]]], requires_grad=True)
    args = dreamer_v3.Args(dynamics_scale=dynamics, representation_scale=representation)
    loss = dreamer_v3.balanced_kl(q, p, args)
    close(loss, torch.tensor([0.8 * math.log(9), 1]))
    loss.sum().backward()
    assert p.grad.any((1, 2)).tolist() == [dynamics, 0] and q.grad.any((1, 2)).tolist() == [representation, 0]


def test_the_model_loss_by_hand():
    scales = "--vector-scale 2 --reward-scale 3 --continue-scale 5 --dynamics-scale 7 --representation-scale 4"
    agent, replay = build(f"{scales} --free-nats 0 --unimix 0 --bins 3 --bin-limit 2", ending="terminated")
    model, batch = agent.model, replay.sample(20, 4)
    make_constant(model.observations.codecs["observation"].decoder, 0.5, 0.5)
    make_constant(model.reward_head.net, *torch.tensor([0.1, 0.6, 0.3]).log())
    make_constant(model.continue_head, math.log(3))  # c = 0.75
    make_constant(model.rssm.prior_net, 0, 0, 0)
    make_constant(model.rssm.posterior_net, math.log(2), 0, 0)

    seen, paid = replay.columns["observation"][:30], replay.columns["reward"][:30][~replay.columns["first"][:30]]
    obs = symlog((batch["observation"] - seen.mean(0)) / seen.std(0, correction=0))
    outer = (batch["reward"] - paid.mean()) / paid.std(correction=0) / math.expm1(2)  # the outer bin's signed share
    reward_loss = -outer.abs() * torch.where(outer > 0, 0.3, 0.1).log() - (1 - outer.abs()) * math.log(0.6)
    expected = (
        2 * 0.5 * (obs - 0.5).square().sum(-1)
        + 3 * reward_loss * ~batch["first"]
        - 5 * torch.where(batch["terminal"], 0.25, 0.75).log()
        + (7 + 4) * 0.5 * (math.log(1.5) + math.log(0.75))
    )
    assert batch["terminal"].any()
    close(dreamer_v3.model_loss(model, batch, agent.args)[0], expected.mean())


# ---- Behaviour ----


def test_the_actors():
    actor, state = build()[0].actor, torch.zeros(11)
    make_constant(actor.net, 0.5, -50, 50, -50)
    close(actor.best(state), torch.tensor([math.tanh(0.5), -1]))
    close(actor(state).std, torch.tensor([1, 0.1]))
    assert actor.explore(torch.zeros(100, 11)).abs().max() == 1

    actor = build(actions="discrete")[0].actor
    make_constant(actor.net, -50, 50, -50)
    assert actor.best(state).tolist() == [0, 1, 0] and actor(state).probs.min().item() == pytest.approx(0.01 / 3)


def test_a_dream_keeps_raw_actions_steps_with_clipped_ones_and_pays_for_arriving():
    agent, _ = build("--gamma 0.5")
    torch.nn.init.normal_(agent.model.reward_head.net[-1].weight)
    dream = dreamer_v3.imagine(agent.model, agent.actor, torch.randn(20, 11), agent.args)
    assert dream.actions.abs().max() > 1
    for k in range(3):
        close(dream.states[k + 1, :, :8], agent.model.rssm.advance(dream.states[k], dream.actions[k].clamp(-1, 1)))
    close(dream.rewards, agent.model.reward(dream.states[1:]))
    close(dream.discounts, 0.5 * agent.model.continue_head(dream.states[1:]).sigmoid()[..., 0])


@pytest.mark.parametrize("scale, expected", [(1e-3, 1), (1, 90), (1e3, 90e3)])
def test_the_spread_follows_the_percentiles_and_never_magnifies(scale, expected):
    spread, returns = dreamer_v3.ReturnSpread(0.5), scale * torch.randperm(101).float()
    assert spread(returns).item() == pytest.approx(max(1, expected / 2))
    assert [spread(returns) for _ in range(30)][-1].item() == pytest.approx(expected)


def test_actor_and_critic_losses_by_hand(monkeypatch):
    """One step from a state worth 3 to one worth 10, paying 1 at a discount of 0.5: the return is 6."""
    agent, _ = build("--entropy-bonus 2 --spread-rate 0 --unimix 0", actions="discrete")
    states, one = torch.zeros(2, 1, 11), torch.ones(1, 1)
    monkeypatch.setattr(agent, "imagine", lambda *_: Dream(states, torch.eye(3)[None, :1], one, 0.5 * one))
    monkeypatch.setattr(agent.critic.live, "mean", lambda _: torch.tensor([[3.0], [10]]))
    monkeypatch.setattr(agent.model, "reward_units", lambda: (1, 4 * (1 - agent.args.gamma)))  # each value is 4 more
    agent.spread.percentiles.copy_(torch.tensor([1.0, 6]))
    make_constant(agent.actor.net, math.log(2), 0, 0)
    make_constant(agent.critic.live.net, *torch.linspace(0, 4, 41))
    predict(agent.critic.slow, -2)

    losses, _ = agent.behaviour_losses(None, torch.tensor([False]))
    advantage = (1 + 0.5 * 14 - 7) / 5
    assert losses["actor"].item() == pytest.approx(-(math.log(0.5) * advantage + 2 * 1.5 * math.log(2)))
    cross_entropy = partial(agent.critic.live.loss, agent.critic.live(states[0, 0]))
    close(losses["critic"], cross_entropy(torch.tensor(1 + 0.5 * 14 - 4)) + cross_entropy(torch.tensor(-2.0)))


def test_an_action_is_scored_in_the_state_that_chose_it(monkeypatch):
    agent, _ = build()
    torch.nn.init.normal_(agent.actor.net[-1].weight)
    dream = dreamer_v3.imagine(agent.model, agent.actor, torch.randn(5, 11), agent.args)
    monkeypatch.setattr(agent, "imagine", lambda *_: dream)
    monkeypatch.setattr(dreamer_v3, "actor_loss", lambda log_probs, *_: log_probs)
    for k, log_prob in enumerate(dream_losses(agent)["actor"]):
        close(log_prob, agent.actor(dream.states[k]).log_prob(dream.actions[k]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("actions", ["box", "discrete"])
def test_each_loss_reaches_its_own_network_only(actions):
    agent, replay = build(actions=actions)
    for _ in range(2):
        agent.update(replay.sample(3, 4))  # past the zero output layers, which would hide a leak
    losses = dream_losses(agent) | {"model": dreamer_v3.model_loss(agent.model, replay.sample(3, 4), agent.args)[0]}
    networks = {"model": agent.model, "actor": agent.actor, "critic": agent.critic.live}
    for name, loss in losses.items():
        assert [other for other, network in networks.items() if gradient_size(loss, network)] == [name]
    assert all(loss == 0 for loss in dream_losses(agent, terminal=True).values())


def test_the_pathwise_gradient_by_hand(monkeypatch):
    """One step to the state a, which pays 3 a and is worth 10 a, at a discount of 0.5. So dR/da = 8, and S is 4."""
    agent, _ = build("--pathwise --horizon 1 --entropy-bonus 0 --spread-rate 0 --gamma 0.5")
    monkeypatch.setattr(agent.model.rssm, "imagine_step", lambda _, action: action[:, :1].expand(-1, 11))
    monkeypatch.setattr(agent.model, "reward", lambda states: 3 * states[..., 0])
    monkeypatch.setattr(agent.model, "continues", lambda states: torch.ones(states.shape[:-1]))
    monkeypatch.setattr(agent.critic.live, "forward", lambda states: states[..., :1].expand(-1, -1, 41))
    monkeypatch.setattr(agent.critic.live, "mean", lambda outputs: 10 * outputs[..., 0])
    monkeypatch.setattr(dreamer_v3.Gaussian, "sample", lambda policy: policy.mean)
    agent.spread.percentiles.copy_(torch.tensor([1.0, 5]))
    make_constant(agent.actor.net, *[0] * 2 * agent.actions.size)

    (gradient,) = torch.autograd.grad(dream_losses(agent)["actor"], agent.actor.net[-1].bias)
    assert gradient[0].item() == pytest.approx(-8 / 4) and not gradient[1:].any()


def test_the_pathwise_loss_changes_the_actor_alone():
    def updated(flags):
        torch.manual_seed(0)
        agent, replay = build(flags)
        for head in (agent.model.reward_head, agent.critic.live):
            torch.nn.init.normal_(head.net[-1].weight, std=0.1)
        agent.update(replay.sample(3, 4))
        return agent

    assert moved(updated("--pathwise"), updated("").state_dict()) == {"actor"}


@pytest.mark.parametrize("env, pathwise", [("Pendulum-v1", False), ("Acrobot-v1", False), ("Hopper-v5", True)])
def test_a_body_with_many_joints_learns_by_the_pathwise_gradient(env, pathwise):
    pytest.importorskip("mujoco")
    args = dreamer_v3.Args(env=env)
    with common.make_env(args) as made:
        assert dreamer_v3.task_defaults(made, args).get("pathwise", False) == pathwise


def test_dreams_start_from_detached_posteriors_with_their_own_terminal_flags(monkeypatch):
    agent, replay = build("--dream-every 2", length=2, ending="terminated")
    batch, starts = replay.sample(3, 4), []
    behaviour_losses = agent.behaviour_losses
    monkeypatch.setattr(agent, "behaviour_losses", lambda *start: starts.extend(start) or behaviour_losses(*start))
    torch.manual_seed(1)
    states = dreamer_v3.model_loss(agent.model, batch, agent.args)[1]
    torch.manual_seed(1)
    agent.losses(batch)
    assert torch.equal(starts[0], states[[1, 3]].flatten(0, 1)) and not starts[0].requires_grad
    assert torch.equal(starts[1], batch["terminal"][[1, 3]].flatten()) and starts[1].any()


def test_an_update_moves_every_network_and_the_slow_critic_by_its_rate():
    agent, replay = build("--tau 0.25")
    before = copy.deepcopy(agent.state_dict())
    agent.update(replay.sample(3, 4))
    assert moved(agent, before) >= {"model", "actor", "critic"}
    assert agent.critic.live.net[-1].bias.any()
    close(agent.critic.slow.net[-1].bias, 0.25 * agent.critic.live.net[-1].bias)
    assert all(parameter.grad is None for parameter in agent.parameters())


def test_an_action_that_is_not_a_number_never_reaches_the_environment(spy):
    with refused("action is not finite", "step 16"):
        DREAMER_V3.train("--model-lr 1e30")
    assert len(spy.actions) == 16


# ---- Presets and DeepMind Control ----


@pytest.mark.parametrize("preset, state_size", [("paper", 512 + 1024), ("1M", 512 + 128), ("12M", 2048 + 512)])
def test_each_preset_updates(preset, state_size):
    args = DREAMER_V3.parse(["--preset", preset, "--env", "probe_envs:Probe-v0"])
    with common.make_env(args) as env:
        agent = dreamer_v3.Dreamer(env.observation_space, env.action_space, args)
    row = dreamer_v3.make_row(agent, common.blank_obs(agent.observation_space))
    metrics = agent.update({name: value.expand(2, 2, *value.shape) for name, value in row.items()})
    assert agent.model.state_size == state_size and all(value.isfinite() for value in metrics.values())


def test_deepmind_control_resumes_exactly():
    pytest.importorskip("dm_control")
    flags = "--env shimmy:dm_control/walker-walk-v0 --eval-envs 2"  # so that both runs evaluate at step 25
    for more in ("--total-timesteps 25", "", "--run-dir whole"):
        DREAMER_V3.train(f"{flags} {more}", max_episode_steps=20)
    assert_same_run("run", "whole")


@pytest.mark.parametrize("count", [900, 1500])
def test_rewarded_windows_hold_the_rare_reward_in_their_later_half(count):
    torch.manual_seed(0)
    replay = dreamer_v3.Replay(
        1000, {"row": torch.tensor(0), "reward": torch.tensor(0.0), "first": torch.tensor(False)}
    )
    for row in range(count):
        replay.add({"row": row, "reward": -1.0 * (row == 800), "first": False})

    batch = replay.sample(12, 8, rewarded=3)
    assert (batch["row"].diff(dim=0) == 1).all()
    assert batch["reward"][4:].sum(0).tolist() == [-1] * 3 + [0] * 9
