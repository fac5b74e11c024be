"""A log in a CSV file, as a program or a spreadsheet saves it."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np

from .._common import common, require
from .log import NEEDS, PART, SPELLINGS, as_recording, tidy, wanted_columns
from .source import Recording, Source

TITLE_LINES = 100  # how far down the header may be
WORDS = {"": math.nan, "true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}


def read_csv(source: Source, path: Path) -> Recording:
    common.require_memory(12 * path.stat().st_size, source.name, "Save it as Parquet, or save fewer episodes.")
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        top = list(islice(file, TITLE_LINES))
        start, delimiter = find_header(source, top)
        reader = csv.reader(chain(top[start:], file), delimiter=delimiter, skipinitialspace=True)
        headings = next(reader)
        wanted = wanted_columns(source, headings)
        rows = [(start + reader.line_num, row) for row in reader if "".join(row).strip()]

    require(rows, f"{source.name} has a header but no rows.")
    for line, row in rows:
        if any(row[len(headings) :]):
            problem = f"{source.name}, line {line} has {len(row)} cells, but the header has {len(headings)}."
            raise common.UserError(f"{problem}\nWith decimal commas, separate the cells by semicolons.")
        row += [""] * (len(headings) - len(row))

    lines = [line for line, _ in rows]
    cells = {name: [row[place].strip() for _, row in rows] for name, place in wanted.items()}
    labels = cells.pop("episode")
    if "" in labels:
        raise common.UserError(f"{source.name}, line {lines[labels.index('')]}: episode is empty.")
    if has_decimal_commas(source, cells, lines, delimiter):
        cells = {name: [cell.replace(",", ".") for cell in column] for name, column in cells.items()}

    table = {name: as_numbers(source, name, column, lines) for name, column in cells.items()}
    return as_recording(source, "CSV log", table | {"episode": np.array(labels)}, lambda row: f"line {lines[row]}")


def find_header(source: Source, top: Sequence[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most of a log's columns."""

    def known(candidate: tuple[int, str]) -> int:
        names = map(tidy, next(csv.reader([top[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), []))
        return sum(name in SPELLINGS or bool(PART.fullmatch(name)) for name in names)

    require("".join(top).strip(), f"{source.name} is empty.")
    require("\0" not in top[0], f"{source.name} is not UTF-8 text. Save it as CSV UTF-8.")
    best = max(((line, delimiter) for line in range(len(top)) for delimiter in ",;\t|"), key=known)
    require(known(best), f"{source.name} has no header in its first {TITLE_LINES} lines.\n{NEEDS}")
    return best


def has_decimal_commas(source: Source, cells: dict[str, list[str]], lines: Sequence[int], delimiter: str) -> bool:
    """A file has one decimal mark. One that might as well separate thousands is refused."""

    def holding(mark: str) -> Iterator[tuple[int, str]]:
        for column in cells.values():
            yield from ((line, cell) for line, cell in zip(lines, column, strict=True) if mark in cell)

    point, comma = (next(holding(mark), None) for mark in ".,")
    remedy = "Save the numbers with one decimal mark, and no separator between thousands."
    if point and comma:
        both = f"{point[1]!r:.40} in line {point[0]} and {comma[1]!r:.40} in line {comma[0]}"
        raise common.UserError(f"{source.name} has both {both}.\n{remedy}")

    unusual, example = (".", point) if delimiter == ";" else (",", comma)
    if example and all(re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+", cell) for _, cell in holding(unusual)):
        problem = f"{source.name}, line {example[0]}: {example[1]} may have decimals or thousands."
        raise common.UserError(f"{problem}\n{remedy}")
    return bool(comma)


def as_numbers(source: Source, name: str, cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
    with suppress(ValueError):
        return np.array(cells, float)

    numbers = np.empty(len(cells))
    for row, cell in enumerate(cells):
        try:
            numbers[row] = WORDS[cell.lower()] if cell.lower() in WORDS else float(cell)
        except ValueError:
            problem = f"{source.name}, line {lines[row]}: {name} is {cell!r:.40}"
            raise common.UserError(f"{problem}, which is not a number, TRUE or FALSE.") from None
    return numbers
