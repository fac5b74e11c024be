"""The figures of a comparison across tasks."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .compare import Comparison
from .drawing import add_legend, as_files, plain_text, style
from .estimates import AGGREGATES
from .tables import printable


def wrapped(label: str) -> str:
    return textwrap.fill(printable(label), 40)


def height_for(labels: list[str]) -> float:
    return 1.1 + len(labels) * (0.2 + 0.17 * max(len(label.splitlines()) for label in labels))


def colour(comparison: Comparison, method: str) -> str:
    return style(comparison.methods.index(method))["color"]


def add_intervals(axes: Axes, labels: list[str], values: list[np.ndarray], colours: list[str]) -> None:
    """A bar for each interval, from the top down, with a tick at the estimate."""
    middle, low, high = np.transpose(values)
    rows = np.arange(len(labels))
    axes.barh(rows, np.nan_to_num(high - low), 0.6, np.where(np.isnan(low), middle, low), color=colours, alpha=0.7)
    axes.vlines(middle, rows - 0.3, rows + 0.3, color="black")
    axes.set_yticks(rows, labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.use_sticky_edges = False
    axes.locator_params("x", nbins=4)
    axes.grid(axis="x", alpha=0.3)


def aggregate_figure(comparison: Comparison) -> Figure:
    labels = [wrapped(method) for method in comparison.aggregates]
    colours = [colour(comparison, method) for method in comparison.aggregates]
    figure = Figure(figsize=(11, height_for(labels)), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, len(AGGREGATES), sharey=True)):
        add_intervals(axes, labels, [values[index] for values in comparison.aggregates.values()], colours)
        axes.set_title(AGGREGATES[index])
    figure.supxlabel(f"normalised score over {len(comparison.scaled)} tasks", fontsize="medium")
    return figure


def profile_figure(comparison: Comparison) -> Figure:
    labels = [wrapped(method) for method in comparison.profiles]
    figure = Figure(figsize=(6, 3.4 + 0.2 * len("\n".join(labels).splitlines())), layout="constrained")
    axes = figure.subplots()
    for method, profile in comparison.profiles.items():
        middle, low, high = profile.T
        axes.plot(comparison.thresholds, middle, **style(comparison.methods.index(method)))
        axes.fill_between(comparison.thresholds, low, high, color=colour(comparison, method), alpha=0.2, linewidth=0)
    axes.set(xlabel="normalised score τ", ylabel="fraction of runs with score > τ", ylim=(-0.02, 1.02))
    add_legend(axes, labels)
    return figure


def improvement_figure(comparison: Comparison) -> Figure:
    labels = [f"{wrapped(f'X: {x}')}\n{wrapped(f'Y: {y}')}" for x, y in comparison.improvements]
    colours = [colour(comparison, x) for x, _ in comparison.improvements]
    figure = Figure(figsize=(6, height_for(labels)), layout="constrained")
    axes = figure.subplots()
    add_intervals(axes, labels, list(comparison.improvements.values()), colours)
    axes.axvline(0.5, color="0.4", linestyle=":")
    axes.set(xlabel=f"P(X > Y) over {len(comparison.tasks)} tasks", xlim=(-0.02, 1.02), xticks=np.linspace(0, 1, 5))
    return figure


@plain_text
def comparison_figures(comparison: Comparison) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    if comparison.aggregates:
        files |= as_files(aggregate_figure(comparison), "aggregate") | as_files(profile_figure(comparison), "profile")
    if comparison.improvements:
        files |= as_files(improvement_figure(comparison), "improvement")
    return files
