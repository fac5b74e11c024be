"""Saving a replay buffer beside last.pt, in chunks, so that a checkpoint writes only new or revised rows."""

import re
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from .errors import require
from .files import load, save

# The file replay/START-STOP.pt holds rows START .. STOP - 1. START-STOP-COUNT.pt holds later values of some of them.
Chunk = tuple[int, ...]
NUMBERS = "row numbers"  # the key under which the second kind says which
PIECE_BYTES = 2**28  # the most in one such file, since its rows are copied before they are written


class Ring(Protocol):
    """A circular replay buffer whose row number i, of `count` so far, lies at index i % capacity of each column."""

    columns: dict[str, Tensor]
    capacity: int
    count: int


@runtime_checkable
class RevisedRing(Ring, Protocol):
    """One that rewrites older rows. It names those columns, and marks the indices in a tensor of booleans."""

    revisable: tuple[str, ...]
    revised: Tensor


def chunk_path(folder: Path, chunk: Chunk) -> Path:
    return folder / "replay" / f"{'-'.join(map(str, chunk))}.pt"


def save_new_rows(replay: Ring, chunks: list[Chunk], folder: Path) -> list[Chunk]:
    """Write the rows that `chunks` lack. Returns the chunks that now make up the ring."""
    oldest = max(0, replay.count - replay.capacity)
    new = (max(oldest, chunks[-1][1] if chunks else 0), replay.count)
    if new[0] == new[1]:
        return chunks
    index = torch.arange(*new) % replay.capacity
    save({name: column[index] for name, column in replay.columns.items()}, chunk_path(folder, new))
    chunks = [chunk for chunk in chunks if chunk[1] > oldest]
    if isinstance(replay, RevisedRing):
        chunks = save_revisions(replay, chunks, torch.arange(oldest, new[0]), folder)
    return [*chunks, new]


def save_revisions(replay: RevisedRing, chunks: list[Chunk], rows: Tensor, folder: Path) -> list[Chunk]:
    """Write what has changed in the older `rows`. Once their files are twice the rows' size, replace them all."""
    row_bytes = sum(column[0].nbytes for column in replay.columns.values())
    if sum(chunk_path(folder, chunk).stat().st_size for chunk in chunks) > 2 * len(rows) * row_bytes:
        chunks = []
        names = tuple(replay.columns)
    else:
        rows = rows[replay.revised[rows % replay.capacity]]
        names = replay.revisable

    for piece in filter(len, rows.split(1 + PIECE_BYTES // row_bytes)):
        chunks = [*chunks, (int(piece[0]), int(piece[-1]) + 1, replay.count)]
        values = {name: replay.columns[name][piece % replay.capacity] for name in names}
        save(values | {NUMBERS: piece.clone()}, chunk_path(folder, chunks[-1]))
    replay.revised.zero_()
    return chunks


def remove_other_chunks(chunks: list[Chunk], folder: Path) -> None:
    needed = {chunk_path(folder, chunk) for chunk in chunks}
    for path in folder.glob("replay/*.pt"):
        if re.fullmatch(r"\d+-\d+(-\d+)?", path.stem) and path not in needed:
            path.unlink()


def load_rows(replay: Ring, chunks: list[Chunk], folder: Path) -> None:
    for chunk in chunks:
        saved = load(chunk_path(folder, chunk))
        numbers = saved.pop(NUMBERS, torch.arange(*chunk[:2]))
        for name, rows in saved.items():
            fits = name in replay.columns and rows.shape[1:] == replay.columns[name].shape[1:]
            require(fits, f"{folder} holds a {name} unlike the environment's. Undo its edit, or change --run-dir.")
            replay.columns[name][numbers % replay.capacity] = rows
        replay.count = chunk[1]
