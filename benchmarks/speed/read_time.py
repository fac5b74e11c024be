"""Time the reading of each format at two sizes, in CPU seconds, and write benchmarks/results/read-time.csv.

python benchmarks/speed/read_time.py    # needs the extras lerobot, zarr and minari
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import av
import h5py
import numpy as np
import pyarrow as pa
import zarr
from gymnasium.spaces import Box
from minari.serialization import serialize_space
from pyarrow import csv, parquet

from benchmarks.shared import RESULTS, Row, write_table
from folio_envs.data import read

LENGTH = 200  # of an episode


class Data:
    """Random rows of Hopper's widths."""

    def __init__(self, rows: int) -> None:
        random = np.random.default_rng(0)
        self.obs = random.random((rows, 11), np.float32)
        self.action = random.random((rows, 3), np.float32)
        self.reward = random.random(rows)
        self.episode, self.step = np.divmod(np.arange(rows), LENGTH)
        self.timeouts = self.step == LENGTH - 1
        self.episodes = np.arange(rows).reshape(-1, LENGTH)  # the numbers of each one's rows
        self.arrays: dict[str, Any] = {"observations": self.obs, "actions": self.action, "rewards": self.reward}

    def with_final_obs(self, rows: np.ndarray) -> np.ndarray:
        """An episode's observations, and one more to stand for that after its last action."""
        return self.obs[[*rows, 0]]

    def log(self) -> pa.Table:
        columns = {"episode": self.episode, "reward": self.reward}
        columns |= {f"obs_{index}": column for index, column in enumerate(self.obs.T)}
        columns |= {f"action_{index}": column for index, column in enumerate(self.action.T)}
        return pa.table(columns)


# ---- A writer for each format ----


def write_hdf5(data: Data, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file.update(data.arrays)
        file["timeouts"] = data.timeouts
        file["next_observations"] = np.roll(data.obs, -1, 0)


def write_npz(data: Data, path: Path) -> None:
    np.savez(path, allow_pickle=False, timeouts=data.timeouts, **data.arrays)


def write_csv(data: Data, path: Path) -> None:
    csv.write_csv(data.log(), path)


def write_parquet(data: Data, path: Path) -> None:
    parquet.write_table(data.log(), path)


def write_d3rlpy2(data: Data, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file["num_episodes"] = len(data.episodes)
        for number, rows in enumerate(data.episodes):
            file.update({f"{key}_{number}": array[rows] for key, array in data.arrays.items()})
            file[f"terminated_{number}"] = False


def write_robomimic(data: Data, path: Path) -> None:
    with h5py.File(path, "w") as file:
        for number, rows in enumerate(data.episodes):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/object"] = data.obs[rows]
            demo["actions"] = data.action[rows]
            demo["rewards"] = data.reward[rows]


def write_minari(data: Data, path: Path) -> None:
    path.mkdir()
    metadata = {
        "observation_space": serialize_space(Box(0, 1, (11,))),
        "action_space": serialize_space(Box(0, 1, (3,))),
        "total_episodes": len(data.episodes),
    }
    (path / "metadata.json").write_text(json.dumps(metadata))

    with h5py.File(path / "main_data.hdf5", "w") as file:
        for number, rows in enumerate(data.episodes):
            episode = file.create_group(f"episode_{number}")
            episode["observations"] = data.with_final_obs(rows)
            episode["actions"] = data.action[rows]
            episode["rewards"] = data.reward[rows]
            episode["terminations"] = np.zeros(LENGTH, bool)


def write_zarr(data: Data, path: Path) -> None:
    group = zarr.open_group(path, mode="w", zarr_format=2)
    ends = data.episodes[:, -1] + 1
    arrays: dict[str, Any] = {"data/state": data.obs, "data/action": data.action, "meta/episode_ends": ends}
    for name, array in arrays.items():
        group.create_array(name, data=array, chunks=(LENGTH, *array.shape[1:]))


def write_imitation_folder(data: Data, path: Path) -> None:
    path.mkdir()
    episodes = []
    for rows in data.episodes:
        episodes.append({"obs": list(data.with_final_obs(rows)), "acts": list(data.action[rows]), "terminal": True})
    table = pa.Table.from_pylist(episodes)
    with pa.ipc.new_stream(path / "data.arrow", table.schema) as stream:
        stream.write_table(table)
    (path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))


def write_lerobot(data: Data, path: Path) -> None:
    """Version 3, with a video of 16 x 16 pixels."""
    camera = "observation.image"
    numbers = np.arange(len(data.episodes))
    steps = {
        "observation.state": data.obs,
        "action": data.action,
        "episode_index": data.episode,
        "frame_index": data.step,
    }
    listing = {
        "episode_index": numbers,
        f"videos/{camera}/chunk_index": np.zeros_like(numbers),
        f"videos/{camera}/file_index": np.zeros_like(numbers),
        f"videos/{camera}/from_timestamp": numbers * LENGTH / 10,
    }
    for folder, columns in [("data/chunk-000", steps), ("meta/episodes/chunk-000", listing)]:
        (path / folder).mkdir(parents=True)
        table = pa.table({name: list(column) for name, column in columns.items()})
        parquet.write_table(table, path / folder / "0.parquet")

    features = {name: {"dtype": str(x.dtype), "shape": x.shape[1:] or (1,)} for name, x in steps.items()}
    features[camera] = {"dtype": "video", "shape": (16, 16, 3)}
    info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": len(numbers), "video_path": "video.mp4"}
    (path / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    write_black_video(len(data.obs), path / "video.mp4")


def write_black_video(frames: int, path: Path) -> None:
    frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8)).reformat(format="yuv420p")
    with av.open(path, "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=16, height=16)
        for index in range(frames):
            frame.pts = index
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


# ---- Timing ----

FORMATS: dict[str, tuple[Callable[[Data, Path], None], int]] = {  # the writer, and the smaller number of rows
    "hdf5": (write_hdf5, 100_000),
    "npz": (write_npz, 100_000),
    "csv": (write_csv, 20_000),
    "parquet": (write_parquet, 100_000),
    "d3rlpy2": (write_d3rlpy2, 20_000),
    "robomimic": (write_robomimic, 20_000),
    "minari": (write_minari, 20_000),
    "zarr": (write_zarr, 20_000),
    "imitation_folder": (write_imitation_folder, 20_000),
    "lerobot_with_video": (write_lerobot, 4000),
}


def seconds(name: str, rows: int) -> float:
    """The quicker of two readings, after one that checks the file."""
    write, _ = FORMATS[name]
    times = []
    with TemporaryDirectory() as folder:
        path = Path(folder, f"data.{name}")
        write(Data(rows), path)
        assert len(read(str(path)).end) == rows
        for _ in range(2):
            began = time.process_time()
            read(str(path))
            times.append(time.process_time() - began)
    return min(times)


def measure(name: str, rows: int) -> Row:
    small = seconds(name, rows)
    large = seconds(name, 10 * rows)
    return {
        "format": name,
        "rows": rows,
        "cpu_seconds": round(small, 3),
        "cpu_seconds_10x": round(large, 3),
        "ratio": round(large / small, 1),
    }


if __name__ == "__main__":
    write_table([measure(name, rows) for name, (_, rows) in FORMATS.items()], RESULTS / "read-time.csv")
