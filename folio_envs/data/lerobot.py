"""LeRobot's folders: Parquet files of steps, and MP4 files of each camera.

Version 2 has one of each for an episode. In version 3 they hold many, and meta/episodes says where each one lies.
"""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._common import require
from .arrow import as_array
from .column import Column, Entries
from .ends import fell_short
from .episodes import lengths
from .frames import Clip, decode_clips, decode_images
from .source import Recording, Source, one_per_row


def read_lerobot(source: Source, folder: Path) -> Recording:
    dataset = Dataset(source, folder)
    obs = dataset.entries("observation")
    action = dataset.entries("action")
    end = dataset.end

    key = next((key for key in ("next.reward", "reward") if key in dataset.features), "")
    reward = dataset.numbers(key) if key else np.full(len(end), np.nan)
    done = dataset.numbers("next.done") != 0 if "next.done" in dataset.features else end
    if end.sum() != dataset.info["total_episodes"]:
        source.note(f"It holds {end.sum():,} of the {dataset.info['total_episodes']:,} episodes that it lists.")
    return Recording(f"LeRobot {dataset.version}", obs, action, reward, fell_short(source, end) & done, end)


class Dataset:
    def __init__(self, source: Source, folder: Path) -> None:
        self.source = source
        self.folder = folder
        self.info = json.loads((folder / "meta/info.json").read_bytes())
        self.version = str(self.info.get("codebase_version"))
        remedy = "Versions 2 and 3 are read; LeRobot has scripts that convert to them."
        require(self.version.startswith(("v2.", "v3.")), f"{source.name} is of LeRobot {self.version}. {remedy}")

        self.parquet = source.library("pyarrow.parquet", "lerobot")
        self.features = self.info["features"]
        self.tables = sorted(folder.glob("data/*/[!.]*.parquet"), key=lambda path: (path.parent, len(path.name), path))
        self.listings = sorted(folder.glob("meta/episodes/*/[!.]*.parquet"))
        require(self.tables, f"{source.name} has no Parquet files in data/. Fetch the whole data set.")
        source.files = [folder / "meta/info.json", *self.listings, *self.tables]
        self.rows = sum(self.parquet.read_metadata(path).num_rows for path in self.tables)

        episode = self.numbers("episode_index")
        frame = self.numbers("frame_index")
        self.end = np.append(np.diff(episode) != 0, True)
        self.episodes = episode[self.end].astype(int).tolist()
        whole = (frame == np.concatenate([np.arange(size) for size in lengths(self.end)])).all()
        require(whole, f"{source.name}: frame_index does not count 0, 1, 2, ... through each episode.")

    def batches(self, key: str) -> Iterator[Any]:
        for path in self.tables:
            with self.parquet.ParquetFile(path) as file:
                require(key in file.schema_arrow.names, f"{path} lacks {key}, which meta/info.json lists.")
                yield from (batch[key] for batch in file.iter_batches(4096, columns=[key]))

    def numbers(self, key: str) -> np.ndarray:
        return one_per_row(self.column(key), self.rows)

    def entries(self, kind: str) -> Entries:
        """observation.state is the entry `state`, and observation.images.top is `images.top`."""
        keys = [key for key in self.features if key.partition(".")[0] == kind]
        keys = [kind] if kind in keys else [key for key in keys if self.features[key]["dtype"] != "string"]
        require(keys, f"{self.source.name} has no {kind}. Its features are {', '.join(self.features)}.")
        entries = {key.partition(".")[2]: self.column(key) for key in keys}
        self.source.require_room(entries, kind)
        return entries

    def column(self, key: str) -> Column:
        name = f"{self.source.name}: {key}"
        kind = self.features[key]["dtype"]
        shape = (*self.features[key]["shape"],)
        if kind not in ("video", "image"):

            def numbers() -> Iterator[np.ndarray]:
                return (as_array(batch, name).reshape(len(batch), *shape) for batch in self.batches(key))

            return Column(name, (self.rows, *shape), np.dtype(kind), numbers)

        shape = (*shape[1:], shape[0]) if shape[0] <= 4 < shape[2] else shape  # it may be listed with channels first
        if kind == "image":
            blocks = partial(self.images, key, shape)
            return Column(name, (self.rows, *shape), np.dtype(np.uint8), blocks)
        clips = list(self.clips(key))
        files = sorted({clip.path for clip in clips})
        return Column(name, (self.rows, *shape[:2], 3), np.dtype(np.uint8), partial(self.video, clips), files)

    def images(self, key: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        return decode_images((cell.as_py() for batch in self.batches(key) for cell in batch.field("bytes")), shape)

    def video(self, clips: list[Clip]) -> Iterator[np.ndarray]:
        return decode_clips(self.source.library("av", "lerobot"), clips, self.info["fps"])

    def clips(self, key: str) -> Iterator[Clip]:
        """One for each episode."""
        columns = ["episode_index", *(f"videos/{key}/{x}" for x in ("chunk_index", "file_index", "from_timestamp"))]
        places: dict[int, list[Any]] = {}
        for path in self.listings:
            with self.parquet.ParquetFile(path) as file:
                places |= {
                    row["episode_index"]: [row[x] for x in columns[1:]] for row in file.read(columns).to_pylist()
                }

        for episode, size in zip(self.episodes, lengths(self.end).tolist(), strict=True):
            if self.version.startswith("v2."):
                start = 0.0
                place = {"episode_chunk": episode // self.info["chunks_size"], "episode_index": episode}
            else:
                require(episode in places, f"{self.source.name}: meta/episodes does not list episode {episode}.")
                chunk, number, start = places[episode]
                place = {"chunk_index": chunk, "file_index": number}
            path = Path(self.info["video_path"].format(video_key=key, **place))
            require(not path.anchor and ".." not in path.parts, f"{self.source.name} names a video outside it: {path}")
            yield Clip(self.folder / path, start, size)
