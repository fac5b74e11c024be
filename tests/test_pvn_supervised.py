"""PVN's geometry, distributions and losses, by value."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scripts import PVN

import pvn_supervised as pvn
from folio_envs.drone import camera
from folio_envs.drone.scene import Layout

CAMERA, ARGS = camera.Camera(), pvn.Args()


def build(**settings):
    return pvn.build(pvn.Args(**settings))


def test_the_projection_by_hand():
    centre = 16.5 * pvn.CELL  # of cell (16, 16)
    pose = torch.tensor([[centre - 2, centre - 0.5, 0], [centre + 0.5, centre - 2, math.pi / 2]])
    pixel, in_view, _ = pvn.project(pose, CAMERA)
    assert in_view[:, 0, 16, 16].all()
    torch.testing.assert_close(
        (pixel[:, 16, 16] + 1) * torch.tensor([24, 32]), torch.tensor([[24.971, 24.050]] * 2), atol=1e-3, rtol=0
    )

    far, near, too_near = torch.tensor([[centre - distance, centre, 0] for distance in (1e5, 0.601, 0.599)]).split(1)
    assert 24 * (pvn.project(far, CAMERA)[0][0, 16, 16, 0] + 1) == pytest.approx(7.428, abs=2e-3)
    assert [pvn.project(pose, CAMERA)[1][0, 0, 16, 16] for pose in (near, too_near)] == [1, 0]


def test_what_is_behind_stays_empty_and_the_blind_spot_counts_as_observed():
    memory = pvn.accumulate(None, torch.ones(1, 1, 24, 32), torch.tensor([[2.35, 2.35, 0]]), CAMERA, 0.2)
    assert not memory.map[..., :20, :].any() and memory.map[0, 0, 25, 16] == 1
    assert not memory.coverage[..., :14, :].any() and memory.coverage[0, 0, 14:, 16].all()


def test_the_renderer_and_the_projection_agree():
    random, cells = np.random.default_rng(0), np.argwhere(np.ones((100, 100)))
    for _ in range(10):
        spot, yaw, distance = random.uniform(2, 2.7, 2), random.uniform(-3, 3), random.uniform(1.2, 1.9)
        pose = (*(spot - distance * np.array([np.cos(yaw), np.sin(yaw)])), yaw + random.uniform(-0.3, 0.3))
        disc = cells[np.hypot(*((cells + 0.5) * 0.047 - spot).T) < 0.25]
        frame = CAMERA.view(Layout(np.zeros((0, 2)), [], disc), pose)

        blue = torch.tensor((frame == camera.LAKE).all(2)).float()[None, None]
        on_map = pvn.accumulate(None, blue, torch.tensor([pose]).float(), CAMERA, 1).map[0, 0, ..., None]
        centroid = (on_map * pvn.world_cells(blue)[0]).sum((0, 1)) / on_map.sum()
        assert math.dist(centroid, spot) < pvn.CELL / 2


def test_accumulation():
    pose, ones = torch.tensor([[1.0, 2.35, 0]]), torch.ones(1, 1, 24, 32)
    memory = pvn.accumulate(None, 0 * ones, pose, CAMERA, 0.2)
    for _ in range(3):
        memory = pvn.accumulate(memory, ones, pose, CAMERA, 0.2)
    assert memory.map[0, 0, 20, 16] == pytest.approx(1 - 0.8**3)

    turned = pvn.accumulate(memory, 9 * ones, pose + torch.tensor([0, 0, math.pi]), CAMERA, 0.2)
    assert turned.map[..., 8:, :].equal(memory.map[..., 8:, :])
    assert (turned.coverage >= memory.coverage).all() and turned.coverage.sum() > memory.coverage.sum()


def test_flying_step_by_step_predicts_what_training_does_whatever_else_is_in_the_batch():
    agent, data = build(frames=40, plan_every=1)
    tasks = sorted(data.held_out("dev", 4), key=lambda task: len(task.instruction.split()))  # the first is padded
    flights = [data.world.demonstrate(task, "sim") for task in tasks]
    _, outputs = pvn.perception_losses(agent.eval(), data, flights, "sim")
    batched = pvn.to_world(pvn.as_map(outputs["log_visits"]), outputs["frame"])

    fleet = pvn.Fleet(agent, data, tasks[:1], "sim", "images")
    for step in range(len(flights[0].poses)):
        fleet.look()
        torch.testing.assert_close(fleet.visits[0], batched[step], atol=1e-6, rtol=1e-2)
        fleet.step(fleet.labels())
    assert not fleet.flying
    torch.testing.assert_close(outputs["log_visits"].exp().sum(2), torch.ones(len(batched), 2))
    torch.testing.assert_close(pvn.unseen(batched), outputs["log_visits"][..., -1].exp())


PATH, FRAME = torch.tensor([[[1.0, 1.0], [2.0, 1.0], [3.0, 1.6]]]), pvn.arena_frame(torch.tensor([0.7]))


def test_targets_lie_on_the_path_as_far_as_it_is_observed():
    coverage = torch.ones(1, 1, 32, 32)
    visits = pvn.to_world(pvn.true_visits(PATH, coverage, FRAME, ARGS), FRAME)
    means = (visits[0, ..., None] * pvn.world_cells(PATH)).sum((1, 2))
    torch.testing.assert_close(means, torch.tensor([[2, 1.2], [3, 1.6]]), atol=0.01, rtol=0)

    for rows, expected in [(32, [0, 0]), (17, [1 / 3, 1]), (0, [1, 1])]:
        coverage[:, :, rows:] = 0
        assert pvn.unseen(pvn.true_visits(PATH, coverage, FRAME, ARGS))[0].tolist() == pytest.approx(expected, abs=0.01)
    assert pvn.true_visits(PATH, coverage, FRAME, replace(ARGS, unobserved=False)).sum() == pytest.approx(2)


def test_the_visitation_loss_is_the_cross_entropy_with_the_unobserved_outcome():
    target = torch.tensor([0.5, 0.25]).view(1, 2, 1, 1)
    guess = torch.tensor([[[0.8, 0.2], [0.5, 0.5]]]).log()
    assert pvn.visitation_loss(guess, target) == pytest.approx(-math.log(0.4) - math.log(0.5))
    perfect = torch.tensor([[[0.5, 0.5], [0.25, 0.75]]])
    assert pvn.visitation_loss(perfect.log(), target) == pytest.approx(-(perfect * perfect.log()).sum())


def test_the_2018_model_has_no_unobserved_outcome():
    agent, data = build(unobserved=False)
    losses, outputs = pvn.perception_losses(agent, data, data.demonstrations(2, "sim"), "sim")
    assert pvn.unseen(pvn.as_map(outputs["log_visits"])).max() < 1e-5 and losses["visitation"] < 20


def test_turning_the_arena_changes_neither_the_targets_nor_the_controllers_view():
    agent, data = build()
    task = data.held_out("dev", 1)[0]
    x, y, yaw = task.start
    turned = replace(task, start=(4.7 - y, x, yaw + math.pi / 2), path=[4.7, 0] + task.path[:, ::-1] * [-1, 1])
    results = [pvn.demonstrated_steps(agent, data, [data.world.demonstrate(one, "sim")]) for one in (task, turned)]
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
    assert results[0][0][:, -2:].diff(dim=0).max() < 1e-6  # P(∅) never rises


def test_cloning_sees_what_flying_on_the_true_distributions_does():
    agent, data = build()
    tasks = data.held_out("dev", 2)
    views, labels = pvn.demonstrated_steps(agent, data, [data.world.demonstrate(task, "sim") for task in tasks])
    fleet, steps = pvn.Fleet(agent, data, tasks[1:], "sim", "targets"), []
    while fleet.flying:
        steps.append(torch.cat([fleet.look(), fleet.labels()], 1))
        fleet.step(fleet.labels())
    torch.testing.assert_close(torch.cat(steps), torch.cat([views, labels], 1)[-len(steps) :], atol=1e-3, rtol=0)


def test_the_auxiliary_losses_count_the_observed_landmarks_alone():
    agent, data = build()
    for head in (*agent.heads.values(), agent.grounding.filter):
        torch.nn.init.zeros_(head.weight)
        torch.nn.init.ones_(head.bias)
    agent.heads["object"].bias.data[0] = 1 + math.log(7)  # so class 0 has half the probability

    layout = Layout(np.array([[1.0, 1], [1, 3], [4, 4]]), [0, 1, 2])
    batch = data.describe([replace(data.held_out("dev", 1)[0], layout=layout, mentioned={1, 2})])
    coverage = (torch.arange(32) < 16).float()[:, None].expand(1, 1, 1, 32, 32)
    losses, _ = pvn.planning_losses(agent, batch, pvn.Memory(torch.full((1, 1, 16, 32, 32), -1 / 8), coverage), 0)

    yes, no = math.log(1 + 1 / math.e), math.log(1 + math.e)  # the cost of a logit of 1; grounding's is 1 - 16 / 8
    expected = {"object": math.log(2 * 14) / 2, "grounding": (yes + no) / 2, "language": (2 * yes + 6 * no) / 8}
    assert {name: losses[name].item() for name in expected} == pytest.approx(expected) and losses["sparsity"] == 1 / 8


def test_the_learning_rate_warms_up_and_anneals_within_a_stage():
    steps = range(1000, 2000)
    rates = [pvn.learning_rate(step, steps, replace(ARGS, lr=1)) for step in (1000, 1049, 1600, 1800, 1999)]
    assert rates == pytest.approx([1 / 50, 1, 1, 1 / 2, 1 / 400])
    assert pvn.learning_rate(1000, steps, replace(ARGS, lr=1, anneal_lr=False)) == 1


def test_the_control_loss():
    def controller(_):
        return torch.tensor([[0.5, 1.0]]), None, torch.tensor([math.log(3)])

    assert pvn.control_loss(controller, None, torch.tensor([[1.0, -1, 0]])) == pytest.approx(4.25 + math.log(4))


@pytest.mark.slow
def test_the_controller_learns_to_follow_the_true_distributions():
    flags = "--stages control --control-updates 250 --layouts 100 --eval-episodes 40 --dev-episodes 2"
    assert PVN.cli(f"{flags} --device cpu")["success_rate"] > 0.6


def test_stage_1_learns_where_different_instructions_send_it_from_one_start():
    agent, data = build(frames=1, channels=4, units=12, levels=3, map_cells=16, yaw_noise=0)
    flights = [data.world.demonstrate(task, "sim") for task in data.held_out("dev", 8)]
    optimizer = torch.optim.Adam(agent.parameters(), 0.01)
    for _ in range(100):
        pvn.descend(optimizer, pvn.perception_losses(agent, data, flights, "sim")[0])
    scores = pvn.assess(agent, data, [flight.task for flight in flights], "visitation", "sim")
    assert scores["goal_accuracy"] == scores["unobserved_accuracy"] == 1
