"""An array of a recording, whose size is known before it is read."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .._common import common, require

BLOCK = 2**22  # numbers read at a time
NOT_NUMBERS = "is not a plain array of numbers. Pickles are never opened."
LESS_DATA = "Save fewer episodes, or leave entries out with --obs-keys."


@dataclass(frozen=True)
class Column:
    """`blocks` reads it, some rows at a time. `files` are those that nothing but this column needs."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    blocks: Callable[[], Iterable[np.ndarray]]
    files: Sequence[Path] = ()
    labels: Sequence[str] = ()  # a name for each number of a row, such as its joint's, if the file has them

    @classmethod
    def of(cls, stored: Any, name: str) -> "Column":
        """Over an array of NumPy, HDF5 or zarr, or over a list."""
        if isinstance(stored, Column):
            return replace(stored, name=name)
        try:
            stored = stored if isinstance(getattr(stored, "dtype", None), np.dtype) else np.asarray(stored)
        except (ValueError, TypeError, RuntimeError):
            raise common.UserError(f"{name} {NOT_NUMBERS}") from None
        if isinstance(stored, np.ndarray) and stored.dtype == object:  # already in memory, so nothing is unpickled
            with suppress(ValueError, TypeError):
                stored = stored.astype(float)
        if not stored.shape:
            return cls(name, (1,), stored.dtype, lambda: [np.ravel(stored[()])])

        def blocks() -> Iterator[np.ndarray]:
            chunk = (getattr(stored, "chunks", None) or (1,))[0]  # whole chunks, so that none is unpacked twice
            step = chunk * math.ceil(BLOCK / max(1, chunk * math.prod(stored.shape[1:])))
            return (stored[start : start + step] for start in range(0, stored.shape[0], step))

        return cls(name, tuple(stored.shape), stored.dtype, blocks)

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    @property
    def is_image(self) -> bool:
        """As `common.is_image` judges a space."""
        return len(self.shape) in (4, 5) or (len(self.shape) == 3 and self.dtype == np.uint8)

    def natural_dtype(self) -> Any:
        """Images are uint8, also where their pixels were stored as floats from 0 to 255. All else is float32."""
        if not self.is_image:
            return np.float32
        if self.dtype == np.uint8:
            return np.uint8
        first = next(block for block in self.blocks() if len(block))
        return np.uint8 if are_bytes(first).all() and first.max() > 1 else np.float32

    def load(self, dtype: Any = np.float32) -> np.ndarray:
        require(self.is_numeric, f"{self.name} {NOT_NUMBERS}")
        common.require_memory(math.prod(self.shape) * np.dtype(dtype).itemsize, self.name, LESS_DATA)
        array = np.empty(self.shape, dtype)
        row = 0
        for block in self.checked_blocks(dtype):
            array[row : row + len(block)] = block
            row += len(block)
        return array

    def checked_blocks(self, dtype: Any) -> Iterator[np.ndarray]:
        """In that type, and none of them empty."""
        row = 0
        for block in self.blocks():
            fits = block.shape[1:] == self.shape[1:] and row + len(block) <= self.rows
            require(fits, f"{self.name} should have shape {self.shape}, but part {block.shape}.")
            with np.errstate(over="ignore", invalid="ignore"):
                converted = block.astype(dtype, copy=False)

            if converted.dtype != np.uint8:
                self.require_rows(np.isfinite(converted), row, "is not finite")
            elif block.dtype != np.uint8:
                self.require_rows(converted == block, row, "has pixels that are not whole numbers from 0 to 255")
            if len(block):
                yield converted
            row += len(block)
        require(row == self.rows, f"{self.name} is cut short: it has {row:,} of its {self.rows:,} rows.")

    def require_rows(self, good: np.ndarray, first_row: int, problem: str) -> None:
        if not good.all():
            row = first_row + good.reshape(len(good), -1).all(1).argmin()
            raise common.UserError(f"{self.name} {problem}, first in row {row}.")

    def reshaped(self, shape: tuple[int, ...]) -> "Column":
        """With each row in that shape."""

        def blocks() -> Iterator[np.ndarray]:
            return (block.reshape(len(block), *shape) for block in self.blocks())

        return replace(self, shape=(self.rows, *shape), blocks=blocks)

    def select(self, kept: np.ndarray) -> "Column":
        """The rows at which `kept` is true. Nothing past its end is read."""

        def blocks() -> Iterator[np.ndarray]:
            row = 0
            for block in self.blocks():
                mask = kept[row : row + len(block)]
                yield block[: len(mask)][mask]
                row += len(block)
                if row >= len(kept) and len(kept) < self.rows:
                    return

        return replace(self, shape=(int(kept.sum()), *self.shape[1:]), blocks=blocks)

    def head(self, rows: int) -> "Column":
        return self.select(np.ones(min(rows, self.rows), bool))


Entries = dict[str, Column]  # an observation's or action's parts by name; "" alone, where it has no names


def are_bytes(block: np.ndarray) -> np.ndarray:
    return block == block.clip(0, 255).round()


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted level by level, with a Tuple's parts by their numbers."""
    return sorted(names, key=lambda name: [part.zfill(9) if part.isdecimal() else part for part in name.split(".")])


def end_to_end(pieces: Sequence[Column], name: str) -> Column:
    first = pieces[0]
    for piece in pieces:
        require(piece.is_numeric, f"{piece.name} {NOT_NUMBERS}")
        require(piece.shape[1:] == first.shape[1:], f"{piece.name} has shape {piece.shape}, unlike {first.shape}.")
    shape = (sum(piece.rows for piece in pieces), *first.shape[1:])
    dtype = np.result_type(*{piece.dtype for piece in pieces})
    return Column(name, shape, dtype, lambda: (block for piece in pieces for block in piece.blocks()))


def side_by_side(columns: Sequence[Column], name: str) -> Column:
    """Each row's entries, flattened and joined."""

    def blocks() -> Iterator[np.ndarray]:
        yield np.hstack([column.load().reshape(column.rows, -1) for column in columns])

    shape = (columns[0].rows, sum(column.width for column in columns))
    files = [file for column in columns for file in column.files]
    return Column(name, shape, np.dtype(np.float32), blocks, files, labels_of(columns))


def labels_of(columns: Sequence[Column]) -> list[str]:
    """Of these columns side by side, if every number has one."""
    is_complete = all(len(column.labels) == column.width for column in columns)
    return [label for column in columns for label in column.labels] if is_complete else []
