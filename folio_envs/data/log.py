"""A log with a row for each step: `episode`, `obs_*`, `action_*` and optionally `reward`, `terminated`, `truncated`."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from .._common import common, require
from .arrow import as_array
from .column import Column, Entries
from .ends import fell_short
from .source import Recording, Source, one_per_row

SPELLINGS = {
    "episode": ("episode", "episode_id", "episode_index"),
    "reward": ("reward", "rewards"),
    "terminated": ("terminated", "terminations", "terminal", "terminals"),
    "truncated": ("truncated", "truncations", "timeout", "timeouts"),
}
PART = re.compile(r"(obs|action)(?:(?<=obs)ervation)?s?(?:[_.](.+?))??(?:[_.]?(\d+))?")  # the kind, entry and number
NEEDS = "A log needs the columns episode, obs_0, obs_1, ... and action_0, action_1, ..."


def tidy(heading: str) -> str:
    """A column's name, whatever its case and spacing."""
    name = re.sub(r"[\s\[\]-]+", "_", heading.strip().lower()).strip("_")
    return next((usual for usual, spellings in SPELLINGS.items() if name in spellings), name)


def wanted_columns(source: Source, headings: Sequence[str]) -> dict[str, int]:
    """The place of each column that is read."""
    names = list(map(tidy, headings))
    wanted = [name for name in names if name in SPELLINGS or PART.fullmatch(name)]
    twice = [name for name, count in Counter(wanted).items() if count > 1]
    require(not twice, f"{source.name} has more than one column named {', '.join(twice)}.")

    kinds = {found[1] if (found := PART.fullmatch(name)) else name for name in wanted}
    missing = [kind for kind in ("episode", "obs", "action") if kind not in kinds]
    require(not missing, f"{source.name} has no {' or '.join(missing)} column, only {headings!r:.200}.\n{NEEDS}")
    if others := [heading for heading, name in zip(headings, names, strict=True) if name and name not in wanted]:
        source.note(f"These columns are not used: {', '.join(map(repr, others))}.")
    return {name: names.index(name) for name in wanted}


def read_parquet(source: Source, path: Path) -> Recording:
    """A column may also hold a list in each row."""
    with source.library("pyarrow.parquet", "parquet").ParquetFile(path) as file:
        headings = file.schema_arrow.names
        metadata = file.metadata
        wanted = {name: headings[place] for name, place in wanted_columns(source, headings).items()}
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
        count = sum(chunk.num_values for chunk in chunks if chunk.path_in_schema.startswith((*wanted.values(),)))
        common.require_memory(24 * count, source.name, "Save fewer episodes.")
        table = file.read(list(wanted.values()))

    require(len(table), f"{source.name} has no rows.")
    require(not table[wanted["episode"]].null_count, f"{source.name}: episode is empty in some rows.")
    columns = {name: as_array(table[heading], f"{source.name}: {heading}") for name, heading in wanted.items()}
    return as_recording(source, "Parquet log", columns, lambda row: f"row {row}")


def as_recording(source: Source, kind: str, table: dict[str, np.ndarray], where: Callable[[int], str]) -> Recording:
    """`table` has NaN for an empty cell. `where` says which place in the file a row came from."""
    rows, end = in_episodes(source, table.pop("episode"))
    for name, values in table.items():
        require(values.dtype.kind in "biuf", f"{source.name}: {name} holds something other than numbers.")
    empty = {name: ~np.isfinite(values[rows]).reshape(len(rows), -1).all(1) for name, values in table.items()}
    flags = {name: np.nan_to_num(table[name][rows]) != 0 for name in table if name in ("terminated", "truncated")}

    final = end & ~np.roll(end, 1) & np.all([empty[name] for name in table if name.startswith("action")], 0)
    if final.any():
        source.note("Where an episode's last row has no action, it is the final observation, and is left out.")
        if "reward" in table and np.nan_to_num(table["reward"][rows[final]]).any():
            source.note("So is the reward in that row. A reward belongs in the row of the action that earned it.")
        end = (end | np.roll(final, -1))[~final]
        flags = {name: (flag | np.roll(flag & final, -1))[~final] for name, flag in flags.items()}
    for name in table:
        gaps = empty[name] & ~final
        if name not in flags and gaps.any():
            raise common.UserError(f"{source.name}, {where(rows[gaps][0])}: {name} is empty or not finite.")

    kept = {name: Column.of(values[rows[~final]], f"{source.name}: {name}") for name, values in table.items()}
    reward = one_per_row(kept["reward"], len(end)) if "reward" in kept else np.full(len(end), np.nan)
    obs, action = (entries(source, kept, kind) for kind in ("obs", "action"))
    return Recording(kind, obs, action, reward, terminals(source, flags, end), end)


def in_episodes(source: Source, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows episode by episode, and which of them are last. Several environments' rows may be interleaved."""
    numbers: dict[object, int] = {}
    episode = np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])
    rows = np.argsort(episode, kind="stable")
    if (np.diff(episode) < 0).any():
        source.note("Some episodes' rows lie apart. All rows with the same `episode` count as one, in their order.")
    return rows, np.append(np.diff(episode[rows]) != 0, True)


def terminals(source: Source, flags: dict[str, np.ndarray], end: np.ndarray) -> np.ndarray:
    for name, flag in flags.items():
        goes_on = flag & ~end & ~np.roll(flag, -1)  # a flag may stay set up to the end
        problem = f"{source.name}: episode {end[: goes_on.argmax()].sum() + 1} of the file goes on after it is {name}."
        require(not goes_on.any(), f"{problem}\nGive each episode its own number, and keep its rows in time order.")
    if "terminated" in flags:
        return flags["terminated"] & end
    return end & ~flags["truncated"] if flags else fell_short(source, end)


def entries(source: Source, columns: Entries, kind: str) -> Entries:
    """obs_0 and obs_1 make one vector. obs_goal_0 and obs_goal_1 make the entry `goal`."""
    groups: dict[str, list[tuple[int, str]]] = {}
    for name in columns:
        if (found := PART.fullmatch(name)) and found[1] == kind:
            groups.setdefault(found[2] or "", []).append((int(found[3] or -1), name))
    remedy = "Number them all, or name them all."
    require(len(groups) == 1 or "" not in groups, f"{source.name} mixes numbered and named {kind} columns. {remedy}")

    def joined(name: str, members: list[tuple[int, str]]) -> Column:
        arrays = [columns[member].load() for _, member in sorted(members)]
        whole = arrays[0] if len(arrays) == 1 else np.hstack([array.reshape(len(array), -1) for array in arrays])
        is_image = len(arrays) == 1 and columns[members[0][1]].is_image
        label = "_".join(filter(None, (kind, name, "*")))
        return columns[members[0][1]] if is_image else Column.of(whole, f"{source.name}: {label}")

    return {name: joined(name, members) for name, members in groups.items()}
