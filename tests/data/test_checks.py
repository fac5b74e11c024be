"""The check of a recording: its units, its order in time, its own account of itself, and its entries."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from data_files import ACTIONS, D4RL, OBS, VECTOR, env_with, write_minari
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from scripts import DIFFUSION_POLICY, GAIL, ROOT, SFBC, checkpoint, only, refused, shared_file

import common
from folio_envs import experts
from folio_envs.data import checks, choose_env, read, read_offline
from folio_envs.data.episodes import lengths
from folio_envs.data.reader import opened
from folio_envs.data.source import Source

READERS = [GAIL, SFBC, DIFFUSION_POLICY]
NUMBER = Box(-99, 99, (1,))


def alone(script, flags):
    """With no --env."""
    return script.cli(f"{script.tiny} --device cpu --eval-episodes 1 --run-dir run {flags}")


# ---- Units ----


def test_degrees_for_radians_are_refused():
    angle = np.linspace([0, -2], [0.5, 2], 10)
    env = env_with(Box(-np.pi, np.pi, (2,)))
    np.savez("radians.npz", **D4RL | {"observations": 1.6 * angle})  # a little out of bounds
    np.savez("degrees.npz", **D4RL | {"observations": angle * [1, 57.3]})
    assert len(read("radians.npz", env).end) == 10
    with refused("observations is in other units", "number 1 goes from -115 to 115", "100% of it", "-3.14 to 3.14"):
        read("degrees.npz", env)
    assert read("degrees.npz", env, accept=["units"]).obs.max() == pytest.approx(114.6)


def test_actions_scaled_to_one_do_not_fit_a_range_of_pixels():
    np.savez("data.npz", **D4RL | {"actions": np.linspace([-1, 1], [1, -1], 10)})
    with refused("actions is in other units", "0 to 512"):
        read("data.npz", env_with(action_space=Box(0, 512, (2,))))


def test_an_experts_unclipped_actions_are_ordinary():
    env = env_with(Box(-np.inf, np.inf, (11,)), Box(-1, 1, (3,)), limit=1000)
    (note,) = read(shared_file("demos/hopper_expert_cs285.hdf5"), env).notes
    assert note.startswith("43.7%") and "clipped" in note


# ---- Time ----


def vector_log(env_id, count, steps, mode, act=None):
    """As (steps, environments) reshaped to rows."""
    envs = gym.make_vec(env_id, count, "sync", vector_kwargs={"autoreset_mode": mode})
    envs.action_space.seed(0)
    obs = envs.reset(seed=0)[0]
    rows = []
    for _ in range(steps):
        action = np.array(list(map(act, obs))) if act else envs.action_space.sample()
        after, reward, terminated, truncated, _ = envs.step(action)
        rows.append((obs, action, reward, terminated, truncated))
        obs = after
    return {key: np.concatenate(column) for key, column in zip(D4RL, zip(*rows, strict=True), strict=True)}


@pytest.mark.parametrize(
    "env_id, count, steps", [("Pendulum-v1", 4, 400), ("Pendulum-v1", 2, 150), ("CartPole-v1", 8, 100)]
)
def test_interleaved_environments_are_refused(env_id, count, steps):
    arrays = vector_log(env_id, count, steps, "SameStep")
    np.savez("data.npz", **arrays)
    for env in (gym.make(env_id), None):
        with refused("not in time order", f"{count} environments", "--accept order"):
            read("data.npz", env)

    for key, rows in arrays.items():
        arrays[key] = rows.reshape(steps, count, -1).swapaxes(0, 1).reshape(rows.shape)
    np.savez("data.npz", **arrays)
    assert len(read("data.npz", gym.make(env_id)).end) == count * steps


def test_a_quick_gait_is_not_taken_for_several_environments():
    phase = np.cumsum(np.random.default_rng(0).normal(np.pi / 2, 0.05, 1000))
    legs = np.stack([np.sin(phase + lag) for lag in (0, 1, 2)], 1)
    np.savez("data.npz", observations=legs, actions=legs)
    assert len(read("data.npz").end) == 1000


def test_a_controller_that_alternates_is_not_taken_for_two_environments():
    np.savez("data.npz", **vector_log("CartPole-v1", 1, 1200, "SameStep", experts.cartpole))
    assert lengths(read("data.npz").end).tolist() == [500, 500, 200]


@pytest.mark.parametrize(
    "rewards, env_id", [("dense", ""), ("sparse", "Pendulum-v1"), ("sparse", ""), ("none", "Pendulum-v1")]
)
def test_the_row_that_next_step_autoreset_leaves_is_dropped(rewards, env_id):
    arrays = vector_log("Pendulum-v1", 1, 1005, "NextStep")
    if rewards == "sparse":
        arrays["rewards"] = arrays["rewards"] < -9
    if rewards == "none":
        del arrays["rewards"]
    np.savez("data.npz", **arrays)
    episodes = read("data.npz", gym.make(env_id) if env_id else None)
    assert lengths(episodes.end).tolist() == [200] * 5
    assert np.array_equal(episodes.obs, np.delete(arrays["observations"], np.s_[200::201], 0))
    assert len(read("data.npz", accept=["resets"]).end) == 1005


def test_autoreset_rows_are_dropped_from_several_environments_too():
    arrays = {key: rows.reshape(450, 3, -1) for key, rows in vector_log("Pendulum-v1", 3, 450, "NextStep").items()}
    arrays["timeouts"][-1] = True
    np.savez("data.npz", **{key: rows.swapaxes(0, 1).reshape(1350, -1) for key, rows in arrays.items()})
    assert lengths(read("data.npz").end).tolist() == [200, 200, 48] * 3

    lines = ["env,episode,obs,action,reward"]
    for step, env in np.ndindex(450, 3):
        numbers = [arrays[key][step, env, 0] for key in ("observations", "actions", "rewards")]
        lines.append(",".join(map(str, [env, arrays["timeouts"][:step, env].sum(), *numbers])))
    Path("log.csv").write_text("\n".join(lines))
    assert lengths(read("log.csv").end).tolist() == [200] * 6 + [48] * 3


def test_autoreset_rows_are_dropped_where_a_fall_earns_nothing_either():
    arrays = vector_log("CartPole-v1", 1, 200, "NextStep")
    arrays["observations"] = np.zeros(200)  # so that the rewards alone show it
    last_fall = arrays["terminals"].nonzero()[0][-1]
    arrays = {key: rows[: last_fall + 1] for key, rows in arrays.items()}
    np.savez("data.npz", **arrays | {"rewards": arrays["rewards"] * ~arrays["terminals"]})
    assert len(read("data.npz").end) == arrays["rewards"].sum() < last_fall


def test_episodes_of_one_step_lose_no_row():
    np.savez("data.npz", observations=OBS, actions=ACTIONS, rewards=np.arange(10) % 4 == 0, terminals=np.ones(10))
    assert len(read("data.npz").end) == 10


def test_sparse_rewards_and_long_episodes_lose_no_row():
    arrays = vector_log("Pendulum-v1", 1, 1000, "SameStep")
    np.savez("data.npz", **arrays | {"rewards": np.zeros(1000)})
    for limit in (200, 199, 50):
        episodes = read("data.npz", gym.make("Pendulum-v1", max_episode_steps=limit))
        assert lengths(episodes.end).tolist() == [200] * 5


# ---- Its own account of itself ----


def probe(**kwargs):
    return gym.make("probe_envs:Probe-v0", **kwargs)


@only(READERS)
def test_every_script_opens_a_minari_datasets_own_environment(script):
    write_minari("probe/mine-v0", env=gym.wrappers.RescaleAction(probe(length=3), -5.0, 5.0))
    args = choose_env(script.parse(["--dataset", "probe/mine-v0"]))
    with common.make_env(args) as env:
        assert env.unwrapped.length == 3 and env.action_space == Box(-5, 5, (2,))
        assert len(read(args, env).end) == 10


@pytest.mark.parametrize(
    "make, phrase",
    [
        (lambda: gym.wrappers.RescaleAction(probe(), -5.0, 5.0), "with length=3"),
        (lambda: probe(length=3), "through RescaleAction"),
        (lambda: gym.wrappers.RescaleAction(probe(length=3), -6.0, 6.0), "through RescaleAction"),
        (env_with, "in Probe-v0"),
    ],
)
def test_another_environment_than_the_recorded_one_is_refused(make, phrase):
    write_minari("probe/mine-v0", env=gym.wrappers.RescaleAction(probe(length=3, bonus=0), -5.0, 5.0))
    with refused(phrase, "--accept env"):
        read("probe/mine-v0", make())
    assert len(read("probe/mine-v0", make(), accept=["env"]).end) == 10


def test_a_file_cannot_ask_for_any_wrapper():
    write_minari("probe/mine-v0", env=gym.wrappers.RescaleAction(probe(), -5.0, 5.0))
    path = Path("probe/mine-v0/data/metadata.json")
    path.write_text(path.read_text().replace("RescaleAction", "Mine"))
    with refused("through Mine", "--wrappers"):
        alone(SFBC, "--dataset probe/mine-v0")


def test_several_tasks_need_a_choice():
    np.savez("data.npz", **D4RL)
    source = Source("data.npz", {}, None)
    with opened(source) as recording:
        recording.labels.task = ["push", "pull", "push"]
        with refused("2 tasks", "'push', 'pull'", "--only-tasks"):
            checks.check(source, recording)
        source.args.only_tasks = ("push",)
        kept = checks.repaired(source, recording)
        checks.check(source, kept)
        assert kept.reward.tolist() == [0, 1, 2, 3, 6, 7, 8, 9]


@pytest.mark.parametrize(
    "dones, terminals",
    [
        (["0011", "001", "00111"], [3, 11]),  # success, and every last row
        (["0011", "000", "00001"], [3, 11]),  # success alone
        (["0001", "001", "00001"], []),  # every last row, which explains nothing
    ],
)
def test_robomimics_dones(dones, terminals):
    with h5py.File("demos.hdf5", "w") as file:
        for number, flags in enumerate(dones):
            rows = len(flags)
            arrays = {"actions": ACTIONS[:rows], "obs/object": OBS[:rows], "dones": list(map(int, flags))}
            file.create_group(f"data/demo_{number}").update(arrays)
    assert read("demos.hdf5").terminal.nonzero()[0].tolist() == terminals
    if terminals:
        assert lengths(read("demos.hdf5", only_successful=True).end).tolist() == [4, 5]


# ---- Entries ----


def test_a_flat_array_is_split_as_gymnasium_flattens():
    space = Dict([("z", VECTOR), ("mode", Discrete(3, start=1)), ("keys", MultiDiscrete([2, 3])), ("a", NUMBER)])
    space.seed(0)
    seen = [space.sample() for _ in range(10)]
    flat = np.array([gym.spaces.flatten(space, obs) for obs in seen])
    env = env_with(space)
    np.savez("data.npz", **D4RL | {"observations": flat})
    np.testing.assert_allclose(read("data.npz", env).obs, [env.observations.convert(obs) for obs in seen], rtol=1e-6)

    np.savez("data.npz", **D4RL | {"observations": flat[:, ::-1]})
    with refused("not one-hot"):
        read("data.npz", env)


def test_named_actions_need_an_order_too():
    named = {"actions/throttle": ACTIONS[:, 0], "actions/steer": ACTIONS[:, 1]}
    np.savez("data.npz", observations=OBS, **named)
    with refused("--action-keys"):
        read("data.npz", env_with())
    np.testing.assert_allclose(read("data.npz", env_with(), action_keys=["throttle", "steer"]).action, ACTIONS, 1e-6)


def with_counters():
    random = np.random.default_rng(0)
    sensors = {name: random.normal(size=35) for name in ("index_finger", "time_to_go")}
    counters = {"timestamp_ns": 1e9 + 0.1 * np.arange(35), "stage": np.arange(35) // 20, "k": np.arange(35) % 7}
    np.savez("data.npz", action=random.normal(size=(35, 2)), episode_ends=range(7, 36, 7), **sensors, **counters)


def test_what_is_no_sensor_is_used_only_when_asked_for(capsys):
    with_counters()
    assert list(read("data.npz").obs) == ["index_finger", "time_to_go"]
    printed = capsys.readouterr().err
    assert "k, stage, timestamp_ns." in printed and "made of index_finger (1,), time_to_go (1,)." in printed
    assert list(read("data.npz", keys=["stage", "k"]).obs) == ["stage", "k"]
    assert list(read("data.npz", env_with(Dict(stage=NUMBER))).obs) == ["stage"]
    assert len(read("data.npz", accept=["counters"]).obs) == 5


def test_a_sensor_may_have_a_name_like_a_counters():
    wave = np.sin(np.arange(35))
    sensors = {"hand.index": wave, "wheel_ticks": 7 * np.arange(35), "x_t": wave}
    np.savez("data.npz", action=wave, episode_ends=[20, 35], t=np.arange(35) % 20 / 10, **sensors)
    assert list(read("data.npz").obs) == list(sensors)


@pytest.mark.parametrize("dtype", [int, float])
def test_one_rule_says_whether_actions_are_discrete(dtype):
    def kind(actions, env=None, **flags):
        np.savez("flat.npz", **D4RL | {"actions": actions.astype(dtype)})
        np.savez("baselines.npz", obs=OBS, actions=actions.astype(dtype), episode_starts=np.arange(10) == 0)
        (found,) = {read(name, env, **flags).action.dtype.kind for name in ("flat.npz", "baselines.npz")}
        return found

    choices = np.arange(10) % 3
    assert kind(choices) == kind(choices, env_with(action_space=Discrete(3))) == "i"
    assert kind(choices, env_with(action_space=NUMBER)) == kind(choices, accept=["integers"]) == "f"
    assert kind(1000 * choices) == kind(np.stack([choices, choices], 1)) == "f"


# ---- No default environment ----


def test_gail_asks_for_an_environment():
    np.savez("arm.npz", **D4RL)
    with refused("--env", "--algo bc"):
        alone(GAIL, "--dataset arm.npz")


def exported(obs):
    return torch.export.load("run/policy.pt2").module()(torch.tensor(obs), torch.zeros(0))[0]


def test_cloning_needs_no_environment_and_keeps_the_datas_range(spy):
    np.savez("arm.npz", **D4RL | {"actions": ACTIONS / 2 + [0, 2]})
    command = "--algo bc --bc-epochs 150 --bc-lr 0.01 --batch-size 10 --num-demos 0 --dataset arm.npz --export"
    result = alone(GAIL, command)
    assert "return_mean" not in result and result["demo_episodes"] == 3 and alone(GAIL, command) == result
    facts = json.loads(Path("run/policy.json").read_text())
    assert (facts["action_low"], facts["action_high"]) == ([-0.5, 3], [1.5, 4.5])
    action = exported([6.0, 7.0])
    assert action.tolist() == pytest.approx(ACTIONS[3] / 2 + [0, 2], abs=0.1)

    Path("arm.npz").unlink()
    GAIL.cli("--evaluate run/last.pt --export")
    assert exported([6.0, 7.0]).equal(action)
    assert "return_mean" in GAIL.cli("--evaluate run/last.pt --env probe_envs:Probe-v0 --export")
    assert exported([6.0, 7.0]).equal(action)


def test_choices_are_cloned_with_no_environment():
    np.savez("data.npz", **D4RL | {"actions": 2 * (np.arange(10) > 4)})
    alone(GAIL, "--algo bc --bc-epochs 40 --bc-lr 0.01 --num-demos 0 --dataset data.npz")
    GAIL.cli("--evaluate run/last.pt --export")
    assert [exported(obs).item() for obs in ([0.0, 1.0], [18.0, 19.0])] == [0, 2]


# ---- Stored runs ----


def test_a_stored_run_reads_its_recording_as_it_did():
    """In other units, in sorted order, with a clock, and with rows that look like resets."""
    shutil.unpack_archive(ROOT / "tests/stored_runs/format-1-v0.2.0/diffusion_critic.zip")
    saved = checkpoint()
    saved["args"]["dataset"] = "data.npz"
    torch.save(saved, "run/last.pt")
    arrays = probe().unwrapped.get_dataset()
    obs = arrays.pop("observations")[:, ::-1]
    arrays |= {"observations/time": obs[:, 1], "observations/a": obs[:, 0], "actions": 57 * arrays["actions"]}
    np.savez("data.npz", **arrays | {"rewards": ~np.isin(np.arange(35), [7, 14, 21, 28])})

    args = SFBC.parse(["--run-dir", "run"])
    for env in (probe(), None):
        np.testing.assert_allclose(read_offline(args, env).vectors(), obs, rtol=1e-6)
    assert SFBC.cli("--dataset data.npz --run-dir run --total-timesteps 62 --device cpu")["steps"] == 62
    assert read_offline("data.npz", None).vectors().shape == (31, 1)
