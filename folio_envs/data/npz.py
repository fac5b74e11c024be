"""The arrays of an .npz file, whose shapes are read before their contents."""

import math
import zipfile
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy

from .._common import common
from .column import LESS_DATA, Column


def columns_in(archive: zipfile.ZipFile) -> dict[str, Column]:
    return {name[:-4]: column_of(archive, name) for name in archive.namelist() if name.endswith(".npy")}


def column_of(archive: zipfile.ZipFile, member: str) -> Column:
    with archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)

    def blocks() -> Iterator[np.ndarray]:
        size = 2 * math.prod(shape) * dtype.itemsize  # it is unpacked whole, and then copied
        common.require_memory(size, f"{archive.filename}: {member[:-4]}", LESS_DATA)
        with archive.open(member) as file:
            array = npy.read_array(file, allow_pickle=False)
        yield from Column.of(array, member).blocks()

    return Column(member, shape or (1,), dtype, blocks)
