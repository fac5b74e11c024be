"""A small table in a CSV file, as rows with named columns."""

import sys
from pathlib import Path
from typing import Any, NoReturn

from folio_envs.data.spreadsheet import Sheet

from .tables import printable

Row = dict[str, Any]  # by column, with its `line`


def refuse(path: Path, line: int, problem: str) -> NoReturn:
    sys.exit(printable(f"{path}, line {line}: {problem}"))


def read_sheet(path: Path, columns: dict[str, tuple[str, ...]], numeric: tuple[str, ...]) -> list[Row]:
    """`columns` gives the other headings that each may have. A missing number is NaN."""
    try:
        sheet = Sheet(path, printable(str(path)), lambda cells: recognise(cells, columns))
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}. Name a CSV file with the columns {', '.join(columns)}.")
    if lacking := [name for name in columns if name not in sheet.columns]:
        remedy = f"Save it as CSV UTF-8, with the header: {','.join(columns)}"
        sys.exit(f"{sheet.name} has no column {', '.join(lacking)}. {remedy}")
    if twice := [name for name in columns if sheet.columns.count(name) > 1]:
        refuse(path, sheet.header_line, f"two columns could be {twice[0]}. Remove or rename one.")

    places = {name: sheet.columns.index(name) for name in columns}
    rows: list[Row] = []
    for line, cells, numbers in sheet.read([places[name] for name in numeric]):
        row: Row = {name: cells[place] for name, place in places.items()}
        rows.append(row | dict(zip(numeric, numbers, strict=True)) | {"line": line})
    if not rows:
        sys.exit(f"{sheet.name} has a header but no rows.")
    return rows


def recognise(cells: list[str], columns: dict[str, tuple[str, ...]]) -> list[str]:
    """A column's own name wins over its other headings, as in a table that has both `human` and `max`."""
    given = [cell.lower() for cell in cells]
    others = {other: name for name in columns if name not in given for other in columns[name]}
    return [cell if cell in columns else others.get(cell, "") for cell in given]
