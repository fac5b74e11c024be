"""Time the reading of each format at two sizes, in CPU seconds, and write benchmarks/results/read-time.csv.

python benchmarks/speed/read_time.py    # needs the extras lerobot, zarr and minari
"""

import gc
import json
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import av
import h5py
import numpy as np
import pyarrow as pa
import zarr
from gymnasium.spaces import Box
from minari.serialization import serialize_space
from pyarrow import csv, parquet
from run import RESULTS, write_rows

from folio_envs.data import read

LENGTH = 200  # of an episode


class Data:
    """Random rows of Hopper's widths. Each method writes them to `path` in one format."""

    def __init__(self, rows: int) -> None:
        random = np.random.default_rng(0)
        self.obs, self.action = random.random((rows, 11), np.float32), random.random((rows, 3), np.float32)
        self.reward, (self.episode, self.step) = random.random(rows), np.divmod(np.arange(rows), LENGTH)
        self.episodes = list(enumerate(np.arange(rows).reshape(-1, LENGTH)))
        self.arrays: dict[str, Any] = {"observations": self.obs, "actions": self.action, "rewards": self.reward}

    def hdf5(self, path: Path) -> None:
        with h5py.File(path, "w") as file:
            file.update(
                self.arrays | {"timeouts": self.step == LENGTH - 1, "next_observations": np.roll(self.obs, -1, 0)}
            )

    def npz(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, allow_pickle=False, timeouts=self.step == LENGTH - 1, **self.arrays)

    def log(self) -> pa.Table:
        columns = {f"obs_{i}": x for i, x in enumerate(self.obs.T)}
        columns |= {f"action_{i}": x for i, x in enumerate(self.action.T)}
        return pa.table({"episode": self.episode, "reward": self.reward} | columns)

    def csv(self, path: Path) -> None:
        csv.write_csv(self.log(), path)

    def parquet(self, path: Path) -> None:
        parquet.write_table(self.log(), path)

    def d3rlpy2(self, path: Path) -> None:
        with h5py.File(path, "w") as file:
            file["num_episodes"] = len(self.episodes)
            for number, rows in self.episodes:
                file.update({f"{key}_{number}": array[rows] for key, array in self.arrays.items()})
                file[f"terminated_{number}"] = False

    def robomimic(self, path: Path) -> None:
        with h5py.File(path, "w") as file:
            for number, rows in self.episodes:
                arrays = {"obs/object": self.obs[rows], "actions": self.action[rows], "rewards": self.reward[rows]}
                file.create_group(f"data/demo_{number}").update(arrays)

    def minari(self, path: Path) -> None:
        path.mkdir()
        spaces = {"observation_space": Box(0, 1, (11,)), "action_space": Box(0, 1, (3,))}
        metadata = {key: serialize_space(space) for key, space in spaces.items()}
        (path / "metadata.json").write_text(json.dumps(metadata | {"total_episodes": len(self.episodes)}))
        with h5py.File(path / "main_data.hdf5", "w") as file:
            for number, rows in self.episodes:
                arrays = {key: array[rows] for key, array in self.arrays.items()} | {"terminations": rows < 0}
                file.create_group(f"episode_{number}").update(arrays | {"observations": self.obs[[*rows, 0]]})

    def zarr(self, path: Path) -> None:
        group, ends = zarr.open_group(path, mode="w", zarr_format=2), LENGTH * (1 + np.arange(len(self.episodes)))
        arrays: dict[str, Any] = {"data/state": self.obs, "data/action": self.action, "meta/episode_ends": ends}
        for name, array in arrays.items():
            group.create_array(name, data=array, chunks=(LENGTH, *array.shape[1:]))

    def imitation_folder(self, path: Path) -> None:
        path.mkdir()
        table = pa.Table.from_pylist(
            [
                {"obs": list(self.obs[[*rows, 0]]), "acts": list(self.action[rows]), "terminal": True}
                for _, rows in self.episodes
            ]
        )
        with pa.ipc.new_stream(path / "data.arrow", table.schema) as stream:
            stream.write_table(table)
        (path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))

    def lerobot_with_video(self, path: Path) -> None:
        """Version 3, with frames of 16 x 16."""
        key, numbers = "observation.image", np.arange(len(self.episodes))
        steps = {
            "observation.state": self.obs,
            "action": self.action,
            "episode_index": self.episode,
            "frame_index": self.step,
        }
        places = {"chunk_index": 0 * numbers, "file_index": 0 * numbers, "from_timestamp": numbers * LENGTH / 10}
        listing = {"episode_index": numbers} | {f"videos/{key}/{name}": column for name, column in places.items()}
        for folder, columns in {"data/chunk-000": steps, "meta/episodes/chunk-000": listing}.items():
            (path / folder).mkdir(parents=True)
            parquet.write_table(pa.table({name: list(x) for name, x in columns.items()}), path / folder / "0.parquet")

        features = {name: {"dtype": str(x.dtype), "shape": x.shape[1:] or (1,)} for name, x in steps.items()}
        features[key] = {"dtype": "video", "shape": (16, 16, 3)}
        info = {"codebase_version": "v3.0", "fps": 10, "total_episodes": len(numbers), "video_path": "video.mp4"}
        (path / "meta/info.json").write_text(json.dumps(info | {"features": features}))

        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8)).reformat(format="yuv420p")
        with av.open(path / "video.mp4", "w") as video:
            stream = video.add_stream("mpeg4", rate=10, width=16, height=16)
            for frame.pts in range(len(self.obs)):
                video.mux(stream.encode(frame))
            video.mux(stream.encode())


def seconds(write: Callable[[Data, Path], None], rows: int) -> float:
    with TemporaryDirectory() as folder:
        path = Path(folder, f"data.{write.__name__}")
        write(Data(rows), path)
        assert len(read(str(path)).end) == rows
        return min(timeit.repeat(partial(read, str(path)), "gc.enable()", time.process_time, 2, 1, {"gc": gc}))


def main() -> None:
    rows = []
    for name in [
        "hdf5",
        "npz",
        "csv",
        "parquet",
        "d3rlpy2",
        "robomimic",
        "minari",
        "zarr",
        "imitation_folder",
        "lerobot_with_video",
    ]:
        size = 4000 if "video" in name else 100_000 if name in ("hdf5", "npz", "parquet") else 20_000
        small, large = (seconds(getattr(Data, name), count) for count in (size, 10 * size))
        times = {"cpu_seconds": round(small, 3), "cpu_seconds_10x": round(large, 3), "ratio": round(large / small, 1)}
        rows.append({"format": name, "rows": size} | times)
    write_rows(rows, RESULTS / "read-time.csv")


if __name__ == "__main__":
    main()
