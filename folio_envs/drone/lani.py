"""Reading the LANI corpus of Misra et al., EMNLP 2018: human instructions, with their layouts and paths."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from .scene import SIDE, Layout, Task, along

METRES = SIDE / 1000  # per map unit
MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError)


class Split(list):
    """Tasks, and the id of each one's layout."""

    def __init__(self, pairs: list[tuple[int, Task]]) -> None:
        super().__init__(task for _, task in pairs)
        self.layout_ids = np.array([layout_id for layout_id, _ in pairs], int)


class Corpus:
    """A missing or damaged file raises OSError. Bad records and segments are counted in `skipped`.

    Class ids are the ranks of the landmarks' names, unless `classes` lists them.
    """

    def __init__(self, root: Path, segments: int = 1, classes: list[str] | None = None) -> None:
        self.root = root
        self.segments = segments
        self.files: list[Path] = []
        self.skipped: Counter[str] = Counter()
        self.fault = ""
        self.names: dict[Layout, list[str]] = {}
        self.splits = {
            split: Split([pair for record in records for pair in self.read_record(record)])
            for split, records in self.annotations().items()
        }
        for split, tasks in self.splits.items():
            if not tasks:
                raise OSError(f"{root} has no usable {split} instruction. Skipped: {dict(+self.skipped)}.{self.fault}")

        found = {name for names in self.names.values() for name in names}
        self.classes = classes or sorted(found)
        if unknown := found - set(self.classes):
            raise OSError(f"{root} has landmarks that the checkpoint does not know, such as {min(unknown)}.")
        for layout, names in self.names.items():
            layout.classes = [self.classes.index(name) for name in names]

        named_by = align(self.splits["train"])
        for task in (task for tasks in self.splits.values() for task in tasks):
            task.mentioned = {k for word in words_of(task) for k in named_by.get(word, ())}

    def read(self, name: str, parse: Callable[[Any], Any]) -> Any:
        self.files.append(path := self.root / name)
        try:
            return parse(json.loads(path.read_bytes()))
        except OSError as error:
            raise OSError(f"Cannot read {path}: {error.strerror}.") from None
        except MALFORMED as error:
            raise OSError(f"{path} is damaged: {type(error).__name__}: {error!s:.100}") from None

    def annotations(self) -> dict[str, list]:
        splits = ("train", "dev", "test")
        for size in (7000, 6000):
            if (self.root / f"train_annotations_{size}.json").exists():
                return {split: self.read(f"{split}_annotations_{size}.json", as_list) for split in splits}
        if (self.root / "annotation_results.json").exists():
            return self.read("annotation_results.json", lambda old: {split: as_list(old[split]) for split in splits})
        raise OSError(f"{self.root} has no train_annotations_6000.json. Name the download's configs folder.")

    def read_record(self, record: Any) -> Iterator[tuple[int, Task]]:
        try:
            number, texts, starts, ends = parse_record(record)
        except MALFORMED as error:
            self.skipped["invalid records"] += 1
            self.fault = f" The last invalid record: {type(error).__name__}: {error!s:.100}"
            return

        layout, names = self.read(record["config_file"], parse_layout)
        self.names[layout] = names
        annotated = f"anno_paths/anno_curve_{number}.json"
        path = self.read(annotated if (self.root / annotated).exists() else record["path_file"], parse_path)
        cuts = [0, *(int(np.hypot(*(path - end).T).argmin()) for end in ends)]
        short = np.diff(cuts) < 2
        self.skipped["short segments"] += int(short.sum())

        layout_id = number - number % 5 if number >= 6000 else number  # from 6000 on, five ids share a layout
        for first in range(len(texts) - self.segments + 1):
            last = first + self.segments
            if not short[first:last].any():
                piece = along(path[cuts[first] : cuts[last] + 1])
                yield layout_id, Task(" ".join(texts[first:last]), layout, starts[first], piece, set())


def as_list(records: Any) -> list:
    if not isinstance(records, list):
        raise TypeError("it must hold a list of records")
    return records


def table(entry: dict, *keys: str) -> np.ndarray:
    """Parallel lists of numbers, as columns."""
    columns = np.array([as_list(entry[key]) for key in keys], float).T.copy()
    if columns.ndim != 2 or not np.isfinite(columns).all():
        raise ValueError(f"{', '.join(keys)} must be lists of finite numbers")
    return columns


def parse_record(record: dict) -> tuple[int, list[str], list[Any], np.ndarray]:
    """Its id, and for each segment the text, the start pose and the end position."""
    texts = [text.strip() for text in as_list(record["instructions"])]
    rows = table(record, "start_x", "start_z", "end_x", "end_z", "start_rot")
    named = isinstance(record["config_file"], str) and isinstance(record["path_file"], str)
    if not (record["valid"] and named and len(texts) == len(rows) > 0):
        raise ValueError("it is marked invalid, or its lists differ in length")

    in_map_units = 20 * (rows[:, :4] - 225) if record["moves"] else rows[:, :4]  # as templated ones are already
    if abs(in_map_units - 500).max() > 1000:
        raise ValueError("a position lies far outside the arena")
    positions = METRES * in_map_units
    starts = np.column_stack([positions[:, :2], np.pi / 2 - np.radians(rows[:, 4])])
    return int(record["id"]), texts, list(map(tuple, starts.tolist())), positions[:, 2:]


def parse_layout(config: dict) -> tuple[Layout, list[str]]:
    rows = table(config, "xPos", "zPos", "isEnabled")
    names = as_list(config["landmarkName"])
    names = [str(name) for name, enabled in zip(names, rows[:, 2], strict=True) if enabled]
    lake = np.array([(cell["x"], cell["y"]) for cell in config.get("lakeCoords") or ()], int).reshape(-1, 2)
    lake = lake[((lake >= 0) & (lake < 100)).all(1)].astype(np.int8)
    return Layout(METRES * rows[rows[:, 2] != 0, :2], [], lake), names


def parse_path(curve: dict) -> np.ndarray:
    points = table(curve, "x_array", "z_array")
    if not len(points) or abs(points).max() > 2000:
        raise ValueError("the path must have points, in map units of 0 to 1000")
    return METRES * points


def words_of(task: Task) -> set[str]:
    return set(re.findall(r"[^\W_]+", task.instruction.lower()))


def align(tasks: list[Task]) -> dict[str, list[int]]:
    """Word w names class o if P(w, o) ln(P(w, o) / P(w) P(o)) > 0.008 and P(w) ≤ 0.1, where o is near the path."""
    words: Counter[str] = Counter()
    classes: Counter[int] = Counter()
    pairs: Counter[tuple[str, int]] = Counter()
    for task in tasks:
        distances = np.linalg.norm(task.layout.positions[:, None] - task.path, axis=-1).min(1)
        near = {k for k, distance in zip(task.layout.classes, distances, strict=True) if distance < 0.3 * SIDE}
        words.update(words_of(task))
        classes.update(near)
        pairs.update(product(words_of(task), near))

    named_by: dict[str, list[int]] = {}
    for (word, k), count in pairs.items():
        information = count / len(tasks) * math.log(count * len(tasks) / (words[word] * classes[k]))
        if information > 0.008 and words[word] <= 0.1 * len(tasks):
            named_by.setdefault(word, []).append(k)
    return named_by
