"""Compressed images and videos, as arrays of (frames, height, width, channels)."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from .._common import common, require
from .column import Column

LEAVE_OUT = "leave the camera out with --obs-keys"
DEPTH_BITS = 12
Shrink = Callable[[Box], Callable[[Tensor], Tensor]]  # from a camera's space to what a script does with each image


class Depths(Column):
    """Distances stay floats, even where the first frame's would fit in a byte."""

    def natural_dtype(self) -> Any:
        return np.float32


def shrunk(column: Column, dtype: Any, shrink: Callable[[Tensor], Tensor]) -> Column:
    """Each image is shrunk as it is read, so only a few are ever held at full size."""

    def small(images: np.ndarray) -> np.ndarray:
        return torch.vmap(shrink)(torch.from_numpy(np.require(images, requirements=["C", "W"]))).numpy()

    def blocks() -> Iterator[np.ndarray]:
        pause = 0.2 if sys.stderr.isatty() else 10
        label = f"Reading {column.name.rpartition(': ')[2]}"
        with tqdm(desc=label, total=column.rows, unit="frame", mininterval=pause, delay=pause) as bar:
            for block in column.checked_blocks(dtype):
                yield small(block)
                bar.update(len(block))

    shape = small(np.zeros((1, *column.shape[1:]), dtype)).shape[1:]
    return Column(column.name, (column.rows, *shape), np.dtype(dtype), blocks, column.files)


# ---- Images ----


def open_image(file: Any) -> Image.Image:
    """`file` is its bytes, which may be followed by padding. Only the header is read so far."""
    return Image.open(io.BytesIO(file), formats=("PNG", "JPEG", "TIFF"))


def holds_depth(image: Image.Image) -> bool:
    """Its one channel has more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def decode_images(files: Iterable[Any], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    for file in files:
        with open_image(file) as image:
            pixels = np.array(image.convert("RGB") if shape[2:] == (3,) else image)
        yield (np.atleast_3d(pixels) if len(shape) == 3 else pixels)[None]


# ---- Videos ----


class Clip(NamedTuple):
    episode: int
    path: Path
    times: np.ndarray  # of each row, in seconds into the file


class Video:
    """One camera's MP4 files. Every row's frame is found, by its timestamp, before any is decoded.

    `av` is the PyAV module. A frame may be up to `tolerance` seconds from its row.
    """

    def __init__(self, av: Any, clips: Sequence[Clip], tolerance: float) -> None:
        self.av = av
        self.wanted: list[tuple[Path, list[int]]] = []  # each file, with the presentation timestamps (pts) of its rows
        shown: dict[Path, tuple[np.ndarray, float]] = {}
        for path, in_file in groupby(clips, lambda clip: clip.path):
            if path not in shown:
                shown[path] = self.timestamps(path)
            stamps = np.concatenate([nearest(clip, *shown[path], tolerance) for clip in in_file])
            self.wanted.append((path, stamps.tolist()))

    @contextmanager
    def opened(self, path: Path) -> Iterator[Any]:
        require(path.is_file(), f"{path} is missing. Fetch the videos too, or {LEAVE_OUT}.")
        try:
            with path.open("rb") as file, self.av.open(file, format="mp4") as container:
                require(container.streams.video, f"{path} is damaged: it holds no video.")
                yield container
        except self.av.FFmpegError as error:
            raise common.UserError(f"{path} is damaged or unreadable: {error.strerror}") from None

    def timestamps(self, path: Path) -> tuple[np.ndarray, float]:
        """Those of all a file's frames, in order, and their unit in seconds."""
        with self.opened(path) as container:
            stamps = [packet.pts for packet in container.demux(video=0) if packet.pts is not None]
            require(stamps, f"{path} is damaged: it holds no frames.")
            return np.sort(stamps), float(container.streams.video[0].time_base)

    def frames(self) -> Iterator[Any]:
        """PyAV's frame for each row. A file is decoded straight through, unless its rows go back in time."""
        for path, stamps in self.wanted:
            with self.opened(path) as container:
                frame = None
                for pts in stamps:
                    if frame is None or pts < frame.pts:
                        decoded = decode_from(container, pts)
                        frame = next(decoded, None)
                    while frame is not None and frame.pts < pts:
                        frame = next(decoded, None)
                    if frame is None or frame.pts != pts:
                        time = float(pts * container.streams.video[0].time_base)
                        raise common.UserError(f"{path} is damaged: its frame at {time:g} s cannot be decoded.")
                    yield frame

    def pixels(self, pixel_format: str) -> Iterator[np.ndarray]:
        reformatter = self.av.video.reformatter.VideoReformatter()  # each frame would otherwise set up its own
        for frame in self.frames():
            yield np.atleast_3d(reformatter.reformat(frame, format=pixel_format).to_ndarray())[None]

    def channel_bits(self) -> list[int]:
        """Such as [8, 8, 8] for colour."""
        with self.opened(self.wanted[0][0]) as container:
            frame = next(container.decode(video=0), None)
            return [component.bits for component in frame.format.components] if frame else []


def nearest(clip: Clip, stamps: np.ndarray, unit: float, tolerance: float) -> np.ndarray:
    """For each of the clip's rows, the nearest of a file's timestamps."""
    times = stamps * unit
    index = np.searchsorted((times[:-1] + times[1:]) / 2, clip.times)
    missed = np.abs(times[index] - clip.times) > tolerance
    if missed.any():
        row = missed.argmax()
        problem = f"{clip.path} has no frame at {clip.times[row]:g} s, for row {row:,} of episode {clip.episode}."
        found = f"The nearest is at {times[index[row]]:g} s."
        raise common.UserError(f"{problem} {found}\nDelete that episode, {LEAVE_OUT}, or pass --accept frames.")
    return stamps[index]


def decode_from(container: Any, pts: int) -> Iterator[Any]:
    """Frames from `pts` or earlier. A seek in HEVC may land later than was asked, and is then tried further back."""
    stream = container.streams.video[0]
    margin = 0  # seconds
    while True:
        target = pts - int(margin / stream.time_base)
        container.seek(target, stream=stream)
        frames = container.decode(stream)
        first = next(frames, None)
        if first is not None and first.pts <= pts:
            return chain([first], frames)
        if target < (stream.start_time or 0):
            return iter(())
        margin = 2 * margin + 1
