"""An open file, and the recording that a format's module finds in it."""

import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .._common import common, require
from .column import NOT_NUMBERS, Column, Entries, end_to_end
from .episodes import Labels
from .settings import Acceptable, DataArgs


@dataclass
class Recording:
    """Episodes end to end. The observations and actions have not been read yet."""

    format: str
    obs: Entries
    action: Entries
    reward: np.ndarray
    terminal: np.ndarray
    end: np.ndarray
    discrete: bool | None = None  # what the file says of its actions, if anything
    labels: Labels = field(default_factory=Labels)
    env_specs: Sequence[dict[str, Any]] = ()  # the environments that the file names, each an EnvSpec as JSON
    fps: float | None = None  # steps a second, if the file says

    def select(self, kept: np.ndarray) -> "Recording":
        """The rows at which `kept` is true. An episode goes with its last row."""
        return replace(
            self,
            obs={name: column.select(kept) for name, column in self.obs.items()},
            action={name: column.select(kept) for name, column in self.action.items()},
            reward=self.reward[kept],
            terminal=self.terminal[kept],
            end=self.end[kept],
            labels=self.labels.select(kept[self.end]),
        )


class Source:
    """`file` has the arrays by name, in the formats that are one container of arrays.

    Data for offline RL (`offline`) need rewards.
    """

    def __init__(
        self,
        name: str,
        file: Mapping[str, Any],
        env: gym.Env | None,
        offline: bool = False,
        args: DataArgs | None = None,
    ) -> None:
        self.name = name
        self.file = file
        self.env = env
        self.files: Sequence[Path] = ()  # those that it is read from
        self.offline = offline
        self.args = args or DataArgs()
        self.limit = env.spec.max_episode_steps if env and env.spec else None
        self.notes: list[str] = []
        self.ordered = True  # each row leads to the next
        self.closing = ExitStack()  # for what must stay open until the columns are read

    def note(self, assumption: str) -> None:
        if assumption not in self.notes:
            self.notes.append(assumption)

    def refuse(self, finding: Acceptable, problem: str, remedy: str) -> None:
        """Unless the user accepts it."""
        require(finding in self.args.accept, f"{problem}.\n{remedy}, or pass --accept {finding}.")

    def library(self, module: str, extra: str) -> Any:
        try:
            return importlib.import_module(module)
        except ImportError:
            package = module.partition(".")[0]
            remedy = f"Run: pip install {package}"
            raise common.UserError(f"Reading {self.name} needs {package}, of the extra `{extra}`. {remedy}") from None

    def members(self, key: str) -> dict[str, Any]:
        """An .npz has no groups, so there a Dict's entries are named KEY/NAME or KEY.NAME."""
        return {name[len(key) + 1 :]: self.file[name] for name in self.file if name.startswith((f"{key}/", f"{key}."))}

    def has(self, key: str) -> bool:
        return key in self.file or bool(self.members(key))

    def stored(self, key: str) -> Any:
        if not self.has(key):
            holds = ", ".join(islice(self.file, 8)) or "no arrays"
            raise common.UserError(f"{self.name}: {key} is missing. The file holds: {holds}.")
        return self.file[key] if key in self.file else self.members(key)

    def entries(self, key: str, rows: int | None = None) -> Entries:
        """An array, or a group of them nested to any depth."""
        entries = self.entries_in(self.stored(key), key)
        rows = rows_of(entries) if rows is None else rows
        for column in entries.values():
            require(column.rows and column.width, f"{column.name} is empty: it has shape {column.shape}.")
            require_shape(column, (rows, *column.shape[1:]))
        return entries

    def entries_in(self, stored: Any, key: str) -> Entries:
        entries = {name: Column.of(array, f"{self.name}: {key}/{name}".rstrip("/")) for name, array in leaves(stored)}
        numeric = {name: column for name, column in entries.items() if column.is_numeric}
        require(numeric, f"{self.name}: {key} {NOT_NUMBERS}")
        if others := ", ".join(name for name in entries if name not in numeric):
            self.note(f"Left out, as they hold no numbers: {others}.")
        self.require_room(numeric, key)
        return numeric

    def require_room(self, entries: Entries, key: str) -> None:
        """Images are checked later, once it is known which are wanted."""
        numbers = sum(math.prod(column.shape) for column in entries.values() if not column.is_image)
        common.require_memory(4 * numbers, f"{self.name}: {key}", "Save fewer episodes.")

    def gathered(self, episodes: Sequence[Entries], key: str) -> Entries:
        """Of a format that keeps each episode apart."""
        for number, entries in enumerate(episodes):
            problem = f"{self.name}: episode {number} has {key} {', '.join(entries)}"
            require(entries.keys() == episodes[0].keys(), f"{problem}, but the first has {', '.join(episodes[0])}.")
        names = {name: f"{self.name}: {key}/{name}".rstrip("/") for name in episodes[0]}
        whole = {name: end_to_end([entries[name] for entries in episodes], label) for name, label in names.items()}
        self.require_room(whole, key)
        return whole

    def take(self, key: str, rows: int | None = None) -> np.ndarray:
        """One finite float for each of `rows` rows, where None is any number of them."""
        column = Column.of(self.stored(key), f"{self.name}: {key}")
        require(math.prod(column.shape) or rows == 0, f"{column.name} is empty: it has shape {column.shape}.")
        return one_per_row(column, column.rows if rows is None else rows)

    def optional(self, key: str, rows: int, default: float) -> np.ndarray:
        return self.take(key, rows) if key in self.file else np.full(rows, float(default))


def leaves(stored: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each array in nested groups or dicts, under its dotted name."""
    if not isinstance(stored, Mapping):
        yield entry_name(keys), stored
        return
    for key in stored:
        yield from leaves(stored[key], (*keys, str(key).removeprefix("_index_")))  # Minari's name for a Tuple's part


def entry_name(keys: Sequence[Any]) -> str:
    return ".".join(map(str, keys)).replace("/", ".")


def rows_of(entries: Entries) -> int:
    return next(iter(entries.values())).rows


def require_shape(column: Column, wanted: tuple[int, ...]) -> Column:
    """The column in that shape. Its rows may be flattened, or differ by axes of length 1."""
    have, want = ([size for size in shape[1:] if size != 1] for shape in (column.shape, wanted))
    same_width = column.width == math.prod(wanted[1:])
    fits = column.rows == wanted[0] and same_width and (have == want or len(have) == 1 or len(want) == 1)
    problem = f"{column.name} has shape {column.shape}, but the environment and the other arrays call for {wanted}."
    require(fits, problem)
    return column.reshaped(wanted[1:])


def one_per_row(column: Column, rows: int) -> np.ndarray:
    return require_shape(column, (rows,)).load(float)
