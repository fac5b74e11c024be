"""Compressed images and videos, as uint8 arrays of (frames, height, width, channels)."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .._common import common, require


class Clip(NamedTuple):
    path: Path
    start: float  # seconds into the file
    frames: int


def decode_images(files: Iterable[Any], shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Each of `files` is the bytes of a PNG or JPEG."""
    for file in files:
        with Image.open(io.BytesIO(file), formats=("PNG", "JPEG")) as image:
            pixels = np.asarray(image.convert("RGB") if shape[2:] == (3,) else image)
        yield (np.atleast_3d(pixels) if len(shape) == 3 else pixels)[None]


def decode_clips(av: Any, clips: Sequence[Clip], fps: float) -> Iterator[np.ndarray]:
    """`av` is the PyAV module."""
    for path, in_file in groupby(clips, lambda clip: clip.path):
        require(path.is_file(), f"{path} is missing. Fetch the videos too, or leave them out with --obs-keys.")
        try:
            with path.open("rb") as file, av.open(file, format="mp4") as video:
                require(video.streams.video, f"{path} is damaged: it holds no video.")
                for clip in in_file:
                    yield from decode_clip(video, clip, fps)
        except av.FFmpegError as error:
            raise common.UserError(f"{path} is damaged or unreadable: {error.strerror}") from None


def decode_clip(video: Any, clip: Clip, fps: float) -> Iterator[np.ndarray]:
    stream = video.streams.video[0]
    found = 0
    video.seek(int(clip.start / stream.time_base), stream=stream)  # to the key frame before
    frames = dropwhile(lambda frame: frame.time < clip.start - 0.5 / fps, video.decode(stream))
    for frame in islice(frames, clip.frames):
        yield frame.to_ndarray(format="rgb24")[None]
        found += 1
    require(found == clip.frames, f"{clip.path} has {found:,} frames from {clip.start:g} s on, not {clip.frames:,}.")
