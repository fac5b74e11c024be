"""Summarise a dataset, and plot its returns and a few frames.

  folio-rl data my_demos.npz
  folio-rl data my_demos.npz --env Pendulum-v1

With --env it also says whether the two fit, and exits with status 1 if they do not.
"""

import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

from folio_envs._common import common, require
from folio_envs.data import fit
from folio_envs.data.column import Column, in_order
from folio_envs.data.episodes import lengths, returns
from folio_envs.data.reader import opened
from folio_envs.data.source import Recording, Source

from ..cli import parser_for
from ..reports import tables
from .data_picture import draw
from .env_flags import add_env_flags, open_env

FIRST_FRAMES = 500  # of the first episode's images, no more are decoded


def spread(values: np.ndarray) -> str:
    def number(value: float) -> str:
        return f"{value:,.1f}".removesuffix(".0") if abs(value) >= 10 else f"{value:.3g}"

    return f"mean {number(values.mean())}, from {number(values.min())} to {number(values.max())}"


def overview(recording: Recording) -> tables.Rows:
    end = recording.end
    earned = returns(recording.reward, recording.end)
    return [
        ["Format", recording.format],
        ["Episodes", f"{end.sum():,} ({recording.terminal.sum():,} terminated)"],
        ["Rows", f"{len(end):,}"],
        ["Length", spread(lengths(end))],
        ["Return", spread(earned) if np.isfinite(earned).all() else "no rewards"],
    ]


def describe(name: str, array: np.ndarray, column: Column) -> list[str]:
    stored = str(column.dtype) + (", read as uint8" if array.dtype == np.uint8 != column.dtype else "")
    return [name, str(column.shape[1:]), stored, f"{array.min():.4g}", f"{array.max():.4g}"]


def entries(recording: Recording) -> tuple[tables.Rows, dict[str, np.ndarray]]:
    """A table of the entries, and each camera's frames from the first episode."""
    rows = [["Entry", "Shape", "Type", "Least", "Greatest"]]
    frames = {}
    for kind, columns in (("obs", recording.obs), ("action", recording.action)):
        for name in in_order(columns):
            column = columns[name]
            label = f"{kind}: {name}" if name else kind
            part = column.head(min(lengths(recording.end)[0], FIRST_FRAMES)) if column.is_image else column
            array = part.load(part.natural_dtype())
            rows.append(describe(label, array, column))
            if column.is_image:
                frames[name or kind] = array
    return rows, frames


def misfit(source: Source, recording: Recording, keys: Sequence[str]) -> str:
    """Why the recording does not fit the source's environment, or nothing."""
    try:
        actions = fit.check(source, recording, keys)
    except common.UserError as error:
        return str(error)
    space = source.env.action_space if source.env else None
    if isinstance(space, Box) and (beyond := np.mean((actions < space.low) | (actions > space.high))):
        source.note(f"{beyond:.1%} of the action values lie beyond the environment's bounds, and will be clipped.")
    return ""


def parse(argv: list[str]) -> Namespace:
    parser = parser_for("data", __doc__)
    parser.add_argument("path", metavar="PATH", help="a file, a folder, a D4RL id or a Minari id")
    add_env_flags(parser, required=False)
    parser.add_argument("--obs-keys", nargs="+", default=(), metavar="KEY", help="the entries to use; NEW=OLD renames")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the figure, a .png; runs/data/NAME.png by default")
    options = parser.parse_args(argv)

    name = re.sub(r"[^\w.-]", "_", Path(options.path).resolve().name)[:60].lstrip(".")
    options.out = options.out or Path("runs", "data", f"{name}.png")
    require(options.out.suffix.lower() == ".png", f"--out must end in .png, not {options.out}.")
    return options


def main(argv: list[str]) -> None:
    options = parse(argv)
    with open_env(options) if options.env else nullcontext() as env:
        source = Source(options.path, {}, env)
        with opened(source) as recording:
            problem = misfit(source, recording, options.obs_keys) if env else ""
            if options.obs_keys and not env:
                recording.obs = fit.chosen(source, recording.obs, options.obs_keys)
            table, frames = entries(recording)

    print(tables.plain(overview(recording)), tables.plain(table), sep="\n\n")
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
