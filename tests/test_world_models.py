"""What the world models share. The pieces that they repeat word for word are tested once, in test_dreamer.py."""

import copy

import numpy as np
import pytest
import torch
from maths import build_agent, close
from scripts import DREAMER, PLANET, WORLD_MODELS, only

import dreamer
import dreamer_v3
import planet

AGENTS = {"dreamer": dreamer.Dreamer, "dreamer_v3": dreamer_v3.Dreamer, "planet": planet.PlaNet}
both_kinds_of_space = pytest.mark.parametrize("env_kwargs", [{}, {"actions": "discrete", "observations": "dict"}])


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
@pytest.mark.parametrize("rows", [30, 107])
@only(WORLD_MODELS)
def test_a_row_is_the_arrival_at_its_observation(script, ending, rows):
    _, replay = build_agent(script, AGENTS[script.name], rows=rows, ending=ending)
    batch = replay.sample(300, 6)
    count, first = batch["observation"][..., 0], batch["first"]

    assert first[0].all() and torch.equal(first[1:], count[1:] == 0)
    assert torch.equal(count[1:], (count[:-1] + 1) % 8)  # the last observation is kept; no window jumps
    assert torch.equal(batch["terminal"], (count == 7) & (ending == "terminated"))
    close(batch["reward"][count > 0], 1 + 2 * batch["action"][count > 0][:, 0])  # [-1, 1] is [-1, 3] outside
    assert not batch["action"][count == 0].any() and not batch["reward"][count == 0].any()


@both_kinds_of_space
@pytest.mark.parametrize("sample", [False, True])
@only(WORLD_MODELS)
def test_acting_filters_as_training_does(monkeypatch, script, sample, env_kwargs):
    monkeypatch.setattr(script.module.Gaussian, "sample", lambda self: self.mean + 0.7 * self.std)
    monkeypatch.setattr(dreamer_v3.Categorical, "sample", lambda self: self.mean.square())
    agent, _ = build_agent(script, AGENTS[script.name], "--sample-states" * (sample and script is PLANET), **env_kwargs)
    player, rows, acted = script.module.Player(agent, script.module.make_env(agent.args)), [], []
    for seed in range(2):
        player.reset(seed)
        for _ in range(5):
            rows.append(player.row)
            player.step(player.decide(explore=sample))
            acted.append(player.state[: agent.model.state_size])

    batch = {name: torch.stack([row[name] for row in rows])[:, None] for name in rows[0]}
    states = agent.model.rssm.observe(batch["action"], agent.model.observations.encode(batch), batch["first"], sample)
    close(torch.stack(acted), states[:, 0], atol=1e-5, rtol=0)


@only(WORLD_MODELS)
def test_an_update_reaches_each_row_by_that_rows_action(monkeypatch, script):
    agent, replay = build_agent(script, AGENTS[script.name])
    rssm, batch, filtered = agent.model.rssm, replay.sample(20, 2), []
    before, observe = copy.deepcopy(rssm), rssm.observe
    monkeypatch.setattr(rssm, "observe", lambda *inputs: filtered.append(observe(*inputs)) or filtered[-1])
    agent.update(batch)

    same_episode = ~batch["first"][1]
    left, reached = filtered[0][:, same_episode]
    close(reached[:, : agent.args.deter_size], before.advance(left, batch["action"][1, same_episode]))


@pytest.mark.parametrize("actions", ["box", "unbounded"])
@only(WORLD_MODELS)
def test_limited_and_fixed_actions_hold_everywhere(script, spy, actions):
    script.train("--action-low 0.5 2.3 --action-high 1.5 2.3 --export", actions=actions)
    executed = np.array(spy.actions)
    assert (executed[:, 1] == np.float32(2.3)).all()
    assert 0.5 <= executed[:, 0].min() < 0.7 and 1.3 < executed[:, 0].max() <= 1.5

    policy = torch.export.load("run/policy.pt2").module()
    assert policy(torch.zeros(2), torch.zeros(14))[0][1] == torch.tensor(2.3)


@both_kinds_of_space
@only(WORLD_MODELS)
def test_what_is_compiled_is_one_graph_and_stays_so(monkeypatch, script, env_kwargs):
    graphs, really_compile, outcomes = [], torch.compile, []

    def trace(function, disable, **_):
        torch.compiler.reset()
        return really_compile(function, fullgraph=True, disable=disable, backend=lambda g, _: graphs.append(g) or g)

    monkeypatch.setattr(torch, "compile", trace)
    for flag in ("", "--compile"):
        torch.manual_seed(0)
        agent, replay = build_agent(script, AGENTS[script.name], f"--horizon 1 {flag}", **env_kwargs)
        agent.update(replay.sample(3, 2))
        agent.model.track({name: column[0] for name, column in replay.columns.items()})
        outcomes.append(agent.update(replay.sample(3, 2)))
    close(*outcomes)
    assert len(graphs) == (2 if script is DREAMER else 1)  # Dreamer's model takes its step before the dream


@both_kinds_of_space
@only(WORLD_MODELS)
def test_bf16_rounds_the_losses_but_keeps_them_and_the_weights_in_float32(script, env_kwargs):
    losses = []
    for precision in ("float32", "bf16"):
        torch.manual_seed(0)
        agent, replay = build_agent(script, AGENTS[script.name], f"--precision {precision}", **env_kwargs)
        metrics = agent.update(replay.sample(8, 4))
        losses.append(metrics["losses/model"].item())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)
    assert {tensor.dtype for tensor in [*agent.parameters(), *metrics.values()]} == {torch.float32}


@pytest.mark.parametrize("zeros", [99, 899])
@only(WORLD_MODELS)
def test_a_sparse_reward_keeps_its_size_however_rare_it_is(script, zeros):
    sparse, plain = (script.module.RewardMoments(flag) for flag in (True, False))
    for reward in torch.tensor([0.0] * zeros + [5.0]):
        sparse.track(reward), plain.track(reward)
    close(sparse.standardise(torch.tensor([0.0, 5.0])), torch.tensor([0.0, 50**0.5]), atol=0.05, rtol=0)
    assert plain.standardise(torch.tensor(5.0)) == pytest.approx(zeros**0.5, rel=1e-3)
