"""A log with a row for each step, in a CSV or Parquet file: `episode`, `obs_*`, `action_*` and optional columns."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._common import common, require
from .arrow import as_array, with_gaps
from .column import Column, Entries
from .ends import fell_short
from .episodes import Labels
from .log_rows import TOTAL, Label, Log, Steps, steps_of
from .source import Recording, Source
from .spreadsheet import MISSING, TITLE_LINES, Sheet, number

SPELLINGS = {
    "episode": ("episode", "episode_id", "episode_index"),
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "terminations", "terminal", "terminals"),
    "truncated": ("truncated", "truncations", "timeout", "timeouts"),
}
USUAL = {spelling: usual for usual, spellings in SPELLINGS.items() for spelling in spellings}
ENVS = ("env", "env_id", "env_index", "env_idx", "environment")  # all that a log has tell its episodes apart
STEPS = ("step", "step_id", "step_index", "step_idx", "frame_index", "timestep", "time_step")  # the first one counts
SUCCESSES = ("success", "is_success", "successes")  # likewise
PART = re.compile(r"(obs|action)(?:(?<=obs)ervation)?s?(?:[_.](.+?))??(?:[_.]?(\d+))?")  # the kind, entry and number
NEEDS = "A log needs the columns episode, obs_0, obs_1, ... and action_0, action_1, ..."
WORDS = MISSING | {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
ROW_BYTES = 80  # of memory for sorting a row into its episode, besides its numbers
GATHERED = 2**18  # numbers put in order at a time


def recognise(headings: Sequence[str]) -> list[str]:
    """Each column's name, whatever its case and spacing, or "" if it is not one of a log's."""

    def name_of(heading: str) -> str:
        name = re.sub(r"[\s\[\]-]+", "_", heading.lower()).strip("_")
        return name if name in (*ENVS, *STEPS, *SUCCESSES) or PART.fullmatch(name) else USUAL.get(name, "")

    return ["" if heading.lstrip("-")[:1].isdigit() else name_of(heading) for heading in headings]


def wanted_columns(source: Source, headings: Sequence[str]) -> tuple[list[int], dict[str, int]]:
    """The places of the columns that label an episode, and by name those of the columns of numbers."""
    names = recognise(headings)
    twice = [name for name, count in Counter(names).items() if name and count > 1]
    require(not twice, f"{source.name} has more than one column named {', '.join(twice)}.")
    places = {name: place for place, name in enumerate(names) if name}

    kinds = {found[1] if (found := PART.fullmatch(name)) else name for name in places}
    missing = [kind for kind in ("episode", "obs", "action") if kind not in kinds]
    require(not missing, f"{source.name} has no {' or '.join(missing)} column, only {headings!r:.200}.\n{NEEDS}")

    labels = [places.pop(name) for name in ("episode", *ENVS) if name in places]
    for spellings in (STEPS, SUCCESSES):
        if present := [places.pop(name) for name in spellings if name in places]:
            places[spellings[0]] = present[0]
    used = {*labels, *places.values()}
    if others := [heading for place, heading in enumerate(headings) if heading and place not in used]:
        source.note(f"These columns are not used: {', '.join(map(repr, others))}.")
    return labels, places


def read_csv(source: Source, path: Path) -> Recording:
    sheet = Sheet(path, source.name, recognise)
    problem = f"{source.name} has no header in its first {TITLE_LINES} lines, read as CSV UTF-8."
    require(any(sheet.columns), f"{problem}\n{NEEDS}")
    labelled, places = wanted_columns(source, sheet.headings)
    step = places.pop("step", None)  # these two may turn out to be text
    success = places.pop("success", None)
    numeric = list(places.values())
    size = sheet.estimated_rows(numeric) * (8 * len(places) + ROW_BYTES)
    common.require_memory(size, source.name, "Save fewer episodes.")

    columns = {name: array("f" if PART.fullmatch(name) else "d") for name in places}
    steps = array("d")
    successes = array("f")
    lines = array("q")
    episode = array("q")
    labels: dict[Label, int] = {}
    first_lines: list[int] = []  # of each episode
    totals = []
    for line, cells, numbers in sheet.read(numeric, WORDS):
        episode.append(labels.setdefault(tuple([cells[place] for place in labelled]), len(labels)))
        if len(first_lines) < len(labels):
            first_lines.append(line)
        if first_lines[episode[-1]] < sheet.repeated_header and not TOTAL.fullmatch(cells[labelled[0]]):
            problem = f"its episode began before the second header, in line {sheet.repeated_header}."
            sheet.refuse(line, f"{problem}\nGive each episode its own number, or remove that header if it goes on.")
        if TOTAL.fullmatch(cells[0]):
            totals.append(line)

        lines.append(line)
        for column, value in zip(columns.values(), numbers, strict=True):
            column.append(value)
        if step is not None:
            count = number(cells[step], sheet.mark)
            steps.append(math.nan if count is None else count)
        if success is not None:
            flag = number(cells[success], sheet.mark, WORDS)
            successes.append(math.nan if flag is None else flag > 0)

    require(lines, f"{source.name} has a header but no rows.")
    if totals == [lines[-1]]:  # where the word is in another column, `episode` is summed like the rest
        episode[-1] = labels.setdefault(("Total",), len(labels))
    table = {name: np.asarray(column) for name, column in columns.items()}
    if step is not None:
        table["step"] = np.asarray(steps)
    if success is not None:
        table["success"] = np.asarray(successes)
    return as_recording("CSV log", Log(source, table, list(labels), np.asarray(episode), lambda i: f"line {lines[i]}"))


def read_parquet(source: Source, path: Path) -> Recording:
    """A column may also hold a list in each row. One column is read at a time."""
    with source.library("pyarrow.parquet", "parquet").ParquetFile(path) as file:
        headings = file.schema_arrow.names
        labelled, places = wanted_columns(source, headings)
        require(file.metadata.num_rows, f"{source.name} has no rows.")
        count = count_values(file.metadata, tuple(headings[place] for place in places.values()))
        common.require_memory(24 * count + ROW_BYTES * file.metadata.num_rows, source.name, "Save fewer episodes.")

        def stored(place: int) -> tuple[Any, str]:
            heading = headings[place]
            return file.read([heading], use_threads=False)[heading], f"{source.name}: {heading}"

        labels, episode = numbered([as_array(*stored(place)) for place in labelled])
        table = {name: as_numbers(source, name, with_gaps(*stored(place))) for name, place in places.items()}
    return as_recording("Parquet log", Log(source, table, labels, episode, lambda row: f"row {row}"))


def count_values(metadata: Any, headings: tuple[str, ...]) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(place) for group in groups for place in range(group.num_columns))
    return sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith(headings))


def numbered(columns: Sequence[np.ndarray]) -> tuple[list[Label], np.ndarray]:
    """The labels in the order in which they first appear, and each row's place among them."""
    cells = [np.where(column != column, "", column.astype(object)).ravel() for column in columns]  # NaN is missing
    labels: dict[tuple[Any, ...], int] = {}
    episode = np.fromiter((labels.setdefault(label, len(labels)) for label in zip(*cells, strict=True)), np.int64)
    return [tuple("" if cell is None else str(cell) for cell in label) for label in labels], episode


def as_numbers(source: Source, name: str, values: np.ndarray) -> np.ndarray:
    is_numeric = values.dtype.kind in "biuf"
    if name == "success" and is_numeric and values.size == len(values):
        return values.ravel() > 0
    if name == "success" or (name == "step" and not is_numeric):
        return np.full(len(values), np.nan)
    require(is_numeric, f"{source.name}: {name} holds something other than numbers.")
    if not PART.fullmatch(name):
        require(values.size == len(values), f"{source.name}: {name} has more than one number in a row.")
        return values.ravel()
    with np.errstate(over="ignore"):
        return values if Column.of(values, name).is_image else values.astype(np.float32, copy=False)


def as_recording(kind: str, log: Log) -> Recording:
    if "step" in log.columns and not varies(log.columns["step"]):
        log.source.note("Its column of steps does not count, so it is not used.")
        del log.columns["step"]
    flags = log.columns.pop("success", None)
    steps = steps_of(log)
    obs = entries(log, steps.rows, "obs")
    action = entries(log, steps.rows, "action")
    labels = Labels(None if flags is None else succeeded(log, steps, flags))
    return Recording(kind, obs, action, steps.reward, terminals(log.source, steps), steps.end, labels=labels)


def succeeded(log: Log, steps: Steps, flags: np.ndarray) -> np.ndarray | None:
    """Whether any of an episode's rows is flagged, its final observation's included. A flag is NaN where it is text."""
    counts = np.bincount(log.episode, flags)[log.episode[steps.rows[steps.end]]]
    if np.isnan(counts).any():
        log.source.note("Its column of successes holds something other than TRUE and FALSE, so it is not used.")
        return None
    return counts > 0


def varies(values: np.ndarray) -> bool:
    known = values[np.isfinite(values)]
    return bool((known != known[:1]).any())


def terminals(source: Source, steps: Steps) -> np.ndarray:
    if "terminated" in steps.flags:
        return steps.flags["terminated"] & steps.end
    return steps.end & ~steps.flags["truncated"] if steps.flags else fell_short(source, steps.end)


def entries(log: Log, rows: np.ndarray, kind: str) -> Entries:
    """obs_0 and obs_1 make one vector. obs_goal_0 and obs_goal_1 make the entry `goal`."""
    groups: dict[str, list[tuple[int, str]]] = {}
    for name in log.columns:
        if (found := PART.fullmatch(name)) and found[1] == kind:
            groups.setdefault(found[2] or "", []).append((int(found[3] or -1), name))
    problem = f"{log.source.name} mixes numbered and named {kind} columns."
    require(len(groups) == 1 or "" not in groups, f"{problem} Number them all, or name them all.")

    def entry(name: str, members: list[tuple[int, str]]) -> Column:
        label = "_".join(filter(None, (kind, name, "*")))
        return gathered([log.columns[member] for _, member in sorted(members)], rows, f"{log.source.name}: {label}")

    return {name: entry(name, members) for name, members in groups.items()}


def gathered(arrays: list[np.ndarray], rows: np.ndarray, name: str) -> Column:
    """Those rows of one array, or of several side by side. No second copy is made until it is loaded."""
    if len(arrays) == 1:
        shape = arrays[0].shape[1:]
    else:
        arrays = [part.reshape(len(part), -1).astype(np.float32, copy=False) for part in arrays]
        shape = (sum(part.shape[1] for part in arrays),)
    size = math.ceil(GATHERED / max(1, math.prod(shape)))

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, len(rows), size):
            yield np.concatenate([part[rows[start : start + size]] for part in arrays], -1)

    return Column(name, (len(rows), *shape), arrays[0].dtype, blocks)
