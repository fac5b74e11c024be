"""LeRobot's folders: Parquet files of steps, and MP4 files of each camera.

Version 2 has one of each for an episode. In version 3 they hold many, and meta/episodes says where each one lies.
"""

import json
import math
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .._common import require
from .arrow import as_array
from .column import BLOCK, Column, Entries
from .ends import fell_short
from .episodes import Labels, lengths
from .frames import DEPTH_BITS, LEAVE_OUT, Clip, Depths, Video, decode_images, holds_depth, open_image
from .source import Recording, Source, one_per_row

CAMERAS = ("video", "image")  # among the features' dtypes
REWARD = ("next.reward", "reward")
SUCCESS = ("next.success", "success", "is_success")
NOT_OBSERVED = {
    "action", "actions", "next", "reward", "discount", "done", "success", "is_success", "is_first", "is_last",
    "is_terminal", "timestamp", "index", "frame_index", "episode_index", "task_index", "complementary_info",
}  # fmt: skip
TOLERANCE = 0.25  # time steps by which a frame may differ from its row's timestamp
QUANTISER = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}  # LeRobot's defaults, in metres


def read_lerobot(source: Source, folder: Path) -> Recording:
    dataset = Dataset(source, folder)
    obs = dataset.entries("observation", dataset.under("observation") or dataset.unprefixed())
    action = dataset.entries("action", dataset.under("action") or dataset.under("actions"))
    end = dataset.end

    reward = dataset.optional(REWARD, np.nan)
    done = dataset.optional(("next.done",), 1) != 0
    truncated = dataset.optional(("next.truncated",), 0) != 0
    says_why = {"next.done", "next.truncated"} <= dataset.features.keys()  # `done` alone may mark every last row
    terminal = (end if says_why else fell_short(source, end)) & done & ~truncated
    if end.sum() != dataset.info["total_episodes"]:
        source.note(f"It holds {end.sum():,} of the {dataset.info['total_episodes']:,} episodes that it lists.")
    labels = Labels(success=dataset.successes(), task=dataset.tasks())
    fps = dataset.info.get("fps")
    return Recording(f"LeRobot {dataset.version}", obs, action, reward, terminal, end, labels=labels, fps=fps)


class Dataset:
    def __init__(self, source: Source, folder: Path) -> None:
        self.source = source
        self.folder = folder
        self.info = json.loads((folder / "meta/info.json").read_bytes())
        self.version = str(self.info.get("codebase_version"))
        remedy = "Versions 2 and 3 are read; LeRobot has scripts that convert to them."
        require(self.version.startswith(("v2.", "v3.")), f"{source.name} is of LeRobot {self.version}. {remedy}")
        storage = self.info.get("storage_format") or "lerobot"
        require(storage == "lerobot", f"{source.name} is stored as {storage}. Only LeRobot's Parquet and MP4 are read.")

        self.parquet = source.library("pyarrow.parquet", "lerobot")
        self.features = self.info["features"]
        self.tables = sorted(folder.glob("data/*/[!.]*.parquet"), key=lambda path: (path.parent, len(path.name), path))
        self.listings = sorted(folder.glob("meta/episodes/*/[!.]*.parquet"))
        require(self.tables, f"{source.name} has no Parquet files in data/. Fetch the whole data set.")
        source.files = [folder / "meta/info.json", *self.listings, *self.tables]
        self.rows = sum(self.parquet.read_metadata(path).num_rows for path in self.tables)

        episode = self.numbers("episode_index")
        self.frame = self.numbers("frame_index")
        self.end = np.append(np.diff(episode) != 0, True)
        self.episodes = episode[self.end].astype(int).tolist()
        whole = (self.frame == np.concatenate([np.arange(size) for size in lengths(self.end)])).all()
        require(whole, f"{source.name}: frame_index does not count 0, 1, 2, ... through each episode.")

    # ---- Numbers ----

    def batches(self, key: str) -> Iterator[Any]:
        """Images may be stored here too, so a batch is sized by its rows' width, and a file is not read whole."""
        rows = math.ceil(BLOCK / max(1024, math.prod(self.features[key]["shape"])))
        for path in self.tables:
            with self.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                require(key in file.schema_arrow.names, f"{path} lacks {key}, which meta/info.json lists.")
                yield from (batch[key] for batch in file.iter_batches(rows, columns=[key]))

    def numbers(self, key: str) -> np.ndarray:
        return one_per_row(self.column(key), self.rows)

    def optional(self, keys: tuple[str, ...], default: float) -> np.ndarray:
        """The first of these features that it has."""
        key = next((key for key in keys if key in self.features), "")
        return self.numbers(key) if key else np.full(self.rows, default)

    def by_episode(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, self.end.nonzero()[0][:-1] + 1)

    # ---- Labels ----

    def successes(self) -> np.ndarray | None:
        if not self.features.keys() & SUCCESS:
            return None
        return np.array([rows.any() for rows in self.by_episode(self.optional(SUCCESS, 0))])

    def tasks(self) -> list[str] | None:
        """An episode that goes through several has them all, joined by semicolons."""
        if "task_index" not in self.features:
            return None
        names = self.task_names()
        episodes = self.by_episode(self.numbers("task_index").astype(int))
        indices = [dict.fromkeys(rows.tolist()) for rows in episodes]
        return ["; ".join(str(names.get(index, index)) for index in distinct) for distinct in indices]

    def task_names(self) -> dict[int, str]:
        lines = self.folder / "meta/tasks.jsonl"
        table = self.folder / "meta/tasks.parquet"
        rows = []
        if table.is_file():
            with self.parquet.ParquetFile(table) as file:
                rows = file.read().to_pylist()
        elif lines.is_file():
            rows = [json.loads(line) for line in lines.read_bytes().splitlines() if line.strip()]
        return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}  # pandas' index

    # ---- Observations and actions ----

    def is_readable(self, key: str) -> bool:
        """Text is not."""
        kind = self.features[key]["dtype"]
        return kind in CAMERAS or kind in np.sctypeDict

    def under(self, prefix: str) -> dict[str, str]:
        """Features by their entries' names: observation.state is `state`, and observation.images.top `images.top`."""
        if prefix in self.features:
            return {"": prefix}
        keys = [key for key in self.features if key.startswith(f"{prefix}.") and self.is_readable(key)]
        return {key.partition(".")[2]: key for key in keys}

    def unprefixed(self) -> dict[str, str]:
        """The observations, where they have plain names such as `state` and `image`."""
        keys = [key for key in self.features if key.partition(".")[0] not in NOT_OBSERVED]
        return {key: key for key in keys if self.is_readable(key)}

    def entries(self, kind: str, keys: dict[str, str]) -> Entries:
        require(keys, f"{self.source.name} has no {kind}. Its features are {', '.join(self.features)}.")
        entries = {name: self.column(key) for name, key in keys.items()}
        self.source.require_room(entries, kind)
        return entries

    def column(self, key: str) -> Column:
        name = f"{self.source.name}: {key}"
        kind = self.features[key]["dtype"]
        shape = (*self.features[key]["shape"],)
        if kind in CAMERAS:
            if len(shape) == 2:
                shape = (*shape, 1)
            elif shape[0] <= 4 < shape[2]:  # it is listed with its channels first
                shape = (*shape[1:], shape[0])
            return self.images(name, key, shape) if kind == "image" else self.video(name, key, shape[:2])

        def numbers() -> Iterator[np.ndarray]:
            return (as_array(batch, name).reshape(len(batch), *shape) for batch in self.batches(key))

        return Column(name, (self.rows, *shape), np.dtype(kind), numbers, labels=names_in(self.features[key]))

    # ---- Cameras ----

    def images(self, name: str, key: str, shape: tuple[int, ...]) -> Column:
        """A depth image holds the distances as they were recorded."""

        def files() -> Iterator[bytes]:
            return (cell.as_py() for batch in self.batches(key) for cell in batch.field("bytes"))

        try:
            with open_image(next(files())) as first:
                is_depth = holds_depth(first)
        except OSError:  # it is refused only if this camera is used
            is_depth = False
        if is_depth and not self.source.args.depth_as_colour:
            sides = (*shape[:2], 1)
            return Depths(name, (self.rows, *sides), np.dtype(np.float32), lambda: decode_images(files(), sides))
        return Column(name, (self.rows, *shape), np.dtype(np.uint8), lambda: decode_images(files(), shape))

    def video(self, name: str, key: str, sides: tuple[int, ...]) -> Column:
        """Nothing is asked of the files until the camera is used."""
        feature = self.features[key]
        info = (feature.get("video_info") or {}) | (feature.get("info") or {})
        args = self.source.args
        is_marked = bool(info.get("is_depth_map") or info.get("video.is_depth_map"))
        is_depth = is_marked and not args.depth_as_colour
        places = self.places(key)
        files = sorted({path for path, _, _ in places})

        @cache
        def video() -> Video:
            av = self.source.library("av", "lerobot")
            tolerance = math.inf if "frames" in args.accept else TOLERANCE / self.info["fps"]
            found = Video(av, list(self.clips(name, places)), tolerance)
            if not args.depth_as_colour:
                require_kind(name, found.channel_bits(), is_depth)
            return found

        def depths() -> Iterator[np.ndarray]:
            table = depth_table(info)
            return (table[codes] for codes in video().pixels("gray12le"))

        if is_depth:
            return Depths(name, (self.rows, *sides, 1), np.dtype(np.float32), depths, files)
        return Column(name, (self.rows, *sides, 3), np.dtype(np.uint8), lambda: video().pixels("rgb24"), files)

    def places(self, key: str) -> list[tuple[Path, float, float | None]]:
        """Each episode's video, and the seconds at which it starts there and, if that is listed, stops."""
        prefix = f"videos/{key}/"
        columns = [prefix + column for column in ("chunk_index", "file_index", "from_timestamp", "to_timestamp")]
        listed: dict[int, list[Any]] = {}
        for path in self.listings:
            with self.parquet.ParquetFile(path) as file:
                for row in file.read(["episode_index", *columns]).to_pylist():
                    listed[row["episode_index"]] = [*(row[column] for column in columns[:-1]), row.get(columns[-1])]

        places = []
        for episode in self.episodes:
            if self.version.startswith("v2."):
                start, stop = 0.0, None
                fields = {"episode_chunk": episode // self.info["chunks_size"], "episode_index": episode}
            else:
                require(episode in listed, f"{self.source.name}: meta/episodes does not list episode {episode}.")
                chunk, number, start, stop = listed[episode]
                fields = {"chunk_index": chunk, "file_index": number}
            path = Path(self.info["video_path"].format(video_key=key, **fields))
            require(not path.anchor and ".." not in path.parts, f"{self.source.name} names a video outside it: {path}")
            places.append((self.folder / path, start, stop))
        return places

    @cached_property
    def timestamps(self) -> list[np.ndarray]:
        """Of each episode's rows, in seconds from its start."""
        seconds = self.numbers("timestamp") if "timestamp" in self.features else self.frame / self.info["fps"]
        return self.by_episode(seconds)

    def clips(self, name: str, places: list[tuple[Path, float, float | None]]) -> Iterator[Clip]:
        fps = self.info["fps"]
        remedy = f"Delete that episode with lerobot-edit-dataset, {LEAVE_OUT}"
        for episode, times, (path, start, stop) in zip(self.episodes, self.timestamps, places, strict=True):
            if (np.diff(times) <= 0).any():
                self.source.refuse("frames", f"{name}: the timestamps of episode {episode} do not rise", remedy)
                times = np.arange(len(times)) / fps
            if stop is not None:
                frames = round((stop - start) * fps)
                spare = frames - (round(times[-1] * fps) + 1)  # one may be the final observation
                problem = f"{name}: episode {episode} has {len(times):,} rows, but {frames:,} frames of video"
                cause = "A discarded take may be among them" if spare > 0 else "Some were dropped"
                if spare not in (0, 1):
                    self.source.refuse("frames", f"{problem}. {cause}", remedy)
            yield Clip(episode, path, start + times)


def names_in(feature: dict[str, Any]) -> list[str]:
    """Those of its numbers. They are a list, or in older sets are grouped, as in {"motors": [...]}."""
    names = feature.get("names")
    groups = names.values() if isinstance(names, dict) else [names]
    return [str(name) for group in groups if isinstance(group, list) for name in group]


def require_kind(name: str, bits: list[int], is_depth: bool) -> None:
    """The video must hold what meta/info.json says. `bits` are those of each of its channels."""
    if is_depth:
        problem = f"{name} is marked as depth, but its video does not hold LeRobot's {DEPTH_BITS}-bit codes."
        require(bits[:1] == [DEPTH_BITS], f"{problem}\nRemove is_depth_map from meta/info.json, or {LEAVE_OUT}.")
    else:
        problem = f"{name} is a grey video of more than 8 bits, as depth is, but is not marked as depth."
        remedy = f'Add "info": {{"is_depth_map": true}} to it in meta/info.json, or {LEAVE_OUT}.'
        require(len(bits) != 1 or bits[0] <= 8, f"{problem}\n{remedy}")


def depth_table(info: dict[str, Any]) -> np.ndarray:
    """The distance that each code of a depth video stands for, in the camera's own unit: whole millimetres, or metres.

    The codes are evenly spaced from depth_min to depth_max, by default in log(depth + shift).
    """
    stated = {name: info[f"video.{name}"] for name in QUANTISER if info.get(f"video.{name}") is not None}
    settings = QUANTISER | stated
    near, far, shift = settings["depth_min"], settings["depth_max"], settings["shift"]
    if settings["use_log"]:
        metres = np.geomspace(near + shift, far + shift, 2**DEPTH_BITS) - shift
    else:
        metres = np.linspace(near, far, 2**DEPTH_BITS)
    distances = metres if info.get("depth_unit") == "m" else np.round(1000 * metres)
    return distances.astype(np.float32)
