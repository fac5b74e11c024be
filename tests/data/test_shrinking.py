"""Images are shrunk as they are read, to the pixels that the policy gets from a live camera."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from data_files import ACTIONS, END, OBS, VECTOR, env_with
from gymnasium.spaces import Box, Dict, Tuple
from scripts import DIFFUSION_POLICY, refused
from tqdm import tqdm

import common
from folio_envs.data import NoEnv, frames, read
from folio_envs.data.column import Column
from folio_envs.data.reader import read_demonstrations
from tools.datasets.data import thumbnails

CAMERAS = {
    "colour": Box(0, 255, (30, 41, 3), np.uint8),
    "channels first": Box(0, 255, (3, 30, 41), np.uint8),
    "stacked": Box(0, 255, (2, 30, 41, 3), np.uint8),
    "grey": Box(0, 255, (30, 41), np.uint8),
    "planes": Box(0, 1, (30, 41, 2), np.uint8),
    "depth": Box(0, 4000, (30, 41, 1)),
    "small": Box(0, 255, (6, 6, 3), np.uint8),
}


def record(camera, name="camera", vector="state", path="data.hdf5"):
    camera.seed(0)
    images = np.array([camera.sample() for _ in END])
    with h5py.File(path, "w") as file:
        file.update({f"observations/{name}": images, f"observations/{vector}": OBS})
        file.update({"actions": ACTIONS, "timeouts": END})
    return images


def read_shrunk(env, flags=""):
    script = DIFFUSION_POLICY.module
    args = DIFFUSION_POLICY.args(f"--dataset data.hdf5 --image-size 8 {flags}")
    episodes = read_demonstrations(args, env, lambda space: script.Shrink(space, args))
    env = env or NoEnv.like(episodes)
    policy = script.Policy(env.observation_space, env.action_space, args)
    return episodes, policy, script.Windows(episodes, policy, args)


@pytest.mark.parametrize("has_env", [True, False])
@pytest.mark.parametrize("camera", CAMERAS.values(), ids=CAMERAS)
def test_a_recording_gives_the_pixels_of_the_live_camera_and_holds_them_once(camera, has_env):
    images = record(camera)
    episodes, policy, data = read_shrunk(env_with(Dict(camera=camera, state=VECTOR)) if has_env else None)
    assert policy.images["observation.camera"].shape == camera.shape
    assert max(episodes.obs["camera"].shape[2:]) <= 8
    assert np.shares_memory(data.inputs[1].numpy(), episodes.obs["camera"])
    for row, image in enumerate(images):
        vector, live = policy.prepare({"camera": torch.from_numpy(image), "state": torch.Tensor(OBS[row])})
        assert data.inputs[0][row].equal(vector)
        assert data.inputs[1][row].equal(live) and data.inputs[1].dtype == live.dtype


def test_a_camera_in_a_tuple_or_alone():
    camera = CAMERAS["colour"]
    images = torch.from_numpy(record(camera, "1", "0"))
    for space in (Tuple([VECTOR, camera]), camera):
        _, policy, data = read_shrunk(env_with(space))
        assert data.inputs[1][7].equal(policy.encoders[0].shrink(images[7]))


def test_only_the_shrunk_images_must_fit_in_memory(monkeypatch):
    record(CAMERAS["colour"])
    monkeypatch.setattr(common.machine, "memory_limit", lambda: 10_000)  # they have 36,900 bytes, or shrunk 1,920
    with refused("GB of memory"):
        read("data.hdf5")
    assert read_shrunk(None)[0].obs["camera"].shape == (10, 3, 8, 8)


def test_images_are_checked_before_they_are_shrunk():
    record(CAMERAS["colour"])
    with refused("(30, 41, 3)", "(60, 82, 3)"):
        read_shrunk(env_with(Box(0, 255, (60, 82, 3), np.uint8)))
    with h5py.File("data.hdf5", "a") as file:
        halves = np.float32(file.pop("observations/camera"))
        halves[6] = 0.5
        file["observations/camera"] = halves
    with refused("not whole numbers", "row 6"):
        read_shrunk(env_with(CAMERAS["colour"]))


def test_a_bar_counts_the_frames(monkeypatch, capsys):
    monkeypatch.setattr(frames, "tqdm", lambda **options: tqdm(**options | {"delay": 0}))
    record(CAMERAS["colour"])
    read_shrunk(None)
    printed = capsys.readouterr().err
    assert "Reading observations/camera: 100%" in printed and "10/10" in printed


def test_the_data_command_keeps_thumbnails_and_the_whole_images_range():
    depths = np.full((2, 480, 640, 1), 500.5, np.float32)
    depths[1, 1, 1] = 900
    small, extremes = thumbnails(Column.of(depths, "depth"))
    assert small.shape == (2, 120, 160, 1) and (small == 500.5).all()
    assert (extremes.min(), extremes.max()) == (500.5, 900)


@pytest.mark.slow
def test_the_export_takes_the_cameras_own_size():
    images = record(CAMERAS["colour"])
    DIFFUSION_POLICY.train("--env '' --dataset data.hdf5 --image-size 8 --total-timesteps 2 --export")
    state = torch.zeros(json.loads(Path("run/policy.json").read_text())["state_size"])
    obs = {"camera": torch.from_numpy(images[0]), "state": torch.zeros(2)}
    action, _ = torch.export.load("run/policy.pt2").module()(obs, state)
    assert action.shape == (2,) and action.isfinite().all()
