"""The formats with named entries and images, and how a recording is matched to an environment."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from data_files import (
    ACTIONS,
    D4RL,
    EPISODES,
    FRAMES,
    LAYOUTS,
    OBS,
    REWARDS,
    VECTOR,
    assert_the_episodes,
    env_with,
    write_both,
    write_minari,
)
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from scripts import GAIL, ROOT, SFBC, refused, shared_file

from folio_envs.data import read, read_offline

IMAGE, NUMBER = Box(0, 255, FRAMES.shape[1:], np.uint8), Box(-99, 99, (1,))
NO_REWARDS = np.full(10, np.nan)


def recording(name):
    """One that the format's own package wrote."""
    path = ROOT / "tests/data/recordings" / name
    if path.suffix != ".zip":
        return str(path)
    pytest.importorskip("pyarrow")
    shutil.unpack_archive(path, path.stem)
    return path.stem


def with_obs(**entries):
    arrays = {key: rows for key, rows in D4RL.items() if key != "observations"}
    write_both("data", arrays | {f"observations/{name}": rows for name, rows in entries.items()})
    return "data.hdf5"


# ---- Each format ----


@pytest.mark.parametrize(
    "name", ["lerobot-v2.1.zip", "lerobot-v3.0.zip", "d3rlpy2.h5", "imitation.zip", "robomimic.hdf5"]
)
def test_the_makers_files_give_the_same_episodes_to_every_script(name):
    path = recording(name)
    for episodes in (read(path, env_with()), read(path, images=False), read_offline(path, None)):
        assert_the_episodes(episodes)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobots_cameras(version, monkeypatch):
    pytest.importorskip("av")
    folder = recording(f"lerobot-{version}.zip")
    episodes = read(folder)
    assert episodes.format == f"LeRobot {version}" and list(episodes.obs) == ["images.top", "images.wrist", "state"]
    assert np.array_equal(episodes.obs["images.wrist"], FRAMES) and episodes.obs["images.top"].dtype == np.uint8
    np.testing.assert_allclose(episodes.obs["images.top"].astype(int), FRAMES, atol=6)  # each frame is 20 from the next

    video = next(path for path in episodes.files if path.suffix == ".mp4")
    video.write_bytes(video.read_bytes()[:300])
    with refused(video.name, "damaged"):
        read(folder)
    video.unlink()
    with refused(video.name, "missing"):
        read(folder)
    monkeypatch.setitem(sys.modules, "av", None)
    with refused("pip install av"):
        read(folder)
    assert_the_episodes(read(folder, env_with()))  # with no video decoded


@pytest.mark.parametrize(
    "change, phrase",
    [({"codebase_version": "v1.6"}, "v1.6"), ({"video_path": "../x.mp4"}, "outside"), ({"features": {}}, "lacks")],
)
def test_a_bad_lerobot_folder_is_named(change, phrase):
    path = Path(recording("lerobot-v3.0.zip"), "meta/info.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with refused("lerobot-v3.0", phrase):
        read("lerobot-v3.0")


def test_d3rlpys_tuples_and_imitations_images():
    episodes = read(recording("d3rlpy2-tuple.h5"), env_with(Tuple([VECTOR, Box(0, 255, (3, 8, 8), np.uint8)])))
    assert episodes.obs["vector"].tolist() == OBS.tolist() and episodes.obs["image.1"].dtype == np.uint8
    assert np.array_equal(episodes.obs["image.1"], np.moveaxis(FRAMES[:, :8, :8], -1, 1))

    episodes = read(recording("imitation-images.zip"))
    assert np.array_equal(episodes.obs, FRAMES[:, :8, :8]) and episodes.obs.dtype == np.uint8
    assert episodes.action.tolist() == [0, 1, 2] * 3 + [0] and episodes.action.dtype == np.int64


def test_robomimic_needs_only_obs_and_actions_and_counts_past_nine():
    with h5py.File("demos.hdf5", "w") as file:
        for number, rows in zip((2, 9, 10), EPISODES, strict=True):
            arrays = {"actions": ACTIONS[rows], "obs/object": OBS[rows], "obs/agentview_image": FRAMES[rows]}
            file.create_group(f"data/demo_{number}").update(arrays)
    assert_the_episodes(read("demos.hdf5", env_with(Dict(object=VECTOR))), reward=NO_REWARDS)
    assert np.array_equal(read("demos.hdf5", env_with(IMAGE)).obs, FRAMES)

    with h5py.File("demos.hdf5", "a") as file:
        file.move("data/demo_9/obs/object", "data/demo_9/obs/other")
    with refused("episode 1", "other"):
        read("demos.hdf5")


def write_zarr(version):
    group = pytest.importorskip("zarr").open_group("push.zarr", mode="w", zarr_format=version)
    arrays = {"data/state": OBS, "data/action": ACTIONS, "data/img": np.float32(FRAMES)}
    for name, array in (arrays | {"meta/episode_ends": np.array([4, 6, 10])}).items():
        group.create_array(name, data=array, chunks=(3, *array.shape[1:]))


@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_store_as_a_folder_or_a_zip(version):
    write_zarr(version)
    for name in (
        "push.zarr",
        shutil.make_archive("a", "zip", "push.zarr"),
        shutil.make_archive("b", "zip", ".", "push.zarr"),
    ):
        assert_the_episodes(read(name, env_with()), reward=NO_REWARDS)
    image = read("push.zarr").obs["img"]
    assert image.dtype == np.uint8 and np.array_equal(image, FRAMES)


def test_a_zarr_array_is_never_unpickled():
    write_zarr(2)
    path = Path("push.zarr/data/state/.zarray")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compressor": {"id": "pickle"}}))
    with refused("push.zarr", "pickle"):
        read("push.zarr")


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minaris_nested_entries_and_images(storage):
    pytest.importorskip("pyarrow")

    def observe(obs):
        return {"camera": FRAMES[obs[:, 0].astype(int) // 2], "arm": (obs[:, :1], obs[:, 1:])}

    space = Dict(camera=IMAGE, arm=Tuple([Box(-99, 99, (1,), np.float64)] * 2))
    write_minari("probe/camera-v0", observe, observation_space=space, data_format=storage)
    episodes = read("probe/camera-v0", env_with(space))
    assert episodes.obs["vector"].tolist() == OBS.tolist() and episodes.obs["image.camera"].dtype == np.uint8
    np.testing.assert_allclose(episodes.obs["image.camera"].astype(int), FRAMES, atol=3)  # they are JPEGs
    assert_the_episodes(read("probe/camera-v0", images=False))


def test_peoples_push_t_demonstrations():
    pytest.importorskip("zarr")
    low = read(shared_file("pusht/pusht_lowdim.npz"))
    assert (low.end.sum(), low.obs["keypoint"].shape) == (206, (25_650, 9, 2))
    episodes = read(shared_file("pusht/pusht.zip"), keys=["state"])
    assert np.array_equal(episodes.obs["state"], low.obs["state"]) and np.array_equal(episodes.end, low.end)


# ---- Size ----


def test_a_file_that_cannot_fit_in_memory_is_refused_before_it_is_read():
    with h5py.File(with_obs(state=OBS), "a") as file:
        file.create_dataset("observations/camera", (10, 10**6, 10**6, 3), np.uint8, chunks=(1, 8, 8, 3))
    with refused("data.hdf5", "30,000.0 GB", "--obs-keys"):
        read("data.hdf5")
    assert_the_episodes(read("data.hdf5", images=False))

    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("observations.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"shape": (10**12, 2), "fortran_order": False, "descr": "<f4"})
    with refused("huge.npz", "8,000.0 GB"):
        read("huge.npz")


def test_arrays_are_read_in_blocks(monkeypatch):
    monkeypatch.setattr("folio_envs.data.column.BLOCK", 6)
    write_both("data", LAYOUTS["final observations"])
    assert_the_episodes(read("data.hdf5"))
    with refused("not finite, first in row 7"):
        read(with_obs(state=np.where(OBS == 15, np.nan, OBS)))


# ---- Episode ends ----


def test_shuffled_rows_serve_imitation_but_not_offline_rl(capsys):
    write_both("data", D4RL | {"next_observations": OBS[::-1]})
    assert_the_episodes(read("data.npz"))
    assert "not in time order" in capsys.readouterr().err
    with refused("time order"):
        read_offline("data.npz", None)


@pytest.mark.parametrize(
    "stops, limit, terminals",
    [([5, 7, 10], None, []), ([5, 7, 10], 5, [6, 9]), ([5, 7, 10], 4, []), ([4, 6, 10], 9, [5])],
)
def test_where_no_reason_is_recorded_an_episode_under_the_time_limit_terminated(stops, limit, terminals):
    np.savez("data.npz", **LAYOUTS["diffusion policy"] | {"episode_ends": stops})
    assert read("data.npz", env_with(limit=limit)).terminal.nonzero()[0].tolist() == terminals


def test_an_array_under_nearly_the_right_name_is_pointed_out():
    np.savez("data.npz", observations=np.ones((4, 2)), actions=np.ones(4), reward=np.ones(4), terminal=np.ones(4))
    assert "Not used: reward, terminal." in " ".join(read("data.npz").notes)


def test_surplus_observations_must_be_one_for_each_episode():
    write_both("data", D4RL | {"observations": np.zeros((12, 2))})
    with refused("12 observations for 10 actions in 3 episodes"):
        read("data.npz")


# ---- Entries ----


def test_entries_are_matched_by_name_and_size(capsys):
    path = with_obs(b=OBS[:, 0], a=OBS[:, 1], spare=OBS)
    assert_the_episodes(read(path, env_with(Dict([("b", NUMBER), ("a", NUMBER)]))), OBS[:, ::-1])
    assert "lacks them: spare" in capsys.readouterr().err
    with refused("lacks the observation entries c", "a (1,), b (1,), spare (2,)"):
        read(path, env_with(Dict(a=NUMBER, c=NUMBER)))
    with refused("observations/a", "(10, 2)"):
        read(path, env_with(Dict(a=VECTOR, spare=NUMBER)))  # the same width in all
    assert_the_episodes(read(path, env_with(Dict(x=NUMBER, y=NUMBER)), keys=["x=b", "y=a"]))


def test_where_one_side_has_no_names_the_order_is_the_users_or_gymnasiums(capsys):
    path = with_obs(b=OBS[:, 0], a=OBS[:, 1])
    with refused("unknown order", "--obs-keys a b"):
        read(path, env_with())
    assert_the_episodes(read(path, env_with(), flat_order="sorted"), OBS[:, ::-1])
    assert "is made of a (1,), b (1,)" in capsys.readouterr().err
    assert_the_episodes(read(path, env_with(), keys=["b", "a"]))
    with refused("a (1,), b (1,)", "(3,)"):
        read(path, env_with(Box(0, 1, (3,))))
    with refused("no entry c"):
        read(path, keys=["c"])

    write_both("data", D4RL)
    episodes = read("data.npz", env_with(Dict([("b", NUMBER), ("a", NUMBER)])))
    assert episodes.obs["b"].tolist() == OBS[:, :1].tolist() and "this order: b (1), a (1)" in capsys.readouterr().err
    with refused("(10, 2)", "a (1), b (2)"):
        read("data.npz", env_with(Dict(a=NUMBER, b=VECTOR)))


def test_discrete_parts_are_converted_as_the_environments_are():
    write_both("data", {"observations": [[1, 0], [3, 1]], "actions": [[0, 2], [1, 1]]})
    episodes = read("data.npz", env_with(Tuple([Discrete(3, start=1), Discrete(2)]), MultiDiscrete([2, 3])))
    assert episodes.obs.tolist() == [[1, 0, 0, 1, 0], [0, 0, 1, 0, 1]] and episodes.action.tolist() == [2, 4]
    with refused("observations holds [3.]", "Discrete(3)"):
        read("data.npz", env_with(Tuple([Discrete(3), Discrete(2)]), MultiDiscrete([2, 3])))


def test_an_image_must_have_the_environments_layout_and_range():
    with refused("(10, 64, 96, 3)", "(10, 3, 64, 96)"):
        read(with_obs(camera=FRAMES), env_with(Box(0, 255, (3, 64, 96), np.uint8)))
    with refused("whole numbers from 0 to 255"):
        read(with_obs(camera=FRAMES / 255), env_with(IMAGE))
    with refused("takes no images"):
        read_offline("data.hdf5", None)


@pytest.mark.parametrize("script", [GAIL, SFBC], ids=["gail", "diffusion_critic"])
def test_both_scripts_learn_from_the_entries_that_are_named(script, capsys):
    path = with_obs(arm=OBS, spare=OBS, camera=FRAMES)
    with refused("--obs-keys"):
        script.train(f"--dataset {path}")
    result = script.train(f"--dataset {path} --obs-keys arm --total-timesteps 5")
    expected = REWARDS[:4].sum() if script is GAIL else REWARDS.sum() / 3  # it takes one episode
    assert result["demo_return_mean" if script is GAIL else "data_return_mean"] == expected


def test_demonstrations_need_no_whole_next_observations_and_may_have_whole_continuous_actions():
    rows = {"actions": np.full((4, 2), 2), "next_observations": np.full((4, 2), np.nan)}
    np.savez("a.npz", **rows, observations=np.ones((4, 2)))
    np.savez("b.npz", **rows, obs=np.ones((4, 2)), episode_starts=np.arange(4) == 0)
    for name in ("a.npz", "b.npz"):
        assert read(name, env_with()).action.tolist() == [[2, 2]] * 4
