"""LeRobot's folders: which frame a row gets, depth, plain names, and labels."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scripts import ROOT, refused

from common.migrations import settings_from_1
from folio_envs.data import read
from folio_envs.data.reader import opened
from folio_envs.data.source import Source

av = pytest.importorskip("av")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

FPS = 30
CAMERA = "observation.images.top"
QUIET = {"libx264": {"crf": "0"}, "libx265": {"x265-params": "lossless=1:log-level=none:pools=none"}}


def write_video(shades, codec="libx264", pixel_format="gray", places=None, **options):
    """A frame of each shade, at each of `places`, which are counted in frames."""
    Path("set").mkdir(exist_ok=True)
    with av.open("set/video.mp4", "w") as video:
        stream = video.add_stream(codec, FPS, {"g": "2", "threads": "1"} | QUIET[codec] | options)
        stream.width, stream.height, stream.pix_fmt = 64, 32, pixel_format
        stream.color_range = av.video.reformatter.ColorRange.JPEG  # every shade from 0
        for place, shade in zip(places or range(len(shades)), shades, strict=True):
            pixels = np.full((32, 64), shade, np.uint16 if pixel_format == "gray12le" else np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, pixel_format)
            frame.pts = place
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


def write_set(sizes, spans=None, camera=None, columns=None, features=None):
    """Version 3. `spans` are each episode's first frame in the video, and the one after its last."""
    frame = np.concatenate([np.arange(size) for size in sizes])
    steps = {"episode_index": np.repeat(np.arange(len(sizes)), sizes), "frame_index": frame}
    steps["timestamp"] = np.float32(frame / FPS)
    steps |= {"observation.state": frame / 10, "action": frame / 10} | (columns or {})
    steps = {key: rows for key, rows in steps.items() if rows is not None}
    listed = {key: {"dtype": str(np.asarray(rows).dtype), "shape": [1]} for key, rows in steps.items()}

    listing = {"episode_index": list(range(len(sizes)))}
    if spans:
        listed[CAMERA] = {"dtype": "video", "shape": [32, 64, 3]} | (camera or {})
        starts, stops = np.transpose(spans) / FPS
        zeros = [0] * len(sizes)
        place = {"chunk_index": zeros, "file_index": zeros, "from_timestamp": starts, "to_timestamp": stops}
        listing |= {f"videos/{CAMERA}/{key}": column for key, column in place.items()}
    for folder, table in {"data": steps, "meta/episodes": listing}.items():
        Path("set", folder, "chunk-000").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), f"set/{folder}/chunk-000/file-000.parquet")

    info = {"codebase_version": "v3.0", "fps": FPS, "total_episodes": len(sizes), "video_path": "video.mp4"}
    Path("set/meta/info.json").write_text(json.dumps(info | {"features": listed | (features or {})}))


def as_cells(images, file_format):
    cells = []
    for pixels in images:
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, file_format)
        cells.append({"bytes": file.getvalue(), "path": "frame"})
    return cells


def corners(entry="images.top"):
    return read("set").obs[entry][:, 0, 0, 0].tolist()


def labels(name="set"):
    with opened(Source(name, {}, None)) as recording:
        return recording.labels


# ---- Which frame a row gets ----


@pytest.mark.parametrize("codec", QUIET)
@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
def test_each_row_gets_its_own_frame_wherever_its_episode_starts(codec, order):
    spans = [(0, 7), (7, 20), (20, 25), (25, 40), (40, 50), (50, 61), (61, 70)][::order]
    write_video(range(70), codec)
    write_set([stop - start for start, stop in spans], spans)
    assert corners() == [shade for span in spans for shade in range(*span)]


def test_a_row_gets_the_frame_at_its_timestamp():
    write_video(range(10))
    write_set([3, 2], [(0, 5), (5, 10)], columns={"timestamp": np.array([0, 2.1, 3.9, 1, 4]) / FPS})
    assert corners() == [0, 2, 4, 6, 9]


def test_one_frame_after_the_last_row_is_the_final_observation():
    write_video(range(8))
    write_set([3, 3], [(0, 4), (4, 8)])
    assert corners() == [0, 1, 2, 4, 5, 6]


@pytest.mark.parametrize("stop, phrase", [(12, "8 frames of video. A discarded take"), (7, "3 frames of video. Some")])
def test_a_span_must_hold_a_frame_for_each_row(stop, phrase):
    write_video(range(12))
    write_set([4, 4], [(0, 4), (4, stop)])
    with refused("episode 1 has 4 rows", phrase, "--obs-keys"):
        read("set")
    assert len(read("set", keys=["state"]).end) == 8


@pytest.mark.parametrize("places, row", [([0, 1, 2, 3, 4, 6, 7], 1), (list(range(7)), 3)], ids=["gap", "cut short"])
def test_a_missing_frame_is_named(places, row):
    write_video(range(7), places=places)
    write_set([4, 4], [(0, 4), (4, 8)])
    with refused("video.mp4 has no frame", f"row {row} of episode 1"):
        read("set")


def test_timestamps_must_rise():
    write_video(range(3))
    write_set([3], [(0, 3)], columns={"timestamp": np.array([0, 0, 2]) / FPS})
    with refused("timestamps of episode 0 do not rise"):
        read("set")


# ---- Depth ----


@pytest.mark.parametrize(
    "camera, expected",
    [
        ({"info": {"is_depth_map": True}}, [10, 1377, 10_000]),  # 3.51 (13.5 / 3.51)^(1000 / 4095) - 3.5 metres
        ({"video_info": {"video.is_depth_map": True}}, [10, 1377, 10_000]),
        ({"info": {"is_depth_map": True, "video.use_log": False, "video.depth_max": 4.105}}, [10, 1010, 4105]),
        (
            {"info": {"is_depth_map": True, "depth_unit": "m", "video.shift": 0}},
            [0.01, 0.01 * 1000 ** (1000 / 4095), 10],
        ),
    ],
)
def test_a_depth_video_gives_distances_in_the_cameras_unit(camera, expected):
    write_video([0, 1000, 4095], "libx265", "gray12le")
    write_set([3], [(0, 3)], camera | {"shape": [32, 64, 1]})
    depth = read("set").obs["images.top"]
    assert depth.shape == (3, 32, 64, 1) and depth.dtype == np.float32
    np.testing.assert_allclose(depth[:, 5, 7, 0], expected, rtol=1e-6)


def test_a_video_must_be_what_it_is_marked_as():
    write_video([0, 1000], "libx265", "gray12le")
    write_set([2], [(0, 2)])
    with refused("not marked as depth", "is_depth_map"):
        read("set")
    write_video([0, 100])
    write_set([2], [(0, 2)], {"info": {"is_depth_map": True}})
    with refused("marked as depth", "12-bit"):
        read("set")


@pytest.mark.parametrize("shape", [[8, 6, 1], [1, 8, 6], [8, 6]])
@pytest.mark.parametrize(
    "file_format, depths",
    [
        ("PNG", np.uint16([200, 1001, 60_000])),
        ("TIFF", np.uint16([200, 1001, 0])),
        ("TIFF", np.float32([2, 0.25, 1.5])),
    ],
)
def test_depth_images_keep_their_values(file_format, depths, shape):
    cells = as_cells((np.full((8, 6), depth) for depth in depths), file_format)
    write_set([3], columns={CAMERA: cells}, features={CAMERA: {"dtype": "image", "shape": shape}})
    depth = read("set").obs["images.top"]
    assert depth.shape == (3, 8, 6, 1) and depth[:, 0, 0, 0].tolist() == depths.tolist()


def test_a_stored_run_goes_on_with_the_frames_that_it_began_with():
    stored = settings_from_1({"dataset": "set"}, "diffusion_policy")
    write_video([0, 4095, 0, 4095, 4095], "libx265", "gray12le", places=[0, 1, 3, 4, 5])
    write_set([3], [(0, 6)], {"info": {"is_depth_map": True}}, columns={"timestamp": np.zeros(3)})
    camera = read("set", accept=stored["accept"], depth_as_colour=stored["depth_as_colour"]).obs["images.top"]
    assert camera.shape == (3, 32, 64, 3) and camera.dtype == np.uint8
    assert camera[:2, 0, 0].tolist() == [[0, 0, 0], [255, 255, 255]]


# ---- Names and labels ----


def test_features_may_have_plain_names():
    columns = {"observation.state": None, "action": None, "state": [1.0, 2.0], "actions": [3.0, 4.0]}
    columns |= {"image": as_cells(np.full((2, 8, 8, 3), 9, np.uint8), "PNG"), "prompt": ["a", "b"]}
    columns |= {"index": [0, 1], "task_index": [0, 0], "next.reward": [5.0, 6.0]}
    features = {"image": {"dtype": "image", "shape": [8, 8, 3]}, "prompt": {"dtype": "string", "shape": [1]}}
    write_set([2], columns=columns, features=features)
    episodes = read("set")
    assert list(episodes.obs) == ["image", "state"] and corners("image") == [9, 9]
    assert episodes.obs["state"].tolist() == [[1], [2]] and episodes.action.tolist() == [[3], [4]]


@pytest.mark.parametrize("column", ["task", "__index_level_0__"])
def test_each_episodes_task_and_success(column):
    write_set([2, 2, 2])
    assert labels().task is None and labels().success is None

    write_set([2, 2, 2], columns={"task_index": [1, 1, 0, 0, 1, 0], "next.success": np.arange(6) == 2})
    pq.write_table(pa.table({"task_index": [0, 1], column: ["lift", "öffnen"]}), "set/meta/tasks.parquet")
    assert labels().task == ["öffnen", "lift", "öffnen; lift"]
    assert labels().success.tolist() == [False, True, False]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_the_tasks_that_lerobot_itself_wrote(version):
    shutil.unpack_archive(ROOT / f"tests/data/recordings/lerobot-{version}.zip", "set")
    assert labels().task == ["count"] * 3


@pytest.mark.parametrize("truncated, terminals", [([0, 0, 0, 1, 0, 0], [1]), (None, [])])
def test_done_is_a_termination_only_where_truncation_is_marked_too(truncated, terminals):
    write_set([2, 2, 2], columns={"next.done": [0, 1, 0, 1, 0, 0], "next.truncated": truncated})
    assert read("set").terminal.nonzero()[0].tolist() == terminals
