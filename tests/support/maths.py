"""Helpers for the tests of the algorithms' maths."""

import math

import torch

close = torch.testing.assert_close


def assert_matches(ours, file, key):
    """One array of a file of reference numbers."""
    theirs = file[key]
    assert ours.shape == theirs.shape, key
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max() + 1e-5, key


def serve(monkeypatch, name, draws):
    """torch.NAME gives these, in turn. Returns those that are left."""
    left = list(draws)
    monkeypatch.setattr(torch, name, lambda *_, **__: left.pop(0))
    return left


def build_agent(script, agent_class, flags="", rows=30, **env_kwargs):
    """A tiny agent, and a replay of its random play."""
    module, args = script.module, script.args(flags, **env_kwargs)
    env = module.make_env(args)
    agent = agent_class(env, args)
    player, replay = module.Player(agent, env), module.make_replay(agent, args)
    for seed in range(rows):
        player.reset(seed) if env.ended else player.step(agent.actions.random())
        replay.add(player.row)
        agent.model.track(player.row)
    return agent, replay


def make_constant(net, *outputs):
    with torch.no_grad():
        net[-1].weight.zero_()
        net[-1].bias.copy_(torch.tensor(outputs))


def gradient_size(loss, module):
    gradients = torch.autograd.grad(loss, list(module.parameters()), allow_unused=True, retain_graph=True)
    return sum(float(gradient.abs().sum()) for gradient in gradients if gradient is not None)


def moved(agent, before):
    """The networks whose weights differ from those in the state dict `before`."""
    return {key.split(".")[0] for key, value in agent.state_dict().items() if not value.equal(before[key])}


BY_HAND = "--vector-scale 2 --reward-scale 3 --continue-scale 5 --kl-scale 7 --free-nats 0"
BY_HAND_KL = 3 * (math.log(1 / 2) + (4 + 1) / 2 - 0.5)  # from N(1, 2²) to N(0, 1), in three dimensions


def model_loss_by_hand(model, replay, batch):
    """Make the model's outputs constant, and work out its loss under the flags BY_HAND."""
    make_constant(model.observations.codecs["observation"].decoder, 0.5, 0.5)
    make_constant(model.reward_head, 0.25)
    make_constant(model.continue_head, math.log(3))  # c = 0.75
    make_constant(model.rssm.prior_net, 0, 0, 0, *[math.log(math.expm1(0.9))] * 3)
    make_constant(model.rssm.posterior_net, 1, 1, 1, *[math.log(math.expm1(1.9))] * 3)

    rows = {name: column[: replay.count] for name, column in replay.columns.items()}
    seen, paid = rows["observation"], rows["reward"][~rows["first"]]
    obs = (batch["observation"] - seen.mean(0)) / seen.std(0, correction=0)
    reward = (batch["reward"] - paid.mean()) / paid.std(correction=0)
    assert batch["terminal"].any()
    return (
        2 * 0.5 * (obs - 0.5).square().sum(-1)
        + 3 * 0.5 * (reward - 0.25).square() * ~batch["first"]
        - 5 * torch.where(batch["terminal"], 0.25, 0.75).log()
        + 7 * BY_HAND_KL
    ).mean()
