"""Group the runs under some folders by the settings that differ, and write a table and learning curves.

  folio-rl report runs/dreamer --out figures
  folio-rl report runs/dreamer runs/gail --name Dreamer script=dreamer --reference scores.csv

A score is the interquartile mean (IQM) over seeds, with a 95% bootstrap confidence interval. With several tasks,
methods are also compared by normalised scores, performance profiles and the probability of improvement.
"""

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..cli import parser_for
from . import compare, tables
from .compare_figures import comparison_figures
from .curves import figures, panels_of
from .estimates import estimate
from .naming import give_names
from .published import Curves, curves_under
from .references import Scale, read_references
from .report_files import ACROSS_TASKS, FIGURES, publish
from .runs import Run, beyond_the_method, differing, gather, tags_of

MOST_CURVES = 40  # in a panel
MOST_PANELS = 64  # in a figure
DEFAULT_TAG = "eval/return"


def table(groups: list[list[Run]], names: list[str], score: str, digits: int) -> tables.Rows:
    rows = [[*names, "seeds", f"{score} IQM", "95% low", "95% high", "median seconds"]]
    for runs in groups:
        scores = estimate(np.array([run.score for run in runs], float), 10_000)
        cells = tables.numbers([*scores, np.median([run.seconds for run in runs])], digits)
        rows.append([runs[0].settings.get(name, "") for name in names] + [str(len(runs)), *cells])
    return rows


def natural(text: str) -> list[Any]:
    """A key by which 5 sorts before 15."""
    return [float(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+\.?\d*(?:e-\d+)?)", text))]


def table_files(stem: str, rounded: tables.Rows, exact: tables.Rows) -> dict[str, bytes]:
    texts = {"md": tables.markdown(rounded), "tex": tables.latex(rounded), "csv": tables.comma_separated(exact)}
    return {f"{stem}.{suffix}": text.encode() for suffix, text in texts.items()}


def curve_files(groups: list[list[Run]], names: list[str], tag: str, published: dict[str, Curves]) -> dict[str, bytes]:
    drawn = [runs for runs in groups if all(len(run.curve) for run in runs)]
    if len(drawn) < len(groups):
        print(f"{len(groups) - len(drawn)} groups have no curve, as a run lacks {tag}. See --tag.", file=sys.stderr)
    if not (panels := panels_of(drawn)):
        return {}
    if len(panels) > MOST_PANELS or max(map(len, panels.values())) > MOST_CURVES:
        limits = f"{MOST_PANELS} environments, or {MOST_CURVES} groups in one"
        print(f"No curves are drawn for more than {limits}. Name fewer folders.", file=sys.stderr)
        return {}
    return figures(drawn, names, tag, 0, "steps", published) | figures(drawn, names, tag, 1, "seconds")


def comparison_files(comparison: compare.Comparison) -> dict[str, bytes]:
    def printed(stem: str, rows: Callable[[compare.Comparison, int], tables.Rows]) -> dict[str, bytes]:
        print(f"\n{tables.plain(rows(comparison, 3))}")
        return table_files(stem, rows(comparison, 3), rows(comparison, 10))

    files: dict[str, bytes] = {}
    if comparison.aggregates:
        files |= printed("aggregate", compare.aggregate_table)
        files["profile.csv"] = tables.comma_separated(compare.profile_table(comparison, 10)).encode()
    if comparison.improvements:
        files |= printed("improvement", compare.improvement_table)
    return files | (comparison_figures(comparison) if len(comparison.methods) <= MOST_CURVES else {})


def write(
    groups: list[list[Run]],
    names: list[str],
    score: str,
    tag: str,
    out: Path,
    references: dict[str, Scale],
    published: dict[str, Curves],
) -> None:
    rows = table(groups, beyond_the_method(groups, names), score, digits=4)
    print(tables.plain(rows))
    is_plain = all(run.method == run.settings.get("script") and not run.is_named for run, *_ in groups)
    columns = [name for name in names if name != "method" or not is_plain]  # the CSV has the script's name already
    files = table_files("table", rows, table(groups, columns, score, digits=10))
    files |= curve_files(groups, names, tag, published)

    methods = compare.by_method(groups)
    if comparison := compare.compare(methods, score, references):
        files |= comparison_files(comparison)
    compare.warn_if_unfair(methods)
    publish(out, files, outdated={*FIGURES, *ACROSS_TASKS} - files.keys())


def main(argv: list[str]) -> None:
    parser = parser_for("report", __doc__)
    parser.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="searched at any depth")
    parser.add_argument("--out", type=Path, default=Path("runs", "report"), help="runs/report by default")
    parser.add_argument("--score", default="return_mean", help="the table's key of result.json; return_mean by default")
    parser.add_argument("--tag", help=f"the curves' tag in metrics.csv; {DEFAULT_TAG} by default")
    parser.add_argument(
        "--name",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "WHICH"),
        help="name the runs that are in a folder, or have FLAG=VALUE; repeat it for more names",
    )
    parser.add_argument("--reference", type=Path, metavar="CSV", help="task,random,human: the scores that are 0 and 1")
    parser.add_argument(
        "--published",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="CSV",
        help="task,method,seed,step,score: curves to draw under these",
    )
    options = parser.parse_args(argv)
    for folder in options.folders:
        if not folder.is_dir():
            sys.exit(f"{folder} is not a folder. Name one that holds runs, such as runs/dreamer.")

    tag = options.tag or DEFAULT_TAG
    where = ", ".join(map(str, options.folders))
    groups, left_out = gather(options.folders, options.score, tag, partial(give_names, names=options.name))
    for folder, reason in left_out.items():
        print(tables.printable(f"Left out {folder}: {reason}"), file=sys.stderr)
    if left_out and not groups:
        sys.exit(f"Every run in {where} was left out, for the reasons above. Nothing was written.")
    if not groups:
        sys.exit(f"There is no finished run in {where}. Name a folder that holds runs, such as runs/dreamer.")
    if options.tag and not any(len(run.curve) for runs in groups for run in runs):
        known = ", ".join(tags_of(groups)) or "none"
        sys.exit(tables.printable(f"No run has the tag {tag}, so nothing was written. The tags are: {known}."))

    references = read_references(options.reference, [run for run, *_ in groups]) if options.reference else {}
    published = curves_under(groups, options.published)
    names = differing(groups)
    if options.name and "method" not in names:
        names.insert(0, "method")
    groups.sort(key=lambda runs: [natural(runs[0].settings.get(name, "")) for name in names])
    try:
        write(groups, names, options.score, tag, options.out, references, published)
    except OSError as error:
        sys.exit(f"Cannot write the report to {options.out}: {error.strerror}. Choose another --out.")
    print(f"Report: {options.out}", file=sys.stderr)
