"""Group the runs under some folders by the settings that differ, and write a table and learning curves.

  folio-rl report runs/dreamer --out figures

A score is the interquartile mean over seeds, with a 95% bootstrap interval.
"""

import io
import re
import sys
import textwrap
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy import stats

from . import tables
from .cli import parser_for
from .loader import load
from .report_files import FIGURES, publish
from .runs import Run, differing, gather, tags_of

POINTS, MOST_CURVES = 100, 40
BATCH = 1_000_000  # resampled values in memory at once
DEFAULT_TAG = "eval/return"
iqm = partial(stats.trim_mean, proportiontocut=0.25)


def estimate(values: np.ndarray, resamples: int) -> tuple[Any, Any, Any]:
    """The interquartile mean over axis 0 and its interval's ends, which one seed does not have."""
    if len(values) < 2:
        return values[0], np.nan * values[0], np.nan * values[0]
    batch = max(1, BATCH // values.size)
    interval = stats.bootstrap(
        (values,), iqm, n_resamples=resamples, batch=batch, vectorized=True, method="percentile", rng=0
    ).confidence_interval
    return iqm(values), interval.low, interval.high


def table(groups: list[list[Run]], names: list[str], score: str, digits: int) -> tables.Rows:
    rows = [[*names, "seeds", f"{score} IQM", "95% low", "95% high", "median seconds"]]
    for runs in groups:
        scores = estimate(np.array([run.score for run in runs], float), 10_000)
        numbers = [len(runs), *scores, np.median([run.seconds for run in runs])]
        cells = [f"{float(f'{x:.{digits}g}'):.12g}" if np.isfinite(x) else "" for x in numbers[1:]]
        rows.append([runs[0].settings.get(name, "") for name in names] + [str(len(runs)), *cells])
    return rows


def mean_curve(runs: list[Run], axis: int) -> tuple[np.ndarray, ...]:
    """From where every run has a value. One that ends before the others keeps its last."""
    logged = np.unique(np.concatenate([run.curve[:, axis] for run in runs]))
    x = logged[logged >= max(run.curve[0, axis] for run in runs)]
    x = np.linspace(x[0], x[-1], POINTS) if len(x) > POINTS else x
    return x, *estimate(np.array([np.interp(x, run.curve[:, axis], run.curve[:, 2]) for run in runs]), 1000)


@rc_context({"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42})
def figures(groups: list[list[Run]], names: list[str], tag: str, axis: int, stem: str) -> dict[str, bytes]:
    """The PNG and the PDF by their file names, with a panel for each environment."""
    panels = defaultdict(list)
    for runs in groups:
        panels[runs[0].settings["env"]].append(runs)

    def label(runs: list[Run]) -> str:
        shown = [f"{name}={runs[0].settings[name]}" for name in names if name in runs[0].settings.keys() - {"env"}]
        return textwrap.fill(tables.printable(", ".join([*shown, f"n={len(runs)}"])), 80)

    lines = sum(len(label(runs).splitlines()) for runs in groups)
    figure = Figure(figsize=(6, 3.4 * len(panels) + 0.2 * lines), layout="constrained")
    for axes, (env, members) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True):
        for index, runs in enumerate(members):
            x, middle, low, high = mean_curve(runs, axis)
            style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10]}
            axes.plot(x, middle, label=label(runs), marker="o" * (len(x) == 1), **style)
            axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=3 * (len(x) == 1))
        axes.set(xlabel=stem, ylabel=tables.printable(tag), title=tables.printable(env))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), frameon=False, fontsize="small")

    files = {}
    for kind in ("png", "pdf"):
        figure.savefig(contents := io.BytesIO(), format=kind, dpi=150, bbox_inches="tight")
        files[f"{stem}.{kind}"] = contents.getvalue()
    return files


def draw(groups: list[list[Run]], names: list[str], tag: str, axis: int, path: Path) -> None:
    """One figure alone, as PNG and PDF."""
    for name, contents in figures(groups, names, tag, axis, path.name).items():
        with load("common").write_atomically(path.with_suffix(Path(name).suffix)) as scratch:
            scratch.write_bytes(contents)


def natural(text: str) -> list[Any]:
    """A key by which 5 sorts before 15."""
    return [float(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+\.?\d*(?:e-\d+)?)", text))]


def write(groups: list[list[Run]], names: list[str], score: str, tag: str, out: Path) -> None:
    rows = table(groups, names, score, digits=4)
    print(tables.plain(rows))
    exact = table(groups, names, score, digits=10)
    texts = {"md": tables.markdown(rows), "tex": tables.latex(rows), "csv": tables.comma_separated(exact)}
    files = {f"table.{suffix}": text.encode() for suffix, text in texts.items()}

    drawn = [runs for runs in groups if all(len(run.curve) for run in runs)]
    if len(drawn) < len(groups):
        print(f"{len(groups) - len(drawn)} groups have no curve, as a run lacks {tag}. See --tag.", file=sys.stderr)
    if len(drawn) > MOST_CURVES:
        print(f"No curves are drawn for more than {MOST_CURVES} groups. Name fewer folders.", file=sys.stderr)
    elif drawn:
        for axis, stem in enumerate(("steps", "seconds")):
            files |= figures(drawn, names, tag, axis, stem)
    publish(out, files, outdated=FIGURES - files.keys())


def main(argv: list[str]) -> None:
    parser = parser_for("report", __doc__)
    parser.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="searched at any depth")
    parser.add_argument("--out", type=Path, default=Path("runs", "report"), help="runs/report by default")
    parser.add_argument("--score", default="return_mean", help="the table's key of result.json; return_mean by default")
    parser.add_argument("--tag", help=f"the curves' tag in metrics.csv; {DEFAULT_TAG} by default")
    options = parser.parse_args(argv)
    for folder in options.folders:
        if not folder.is_dir():
            sys.exit(f"{folder} is not a folder. Name one that holds runs, such as runs/dreamer.")

    tag, where = options.tag or DEFAULT_TAG, ", ".join(map(str, options.folders))
    groups, left_out = gather(options.folders, options.score, tag)
    for folder, reason in left_out.items():
        print(tables.printable(f"Left out {folder}: {reason}"), file=sys.stderr)
    if left_out and not groups:
        sys.exit(f"Every run in {where} was left out, for the reasons above. Nothing was written.")
    if not groups:
        sys.exit(f"There is no finished run in {where}. Name a folder that holds runs, such as runs/dreamer.")
    if options.tag and not any(len(run.curve) for runs in groups for run in runs):
        known = ", ".join(tags_of(groups)) or "none"
        sys.exit(tables.printable(f"No run has the tag {tag}, so nothing was written. The tags are: {known}."))

    names = differing(groups)
    groups.sort(key=lambda runs: [natural(runs[0].settings.get(name, "")) for name in names])
    try:
        write(groups, names, options.score, tag, options.out)
    except OSError as error:
        sys.exit(f"Cannot write the report to {options.out}: {error.strerror}. Choose another --out.")
    print(f"Report: {options.out}", file=sys.stderr)
