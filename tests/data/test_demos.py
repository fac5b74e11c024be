"""The demonstration files that gail.py reads."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from data_files import ACTIONS, BAD_FILES, D4RL, END, LAYOUTS, OBS, REWARDS, TERMINAL, write_both
from gymnasium.spaces import Box
from scripts import GAIL, refused, same_weights, shared_file

import common
import gail
from folio_envs import data
from folio_envs.data.episodes import COLUMNS


def read(name, **env_kwargs):
    args = GAIL.args(f"--dataset {name} --num-demos 0", max_episode_steps=4, **env_kwargs)
    return data.Demonstrations(common.make_env(args), args).rows


def for_training(flags):
    args = GAIL.args(flags)
    env = common.make_env(args)
    policy = gail.GAIL(env.observation_space, env.action_space, args).policy
    return gail.expert_rows(data.Demonstrations(env, args), policy, args, "cpu")


def assert_the_three_episodes(rows):
    for name, expected in zip(COLUMNS, (OBS, ACTIONS, REWARDS, TERMINAL, END), strict=True):
        np.testing.assert_allclose(rows[name], expected, rtol=1e-6)
        assert rows[name].shape == expected.shape


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows_in_either_container(layout):
    write_both("demos", LAYOUTS[layout])
    assert_the_three_episodes(read("demos.npz"))
    assert_the_three_episodes(read("demos.hdf5"))


def test_a_minari_dataset_is_read_by_id_or_folder(minari_folder, monkeypatch):
    for name in (minari_folder, minari_folder / "data"):
        assert_the_three_episodes(read(name))
    monkeypatch.chdir(minari_folder)
    assert_the_three_episodes(read("probe/mine-v0"))
    with refused("minari download probe/other-v0"):
        read("probe/other-v0")

    monkeypatch.setitem(sys.modules, "minari", None)
    with refused("pip install"):
        read(minari_folder)


def test_a_minari_dataset_runs_no_code(minari_folder, spy):
    path = minari_folder / "data/metadata.json"
    metadata = json.loads(path.read_text()) | {
        "env_spec": gym.envs.registration.EnvSpec("X-v0", "probe_envs:Probe").to_json()
    }
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with refused("action_space"):
        read(minari_folder)
    assert len(spy.render_modes) == 1  # the one that `read` made


@pytest.mark.parametrize(
    "name, env_id, episodes, rows, mean_return",
    [
        ("cartpole_expert_imitation.npz", "CartPole-v1", 57, 26_964, 473.1),
        ("cartpole_expert_sb2.npz", "CartPole-v1", 100, 49_527, 495.3),
        ("pendulum_expert_sb2.npz", "Pendulum-v1", 100, 20_000, -149.9),
        ("pendulum_replay_d3rlpy.h5", "Pendulum-v1", 500, 99_500, -180.5),
        ("pendulum_random_d3rlpy.h5", "Pendulum-v1", 500, 99_500, -1223.6),
        ("hopper_expert_cs285.hdf5", (11, 3), 2, 2000, 3717.5),
        ("halfcheetah_expert_cs285.hdf5", (17, 6), 2, 2000, 4034.8),
        ("ant_expert_cs285.hdf5", (27, 8), 2, 2000, 4681.9),
    ],
)
def test_other_peoples_files(name, env_id, episodes, rows, mean_return):
    env = gym.make(env_id if isinstance(env_id, str) else "Pendulum-v1")
    if not isinstance(env_id, str):  # MuJoCo's widths, without MuJoCo
        env.observation_space = Box(-np.inf, np.inf, env_id[:1])
        env.action_space = Box(-1, 1, env_id[1:])
    demos = data.Demonstrations(common.Recorder(env), gail.Args(dataset=str(shared_file(f"demos/{name}"))))
    assert demos.summary() == pytest.approx({"demo_episodes": episodes, "demo_return_mean": mean_return}, abs=0.06)
    assert len(demos.rows["obs"]) == rows


def test_actions_beyond_the_bounds_are_clipped_and_rewards_are_optional(capsys):
    np.savez("demos.npz", observations=OBS, actions=np.tile([9, 2.75], (10, 1)))
    result = GAIL.train("--dataset demos.npz --total-timesteps 5")
    assert "50.0% of its action values" in capsys.readouterr().err and "demo_return_mean" not in result

    assert for_training("--dataset demos.npz")["action"].tolist() == [[1, -0.5]] * 10


def test_the_first_episodes_are_kept_and_each_is_subsampled():
    np.savez("demos.npz", **D4RL)
    kept = set()
    for seed in range(20):
        rows = for_training(f"--dataset demos.npz --num-demos 2 --subsample 2 --seed {seed}")
        kept.add(tuple((rows["obs"][:, 0] / 2).tolist()))
    assert kept == {(0, 2, 4), (0, 2, 5), (1, 3, 4), (1, 3, 5)}


@pytest.mark.parametrize(
    "changes, phrases",
    [
        ({"observations": np.zeros((10, 3))}, ["observations", "(10, 3)", "(10, 2)"]),
        ({"actions": ACTIONS[:, 0]}, ["actions", "(10,)", "(10, 2)"]),
        ({"rewards": REWARDS[1:]}, ["rewards", "(9,)", "(10,)"]),
        ({key: value[:0] for key, value in D4RL.items()}, ["observations", "empty"]),
        ({"actions": np.where(TERMINAL[:, None], np.nan, ACTIONS)}, ["actions", "not finite", "5"]),
        ({"observations": np.array([{}] * 10)}, ["observations", "Pickles"]),
        ({"acts": ACTIONS}, ["terminal is missing"]),
        (LAYOUTS["imitation"] | {"indices": [6, 4]}, ["indices"]),
    ],
)
def test_a_bad_array_is_named_before_a_run_begins(changes, phrases):
    np.savez("demos.npz", **D4RL | changes)
    with refused("demos.npz", *phrases):
        GAIL.train("--dataset demos.npz")
    assert not Path("run").exists()


@pytest.mark.parametrize("flag", ["dones", "done"])
def test_a_flag_that_does_not_say_why_an_episode_ended_is_refused(flag):
    np.savez("demos.npz", observations=OBS, actions=ACTIONS, **{flag: TERMINAL})
    with refused(flag, "terminals"):
        read("demos.npz")


def test_discrete_actions_must_be_the_environments():
    np.savez("demos.npz", observations=OBS, actions=np.arange(10)[:, None] % 3)
    with refused("actions", "Discrete(3, start=1)"):
        read("demos.npz", actions="discrete")


@pytest.mark.parametrize("write, phrase", [(lambda path: None, "missing"), *BAD_FILES])
def test_a_bad_file_is_named(write, phrase):
    write_both("good", D4RL)
    write(Path("demos.bin"))
    with refused("demos.bin", phrase):
        read("demos.bin")


def test_editing_the_file_starts_a_new_run():
    for scale in (1, 1, 2):
        np.savez("demos.npz", **D4RL | {"observations": scale * OBS})
        gail.train(GAIL.args("--dataset demos.npz --total-timesteps 5"))
    assert len(list(Path("runs").rglob("last.pt"))) == 2


def test_cloning_alone_takes_no_training_step_and_counts_its_epochs(spy):
    np.savez("demos.npz", **D4RL)
    result = GAIL.train("--dataset demos.npz --algo bc --bc-epochs 3")
    assert result["steps"] == 3
    assert len(spy.actions) == 7 + 2 * 7  # the random steps, and the final evaluation
    assert same_weights("run/bc.pt", "run/last.pt")
    assert GAIL.train("--dataset demos.npz --algo bc --bc-epochs 3") == result
    with refused("--bc-epochs of at least 1"):
        GAIL.train("--algo bc --bc-epochs 0 --run-dir none")
