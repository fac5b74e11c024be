"""A report's learning curves, with a panel for each environment."""

import math
import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .drawing import add_legend, as_files, plain_text, style
from .estimates import estimate
from .published import Curves
from .runs import Run, beyond_the_method, describe, differing
from .tables import printable

POINTS = 100
GREYS = [{"color": grey, "linestyle": dashes} for grey in ("0.25", "0.6") for dashes in ("--", ":", "-.", "-")]


def average(curves: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Of (points, 2) arrays, from where every one has a value. One that ends before the others keeps its last."""
    logged = np.unique(np.concatenate([curve[:, 0] for curve in curves]))
    x = logged[logged >= max(curve[0, 0] for curve in curves)]
    x = np.linspace(x[0], x[-1], POINTS) if len(x) > POINTS else x
    return x, *estimate(np.array([np.interp(x, *curve.T) for curve in curves]), 1000)


def mean_curve(runs: list[Run], axis: int) -> tuple[np.ndarray, ...]:
    return average([run.curve[:, [axis, 2]] for run in runs])


def panels_of(groups: list[list[Run]]) -> dict[str, list[list[Run]]]:
    panels = defaultdict(list)
    for runs in groups:
        panels[runs[0].place].append(runs)
    return panels


def up_to(curve: np.ndarray, last_step: float) -> np.ndarray:
    """As far as its first point from that step on, so that a much longer run does not squeeze ours into a corner."""
    return curve[: np.searchsorted(curve[:, 0], last_step) + 1]


def add_curve(axes: Axes, curve: tuple[np.ndarray, ...], label: str, look: dict[str, Any]) -> None:
    x, middle, low, high = curve
    is_a_point = len(x) == 1
    axes.plot(x, middle, label=textwrap.fill(printable(label), 60), marker="o" if is_a_point else "", **look)
    axes.fill_between(x, low, high, color=look["color"], alpha=0.2, linewidth=3 if is_a_point else 0)


@plain_text
def figures(
    groups: list[list[Run]],
    names: list[str],
    tag: str,
    axis: int,
    stem: str,
    published: dict[str, Curves] | None = None,
) -> dict[str, bytes]:
    """A group has the same colour in every panel. Published curves are grey, and go underneath."""
    panels = panels_of(groups)
    published = published or {}
    in_a_panel = {name for members in panels.values() if len(members) > 1 for name in differing(members)}
    shown = [name for name in beyond_the_method(groups, names) if name in in_a_panel]
    with_method = bool(published) or "method" in names or any(runs[0].is_named for runs in groups)
    ours = list(dict.fromkeys(describe(runs[0], shown, with_method) for runs in groups))
    theirs = list(dict.fromkeys(label for curves in published.values() for label in curves))

    columns = min(len(panels), max(3, math.isqrt(len(panels))))
    rows = math.ceil(len(panels) / columns)
    width = 6 if columns == 1 else 4.2
    lines = max(len(members) + len(published.get(place, ())) for place, members in panels.items())
    lines *= 1 + max(map(len, ours + theirs)) // 54
    figure = Figure(figsize=(width * columns, (3.4 + 0.2 * lines) * rows), layout="constrained")

    for index, (place, members) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for runs in members:
            label = describe(runs[0], shown, with_method)
            look = style(ours.index(label)) | {"zorder": 3}
            add_curve(axes, mean_curve(runs, axis), f"{label}, n={len(runs)}".removeprefix(", "), look)

        last_step = max(run.curve[-1, 0] for runs in members for run in runs)
        for label, seeds in published.get(place, {}).items():
            curve = average([up_to(seed, last_step) for seed in seeds])
            add_curve(axes, curve, f"{label}, n={len(seeds)}", GREYS[theirs.index(label) % len(GREYS)])

        axes.set(xlabel=stem, ylabel=printable(tag), title=printable(place))
        if axes.get_xlim()[1] > 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        add_legend(axes, [str(line.get_label()) for line in axes.lines])
    return as_files(figure, stem)
