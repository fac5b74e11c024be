"""OGBench's tasks as ids, its files as recordings, and regenerating them."""

import gymnasium as gym
import numpy as np
import pytest
from scripts import RLPD, refused

from folio_envs import data
from folio_envs._opengl import choose_backend
from folio_envs.protocols import OGBENCH_LIMITS
from tools.datasets import ogbench as command

choose_backend()
ogbench = pytest.importorskip("ogbench")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def test_each_id_has_the_packages_time_limit():
    for domain, limit in OGBENCH_LIMITS.items():
        ours, theirs = gym.spec(f"ogbench/{domain}-sparse-task5-v0"), gym.spec(f"{domain}-singletask-task5-v0")
        assert ours.max_episode_steps == theirs.max_episode_steps == limit


def test_with_no_task_a_file_has_no_rewards_and_its_terminals_are_time_limits():
    rows = np.zeros((6, 2), np.float32)
    np.savez("play.npz", observations=rows, actions=rows, qpos=rows, qvel=rows, terminals=np.arange(6) % 3 == 2)
    episodes = data.read("play.npz")
    assert episodes.format == "OGBench" and episodes.end.sum() == 2 and not episodes.terminal.any()
    with refused("no rewards"):
        data.read_offline("play.npz", None)


@pytest.mark.parametrize("y, z, lost", [(0, 0.02, False), (0.3, 0.02, True), (-0.31, 0.02, True), (-0.31, 0.07, False)])
def test_an_episode_that_loses_the_cube_is_known(y, z, lost):
    qpos = np.zeros((3, 25))
    qpos[1, 15:17] = y, z
    assert command.loses_the_cube({"qpos": qpos}) == lost


@pytest.mark.slow
def test_an_episode_follows_from_its_seed_and_sparse_rewards_are_minus_one():
    def episode(env):
        env.reset(seed=3)
        steps = [env.step(np.full(5, 0.3, np.float32)) for _ in range(10)]
        return np.array([step[0] for step in steps]), {step[1] for step in steps}

    dense, sparse = (gym.make(f"folio_envs:ogbench/scene{kind}-task1-v0") for kind in ("", "-sparse"))
    sparse.reset(seed=4)
    (first, unmet), (second, rewards) = episode(dense), episode(sparse)
    assert (first == second).all() and (unmet, rewards) == ({-2}, {-1})


@pytest.mark.slow
@pytest.mark.parametrize("domain", ["scene", "cube-double", "puzzle-3x3"])
def test_regenerated_data_repeat_and_are_read_as_the_package_reads_them(domain, monkeypatch):
    monkeypatch.setattr(command, "ROWS", 41)
    command.main([domain, "--episodes", "2", "--out", "play.npz"])
    file = dict(np.load("play.npz"))
    assert file["terminals"].nonzero()[0].tolist() == [40, 81]
    assert (file["observations"][:, :6] == file["qpos"][:, :6]).all()  # both are from before the action
    if domain == "scene":
        assert (next(command.episodes_of(domain, 0))["qpos"] == file["qpos"][:41]).all()

    env = gym.make(f"folio_envs:ogbench/{domain}-task1-v0")
    theirs = ogbench.load_dataset("play.npz", add_info=True)
    ogbench.relabel_utils.relabel_dataset(domain, env, theirs)
    ours = data.read("play.npz", env).select(~file["terminals"])
    assert (ours.reward == theirs["rewards"]).all() and (ours.terminal == (theirs["masks"] == 0)).all()
    assert (ours.obs == theirs["observations"]).all() and (ours.action == theirs["actions"]).all()


@pytest.mark.slow
def test_rlpd_learns_from_a_file_in_which_play_goes_on_at_the_goal():
    name = "folio_envs:ogbench/cube-single-sparse-task1-v0"
    env = gym.make(name)
    obs, info = env.reset(seed=0)
    qpos = np.tile(info["qpos"], (6, 1))
    qpos[2:4, 14:17] = env.unwrapped.cur_task_info["goal_xyzs"][0]
    arrays = {"actions": np.zeros((6, 5)), "qpos": qpos, "qvel": qpos, "terminals": np.arange(6) == 5}
    np.savez("play.npz", observations=np.tile(obs, (6, 1)), **arrays)
    episodes = data.read("play.npz", env)
    assert episodes.reward.tolist() == [-1, -1, 0, 0, -1, -1]
    assert episodes.terminal.nonzero()[0].tolist() == [2, 3] and episodes.end.nonzero()[0].tolist() == [2, 3, 5]

    result = RLPD.train(f"--env {name} --dataset play.npz --total-timesteps 20", max_episode_steps=5)
    assert (result["return_mean"], result["success_rate"]) == (-5, 0)
    np.savez("other.npz", observations=np.zeros((6, 40)), **arrays)
    with refused("other.npz", "not of this task's domain"):
        data.read("other.npz", env)
