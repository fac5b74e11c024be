"""The flocking environment."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.spatial.distance import pdist
from scripts import DAGGER, refused, shared_file
from swarms import flock, placed, shift_matrix


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("kwargs", [{}, {"variant": "leader"}, {"variant": "two_flocks"}, {"link_failure": 0.5}])
def test_it_passes_gymnasiums_checker(kwargs):
    check_env(gym.make("folio_envs:Flocking-v0", n_agents=20, **kwargs).unwrapped)


def test_it_matches_the_original_environment():
    golden = np.load(shared_file("flocking_golden.npz"))
    env, obs, info = placed(golden["positions"][0], golden["velocities"][0])
    for t in range(6):
        found = {"positions": env.positions, "velocities": env.velocities, "features": obs.nodes}
        found |= {"shift": shift_matrix(obs), "adjacency": shift_matrix(obs) > 0}
        for name, value in (found | {name: info[name] for name in ("expert_action", "local_action")}).items():
            np.testing.assert_allclose(value, golden[name][t], rtol=1e-9, atol=1e-9, err_msg=name)
        if t < 5:
            obs, reward, _, _, info = env.step(golden["action"][t])
            assert reward == pytest.approx(golden["reward"][t], rel=1e-9)


def test_a_pair_and_a_loner_by_hand():
    """With R = 2, r = 1.5 is a link, although r² > R."""
    env, obs, info = placed([[1.5, 0], [0, 0], [0, 2]], [[1, 2], [0, 0], [-1, 1]], comm_radius=2)
    beta, chi = 1.5 / 1.5**4, 1.5 / 1.5**2
    np.testing.assert_allclose(obs.nodes, np.outer([1, -1, 0], [1, beta, chi, 2, 0, 0]))
    assert shift_matrix(obs).tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 0]]
    np.testing.assert_allclose(info["local_action"][0], [(-1 + 2 * beta - 2 * chi) / 10, -0.2])
    np.testing.assert_allclose(info["expert_action"][0], [(-3 + 2 * beta - 2 * chi) / 10, -0.3])
    assert (info["min_distance"], info["velocity_difference"]) == pytest.approx((1.5, (2**0.5 + 2) / 3))

    _, reward, terminated, _, _ = env.step([[5, 0], [0, 0], [0, 0]])  # beyond the bounds, and not clipped
    np.testing.assert_allclose([env.positions[0], env.velocities[0]], [[1.5 + 0.01 + 0.0025, 0.02], [1.5, 2]])
    assert reward == pytest.approx(-np.var([1.5, 0, -1]) - np.var([2, 0, 1])) and not terminated


def test_the_experts_gain_stops_at_one_over_dt():
    velocities = np.outer(np.resize([0.01, -0.01], 300), [1, 0])
    _, _, info = placed(np.outer(2 * np.arange(300), [1, 0]), velocities)
    np.testing.assert_allclose(info["expert_action"], -100 * velocities / 10, atol=1e-12)


def test_the_acceleration_limit_scales_actions_and_bounds_the_expert():
    state = {"positions": [[0, 0], [5, 0], [10, 0]], "velocities": [[30, 100], [0, 0], [-30, -100]]}
    env = flock(n_agents=3, max_acceleration=100)
    expert = env.reset(options=state)[1]["expert_action"]
    np.testing.assert_allclose(expert[0], [-3 * 30 / 100, -1])
    env.step(expert)
    np.testing.assert_allclose(env.unwrapped.velocities[0], [30 - 0.9, 100 - 1])


def test_a_graph_with_no_links_is_ordinary():
    env = flock(n_agents=10, link_failure=1.0)
    obs, info = env.reset(seed=0)
    assert obs in env.observation_space and not obs.nodes.any() and not info["local_action"].any()


def test_relabelling_or_moving_the_whole_flock_changes_nothing():
    env = flock(n_agents=30)
    obs, info = env.reset(seed=0)
    order = np.random.default_rng(0).permutation(30)
    other, moved, moved_info = placed(env.positions[order] + [5, -7], env.velocities[order] + [2, 1])

    np.testing.assert_allclose(moved.nodes, obs.nodes[order], atol=1e-8)
    np.testing.assert_allclose(shift_matrix(moved), shift_matrix(obs)[order][:, order])
    for name in ("expert_action", "local_action"):
        np.testing.assert_allclose(moved_info[name], info[name][order], atol=1e-8)
    assert other.step(moved_info["expert_action"])[1] == pytest.approx(env.step(info["expert_action"])[1])


def test_without_control_the_cost_stays_at_its_expected_start():
    env, costs = gym.make("folio_envs:Flocking-v0", n_agents=20), []
    for seed in range(200):
        obs, _ = env.reset(seed=seed)
        costs.append(env.unwrapped.velocities.var(0).sum())
        np.testing.assert_allclose(obs.nodes.sum(0), 0, atol=1e-8)
    assert np.mean(costs) == pytest.approx(2 / 3 * 9 * 19 / 20, rel=0.04)

    outcomes = [env.step(np.zeros((20, 2))) for _ in range(200)]
    assert sum(outcome[1] for outcome in outcomes) == pytest.approx(-200 * costs[-1])
    assert [outcome[3] for outcome in outcomes] == [False] * 199 + [True]


@pytest.mark.parametrize("n, radius", [(10, 10**0.25), (100, 10**0.5), (1000, 10)])
def test_starts_keep_the_rules(n, radius):
    env = flock(n_agents=n)
    obs, info = env.reset(seed=3)
    assert info["min_distance"] == pytest.approx(pdist(env.positions).min()) and info["min_distance"] >= 0.1
    assert (shift_matrix(obs) > 0).sum(1).min() >= 2
    assert 0.7 * radius < np.linalg.norm(env.positions, axis=1).max() <= radius
    assert np.array_equal(obs.nodes, env.reset(seed=3)[0].nodes)


def test_a_start_that_is_only_unlikely_is_found():
    obs, _ = flock(comm_radius=0.6).reset(seed=0)
    assert (shift_matrix(obs) > 0).sum(1).min() >= 2


@pytest.mark.parametrize("n", [10, 200])
def test_an_impossible_start_raises(n):
    with pytest.raises(gym.error.InvalidBound, match="comm_radius"):
        flock(n_agents=n, comm_radius=0.05).reset(seed=0)


@pytest.mark.parametrize("kwargs", [{"n_agents": 2}, {"n_agents": 10**9}, {"variant": "ring"}, {"link_failure": 2}])
def test_a_script_names_a_bad_setting(kwargs):
    with refused(*kwargs, "--env-kwargs"):
        DAGGER.train("--env folio_envs:Flocking-v0", **kwargs)


def test_leaders_share_a_velocity_from_the_start_and_ignore_their_actions():
    env = flock(n_agents=10, variant="leader")
    obs, _ = env.reset(seed=0)
    before = env.velocities.copy()
    np.testing.assert_allclose(obs.nodes, placed(env.positions, before)[1].nodes)
    env.step(np.ones((10, 2)))
    assert len(set(env.velocities[:2].flat)) == 1
    np.testing.assert_allclose(env.velocities - before, [[0, 0]] * 2 + [[0.1, 0.1]] * 8)


@pytest.mark.parametrize("controller, cost", [("expert_action", 99.6), ("local_action", 1139.5)])
def test_two_flocks_costs_what_it_does_in_the_original(controller, cost):
    env, total = flock(variant="two_flocks"), 0
    _, info = env.reset(seed=0)
    for _ in range(200):
        _, reward, _, _, info = env.step(info[controller])
        total -= reward
    assert total == pytest.approx(cost, rel=0.02)


def test_links_fail_both_ways_and_anew_at_each_step_but_not_for_the_expert():
    whole = flock()
    full, info = whole.reset(seed=0)
    env, obs, failing_info = placed(whole.positions, whole.velocities, link_failure=0.3)
    links = shift_matrix(obs) > 0

    assert links.sum() / len(full.edge_links) == pytest.approx(0.7, abs=0.07) and (links == links.T).all()
    np.testing.assert_allclose(shift_matrix(obs).sum(1), links.any(1))
    np.testing.assert_allclose(obs.nodes[:, [0, 3]], links.sum(1)[:, None] * env.velocities - links @ env.velocities)
    np.testing.assert_allclose(failing_info["expert_action"], info["expert_action"])
    assert ((shift_matrix(env.observe()[0]) > 0) != links).sum() > 100


def test_memory_follows_the_links():
    env = flock(n_agents=5000)
    tracemalloc.start()
    env.step(env.reset(seed=0)[1]["expert_action"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5000**2  # less than one byte for each pair
