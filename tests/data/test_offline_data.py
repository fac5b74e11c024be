"""The data that diffusion_critic.py reads: files, D4RL's ids and Minari's."""

import json
import shutil
import sys
import threading
import warnings
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from data_files import ACTIONS, BAD_FILES, BARE, D4RL, END, LAYOUTS, OBS, REWARDS, TERMINAL, write_both, write_minari
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict
from scripts import ROOT, SFBC, checkpoint, refused, same_weights, shared_file

import diffusion_critic as sfbc
from folio_envs.data import NoEnv, choose_env, d4rl, normalised, read_offline


def transitions(name, env=None):
    return sfbc.Transitions(read_offline(str(name), env))


def read(name, limit=4):
    return transitions(name, gym.make("probe_envs:Probe-v0", max_episode_steps=limit))


def train(flags):
    """With no --env."""
    return SFBC.cli(f"{SFBC.tiny} --device cpu --eval-episodes 1 --run-dir run {flags}")


def assert_the_three_episodes(data):
    columns = (data.obs, data.action, data.reward, data.end)
    for column, expected in zip(columns, (OBS, ACTIONS, REWARDS, END), strict=True):
        np.testing.assert_allclose(column, expected, rtol=1e-6)
        assert column.shape == expected.shape


# ---- Files ----


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_rows_in_either_container(layout):
    write_both("data", LAYOUTS[layout])
    assert_the_three_episodes(read("data.npz"))
    assert_the_three_episodes(read("data.hdf5"))


def test_without_timeouts_a_jump_in_the_state_ends_an_episode():
    write_both("data", LAYOUTS["no timeouts"] | {"next_observations": OBS + np.where(END[:, None], 50, 2)})
    assert_the_three_episodes(read("data.npz", limit=3))


@pytest.mark.parametrize(
    "extra",
    [
        {"timeouts": np.zeros(10)},
        {"next_observations": np.roll(OBS, -1, 0)},
        {"next_observations": (OBS + np.where(END[:, None], 50, 2.0001)).astype(np.float16)},
    ],
)
def test_marks_that_say_nothing_do_not_join_or_split_episodes(extra):
    write_both("data", LAYOUTS["no timeouts"] | extra)
    assert_the_three_episodes(read("data.npz"))


def test_actions_in_other_units_are_refused_or_accepted(capsys):
    write_both("data", D4RL | {"actions": 57 * ACTIONS})
    with refused("actions is in other units", "--accept units"):
        SFBC.train("--dataset data.npz")
    SFBC.train("--dataset data.npz --total-timesteps 1 --accept units")
    printed = capsys.readouterr().err
    assert "Data: 3 episodes (1 terminated), 10 rows, mean return 15.0" in printed
    assert "100.0% of its action values" in printed and "0 of the critic's 2 rounds" in printed


def test_a_behaviour_model_must_suit_the_data_and_lie_elsewhere(capsys):
    write_both("narrow", D4RL | {"actions": ACTIONS / 10 + [0, 3]})
    write_both("data", D4RL)
    train("--dataset narrow.npz --total-timesteps 1")
    with refused("narrower actions"):
        train("--dataset data.npz --behavior run/last.pt --run-dir other")
    assert "unfinished" in capsys.readouterr().err
    with refused("--run-dir"):
        train("--dataset narrow.npz --behavior run/last.pt --overwrite")


@pytest.mark.parametrize("name, mean", [("pendulum_replay_d3rlpy.h5", -180.5), ("pendulum_random_d3rlpy.h5", -1223.6)])
def test_d3rlpys_files(name, mean):
    data = transitions(shared_file(f"demos/{name}"), gym.make("Pendulum-v1"))
    assert data.end.nonzero().flatten().tolist() == list(range(198, 99_500, 199))
    assert data.scores["data_return_mean"] == pytest.approx(mean, abs=0.06)


@pytest.mark.parametrize(
    "arrays, phrases",
    [
        (BARE | {"terminals": TERMINAL}, ["no rewards"]),
        (D4RL | {"observations": np.zeros((10, 3))}, ["observations", "(10, 3)", "(10, 2)"]),
        (D4RL | {"actions": ACTIONS[:, 0]}, ["actions", "(10,)", "(10, 2)"]),
        (D4RL | {"timeouts": END[1:]}, ["timeouts", "(9,)"]),
        (D4RL | {"rewards": np.where(TERMINAL, np.inf, REWARDS)}, ["rewards", "not finite", "5"]),
        (D4RL | {"observations": np.array([{}] * 10)}, ["observations", "Pickles"]),
        (D4RL | {"next_observations": OBS[::-1]}, ["time order"]),
        (D4RL | {"discrete_action": True}, ["discrete", "gail.py"]),
        ({key: value[:0] for key, value in D4RL.items()}, ["observations", "empty"]),
    ],
)
def test_a_bad_array_is_named_before_a_run_begins(arrays, phrases):
    np.savez("data.npz", **arrays)
    with refused("data.npz", *phrases):
        SFBC.train("--dataset data.npz")
    assert not Path("run").exists()


@pytest.mark.parametrize("write, phrase", [(lambda path: None, "not a file"), *BAD_FILES])
def test_a_bad_file_is_named(write, phrase):
    write_both("good", D4RL)
    write(Path("data.bin"))
    with refused("data.bin", phrase):
        read("data.bin")


def test_an_environment_without_data_is_refused():
    with refused("--dataset"):
        train("--env Pendulum-v1")


def test_without_an_environment_it_trains_and_exports(capsys):
    write_both("data", D4RL)
    result = train("--dataset data.npz --export")
    assert "cannot be scored" in capsys.readouterr().err and "return_mean" not in result
    assert Path("run/curve.png").exists() and SFBC.cli("--evaluate run/last.pt")["steps"] == 75

    facts = json.loads(Path("run/policy.json").read_text())
    assert (facts["action_low"], facts["action_high"]) == ([-1, 2], [3, 5])
    assert torch.export.load("run/policy.pt2").module()(torch.ones(2), torch.zeros(0))[0].shape == (2,)
    assert "return_mean" in SFBC.cli("--evaluate run/last.pt --env probe_envs:Probe-v0")


def test_a_run_is_not_continued_on_other_data():
    write_both("data", D4RL)
    train("--dataset data.npz --total-timesteps 5")
    write_both("data", D4RL | {"rewards": -REWARDS})
    with refused("data.npz has changed"):
        train("--dataset data.npz")


def test_the_papers_stages_grow_with_the_data():
    paper = sfbc.Args(**sfbc.PAPER)
    for rows, expected in {1_000_000: (585_938, 24_415), 10_000: (5860, 245)}.items():
        args = sfbc.count_updates(paper, rows)
        assert (args.behavior_updates, args.critic_updates) == expected
    assert sfbc.count_updates(replace(paper, critic_updates=7), 10_000).critic_updates == 7


# ---- Runs of version 0.1.0 ----


def unpack_first_release(**settings):
    """Its stored run of 60 updates on the probe's own data, as ./run, with these settings in place of its own."""
    shutil.unpack_archive(ROOT / "tests/stored_runs/format-1/diffusion_critic.zip")
    saved = checkpoint()
    saved["args"] |= settings
    torch.save(saved, "run/last.pt")
    return gym.make("probe_envs:Probe-v0").unwrapped.get_dataset()


def test_a_released_run_goes_on_joining_its_entries_whatever_their_names():
    arrays = unpack_first_release()
    SFBC.cli("--run-dir run --total-timesteps 70 --device cpu")
    Path("run").rename("unnamed")

    obs = arrays.pop("observations")
    write_both("data", arrays | {"observations/b": obs[:, 1:, None, None], "observations/a": obs[:, :1]})
    unpack_first_release(dataset="data.npz")
    assert SFBC.cli("--dataset data.npz --run-dir run --total-timesteps 70 --device cpu")["steps"] == 70
    assert checkpoint()["args"]["join_entries"] and same_weights("run/last.pt", "unnamed/last.pt")

    with refused("--obs-keys"):  # a new run takes b for an image
        SFBC.train("--dataset data.npz --run-dir new")
    with refused("--obs-keys or --join-entries"):
        SFBC.train("--dataset data.npz --run-dir new --join-entries --obs-keys a")


def test_a_released_run_keeps_its_presets_stages(capsys):
    unpack_first_release(preset="paper", behavior_updates=586_000, critic_updates=24_400)
    SFBC.cli("--preset paper --run-dir run --total-timesteps 62 --device cpu")
    stored = checkpoint()["args"]
    assert "Continuing from step 60" in capsys.readouterr().err
    assert (stored["behavior_updates"], stored["critic_updates"]) == (586_000, 24_400)

    SFBC.cli("--env probe_envs:Probe-v0 --preset paper --units 2 --batch-size 4 --run-dir new --total-timesteps 1")
    assert checkpoint("new/last.pt")["args"]["critic_updates"] == 875


def test_a_released_run_resumes_where_episodes_end_elsewhere_but_not_on_other_rows():
    arrays = unpack_first_release(dataset="data.npz")
    write_both("data", D4RL)
    with refused("data.npz has changed"):
        SFBC.cli("--run-dir run --total-timesteps 62 --device cpu")

    write_both("data", arrays | {"timeouts": np.arange(35) == 20})
    assert SFBC.cli("--run-dir run --total-timesteps 62 --device cpu")["steps"] == 62
    assert checkpoint()["parts"]["data"]["fingerprint"] == read("data.npz", limit=None).fingerprint


@pytest.mark.parametrize("rows", [35, 20])
@pytest.mark.parametrize("stage", [1, 2])
def test_a_released_run_on_a_mended_log_keeps_its_critic_and_gets_new_targets(rows, stage):
    shutil.unpack_archive(ROOT / "tests/stored_runs/format-1-v0.2.0/diffusion_critic.zip")
    saved = checkpoint()
    saved["args"] |= {"dataset": "log.csv", "rounds": stage, "gamma": 0.5}
    saved["inputs"] = {"log.csv": "its digest before it was mended"}
    critic = saved["networks"]["critic"]
    critic["round"].fill_(stage)
    saved["parts"]["critic"]["param_groups"][0]["lr"] = 0.0
    torch.save(saved, "run/last.pt")
    lines = [f"{row // 5},{row / 9},0,0.1,-0.1,{8 * (row % 5 == 4)},{row % 5 // 4}" for row in range(rows)]
    Path("log.csv").write_text("\n".join(["episode,obs_0,obs_1,action_0,action_1,reward,terminated", *lines]))

    result = SFBC.cli("--run-dir run --total-timesteps 62 --device cpu")
    assert (result["steps"], result["data_episodes"], result["data_return_mean"]) == (62, rows / 5, 8)
    after = checkpoint()
    assert all(after["networks"]["critic"][name].equal(critic[name]) for name in critic)
    returns = critic["mean"] + critic["std"] * after["parts"]["data"]["target"]
    gain = returns - torch.tensor([0.5, 1, 2, 4, 8]).repeat(rows // 5)  # by planning, over the Monte Carlo returns
    assert gain.min() > -1e-4 and (gain.max() > 1e-4) == (stage == 2)

    Path("log.csv").write_text(Path("log.csv").read_text().replace("0.1", "0.2"))
    with refused("log.csv has changed"):
        SFBC.cli("--run-dir run --total-timesteps 64 --device cpu")


# ---- D4RL ----


@pytest.mark.parametrize(
    "dataset, file, limit",
    [
        ("hopper-medium-replay-v2", "gym_mujoco_v2/hopper_medium_replay-v2.hdf5", 1000),
        ("walker2d-medium-replay-v0", "gym_mujoco/walker_mixed.hdf5", 1000),
        ("ant-expert-v0", "gym_mujoco/ant_expert.hdf5", 1000),
        ("maze2d-umaze-v1", "maze2d/maze2d-umaze-sparse-v1.hdf5", 300),
        ("maze2d-large-dense-v1", "maze2d/maze2d-large-dense-v1.hdf5", 800),
        ("antmaze-umaze-v0", "ant_maze_new/Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse.hdf5", 700),
        (
            "antmaze-medium-play-v2",
            "ant_maze_v2/Ant_maze_big-maze_noisy_multistart_True_multigoal_False_sparse_fixed.hdf5",
            1000,
        ),
        ("pen-human-v1", "hand_dapg_v1/pen-human-v1.hdf5", 100),
        ("kitchen-mixed-v0", "kitchen/kitchen_microwave_kettle_bottomburner_light-v0.hdf5", 280),
    ],
)
def test_d4rls_ids(dataset, file, limit):
    task = d4rl.d4rl_task(dataset)
    assert (task.file, task.limit) == (file, limit)


def prepared(dataset, arrays, env=None):
    """As if D4RL's file for that id held these arrays."""
    path = Path("d4rl_cache", Path(d4rl.d4rl_file(dataset)).name)
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return transitions(dataset, env)


def test_a_maze_is_one_path():
    assert prepared("maze2d-umaze-v1", D4RL).end.tolist() == [False] * 8 + [True]


def test_an_ant_maze_loses_its_repeated_goals_and_false_rewards():
    rows = np.arange(30)
    goal = np.isin(rows, [5, 22, 23, 24])  # the first is far from (20, 20)
    arrays = {"observations": np.stack([rows, rows], 1), "actions": rows, "rewards": goal, "terminals": goal}
    arrays["timeouts"] = np.isin(rows, [11, 26])

    data = prepared("antmaze-large-play-v2", arrays)
    assert data.obs[:, 0].tolist() == [*range(11), *range(12, 23)] and data.obs[data.end, 0].tolist() == [5, 10, 22]
    data = prepared("antmaze-medium-play-v2", arrays)
    assert data.obs[data.end, 0].tolist() == [10, 22] and data.reward.sum() == 1


def test_the_ants_contact_forces_are_dropped_where_the_environment_lacks_them():
    arrays = D4RL | {"observations": np.ones((10, 111))}
    for width in (27, 111):
        env = NoEnv(width, -torch.ones(2), torch.ones(2))
        assert prepared("ant-medium-v2", arrays, env).obs.shape == (10, width)


@pytest.fixture
def server(monkeypatch):
    """Stands in for D4RL's, on loopback. It serves `body`, less `lost` bytes at the end."""
    write_both("data", D4RL)

    class Handler(BaseHTTPRequestHandler):
        body, status, lost, paths = Path("data.hdf5").read_bytes(), 200, 0, []

        def do_GET(self):
            self.paths.append(self.path)
            self.send_response(self.status)
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()
            self.wfile.write(self.body[: len(self.body) - self.lost])

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(d4rl, "D4RL_URL", f"http://127.0.0.1:{http.server_port}/")
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield Handler
        http.shutdown()


def test_a_d4rl_file_is_downloaded_once_and_scored_approximately(server, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "d4rl", None)
    monkeypatch.setitem(d4rl.D4RL_TASKS, "hopper", d4rl.D4RL_TASKS["hopper"]._replace(env="probe_envs:Probe-v0"))
    for _ in range(2):
        result = train("--dataset hopper-medium-v2 --overwrite")
    assert server.paths == ["/gym_mujoco_v2/hopper_medium-v2.hdf5"] and "100%" in capsys.readouterr().err
    assert Path("d4rl_cache/hopper_medium-v2.hdf5").read_bytes() == server.body
    assert result["approximate_normalised_score"] == pytest.approx((result["return_mean"] + 20.272305) / 32.54572305)


@pytest.mark.parametrize("fault, value", [("status", 404), ("lost", 100), ("body", b"<html>Sign in</html>")])
def test_a_failed_download_gives_the_address_and_the_path(server, fault, value):
    setattr(server, fault, value)
    with refused(f"{d4rl.D4RL_URL}gym_mujoco_v2/hopper_medium-v2.hdf5", "d4rl_cache/hopper_medium-v2.hdf5"):
        read("hopper-medium-v2")
    assert not list(Path("d4rl_cache").glob("*.hdf5"))


STAND_IN = """
import gym, numpy as np

class Hopper(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Box(-1, 1, (2,))

    def reset(self):
        return np.zeros(2, np.float32)

    def step(self, action):
        return self.reset(), 3234.3 / 5, False, {}

gym.register("hopper-medium-v2", entry_point=Hopper, max_episode_steps=5)
"""


def test_where_d4rl_imports_its_own_environment_gives_the_score(server, monkeypatch, request):
    Path("d4rl.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(Path.cwd())
    request.addfinalizer(lambda: sys.modules.pop("d4rl"))
    assert train("--dataset hopper-medium-v2")["normalised_score"] == pytest.approx(100)
    assert SFBC.cli("--evaluate run/last.pt")["normalised_score"] == pytest.approx(100)


def test_a_d4rl_that_registers_nothing_is_passed_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "d4rl", ModuleType("d4rl"))
    assert choose_env(sfbc.Args(dataset="walker2d-medium-v2")).env == "Walker2d-v4"


@pytest.mark.parametrize("version, worth", [(1, "opposite sign"), (2, "is approximate")])
def test_adroit_is_scored_in_the_version_that_is_registered(version, worth, monkeypatch, request, capsys):
    Path("gymnasium_robotics.py").write_text(
        f"import gymnasium\ngymnasium.register('AdroitHandDoor-v{version}', 'a:B')"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "gymnasium_robotics", raising=False)
    for name in [name for name in gym.registry if name.startswith("AdroitHandDoor-")]:
        monkeypatch.delitem(gym.registry, name)
    request.addfinalizer(
        lambda: (sys.modules.pop("gymnasium_robotics"), gym.registry.pop(f"AdroitHandDoor-v{version}"))
    )

    args = choose_env(sfbc.Args(dataset="door-human-v1"))
    assert args.env == f"gymnasium_robotics:AdroitHandDoor-v{version}"
    assert normalised({"return_mean": 2880.569309}, args) == {"approximate_normalised_score": pytest.approx(100)}
    assert worth in capsys.readouterr().err


def test_a_resumed_adroit_run_keeps_its_version(monkeypatch, capsys):
    module = ModuleType("gymnasium_robotics")
    module.__spec__ = ModuleSpec(module.__name__, None)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(sys.modules, "d4rl", None)
    for name in [name for name in gym.registry if name.startswith("AdroitHandDoor-")]:
        monkeypatch.delitem(gym.registry, name)
    prepared("door-human-v1", D4RL)

    for version in (1, 2):
        name = f"AdroitHandDoor-v{version}"
        monkeypatch.setitem(gym.registry, name, EnvSpec(name, "probe_envs:Probe"))
        with warnings.catch_warnings(action="ignore"):  # that v1 is out of date
            train(f"--dataset door-human-v1 --total-timesteps {version}")
    assert "Continuing from step 1" in capsys.readouterr().err
    assert checkpoint()["args"]["env"] == "gymnasium_robotics:AdroitHandDoor-v1"
    assert choose_env(sfbc.Args(dataset="door-human-v1")).env == "gymnasium_robotics:AdroitHandDoor-v2"


@pytest.mark.parametrize("kwargs", [{}, {"bonus": 2}, {"max_episode_steps": 3}])
def test_the_same_command_resumes_although_the_data_filled_in_its_settings(kwargs, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "d4rl", None)
    monkeypatch.setitem(d4rl.D4RL_TASKS, "hopper", d4rl.D4RL_TASKS["hopper"]._replace(env="probe_envs:Probe-v0"))
    prepared("hopper-medium-v2", D4RL)
    command = "--dataset hopper-medium-v2 --preset paper --units 2 --batch-size 100 --solver-calls 1 --run-dir run"
    command += " --device cpu --eval-episodes 1"
    if kwargs:
        command += f" --env-kwargs '{json.dumps(kwargs)}'"

    results = [SFBC.cli(f"{command} --total-timesteps {steps}") for steps in (1, 2, 2)]
    printed = capsys.readouterr().err
    assert "Continuing from step 1" in printed and "Already finished at step 2" in printed and results[1] == results[2]
    stored = checkpoint()["args"]
    assert (stored["behavior_updates"], stored["critic_updates"]) == (240, 10)
    assert json.loads(stored["env_kwargs"]) == {"max_episode_steps": 1000} | kwargs


def test_a_run_that_began_with_no_environment_resumes_when_one_has_appeared(monkeypatch):
    monkeypatch.setitem(sys.modules, "d4rl", None)
    prepared("maze2d-umaze-v1", D4RL)
    train("--dataset maze2d-umaze-v1 --total-timesteps 1")
    monkeypatch.setitem(d4rl.D4RL_TASKS, "maze2d-umaze", d4rl.Task("probe_envs:Probe-v0", 300, (0, 1)))
    assert "return_mean" not in train("--dataset maze2d-umaze-v1 --total-timesteps 2")
    assert "return_mean" in train("--dataset maze2d-umaze-v1 --total-timesteps 2 --overwrite")


# ---- Minari ----


def test_a_minari_dataset_is_read_by_id_or_folder(minari_folder):
    assert_the_three_episodes(read(minari_folder))
    assert_the_three_episodes(read("probe/mine-v0"))
    with refused("minari download probe/other-v0"):
        read("probe/other-v0")


def test_a_minari_dataset_brings_its_environment_and_its_scale(spy):
    write_minari("probe/mine-v0", env=gym.make("probe_envs:Probe-v0", length=3), ref_min_score=-10, ref_max_score=40)
    result = train("--dataset probe/mine-v0")
    assert len(spy.actions) == 3 * len(spy.seeds) > 0  # every episode has the recorded length
    assert result["normalised_score"] == pytest.approx(2 * (result["return_mean"] + 10))
    assert SFBC.cli("--evaluate run/last.pt")["normalised_score"] == result["normalised_score"]


def test_a_minari_datasets_lack_of_a_limit_is_kept():
    write_minari("probe/mine-v0", env=gym.wrappers.ClipAction(gym.make("probe_envs:Probe-v0")))
    train("--dataset probe/mine-v0")
    assert '"max_episode_steps": -1' in checkpoint()["args"]["env_kwargs"]


def test_a_dicts_entries_lie_side_by_side_in_the_order_of_their_names():
    space = Dict([(key, Box(-99, 99, (1,), np.float64)) for key in "ba"])
    write_minari("probe/goals-v0", lambda obs: {"b": obs[:, 1:], "a": obs[:, :1]}, observation_space=space)
    assert_the_three_episodes(transitions("probe/goals-v0"))
    arrays = D4RL | {"observations": {"b": OBS[:, 1:], "a": OBS[:, :1]}}
    env = gym.make("probe_envs:Probe-v0")
    env.unwrapped.get_dataset = lambda: arrays
    assert_the_three_episodes(sfbc.Transitions(read_offline("", env, keys=["a", "b"])))
