"""ALOHA's folders, written here from their published layout."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from data_files import ACTIONS, END, EPISODES, FRAMES, OBS
from scripts import refused

from folio_envs.data import read


def padded_jpegs(frames):
    cv2 = pytest.importorskip("cv2")
    files = [cv2.imencode(".jpg", frame)[1].ravel() for frame in frames]
    return np.array([np.pad(file, (0, 2000 - len(file))) for file in files])


def write_aloha(frames=FRAMES, **others):
    Path("aloha").mkdir()
    arrays = {"action": ACTIONS, "observations/qpos": OBS, "observations/qvel": -OBS, "observations/images/top": frames}
    for number, rows in zip((2, 9, 10), EPISODES, strict=True):
        with h5py.File(f"aloha/episode_{number}.hdf5", "w") as file:
            file.update({key: array[rows] for key, array in (arrays | others).items()})


@pytest.mark.parametrize("compressed", [False, True])
def test_a_folder_gives_its_episodes_in_order_with_the_cameras_own_channels(compressed):
    write_aloha(padded_jpegs(FRAMES) if compressed else FRAMES)
    Path("aloha/episode_2_video.mp4").touch()
    Path("aloha/._episode_2.hdf5").touch()
    episodes = read("aloha")
    assert episodes.format == "ALOHA" and list(episodes.obs) == ["images.top", "qpos", "qvel"]
    assert np.array_equal(episodes.obs["qpos"], OBS) and np.array_equal(episodes.obs["qvel"], -OBS)
    assert np.allclose(episodes.action, ACTIONS) and np.array_equal(episodes.end, END)
    assert episodes.obs["images.top"].dtype == np.uint8 and len(episodes.files) == 3
    np.testing.assert_allclose(episodes.obs["images.top"].astype(int), FRAMES, atol=3 if compressed else 0)


def test_one_file_is_one_episode():
    write_aloha()
    assert np.array_equal(read("aloha/episode_9.hdf5").obs["qpos"], OBS[4:6])


def test_a_depth_camera_is_an_image():
    write_aloha(np.full((10, 8, 6), 1234, np.uint16))
    depth = read("aloha").obs["images.top"]
    assert depth.shape == (10, 8, 6, 1) and (depth == 1234).all()


@pytest.mark.parametrize("speed, expected", [(0, ACTIONS), (1, np.hstack([ACTIONS, OBS]))])
def test_a_base_that_moves_is_part_of_the_action(speed, expected):
    write_aloha(base_action=speed * OBS)
    np.testing.assert_allclose(read("aloha").action, expected, rtol=1e-6)


def test_a_bad_episode_is_named():
    write_aloha(padded_jpegs(FRAMES))
    with h5py.File("aloha/episode_9.hdf5", "a") as file:
        file["observations/images/top"][1] = 0
    with refused("episode_9.hdf5", "not a whole JPEG"):
        read("aloha")
    assert np.array_equal(read("aloha", keys=["qpos"]).obs["qpos"], OBS)

    with h5py.File("aloha/episode_9.hdf5", "a") as file:
        del file["observations/qpos"]
        file["observations/qpos"] = OBS[:3]
    with refused("episode_9.hdf5", "qpos has shape (3, 2)"):
        read("aloha")
    Path("aloha/episode_9.hdf5").write_bytes(b"cut short")
    with refused("episode_9.hdf5", "damaged"):
        read("aloha")
