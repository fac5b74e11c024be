"""Keeping a replay beside last.pt, in chunks, so that a checkpoint costs only the rows that are new."""

from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from .errors import require
from .files import load, save

Chunk = tuple[int, int]  # the file replay/START-STOP.pt holds rows START .. STOP - 1


class Ring(Protocol):
    """A replay whose row number i, of `count` so far, lies at index i % capacity of each column."""

    columns: dict[str, Tensor]
    capacity: int
    count: int


def chunk_path(folder: Path, chunk: Chunk) -> Path:
    return folder / "replay" / f"{chunk[0]}-{chunk[1]}.pt"


def save_new_rows(replay: Ring, chunks: list[Chunk], folder: Path) -> list[Chunk]:
    """Write the rows that `chunks` lack. Returns the chunks that now make up the ring."""
    oldest = max(0, replay.count - replay.capacity)
    new = (max(oldest, chunks[-1][1] if chunks else 0), replay.count)
    if new[0] == new[1]:
        return chunks
    index = torch.arange(*new) % replay.capacity
    save({name: column[index] for name, column in replay.columns.items()}, chunk_path(folder, new))
    return [chunk for chunk in chunks if chunk[1] > oldest] + [new]


def load_rows(replay: Ring, chunks: list[Chunk], folder: Path) -> None:
    for chunk in chunks:
        for name, rows in load(chunk_path(folder, chunk)).items():
            fits = name in replay.columns and rows.shape[1:] == replay.columns[name].shape[1:]
            require(fits, f"{folder} holds a {name} unlike the environment's. Undo its edit, or change --run-dir.")
            replay.columns[name][torch.arange(*chunk) % replay.capacity] = rows
        replay.count = chunk[1]
