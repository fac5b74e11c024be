"""The drone's simulator: motion, oracle, templates, pictures and scores."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from folio_envs.drone import camera, second_domain, templates
from folio_envs.drone.flight import Flight, earth_movers_distance
from folio_envs.drone.scene import Layout, Task, along

LINE = along(np.array([[1.0, 1.0], [3.0, 1.0]]))


def tasks(split, layouts=50, two_clauses=0):
    return templates.Generated(split, layouts, two_clauses)[:]


def straight_flight():
    return Flight(Task("", Layout(np.zeros((0, 2)), []), (1, 1, 0), LINE, set()))


@pytest.mark.filterwarnings("ignore:.*normalized")
def test_it_passes_gymnasiums_checker_and_its_expert_earns_the_reward():
    env = gym.make("folio_envs:Drone-v0", render_mode="rgb_array")
    check_env(env.unwrapped)
    (obs, info), terminated = env.reset(seed=1003), False
    assert obs["instruction"] == tasks("test", 1)[3].instruction
    while not terminated:
        obs, reward, terminated, truncated, info = env.step(info["expert_action"])
        assert not truncated and reward == terminated


def test_motion_is_clipped_and_a_stop_does_not_move():
    flight = straight_flight()
    flight.step((9, 9, 0))
    assert flight.poses[-1] == pytest.approx((1 + 0.35 * math.cos(0.25), 1 + 0.35 * math.sin(0.25), 0.5))
    flight.step((0.7, 0, 1))
    assert flight.done and len(flight.poses) == 2


def test_time_runs_out_at_the_fence():
    flight = straight_flight()
    while not flight.done:
        flight.step((0.7, 0, 0))
    assert (len(flight.actions), flight.stopped, flight.poses[-1]) == (40, False, (4.7, 1, 0))


@pytest.mark.parametrize("two_clauses", [0, 1])
def test_the_oracle_succeeds_and_stopping_at_once_never_does(two_clauses):
    drawn = tasks("dev", two_clauses=two_clauses)
    assert np.mean([Flight(task).follow_oracle().scores()["is_success"] for task in drawn]) >= 0.99
    assert not any(Flight(task).scores()["is_success"] for task in drawn)
    assert all((", then " in task.instruction) == two_clauses for task in drawn)


def test_left_and_right_are_mirror_images_as_seen_from_the_start():
    left, right = (templates.route("beside", side, 0j, 2 + 0j, 0j)[-1] for side in (1, -1))
    assert (left, right) == (pytest.approx(2 + 0.6j), pytest.approx(2 - 0.6j))
    clockwise = templates.route("circle", 1, 0j, 2 + 0j, 0j)
    assert clockwise[0].imag > 0 and clockwise[-1] == pytest.approx(2 - 0.6j)
    assert templates.SIDES[1] == {"side": "left", "way": "clockwise"}


def test_splits_share_no_layout_and_training_lacks_the_held_out_pairs():
    owners = {(task.layout.positions.tobytes(), split) for split in templates.SPLITS for task in tasks(split, 20)}
    assert len({layout for layout, _ in owners}) == len(owners) == 80
    for split in ("train", "compositional"):
        pairs = {(task.kind, *task.mentioned) for task in tasks(split, 20)}
        assert {pair in templates.HELD_OUT for pair in pairs} == {split == "compositional"}
    assert Counter(task.kind for task in tasks("train")).keys() == templates.CLAUSES.keys()


def test_a_landmark_on_the_left_is_drawn_on_the_left_and_the_sky_above_the_horizon():
    frame = camera.Camera().view(Layout(np.array([[3.0, 2.5]]), [0]), (1, 2, 0))
    rows, columns = (frame == camera.COLOURS[0]).all(2).nonzero()
    assert columns.mean() == pytest.approx(23.2, abs=1) and rows.max() == 24
    assert (frame[:7] == camera.SKY).all() and not (frame[7] == camera.SKY).all(1).any()


def test_all_of_lanis_classes_look_different():
    layouts, lens = [Layout(np.array([[2.0, 2.0]]), [k]) for k in range(63)], camera.Camera()
    assert len({lens.view(layout, (1, 2, 0)).tobytes() for layout in layouts}) == 63


def test_the_second_domain_differs_between_episodes_by_its_variety():
    world = gym.make("folio_envs:Drone-v0").unwrapped
    first = world.tasks["test"][0]
    second = replace(first, path=first.path + 0.1)  # another episode in the same layout

    def distance(*shots):
        one, other = (world.view(task, first.start, style).astype(int) for task, style in shots)
        return abs(one - other).mean()

    assert distance((first, "sim"), (second, "sim")) == 0
    assert distance((first, "real"), (first, "sim")) > 20
    assert distance((first, "real"), (second, "real")) > 10
    world.variety = 0
    assert distance((first, "real"), (second, "real")) == 0


@pytest.mark.parametrize("part", ["light", "ground", "walls", "yaw_error", "gamma", "camera"])
def test_each_part_of_a_look_shows_and_follows_from_its_seed(part):
    layout = Layout(np.array([[2.5, 2.2]]), [0])
    look, same, other = (second_domain.Look(seed, 64, 1.0) for seed in (0, 0, 1))
    assert (look.view(layout, (1, 2, 0)) == same.view(layout, (1, 2, 0))).all()
    setattr(same, part, getattr(other, part))
    assert (look.view(layout, (1, 2, 0)) != same.view(layout, (1, 2, 0))).any()


def test_the_earth_movers_distance():
    bent = np.array([[0, 0], [1, 2], [3, 0.5]])
    assert earth_movers_distance(bent, bent) == 0
    assert earth_movers_distance(bent, bent + [0.3, 0.4]) == pytest.approx(0.5)
    assert earth_movers_distance(LINE[:1], LINE) == pytest.approx(1)

    mine, theirs = along(bent, 6), along(LINE, 6)
    brute = min(np.hypot(*(mine - theirs[list(order)]).T).mean() for order in itertools.permutations(range(6)))
    assert earth_movers_distance(bent, LINE, 6) == pytest.approx(brute) == earth_movers_distance(LINE, bent, 6)
