"""ALOHA's and ACT's folders: an HDF5 file episode_N.hdf5 for each episode."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from .._common import common
from .column import Column
from .ends import fell_short, from_lengths
from .frames import decode_images, open_image
from .source import Recording, Source, leaves, rows_of


def episode_files(folder: Path) -> list[Path]:
    """In the order of their numbers, which may have gaps."""
    matches = [re.fullmatch(r"episode_(\d+)\.(hdf5|h5)", path.name) for path in folder.iterdir()]
    numbered = sorted((int(match[1]), match[0]) for match in matches if match)
    return [folder / name for _, name in numbered]


def is_aloha(file: h5py.File) -> bool:
    return "action" in file and "observations/qpos" in file and "actions" not in file


def read_aloha(source: Source, paths: Sequence[Path]) -> Recording:
    """observations/qpos is the entry `qpos`, and observations/images/top is `images.top`."""
    source.files = paths
    episodes = [Source(str(path), columns_in(path), None) for path in paths]
    actions = [episode.entries("action") for episode in episodes]
    sizes = list(map(rows_of, actions))
    observations = [episode.entries("observations", rows) for episode, rows in zip(episodes, sizes, strict=True)]
    source.notes += episodes[0].notes

    obs = source.gathered(observations, "observations")
    action = source.gathered(actions, "action")
    if episodes[0].has("base_action"):  # Mobile ALOHA's
        bases = [episode.entries("base_action", rows) for episode, rows in zip(episodes, sizes, strict=True)]
        base = source.gathered(bases, "base_action")[""]
        if base.load().any():
            action = {"arms": action[""], "base": base}

    end = from_lengths(sizes)
    return Recording("ALOHA", obs, action, np.full(len(end), np.nan), fell_short(source, end), end)


def columns_in(path: Path) -> dict[str, Column]:
    """Each opens the file again to be read, since there may be more episodes than a process can hold open."""
    try:
        with h5py.File(path) as file:
            return {array.name[1:]: column_of(path, array) for _, array in leaves(file)}
    except OSError as error:
        raise common.UserError(f"{path} is damaged or unreadable: {error}\nMove it out of the folder.") from None


def column_of(path: Path, array: h5py.Dataset) -> Column:
    key = array.name

    def stored() -> Iterator[np.ndarray]:
        with h5py.File(path) as file:
            yield from Column.of(file[key], key).blocks()

    column = replace(Column.of(array, key), blocks=stored)
    if not key.startswith("/observations/images/") or not column.rows:
        return column
    if array.ndim == 3:  # one channel, such as depth
        return column.reshaped((*array.shape[1:], 1))
    if array.ndim > 3:
        return column

    with open_image(array[0]) as first:
        shape = (first.height, first.width, 3)

    def decoded() -> Iterator[np.ndarray]:
        """ALOHA encodes with OpenCV, which takes an array's channels as blue, green, red. This gives that array."""
        files = [row for block in stored() for row in block]
        try:
            yield from (frame[..., ::-1] for frame in decode_images(files, shape))
        except OSError:
            raise common.UserError(f"{path} is damaged: a row of {key} is not a whole JPEG.") from None

    return Column(key, (column.rows, *shape), np.dtype(np.uint8), decoded)
