"""A small table in a CSV file, as a program, a person or a spreadsheet saves it."""

import csv
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from .tables import printable

TITLE_LINES = 100  # how far down the header may be
MISSING = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none"}
Row = dict[str, Any]  # by column, with its `line`


def refuse(path: Path, line: int, problem: str) -> NoReturn:
    sys.exit(printable(f"{path}, line {line}: {problem}"))


def read_sheet(path: Path, columns: dict[str, tuple[str, ...]], numeric: tuple[str, ...]) -> list[Row]:
    """`columns` gives the other headings that each may have. A missing number is NaN."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = list(file)
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Name a CSV file with the columns {', '.join(columns)}.")
    if "\0" in "".join(lines[:TITLE_LINES]):
        sys.exit(f"{path} is not UTF-8 text. Save it as CSV UTF-8.")

    start, delimiter, header = find_header(path, lines, columns)
    rows: list[Row] = []
    for line, cells in split(path, lines, start, delimiter):
        if any(cells[len(header) :]):
            problem = f"there are {len(cells)} cells, but the header has {len(header)}."
            refuse(path, line, f"{problem} With commas in numbers, separate the cells by semicolons.")
        if any(cells) and headings(cells, columns) != header:
            row = dict(zip(header, cells, strict=False))
            rows.append({name: row.get(name, "") for name in columns} | {"line": line})
    if not rows:
        sys.exit(f"{path} has a header but no rows.")

    mark = decimal_mark(path, [(row["line"], row[name]) for row in rows for name in numeric], delimiter)
    return [row | {name: number(row[name], mark) for name in numeric} for row in rows]


def split(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield start + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        refuse(path, start + reader.line_num, f"this is not CSV ({error}). Look for an unclosed quote.")


def headings(cells: list[str], columns: dict[str, tuple[str, ...]]) -> list[str]:
    """A column's own name wins over its other headings, as in a table that has both `human` and `max`."""
    given = [cell.lower() for cell in cells]
    others = {other: name for name in columns if name not in given for other in columns[name]}
    return [others.get(cell, cell) for cell in given]


def find_header(path: Path, lines: list[str], columns: dict[str, tuple[str, ...]]) -> tuple[int, str, list[str]]:
    """Its line, the delimiter, and the headings."""
    lacking = list(columns)
    for start, line in enumerate(lines[:TITLE_LINES]):
        for delimiter in ",;\t|":
            header = headings(next(split(path, [line], 0, delimiter))[1], columns)
            lacking = min(lacking, [name for name in columns if name not in header], key=len)
            if lacking:
                continue
            if twice := [name for name in columns if header.count(name) > 1]:
                refuse(path, start + 1, f"two columns could be {twice[0]}. Remove or rename one.")
            return start + 1, delimiter, header
    sys.exit(f"{path} has no column {', '.join(lacking)}. Its header should be: {','.join(columns)}")


def number(cell: str, mark: str) -> float | None:
    """With this decimal mark, and perhaps separators between thousands. None if it is no such number."""
    if cell.lower() in MISSING:
        return math.nan
    cell = cell.replace("\N{MINUS SIGN}", "-")
    separator = r"[\s'’,]" if mark == "." else r"[\s'’.]"
    whole = rf"\d*|[1-9]\d{{0,2}}({separator}\d{{3}})+"
    if not re.fullmatch(rf"[-+]?(?=[{mark}]?\d)({whole})([{mark}]\d*)?([eE][-+]?\d+)?", cell):
        return None
    value = float(re.sub(separator, "", cell).replace(mark, "."))
    return value if math.isfinite(value) else None


def decimal_mark(path: Path, cells: list[tuple[int, str]], delimiter: str) -> str:
    """A file has one. Where 1,234 might as well have thousands as decimals, it is refused."""
    remedy = "Save the numbers with one decimal mark, and no separator between thousands."
    point = comma = unsure = None  # the first cell that needs that mark, and the first that the two read differently
    for line, cell in cells:
        with_point = number(cell, ".")
        with_comma = number(cell, ",")
        if with_point is None and with_comma is None:
            refuse(path, line, f"{cell!r:.40} is not a number.")
        elif with_comma is None:
            point = point or (line, cell)
        elif with_point is None:
            comma = comma or (line, cell)
        elif "," in cell or ("." in cell and delimiter == ";"):
            unsure = unsure or (line, cell)

    if point and comma:
        refuse(path, comma[0], f"{comma[1]} has another decimal mark than {point[1]} in line {point[0]}. {remedy}")
    if unsure and not (point or comma):
        refuse(path, unsure[0], f"{unsure[1]} may have decimals or thousands. {remedy}")
    return "," if comma else "."
