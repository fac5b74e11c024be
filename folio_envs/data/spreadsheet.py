"""A table in a CSV file, as a program, a person or a spreadsheet saves it. It is read a row at a time."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

from .._common import common, require

TITLE_LINES = 100  # how far down the header may be
MISSING = dict.fromkeys(("", "-", "nan", "na", "n/a", "#n/a", "null", "none"), math.nan)
OTHER_MARK = {".": ",", ",": "."}
ONE_MARK = "Save the numbers with one decimal mark, and no separator between thousands."


class Sheet:
    """`recognise` gives the name of the column that each of a row's cells would head, or "" for none.

    The header is the line with the most names, under the delimiter that gives it the most.
    """

    def __init__(self, path: Path, name: str, recognise: Callable[[list[str]], list[str]]) -> None:
        self.path = path
        self.name = name
        self.recognise = recognise
        header = max(self.possible_headers(), key=lambda row: len(set(recognise(row[2])) - {""}), default=None)
        if header is None:
            raise common.UserError(f"{name} is empty.")
        self.header_line, self.delimiter, self.headings = header
        self.columns = recognise(self.headings)
        self.mark = "."  # the decimal mark, which `read` finds
        self.repeated_header = 0  # the last line so far at which it came again

    def refuse(self, line: int, problem: str) -> NoReturn:
        raise common.UserError(f"{self.name}, line {line}: {problem}")

    def lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                yield from file
        except UnicodeDecodeError:
            raise common.UserError(f"{self.name} is not UTF-8 text. Save it as CSV UTF-8.") from None

    def possible_headers(self) -> Iterator[tuple[int, str, list[str]]]:
        for line, text in enumerate(islice(self.lines(), TITLE_LINES), 1):
            if not text.strip():
                continue
            for delimiter in ",;\t|":
                try:
                    cells = next(parser([text], delimiter))
                except csv.Error:  # a title need not be CSV, nor a header under the wrong delimiter
                    cells = []
                yield line, delimiter, [cell.strip() for cell in cells]

    def rows(self, numeric: Sequence[int]) -> Iterator[tuple[int, list[str]]]:
        """The line at which each row begins, and a cell for each heading. Empty rows are left out."""
        reader = parser(islice(self.lines(), self.header_line, None), self.delimiter)
        width = len(self.headings)
        line = self.header_line + 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                last_line = self.header_line + reader.line_num
                if last_line > line and self.holds_rows(row, numeric):
                    self.refuse(line, f"a quote takes in the rows up to line {last_line}. Close or remove it.")
                if any(cells[width:]):
                    problem = f"there are {len(cells)} cells, but the header has {width}."
                    self.refuse(line, f"{problem} With decimal commas, separate the cells by semicolons.")
                if any(cells):
                    yield line, cells + [""] * (width - len(cells))
                line = last_line + 1
        except csv.Error as error:
            self.refuse(line, f"this is not CSV ({error}). Look for a quote that is unclosed, or closed in mid-cell.")

    def holds_rows(self, cells: list[str], numeric: Sequence[int]) -> bool:
        """Two stray quotes, such as ditto marks, are valid CSV: one cell that holds all the rows between them."""

        def is_row(text: str) -> bool:
            parts = text.split(self.delimiter)
            return len(parts) > max(numeric) and any(is_number(parts[place].strip()) for place in numeric)

        return sum(map(is_row, self.delimiter.join(cells).splitlines())) > 1

    def estimated_rows(self, numeric: Sequence[int]) -> int:
        """From the file's size and the length of its first rows."""
        sizes = [sum(map(len, cells)) + len(cells) for _, cells in islice(self.rows(numeric), 100)]
        require(sizes, f"{self.name} has a header but no rows.")
        return self.path.stat().st_size * len(sizes) // sum(sizes)

    def decimal_mark(self, numeric: Sequence[int]) -> tuple[str, str]:
        """A file has one, which the first cell that needs it shows. Also gives that cell and its line, in words."""
        unsure = None  # the first cell that might as well have thousands as decimals
        for line, cells in self.rows(numeric):
            for cell in (cells[place] for place in numeric if "." in cells[place] or "," in cells[place]):
                marks = [mark for mark in ".," if number(cell, mark) is not None]
                if len(marks) == 1:
                    return marks[0], f"{cell!r:.40} in line {line}"
                if marks and ("," in cell or self.delimiter == ";"):
                    unsure = unsure or (line, cell)
        if unsure:
            self.refuse(unsure[0], f"{unsure[1]} may have decimals or thousands. {ONE_MARK}")
        return ".", ""

    def read(
        self, numeric: Sequence[int], words: Mapping[str, float] = MISSING
    ) -> Iterator[tuple[int, list[str], list[float]]]:
        """Each row's line, its cells, and the numbers in the places `numeric`. `words` stand for numbers."""
        self.mark, shown_by = self.decimal_mark(numeric)
        for line, cells in self.rows(numeric):
            numbers: list[Any] = [number(cells[place], self.mark, words) for place in numeric]
            if None not in numbers:
                yield line, cells, numbers
            elif self.recognise(cells[: len(self.columns)]) == self.columns:
                self.repeated_header = line
            else:
                place = numeric[numbers.index(None)]
                cell = cells[place]
                if is_number(cell):
                    self.refuse(line, f"{cell!r:.40} has another decimal mark than {shown_by}. {ONE_MARK}")
                self.refuse(line, f"{cell!r:.40} is not a number, in the column {self.headings[place]!r:.40}.")


def parser(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def number(cell: str, mark: str, words: Mapping[str, float] = {}) -> float | None:
    """With this decimal mark, and perhaps separators between thousands. None if it is no such finite number."""
    if (word := cell.lower()) in words:
        return words[word]
    try:
        value = formatted(cell, mark) if OTHER_MARK[mark] in cell else float(cell.replace(mark, "."))
    except ValueError:
        value = formatted(cell, mark)
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return any(number(cell, mark) is not None for mark in ".,")


def formatted(cell: str, mark: str) -> float:
    """As a spreadsheet shows it, such as 1 234,5. NaN if it is no number."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    separator = rf"[\s'’{OTHER_MARK[mark]}]"
    whole = rf"\d*|[1-9]\d{{0,2}}({separator}\d{{3}})+"
    if not re.fullmatch(rf"[-+]?(?=[{mark}]?\d)({whole})([{mark}]\d*)?([eE][-+]?\d+)?", cell):
        return math.nan
    return float(re.sub(separator, "", cell).replace(mark, "."))
