"""metrics.csv, TensorBoard's events and the learning curve."""

import csv
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from .errors import UserError, require
from .files import write_atomically

COLUMNS = ("step", "seconds", "tag", "value")
Row = tuple[int, float, str, float]


def read_rows(path: Path) -> Iterator[Row]:
    """Those of a metrics.csv, without a last line that was only partly written. Damage raises a ValueError."""
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        whole_lines = (line for line in file if line.endswith(("\n", "\r")))
        try:
            for step, seconds, tag, value in islice(filter(None, csv.reader(whole_lines)), 1, None):
                yield int(step), float(seconds), tag, float(value)
        except csv.Error as error:
            raise ValueError(error) from None


def read_metrics(path: Path, limit: int) -> list[Row]:
    """The first `limit` rows. A killed run may have written more."""
    message = f"{path} is missing, cut short or reformatted. Restore it. --evaluate on last.pt works without it."
    try:
        rows = list(islice(read_rows(path), limit))
    except (OSError, ValueError):
        raise UserError(message) from None
    require(len(rows) == limit, message)
    return rows


class Logger:
    def __init__(self, folder: Path, keep_rows: int, sent_rows: int | None = None) -> None:
        """Cut the log back to the checkpoint's rows, and rebuild the events from them."""
        self.path = folder / "metrics.csv"
        self.rows = keep_rows
        rows = read_metrics(self.path, keep_rows)
        self.unsent = None if sent_rows is None else rows[sent_rows:]  # for --track
        with write_atomically(self.path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
        self.file = self.path.open("a", newline="", encoding="utf-8", buffering=1)

        for stale in folder.glob("events.out.tfevents.*.folio"):
            stale.unlink()
        self.events = SummaryWriter(str(folder), filename_suffix=".folio")
        for step, _, tag, value in rows:
            self.events.add_scalar(tag, value, step)

    def write(self, step: int, seconds: float, tag: str, value: float) -> None:
        csv.writer(self.file, lineterminator="\n").writerow([step, round(seconds, 2), tag, value])
        self.events.add_scalar(tag, value, step)
        self.rows += 1
        if self.unsent is not None:
            self.unsent.append((step, seconds, tag, value))

    def flush(self) -> None:
        """Before a checkpoint, so that the rows it counts survive a power cut."""
        os.fsync(self.file.fileno())
        self.events.flush()

    def draw_curve(self, path: Path, title: str, only: str) -> None:
        rows = read_metrics(self.path, self.rows)
        figure = Figure(figsize=(6, 3.6), layout="constrained")
        axes = figure.subplots()
        curves = [("charts/episodic_return", "training episodes", "."), ("eval/return", "evaluation", "o-")]
        if only:
            curves = [(only, only, ".-")]
        for tag, label, style in curves:
            points = [row for row in rows if row[2] == tag]
            if points or style != ".":
                axes.plot([row[0] for row in points], [row[3] for row in points], style, label=label)
        axes.set(xlabel="steps", ylabel="" if only else "return")
        axes.set_title(title, parse_math=False)
        axes.legend()
        with write_atomically(path) as partial:
            figure.savefig(partial, dpi=150)

    def close(self) -> None:
        self.file.close()
        self.events.close()
