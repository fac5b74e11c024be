"""Push-T agrees with Diffusion Policy's recording, and the task with two routes is what it claims to be."""

import importlib
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scripts import refused, shared_file

import common
from folio_envs.data import read

GOAL = [256, 256, np.pi / 4]


@pytest.fixture
def make():
    pytest.importorskip("gym_pusht")
    return lambda **kwargs: gym.make("folio_envs:PushT-v0", **kwargs)


@pytest.mark.filterwarnings("ignore:.*(infinity|normalized)")
@pytest.mark.parametrize("images", [False, True])
def test_it_is_a_seeded_gymnasium_environment(make, images):
    env = make(images=images, render_mode="rgb_array")
    check_env(env.unwrapped)
    assert set(env.observation_space) == {"agent_pos", "img" if images else "keypoint"}
    assert env.reset(seed=1)[0]["agent_pos"].tolist() != env.reset(seed=2)[0]["agent_pos"].tolist()


def test_a_state_is_set_exactly_and_keypoints_turn_with_the_block(make):
    obs, _ = make().reset(options={"state": [50, 60, 300, 200, np.pi / 2]})
    assert obs["agent_pos"].tolist() == [50, 60]
    np.testing.assert_allclose(obs["keypoint"][0], [300 - 90.02, 200 + 9.27], atol=1e-3)


def test_covering_the_goal_succeeds(make):
    env = make()
    env.reset(options={"state": [50, 50, *GOAL]})
    _, reward, terminated, _, info = env.step([50, 50])
    assert reward == 1 and terminated and info["is_success"]


def test_as_a_cost_no_reward_is_above_that_of_success(make):
    plain, cost = make(), make(cost=True)
    coverages = [env.reset(options={"state": [50, 50, 262, 250, np.pi / 4]})[1]["coverage"] for env in (plain, cost)]
    assert cost.step([50, 50])[1] == plain.step([50, 50])[1] - 1 == pytest.approx(coverages[1] / 0.95 - 1)


def test_the_score_is_the_largest_reward_of_the_episode(make):
    env = make()
    env.reset(options={"state": [330, 180, 262, 250, np.pi / 4]})
    steps = [env.step([200, 310]) for _ in range(10)]  # it pushes the block through the goal, and on
    rewards = [step[1] for step in steps]
    assert steps[-1][4]["episode_scores"] == {"max_reward_mean": max(rewards)} and rewards[-1] < max(rewards) - 0.2

    env.reset(options={"state": [50, 50, 400, 100, 0]})
    assert env.step([50, 50])[4]["max_reward_mean"] == 0


def test_only_the_video_shows_the_action(make):
    env = make(images=True, render_mode="rgb_array")
    env.reset(seed=0)
    image = env.step([100, 400])[0]["img"]
    assert (env.render() == (255, 0, 0)).all(-1).any() and not (image == (255, 0, 0)).all(-1).any()


def test_mistakes(make, monkeypatch):
    with refused("images must be true or false"):
        common.make_env(common.RunArgs("folio_envs:PushT-v0", '{"images": "yes"}'))

    monkeypatch.setitem(sys.modules, "gym_pusht.envs", None)
    monkeypatch.delitem(sys.modules, "folio_envs.pusht")
    with pytest.raises(gym.error.DependencyNotInstalled, match=r"\.\[pusht\]"):
        importlib.import_module("folio_envs.pusht")


def test_the_agents_position_is_taken_from_the_state_only_where_it_is_wanted(make):
    state = np.arange(20.0).reshape(4, 5)
    np.savez("data.npz", state=state, keypoint=np.ones((4, 9, 2)), action=np.ones((4, 2)), episode_ends=[4])
    assert read("data.npz", make()).obs["agent_pos"].tolist() == state[:, :2].tolist()
    assert read("data.npz").obs.keys() == {"keypoint", "state"}


def test_recorded_episodes_replay(make):
    env, path = make(), shared_file("pusht/pusht_lowdim.npz")
    episodes, states = read(path, env), np.load(path)["state"]
    for first, stop in sorted(episodes.shuffled_spans())[:5]:
        seen = [env.reset(options={"state": states[first]})[0]]
        seen += [env.step(action)[0] for action in episodes.action[first : stop - 1]]
        for name, recorded in episodes.obs.items():
            np.testing.assert_allclose([obs[name] for obs in seen], recorded[first:stop], atol=0.1)


def test_images_match_the_recording(make):
    zarr = pytest.importorskip("zarr")
    with zarr.storage.ZipStore(shared_file("pusht/pusht.zip"), mode="r") as store:
        data = zarr.open_group(store, path="pusht/pusht_cchi_v7_replay.zarr/data", mode="r")
        for row in (0, 161, 279):  # where episodes begin
            obs, _ = make(images=True).reset(options={"state": data["state"][row]})
            assert np.abs(obs["img"] - data["img"][row]).mean() < 0.5


def test_both_routes_succeed_and_their_average_collides():
    env = gym.make("folio_envs:TwoRoutes-v0")
    data = env.unwrapped.get_dataset()
    paths, actions = (data[name].reshape(200, 40, 2) for name in ("observations", "actions"))
    assert not data["terminals"].any() and data["rewards"].reshape(200, 40)[:, -1].all()
    assert (paths[:, 12, 0] > 0.3).sum() == (paths[:, 12, 0] < -0.3).sum() == 100

    env.reset(seed=0)
    assert any(env.step(action)[2] for action in actions.mean(0))
