"""Zarr stores whose arrays need other codecs."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from data_files import ACTIONS, FRAMES, OBS
from scripts import refused

from folio_envs.data import read
from tools.datasets.data import main

zarr = pytest.importorskip("zarr")


def write_store(codec):
    """A store of format 2, whose camera is said to have that codec."""
    group = zarr.open_group("real.zarr", mode="w", zarr_format=2)
    arrays = {"data/arm/pose": OBS, "data/action": ACTIONS, "meta/episode_ends": np.array([4, 6, 10])}
    for name, array in arrays.items():
        group.create_array(name, data=array)
    group.create_array("data/camera", data=FRAMES, chunks=(1, *FRAMES.shape[1:]))
    path = Path("real.zarr/data/camera/.zarray")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"compressor": codec}))
    return "real.zarr"


@pytest.mark.parametrize("zipped", [False, True])
def test_an_array_that_cannot_be_opened_blocks_no_other(zipped):
    name = write_store({"id": "unheard_of"})
    name = shutil.make_archive("real", "zip", ".", name) if zipped else name
    assert np.array_equal(read(name, keys=["arm.pose"]).obs["arm.pose"], OBS)
    with refused("camera cannot be opened", "unheard_of", "--obs-keys"):
        read(name)


def test_the_summary_opens_only_the_arrays_asked_for(capsys):
    name = write_store({"id": "unheard_of"})
    main([name, "--env", "probe_envs:Probe-v0", "--obs-keys", "arm.pose", "--accept", "units"])
    printed = capsys.readouterr().out
    assert "It fits" in printed and "obs: arm.pose" in printed


def test_a_jpeg_2000_camera(monkeypatch):
    imagecodecs = pytest.importorskip("imagecodecs")
    name = write_store({"id": "imagecodecs_jpeg2k", "level": 50, "numthreads": None})
    for row, frame in enumerate(FRAMES):
        Path(name, f"data/camera/{row}.0.0.0").write_bytes(imagecodecs.jpeg2k_encode(frame, reversible=True))
    assert np.array_equal(read(name).obs["camera"], FRAMES)

    monkeypatch.setitem(sys.modules, "imagecodecs.numcodecs", None)
    with refused("pip install imagecodecs"):
        read(name)
    assert np.array_equal(read(name, images=False).obs["arm.pose"], OBS)
