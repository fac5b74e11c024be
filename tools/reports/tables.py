"""A table as Markdown, CSV and LaTeX. Whatever a cell holds, it stays text."""

import csv
import io
import math
import re
from collections.abc import Iterable

Rows = list[list[str]]  # the first is the header
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "-": "-{}",
    "[": "{[}",
    "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def few(names: list[str], between: str = ", ", most: int = 5) -> str:
    shown = between.join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?\d+\.?\d*(e[-+]\d+)?", text))


def numbers(values: Iterable[float], digits: int) -> list[str]:
    """To so many significant digits. One that is not finite gives an empty cell."""
    return [f"{float(f'{value:.{digits}g}'):.12g}" if math.isfinite(value) else "" for value in values]


def padded(rows: Rows) -> Rows:
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def plain(rows: Rows) -> str:
    return "\n".join("  ".join(row).rstrip() for row in padded([[printable(cell) for cell in row] for row in rows]))


def markdown(rows: Rows) -> str:
    special = r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word means nothing
    header, *body = padded([[re.sub(special, r"\\\g<0>", printable(cell)) for cell in row] for row in rows])
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["-" * len(cell) for cell in header], *body])


def comma_separated(rows: Rows) -> str:
    def inert(cell: str) -> str:
        """A spreadsheet would run one that begins like a formula."""
        return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number(cell) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, map(printable, row)) for row in rows)
    return text.getvalue()


def latex(rows: Rows) -> str:
    def escaped(cell: str) -> str:
        if is_number(cell) and "e" not in cell:
            return f"${cell}$"
        return re.sub(r"-\{\}(?!-)", "-", printable(cell).translate(str.maketrans(LATEX)))

    header, *body = (" & ".join(map(escaped, row)) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])
