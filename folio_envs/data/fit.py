"""From a recording, in an environment's own spaces, to the episodes that a script sees."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Graph, MultiDiscrete

from .._common import common, require
from .checks import check_units
from .column import LESS_DATA, Column, Entries, in_order, labels_of, side_by_side
from .episodes import Episodes, space_of
from .frames import Shrink, shrunk
from .source import Recording, Source, entry_name, require_shape

Parts = dict[tuple[Any, ...], Any]  # a nested space's innermost spaces, or something for each of them
FLAGS = {"observation": "--obs-keys", "action": "--action-keys"}
# The end of the name of a number that is no sensor, such as timestamp_ns, frame_index or stage. Ticks are an encoder's.
COUNTER = re.compile(
    r"(^|[._ -])(t|time|(time)?stamp|(time)?step|clock|tick(?!s)|seq|index|idx|counter|frame|episode|stage)s?"
    r"([._ -](s|secs?|ms|us|ns|id|count|number|label))?$"
)
MOST_CHOICES = 100  # larger whole numbers are amounts, such as a motor's ticks


def episodes_of(source: Source, recording: Recording, images: bool = True, shrink: Shrink | None = None) -> Episodes:
    """Only the entries that are wanted are read, and only if they fit in memory together."""
    entries = observed(source, recording, images)
    if source.env:
        adapter = adapters(source.env)[0]
        columns = matched(source, entries, adapter.parts, "observation")
        dtypes = {path: dtype_for(part) for path, part in adapter.parts.items()}
    else:
        columns = {(name,): column for name, column in entries.items()}
        dtypes = {path: column.natural_dtype() for path, column in columns.items()}

    cameras: Parts = {}
    if shrink:
        cameras = cameras_in(source, columns, dtypes)
        for path, space in cameras.items():
            values(source, columns[path].head(1), space, "observation")  # every camera is tried before any is read
            columns[path] = shrunk(columns[path], dtypes[path], shrink(space))

    sizes = [math.prod(columns[path].shape) * (1 if dtypes[path] == np.uint8 else 8) for path in columns]  # and a copy
    common.require_memory(sum(sizes), source.name, LESS_DATA)
    action = actions(source, recording)
    obs: Any
    if source.env:
        arrays = [
            columns[path].load(dtypes[path]) if path in cameras else values(source, columns[path], part, "observation")
            for path, part in adapter.parts.items()
        ]
        obs = converted(adapter, arrays)
    else:
        obs = {path[0]: column.load(dtypes[path]) for path, column in columns.items()}
        obs = obs.get("", obs)

    used = [*columns.values(), *recording.action.values()]
    files = [*source.files, *(file for column in used for file in column.files)]
    steps = obs, action, recording.reward, recording.terminal, recording.end
    full_shapes = {".".join(map(str, path)): space.shape for path, space in cameras.items()}
    episodes = Episodes(*steps, source.name, files, recording.format, source.notes, source.ordered)
    return replace(episodes, shrunk_from=full_shapes, names=names_of(source, recording, columns), fps=recording.fps)


def names_of(source: Source, recording: Recording, obs: Parts) -> dict[str, list[str]]:
    """Of the numbers that have them, under the names of an export's inputs. The action's parts are joined."""
    action: Any = chosen(source, recording.action, "action")
    if source.env:
        action = matched(source, action, adapters(source.env)[1].parts, "action")
    names = {entry_name(("obs", *path)).rstrip("."): labels_of([column]) for path, column in obs.items()}
    names["action"] = labels_of(list(action.values()))
    return {key: labels for key, labels in names.items() if labels}


def cameras_in(source: Source, columns: Parts, dtypes: Parts) -> Parts:
    """The space of each column that a script sees as an image."""
    if not source.env:
        return {path: space_of(column.shape[1:], dtypes[path]) for path, column in columns.items() if column.is_image}
    adapter = adapters(source.env)[0]
    return {path: part for path, part in adapter.parts.items() if path in adapter.whole and common.is_image(part)}


def try_out(source: Source, recording: Recording) -> None:
    """Refuse and note what `episodes_of` would, but read only the first row of the images."""
    entries = observed(source, recording)
    if source.env:
        parts = adapters(source.env)[0].parts
        for path, column in matched(source, entries, parts, "observation").items():
            values(source, column.head(1) if column.is_image else column, parts[path], "observation")
    actions(source, recording)


def adapters(env: gym.Env) -> tuple[Any, Any]:
    """Those of `common.make_env`, or for any other environment the same anew."""
    recorder = env if isinstance(env, common.Recorder) else common.Recorder(env)
    return recorder.observations, recorder.own_actions


def chosen(source: Source, entries: Entries, kind: str) -> Entries:
    """The entries in sorted order, or those that the kind's flag names, in that order. NEW=OLD renames one."""
    entries = {name: labelled(entries[name], name, kind) for name in in_order(entries)}
    keys = keys_for(source, kind)
    renamed = [(key, key) if key in entries else (key.partition("=")[0], key.split("=", 1)[-1]) for key in keys]
    for _, old in renamed:
        require(old in entries, f"{FLAGS[kind]}: {source.name} has no entry {old}. It has {listed(entries)}.")
    return {new: entries[old] for new, old in renamed} or entries


def labelled(column: Column, name: str, kind: str) -> Column:
    """Where the file does not name each number, a lone one takes its entry's name, and an action's are numbered."""
    if not name or labels_of([column]):
        return column
    if column.width == 1:
        return replace(column, labels=[name])
    return replace(column, labels=[f"{name}_{i}" for i in range(column.width)]) if kind == "action" else column


def keys_for(source: Source, kind: str) -> Sequence[str]:
    return source.args.obs_keys if kind == "observation" else source.args.action_keys


def observed(source: Source, recording: Recording, images: bool = True) -> Entries:
    """The entries that a policy may be fed."""
    args = source.args
    entries = chosen(source, recording.obs, "observation")
    if args.join_entries:
        name_entries(source, entries, "observation")
        return {"": side_by_side(list(entries.values()), f"{source.name}: observations")}

    if len(entries) > 1 and not (args.obs_keys or "counters" in args.accept):
        sensors = {name: column for name, column in entries.items() if not is_counter(name, column, recording.end)}
        if not source.env or fills(source.env, sensors):  # otherwise the environment has a place for the counters
            require(sensors, f"{source.name} has only clocks and counters: {listed(entries)}. Pass --obs-keys.")
            leave_out(source, entries, sensors, "as clocks, counters or labels that --obs-keys does not name")
            entries = sensors
    if source.env:
        return entries

    if not images:
        vectors = {name: column for name, column in entries.items() if not column.is_image}
        require(vectors, f"This script takes no images, and {source.name} has only {listed(entries)}.")
        leave_out(source, entries, vectors, "as this script takes no images")
        entries = vectors
    name_entries(source, entries, "observation")
    return entries


def fills(env: gym.Env, entries: Entries) -> bool:
    """Whether its observation is one array, as wide as these vectors together."""
    parts = adapters(env)[0].parts
    width = sum(column.width for column in entries.values() if not column.is_image)
    return () in parts and width == math.prod(parts[()].shape or ())


def is_counter(name: str, column: Column, end: np.ndarray) -> bool:
    """It rises by exactly 1 at every step, or has such a name and does not go up and down as a finger's joint does."""
    if column.width > 1:
        return not column.is_image and name.lower().endswith(("timestamp", "timestamps"))
    head = np.concatenate(list(column.head(1000).blocks())).ravel().astype(float)
    rises = np.diff(head)[~end[: len(head) - 1]]
    if COUNTER.search(name.lower()):
        return bool(min(np.sum(rises > 0), np.sum(rises < 0)) <= 0.05 * len(rises))
    return len(rises) >= 20 and bool((rises == 1).all())


def matched(source: Source, entries: Entries, parts: Parts, kind: str) -> Parts:
    """A column for each of the environment's parts, in its shape."""
    require(not any(isinstance(part, Graph) for part in parts.values()), "No recording holds Graph observations.")
    if () in parts:
        columns: Parts = {(): as_one(source, entries, parts[()], kind)}
    elif "" in entries:
        columns = split(source, entries[""], parts, kind)
    else:
        columns = by_name(source, entries, parts, kind)
    return {path: require_shape(columns[path], (columns[path].rows, *shape_of(part))) for path, part in parts.items()}


def by_name(source: Source, entries: Entries, parts: Parts, kind: str) -> Parts:
    spellings = {name.lower(): name for name in entries} | {name: name for name in entries}  # a log's are lower case
    names = {path: spellings.get(entry_name(path)) or spellings.get(entry_name(path).lower()) for path in parts}
    if missing := ", ".join(entry_name(path) for path, name in names.items() if not name):
        problem = f"{source.name} lacks the {kind} entries {missing}. It has {listed(entries)}."
        raise common.UserError(f"{problem}\nRename them with {FLAGS[kind]} NEW=OLD ...")
    used = {name: column for name, column in entries.items() if name in names.values()}
    leave_out(source, entries, used, "as the environment lacks them")
    name_entries(source, used, kind)
    return {path: entries[name] for path, name in names.items() if name}


def as_one(source: Source, entries: Entries, part: Any, kind: str) -> Column:
    """For an environment that has no names: the one image that it shows, or else all but the images, joined."""
    kept = entries
    if len(entries) > 1:
        wants_image = isinstance(part, Box) and common.is_image(part)
        kept = {name: column for name, column in entries.items() if column.is_image == wants_image}
        width = sum(column.width for column in kept.values())
        fits = width == math.prod(shape_of(part)) and (len(kept) == 1 or not wants_image)
        problem = f"{source.name} has {listed(entries)}, but the environment's {kind} has shape {shape_of(part)}."
        require(fits, f"{problem}\nChoose among them with {FLAGS[kind]}.")
        leave_out(source, entries, kept, "as the environment lacks them")

    name_entries(source, kept, kind)
    if len(kept) == 1:
        return next(iter(kept.values()))
    is_tuple = all(name.replace(".", "").isdecimal() for name in kept)
    has_order = keys_for(source, kind) or is_tuple or source.args.flat_order == "sorted"
    problem = f"{source.name} has {listed(kept)}, and the environment's {kind} is one array, in an unknown order."
    require(has_order, f"{problem}\nName them in its order, as in: {FLAGS[kind]} {' '.join(kept)}")
    return side_by_side(list(kept.values()), f"{source.name}: {', '.join(kept)}")


def split(source: Source, column: Column, parts: Parts, kind: str) -> Parts:
    """For a recording that has no names: its rows are the environment's parts, joined as by Gymnasium's `flatten`.

    That makes a discrete part one-hot. Its plain numbers are taken too.
    """
    is_sorted = source.args.flat_order == "sorted" or (source.args.join_entries and kind == "observation")
    order = sorted(parts) if is_sorted else list(parts)
    widths = {path: math.prod(shape_of(parts[path])) for path in order}
    flattened = {path: gym.spaces.flatdim(parts[path]) for path in order}
    is_one_hot = column.width == sum(flattened.values()) != sum(widths.values())
    widths = flattened if is_one_hot else widths

    names = ", ".join(f"{entry_name(path)} ({width})" for path, width in widths.items())
    problem = f"{column.name} has shape {column.shape}, but the environment's {kind} has {sum(widths.values())} numbers"
    require(column.width == sum(widths.values()), f"{problem}: {names}.")
    if len(parts) == 1 and not is_one_hot:
        return dict.fromkeys(parts, column)
    source.note(f"Its {kind}s have no names, so they count as the environment's entries in this order: {names}.")
    table = functools.cache(column.reshaped((column.width,)).load)

    def piece(path: tuple[Any, ...], stop: int) -> Column:
        def blocks() -> list[np.ndarray]:
            numbers = table()[:, stop - widths[path] : stop]
            is_choice = isinstance(parts[path], Discrete | MultiDiscrete)
            return [from_one_hot(numbers, parts[path], column.name) if is_one_hot and is_choice else numbers]

        return replace(column, shape=(column.rows, math.prod(shape_of(parts[path]))), blocks=blocks)

    return {path: piece(path, stop) for path, stop in zip(widths, accumulate(widths.values()), strict=True)}


def from_one_hot(table: np.ndarray, part: Any, name: str) -> np.ndarray:
    classes = common.env.adapter.classes_of(part)
    codes = np.split(table, np.cumsum([len(choices) for choices in classes[:-1]], dtype=int), axis=1)
    is_one_hot = np.isin(table, (0, 1)).all() and all((code.sum(1) == 1).all() for code in codes)
    require(is_one_hot, f"{name} is not one-hot where the environment has {part}. Record its entries by name.")
    return np.stack([choices.start + code.argmax(1) for choices, code in zip(classes, codes, strict=True)], 1)


def name_entries(source: Source, entries: Entries, kind: str) -> None:
    if "" not in entries:
        source.note(f"The {kind} is made of {listed(entries)}.")


def leave_out(source: Source, entries: Entries, kept: Any, reason: str) -> None:
    if others := ", ".join(name for name in entries if name not in kept):
        source.note(f"Left out, {reason}: {others}.")


def listed(entries: Entries) -> str:
    return ", ".join(f"{name or 'an unnamed one'} {column.shape[1:] or (1,)}" for name, column in entries.items())


def shape_of(part: Any) -> tuple[int, ...]:
    return (gym.spaces.flatdim(part),) if part.shape is None else part.shape  # a OneOf is recorded flattened


def dtype_for(part: Any) -> Any:
    return np.uint8 if isinstance(part, Box) and common.is_image(part) and part.dtype == np.uint8 else np.float32


def values(source: Source, column: Column, part: Any, kind: str) -> np.ndarray:
    """A column's numbers. Those of a Box must be in its units, and those of a discrete part among its choices."""
    if not isinstance(part, common.env.spaces.DISCRETE):
        array = column.load(dtype_for(part))
        if isinstance(part, Box):
            check_units(source, column.name, array, part, kind)
        return array
    array = column.load(float)
    low, high = np.array([(choices.start, choices.stop) for choices in common.env.adapter.classes_of(part)]).T
    table = array.reshape(len(array), -1)
    strays = table[(table % 1 != 0) | (table < low) | (table >= high)]
    require(not len(strays), f"{column.name} holds {np.unique(strays)[:3]}, which {part} does not.")
    return array.astype(np.int64)


def converted(adapter: Any, arrays: list[np.ndarray]) -> Any:
    obs = adapter.convert_tensors(list(map(torch.from_numpy, arrays)))
    return {name: obs[name].numpy() for name in sorted(obs)} if isinstance(obs, dict) else obs.numpy()


def actions(source: Source, recording: Recording) -> np.ndarray:
    entries = chosen(source, recording.action, "action")
    if not source.env:
        name_entries(source, entries, "action")
        columns = list(entries.values())
        array = (columns[0] if len(columns) == 1 else side_by_side(columns, source.name)).load()
        return array.astype(np.int64) if are_discrete(source, recording, array) else array

    adapter = adapters(source.env)[1]
    space = adapter.space
    problem = f"{source.name} has discrete actions, but the environment's are continuous."
    remedy = "Name its own with --env. gail.py takes both kinds."
    require(isinstance(space, Discrete) or not recording.discrete, f"{problem}\n{remedy}")

    columns_by_part = matched(source, entries, adapter.parts, "action")
    arrays = [values(source, columns_by_part[path], part, "action") for path, part in adapter.parts.items()]
    numbers = np.hstack([array.reshape(len(array), -1) for array in arrays])
    array = adapter.from_numbers(numbers).reshape(len(numbers), *space.shape)
    if isinstance(space, Box) and (beyond := np.mean((array < space.low) | (array > space.high))) >= 0.0005:
        source.note(f"{beyond:.1%} of its action values lie beyond the environment's bounds, and are clipped.")
    return array


def are_discrete(source: Source, recording: Recording, array: np.ndarray) -> bool:
    """With no environment to decide: as the file says, or else if each is one small whole number, however stored."""
    if recording.discrete is not None:
        return recording.discrete
    if "integers" in source.args.accept or array[0].size > 1 or not np.isin(array, range(MOST_CHOICES)).all():
        return False
    if array.min() == array.max():
        return False
    source.note("Each action is one small whole number, so they count as discrete. --accept integers says otherwise.")
    return True
