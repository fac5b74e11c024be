"""What the world models share. The pieces that they repeat word for word are tested once, in test_dreamer.py."""

import numpy as np
import pytest
import torch
from maths import build_agent, close
from scripts import DREAMER, DREAMER_V3, PLANET, WORLD_MODELS, only

import dreamer
import dreamer_v3
import planet


@pytest.mark.parametrize("env_kwargs", [{}, {"actions": "discrete", "observations": "dict"}])
@pytest.mark.parametrize(
    "script, agent_class, flags, sample",
    [
        (DREAMER, dreamer.Dreamer, "", False),
        (DREAMER, dreamer.Dreamer, "", True),
        (DREAMER_V3, dreamer_v3.Dreamer, "", False),
        (DREAMER_V3, dreamer_v3.Dreamer, "", True),
        (PLANET, planet.PlaNet, "", False),
        (PLANET, planet.PlaNet, "--sample-states", True),
    ],
)
def test_acting_filters_as_training_does(monkeypatch, script, agent_class, flags, sample, env_kwargs):
    monkeypatch.setattr(script.module.Gaussian, "sample", lambda self: self.mean + 0.7 * self.std)
    monkeypatch.setattr(dreamer_v3.Categorical, "sample", lambda self: self.mean.square())
    agent, _ = build_agent(script, agent_class, flags, **env_kwargs)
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


@pytest.mark.parametrize("actions", ["box", "unbounded"])
@only(WORLD_MODELS)
def test_limited_and_fixed_actions_hold_everywhere(script, spy, actions):
    script.train("--action-low 0.5 2.3 --action-high 1.5 2.3 --export", actions=actions)
    executed = np.array(spy.actions)
    assert (executed[:, 1] == np.float32(2.3)).all()
    assert 0.5 <= executed[:, 0].min() < 0.7 and 1.3 < executed[:, 0].max() <= 1.5

    policy = torch.export.load("run/policy.pt2").module()
    assert policy(torch.zeros(2), torch.zeros(14))[0][1] == torch.tensor(2.3)
