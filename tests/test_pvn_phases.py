"""What each of PVN's later phases computes, and what it may change."""

import math
from statistics import mean

import pytest
import torch
from scripts import PVN_BIDOMAIN, PVN_DAGGER, PVN_SUREAL, changed, checkpoint, metrics

import common
import pvn_bidomain
import pvn_dagger
import pvn_supervised as pvn
import pvn_sureal

pytestmark = pytest.mark.usefixtures("pvn_start")
SHARED = {"text", "grounding", "lingunet", "heads"}


def build(script, flags=""):
    args = script.args(flags)
    return *pvn.build(args), args


# ---- DAggerFM ----


def test_dagger_trains_the_controller_alone_in_a_memory_that_does_not_grow():
    PVN_DAGGER.train("--expert-decay 0.5 --log-every 1")
    assert changed() == {"controller"} and len(checkpoint()["parts"]["memory"]["flights"]) == 2 + 1
    assert [value for _, tag, value in metrics() if tag == "charts/oracle_share"][:3] == [1, 0.5, 0.25]


@pytest.mark.parametrize("oracle_share", [0, 1])
def test_the_oracle_labels_every_step_and_flies_its_share(oracle_share):
    agent, data, args = build(PVN_DAGGER, "--inputs true --stop-threshold 0")  # this controller stops at once
    data.training = torch.tensor([5])
    view, label = pvn.demonstrated_steps(agent, data, data.demonstrations(1, "sim"))
    steps = len(label) if oracle_share else 1
    for flight in pvn_dagger.collect(agent, data, 2, oracle_share, args):
        torch.testing.assert_close(flight, {"view": view[:steps], "label": label[:steps]}, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_dagger_teaches_a_controller_that_was_hardly_cloned():
    flags = "--inputs true --layouts 50 --memory-size 50 --rollouts 25 --minibatch 16 --total-timesteps 2000"
    saved = checkpoint("start.pt")
    saved["networks"]["image"]["trained"].fill_(False)  # so that it is scored on the true distributions
    saved["args"]["blur"] = 3
    torch.save(saved, "start.pt")
    result = PVN_DAGGER.train(f"{flags} --blur 3 --eval-episodes 30 --eval-every 0")
    assert result["success_rate"] > result["success_rate_before"] + 0.3


# ---- Two domains ----


def test_a_critic_step_raises_the_gap_and_keeps_its_weights_small():
    critic, real, sim = pvn_bidomain.Critic(2), torch.ones(3, 2, 24, 32), -torch.ones(3, 2, 24, 32)
    optimizer = torch.optim.Adam(critic.parameters(), 0.005)
    gaps = [pvn_bidomain.critic_step(critic, optimizer, real, sim) for _ in range(10)]
    assert gaps[-1] > 10 * abs(gaps[0]) and all(weight.abs().max() <= 0.01 for weight in critic.parameters())
    assert critic(sim, real) == -critic(real, sim) < 0


def test_the_gap_reaches_both_image_networks_and_nothing_shared():
    agent, data, args = build(PVN_BIDOMAIN)
    agent.real_image.trained.fill_(True)
    pvn_bidomain.two_domain_losses(agent, pvn_bidomain.Critic(2), data, [], args)["gap"].backward()
    reached = {name.split(".")[0] for name, weight in agent.named_parameters() if weight.grad is not None}
    assert reached == {"image", "real_image"}


def test_the_model_lowers_the_gap_that_the_critic_raises():
    agent, data, args = build(PVN_BIDOMAIN)
    agent.real_image.trained.fill_(True)
    agent.real_image.register_forward_hook(lambda _, inputs, features: features + 100)
    losses = pvn_bidomain.two_domain_losses(agent, lambda real, sim: real.mean() - sim.mean(), data, [], args)
    assert losses["gap"].item() == pytest.approx(100, abs=10)


def test_the_terms_of_a_round_and_their_layouts(monkeypatch):
    agent, data, args = build(PVN_BIDOMAIN, "--critic-steps 0")
    common_layout = data.tasks([0])[0].layout

    def losses(agent, data, flights, style):
        assert len(flights) > 1 or flights[0].task.layout is common_layout
        return dict(zip(("visitation", "language", "object"), torch.tensor([40.0, 20, 3]), strict=True)), {}

    monkeypatch.setattr(pvn, "perception_losses", losses)
    for _ in range(5):
        terms = pvn_bidomain.two_domain_losses(agent, None, data, data.demonstrations(3, "sim"), args)
        assert terms == {"real": 2, "sim": 21, "sim_only": 63}


def test_the_observer_measures_and_changes_nothing_and_both_domains_are_scored():
    result = PVN_BIDOMAIN.train("--total-timesteps 3 --log-every 1 --observer")
    PVN_BIDOMAIN.train("--total-timesteps 3 --run-dir plain")
    assert changed() == SHARED | {"image", "real_image"} and changed(start="plain/last.pt") == {"observer"}
    assert "charts/observed_gap" in {tag for _, tag, _ in metrics()} and "sim_success_rate" in result

    assert PVN_BIDOMAIN.cli("""--evaluate run/last.pt --env-kwargs '{"style": "real"}'""")["loss"] == result["loss"]
    assert PVN_BIDOMAIN.cli("""--evaluate run/last.pt --env-kwargs '{"style": "sim"}'""")["loss"] != result["loss"]


def test_the_real_domain_shows_no_more_episodes_than_it_is_allowed(monkeypatch):
    seen, batch = set(), pvn.Data.batch

    def watched(data, flights, style):
        if style == "real" and torch.is_grad_enabled():  # training, not evaluation
            seen.update(flight.task.instruction for flight in flights)
        return batch(data, flights, style)

    monkeypatch.setattr(pvn.Data, "batch", watched)
    PVN_BIDOMAIN.train("--total-timesteps 12 --real-episodes 2")
    assert len(seen) == 2
    PVN_BIDOMAIN.train("--total-timesteps 12 --run-dir all")
    assert len(seen) > 2


# ---- PPO and SuReAL ----


def at(x, y):
    return pvn.CELL * torch.tensor([[x + 0.5, y + 0.5]])


def pay(reward, position, goal_mass=1.0, action=(0.0, 0.0), last=0, strayed=0):
    """With all of the path, and what is observed of the goal, on cell (10, 10)."""
    visits = torch.zeros(1, 2, 32, 32)
    visits[0, :, 10, 10] = torch.tensor([1, goal_mass])
    return reward(torch.tensor([0]), visits, torch.tensor([action]), position, last, strayed).item()


@pytest.mark.parametrize(
    "cell, settings, expected",
    [
        ((10, 10), {"last": 1}, 0),
        ((13, 14), {"last": 1}, -2.5),
        ((10, 10), {"last": 1, "goal_mass": 0.5}, -1.5),
        ((13, 14), {"strayed": 1}, -1),
        ((13, 14), {"action": (2.0, -2.5)}, -0.8),
        ((13, 14), {"action": (-9.0, 0.0)}, -2),
    ],
)
def test_the_rewards_terms(cell, settings, expected):
    assert pay(pvn_sureal.Reward(at(*cell)), at(*cell), **settings) == pytest.approx(expected - 0.04, abs=1e-4)


def test_the_shaping_sums_to_the_change_in_potential_and_exploring_never_costs():
    reward = pvn_sureal.Reward(at(16, 10))
    paid = [pay(reward, at(x, 10), goal_mass=mass) + 0.04 for x, mass in [(16, 0.2), (14, 0.9), (12, 0.1), (12, 0.5)]]
    assert sum(paid) == pytest.approx(0.3 * (6 - 4) + 0.7, rel=0.005)  # cells 12 to 16 lie 4 from the path on average
    assert paid[2:] == pytest.approx([0.3, 0], abs=0.005)


def test_returns_stay_within_each_flight_and_the_first_ratio_is_1():
    agent, data, args = build(PVN_SUREAL, "--rollouts 4 --gamma 0.5 --entropy-bonus 0")

    def value(view):
        return torch.zeros(len(view))

    batch, rollouts, _ = pvn_sureal.collect(agent, value, data, args)
    for row in range(4):
        rewards = batch["reward"][batch["rows"] == row]
        expected = (rewards * 0.5 ** torch.arange(len(rewards))).sum()
        assert batch["return"][batch["rows"] == row][0] == pytest.approx(float(expected), rel=1e-5)
        assert len(rollouts[row][1]) - len(rewards) in (0, 1)

    surplus = batch["return"] - value(batch["view"])
    torch.testing.assert_close(batch["advantage"], (surplus - surplus.mean()) / surplus.std(correction=0))

    batch["advantage"] = torch.ones_like(batch["advantage"])
    assert pvn_sureal.ppo_losses(agent, value, batch, args)["policy"].item() == pytest.approx(-1)
    batch |= {"log_prob": batch["log_prob"] - math.log(2), "value": value(batch["view"]) - 1, "return": torch.tensor(1)}
    losses = pvn_sureal.ppo_losses(agent, value, batch, args)
    assert [losses["policy"].item(), losses["value"].item()] == pytest.approx([-1.1, 0.5 * 1.9**2])


@pytest.mark.parametrize("rounds, expected", [(0, {"controller"}), (1, SHARED | {"controller", "image"})])
def test_ppo_alone_leaves_stage_1_and_sureal_trains_it(rounds, expected):
    PVN_SUREAL.train(f"--rounds {rounds} --common-only --memory-size 3")
    rollouts = checkpoint()["parts"]["supervisor"]["rollouts"]
    assert changed() == expected and [index // 4 for index, _ in rollouts] == [0] * 3


def test_supervision_draws_the_policys_own_poses():
    supervisor = pvn_sureal.Supervisor(*build(PVN_SUREAL, "--own-share 1"))
    supervisor.take([(7, [(1, 1, 0), (2, 2, 0)])])
    (flight,) = supervisor.sim_flights(1)
    assert flight.task is supervisor.data.tasks([7])[0] and flight.poses == [(1, 1, 0), (2, 2, 0)]


def test_the_variety_is_inherited_only_with_a_learned_second_domain():
    PVN_BIDOMAIN.train("--variety 0.5 --run-dir both")
    PVN_DAGGER.train("--variety 0.5 --run-dir one")
    inherited = [common.resolve(pvn_sureal.Args(init=f"{run}/last.pt")).variety for run in ("both", "one")]
    assert inherited == [0.5, 1]


def test_sureal_goes_on_in_both_domains():
    first = PVN_BIDOMAIN.train("--total-timesteps 2 --run-dir two")
    result = PVN_SUREAL.train("--init two/last.pt --total-timesteps 1 --critic-steps 1")
    assert result["emd_before"] == first["emd"] and {"real_image", "critic"} < changed(start="two/last.pt")


@pytest.mark.slow
def test_ppo_raises_the_intrinsic_return_from_nothing():
    agent, data, args = build(PVN_SUREAL, "--init '' --rollouts 40 --map-cells 16")  # on the true distributions
    value = torch.nn.Sequential(pvn.Trunk(), torch.nn.Linear(32, 1), torch.nn.Flatten(0))
    optimizer, returns = torch.optim.Adam([*agent.controller.parameters(), *value.parameters()], 1e-3), []
    for _ in range(25):
        batch, _, charts = pvn_sureal.collect(agent, value, data, args)
        returns.append(charts["charts/intrinsic_return"])
        for _ in range(4):
            pvn.descend(optimizer, pvn_sureal.ppo_losses(agent, value, batch, args))
    assert mean(returns[-3:]) > mean(returns[:3]) + 1, returns


def test_the_second_domains_image_network_learns_its_landmarks():
    agent, data, args = build(PVN_BIDOMAIN, "--init '' --channels 8 --sim-only 0 --critic-steps 0")
    agent.real_image.trained.fill_(True)
    optimizer, flights = (
        torch.optim.Adam(agent.real_image.parameters(), 0.01),
        data.demonstrations(8, "real", data.common),
    )

    def naming_loss():
        with common.own_random_state(0):
            return pvn.perception_losses(agent, data, flights, "real")[0]["object"].item()

    before = naming_loss()
    for _ in range(60):
        pvn.descend(optimizer, pvn_bidomain.two_domain_losses(agent, None, data, [], args))
    assert naming_loss() < 0.6 * before
