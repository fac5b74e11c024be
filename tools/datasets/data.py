"""Summarise a dataset, and plot its returns and a few frames.

  folio-rl data my_demos.npz
  folio-rl data my_demos.npz --env Pendulum-v1

It makes the scripts' check of the recording, and of how it fits --env. If that fails, it exits with status 1.
"""

import math
import re
import sys
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import numpy as np

from folio_envs._common import common, require
from folio_envs.data import checks, fit
from folio_envs.data.column import Column, in_order
from folio_envs.data.episodes import lengths, returns
from folio_envs.data.reader import opened
from folio_envs.data.sets import quoted, require_known
from folio_envs.data.settings import Acceptable, DataArgs
from folio_envs.data.source import Recording, Source

from ..cli import parser_for
from ..reports import tables
from .data_picture import draw
from .env_flags import add_env_flags, open_env

FIRST_FRAMES = 500  # of the first episode's images, no more are decoded
THUMBNAIL = 160  # pixels along a side that the picture keeps, at most


def spread(values: np.ndarray) -> str:
    def number(value: float) -> str:
        return f"{value:,.1f}".removesuffix(".0") if abs(value) >= 10 else f"{value:.3g}"

    return f"mean {number(values.mean())}, from {number(values.min())} to {number(values.max())}"


def share(episodes: np.ndarray) -> str:
    return f"{episodes.sum():,} of {len(episodes):,} ({episodes.mean():.0%})"


def overview(recording: Recording, limit: int | None) -> tables.Rows:
    end = recording.end
    labels = recording.labels
    earned = returns(recording.reward, recording.end)
    rows = [
        ["Format", recording.format],
        ["Episodes", f"{end.sum():,} ({recording.terminal.sum():,} terminated)"],
        ["Rows", f"{len(end):,}"],
        ["Length", spread(lengths(end))],
        ["Return", spread(earned) if np.isfinite(earned).all() else "no rewards"],
        ["Successful", "not recorded" if labels.success is None else share(labels.success)],
    ]
    if limit:
        rows.append([f"Over the limit of {limit:,} steps", share(lengths(end) > limit)])
    if labels.task is not None:
        rows.append(["Tasks", quoted(labels.task)])
    return rows + [[f"Mask {name}", share(mask)] for name, mask in labels.masks.items()]


def describe(name: str, array: np.ndarray, column: Column) -> list[str]:
    stored = str(column.dtype) + (", read as uint8" if array.dtype == np.uint8 != column.dtype else "")
    return [name, str(column.shape[1:]), stored, f"{array.min():.4g}", f"{array.max():.4g}"]


def thumbnails(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Each image, thinned as it is read, and the least and greatest values of the whole ones."""
    stride = math.ceil(max(column.shape[1:][-3:]) / THUMBNAIL)
    steps = [stride if side > 4 else 1 for side in column.shape[1:][-3:]]  # channels stay
    thinned: Any = (..., *(slice(None, None, step) for step in steps))
    images = []
    extremes = []
    for block in column.checked_blocks(column.natural_dtype()):
        images.append(block[thinned].copy())
        extremes += [block.min(), block.max()]
    return np.concatenate(images), np.array(extremes)


def entries(recording: Recording) -> tuple[tables.Rows, dict[str, np.ndarray]]:
    """A table of the entries, and each camera's frames from the first episode."""
    rows = [["Entry", "Shape", "Type", "Least", "Greatest"]]
    frames = {}
    for kind, columns in (("obs", recording.obs), ("action", recording.action)):
        for name in in_order(columns):
            column = columns[name]
            label = f"{kind}: {name}" if name else kind
            if column.is_image:
                first = column.head(min(lengths(recording.end)[0], FIRST_FRAMES))
                frames[name or kind], values = thumbnails(first)
            else:
                values = column.load()
            rows.append(describe(label, values, column))
    return rows, frames


def misfit(source: Source, recording: Recording) -> str:
    """Why a script would refuse the recording, or nothing."""
    try:
        checks.check(source, recording)
        fit.try_out(source, recording)
    except common.UserError as error:
        return str(error)
    return ""


def parse(argv: list[str]) -> Namespace:
    parser = parser_for("data", __doc__)
    parser.add_argument("path", metavar="PATH", help="a file, a folder, a D4RL id or a Minari id")
    add_env_flags(parser, required=False)
    parser.add_argument("--obs-keys", nargs="+", default=(), metavar="KEY", help="the entries to use; NEW=OLD renames")
    parser.add_argument("--action-keys", nargs="+", default=(), metavar="KEY", help="the same for the actions")
    parser.add_argument("--flat-order", choices=("gymnasium", "sorted"), default="gymnasium", help="of unnamed entries")
    parser.add_argument("--only-successful", action="store_true", help="keep only the episodes that succeed")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--only-tasks", **several, metavar="TASK", help="keep only the episodes of these tasks")
    parser.add_argument("--only-mask", default="", metavar="NAME", help="keep only the episodes in robomimic's mask")
    parser.add_argument("--accept", **several, choices=get_args(Acceptable), help="take these as they are")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the figure, a .png; runs/data/NAME.png by default")
    options = parser.parse_args(argv)

    name = re.sub(r"[^\w.-]", "_", Path(options.path).resolve().name)[:60].lstrip(".")
    options.out = options.out or Path("runs", "data", f"{name}.png")
    require(options.out.suffix.lower() == ".png", f"--out must end in .png, not {options.out}.")
    return options


def main(argv: list[str]) -> None:
    options = parse(argv)
    flags = {field.name: vars(options)[field.name] for field in fields(DataArgs) if field.name in options}
    args = DataArgs(dataset=(options.path,), **flags)
    with open_env(options) if options.env else nullcontext() as env:
        source = Source(options.path, {}, env, args=args)
        with opened(source) as whole:
            require_known([whole.labels], args)
            recording = checks.repaired(source, whole)
            problem = misfit(source, recording)
            if options.obs_keys:
                recording.obs = fit.chosen(source, recording.obs, "observation")
            table, frames = entries(recording)

    print(tables.plain(overview(recording, source.limit)), tables.plain(table), sep="\n\n")
    if frames:
        print(f"The range of an image is that of the first {len(next(iter(frames.values()))):,} frames.")
    if source.notes:
        print("\nAssumed", *(f"- {tables.printable(note)}" for note in source.notes), sep="\n")
    if env:
        print(f"\nIt {'does not fit' if problem else 'fits'} {options.env}.", flush=True)

    title = tables.printable(f"{Path(options.path).resolve().name}: {recording.format}")
    draw(title, returns(recording.reward, recording.end), lengths(recording.end), frames, options.out)
    print(f"Picture: {options.out}", file=sys.stderr)
    require(not problem, problem)
