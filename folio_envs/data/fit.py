"""From a recording, in an environment's own spaces, to the episodes that a script sees."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Graph

from .._common import common, require
from .column import LESS_DATA, Column, Entries, in_order, side_by_side
from .episodes import Episodes
from .source import Recording, Source, entry_name, require_shape

Parts = dict[tuple[Any, ...], Any]  # a nested space's innermost spaces, or something for each of them


def episodes_of(source: Source, recording: Recording, keys: Sequence[str] = (), images: bool = True) -> Episodes:
    """Only the entries that are wanted are read, and only if they fit in memory together."""
    entries = chosen(source, recording.obs, keys, images)
    if source.env:
        adapter = adapters(source.env)[0]
        columns = matched(source, entries, adapter.parts, "observation")
        dtypes = {path: dtype_for(part) for path, part in adapter.parts.items()}
    else:
        columns = {(name,): column for name, column in entries.items()}
        dtypes = {path: column.natural_dtype() for path, column in columns.items()}

    sizes = [math.prod(columns[path].shape) * (1 if dtypes[path] == np.uint8 else 8) for path in columns]  # and a copy
    common.require_memory(sum(sizes), source.name, LESS_DATA)
    action = actions(source, recording.action, recording.discrete)
    obs: Any
    if source.env:
        obs = converted(adapter, [values(columns[path], part) for path, part in adapter.parts.items()])
    else:
        obs = {path[0]: column.load(dtypes[path]) for path, column in columns.items()}
        obs = obs.get("", obs)

    used = [*columns.values(), *recording.action.values()]
    files = [*source.files, *(file for column in used for file in column.files)]
    arrays = obs, action, recording.reward, recording.terminal, recording.end
    return Episodes(*arrays, source.name, files, recording.format, source.notes, source.ordered)


def check(source: Source, recording: Recording, keys: Sequence[str] = ()) -> np.ndarray:
    """Refuse a recording that does not fit its environment, or give its actions. Of images it reads the first alone."""
    assert source.env is not None
    parts = adapters(source.env)[0].parts
    for path, column in matched(source, chosen(source, recording.obs, keys), parts, "observation").items():
        values(column.head(1) if column.is_image else column, parts[path])
    return actions(source, recording.action, recording.discrete)


def adapters(env: gym.Env) -> tuple[Any, Any]:
    """Those of `common.make_env`, or for any other environment the same anew."""
    recorder = env if isinstance(env, common.Recorder) else common.Recorder(env)
    return recorder.observations, recorder.own_actions


def chosen(source: Source, entries: Entries, keys: Sequence[str], images: bool = True) -> Entries:
    """The entries in sorted order, or those that `keys` name, in that order. NEW=OLD renames one."""
    entries = {name: entries[name] for name in in_order(entries)}
    if source.join_entries:
        return {"": side_by_side(list(entries.values()), f"{source.name}: observations")}

    if keys:
        renamed = [(key, key) if key in entries else (key.partition("=")[0], key.split("=", 1)[-1]) for key in keys]
        for _, old in renamed:
            require(old in entries, f"--obs-keys: {source.name} has no entry {old}. It has {listed(entries)}.")
        entries = {new: entries[old] for new, old in renamed}
        source.order = "the order of --obs-keys"

    if not images and not source.env:
        vectors = {name: column for name, column in entries.items() if not column.is_image}
        require(vectors, f"This script takes no images, and {source.name} has only {listed(entries)}.")
        leave_out(source, entries, vectors, "as this script takes no images")
        if len(vectors) > 1:
            source.note(f"The observation is its entries joined in {source.order}: {listed(vectors)}.")
        return vectors
    return entries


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
        if kind == "observation":
            problem += "\nRename them with --obs-keys NEW=OLD ..."
        raise common.UserError(problem)
    leave_out(source, entries, list(names.values()), "as the environment lacks them")
    return {path: entries[name] for path, name in names.items() if name}


def as_one(source: Source, entries: Entries, part: Any, kind: str) -> Column:
    """For an environment that has no names: the one image that it shows, or else all but the images, joined."""
    if len(entries) == 1:
        return next(iter(entries.values()))
    wants_image = isinstance(part, Box) and common.is_image(part)
    kept = {name: column for name, column in entries.items() if column.is_image == wants_image}
    width = sum(column.width for column in kept.values())
    wanted = math.prod(shape_of(part))

    problem = f"{source.name} has {listed(entries)}, but the environment's {kind} has shape {shape_of(part)}."
    if kind == "observation":
        problem += "\nChoose among them with --obs-keys."
    require(width == wanted and (len(kept) == 1 or not wants_image), problem)
    leave_out(source, entries, kept, "as the environment lacks them")
    if len(kept) == 1:
        return next(iter(kept.values()))
    order = source.order if kind == "observation" else "sorted order"
    source.note(f"The environment's {kind} has no names, so these are joined in {order}: {listed(kept)}.")
    return side_by_side(list(kept.values()), f"{source.name}: {', '.join(kept)}")


def split(source: Source, column: Column, parts: Parts, kind: str) -> Parts:
    """For a recording that has no names: its rows are the environment's parts, joined in sorted order."""
    widths = {path: math.prod(shape_of(parts[path])) for path in sorted(parts)}
    names = ", ".join(f"{entry_name(path)} ({width})" for path, width in widths.items())
    problem = f"{column.name} has shape {column.shape}, but the environment's {kind} has {sum(widths.values())} numbers"
    require(column.width == sum(widths.values()), f"{problem}: {names}.")
    if len(parts) == 1:
        return dict.fromkeys(parts, column)
    source.note(f"Its {kind}s have no names, so they count as the environment's entries in sorted order: {names}.")
    table = functools.cache(column.reshaped((column.width,)).load)

    def piece(stop: int, width: int) -> Column:
        return replace(column, shape=(column.rows, width), blocks=lambda: [table()[:, stop - width : stop]])

    return {path: piece(stop, widths[path]) for path, stop in zip(widths, accumulate(widths.values()), strict=True)}


def leave_out(source: Source, entries: Entries, kept: Any, reason: str) -> None:
    if others := ", ".join(name for name in entries if name not in kept):
        source.note(f"Left out, {reason}: {others}.")


def listed(entries: Entries) -> str:
    return ", ".join(f"{name or 'an unnamed one'} {column.shape[1:] or (1,)}" for name, column in entries.items())


def shape_of(part: Any) -> tuple[int, ...]:
    return (gym.spaces.flatdim(part),) if part.shape is None else part.shape  # a OneOf is recorded flattened


def dtype_for(part: Any) -> Any:
    return np.uint8 if isinstance(part, Box) and common.is_image(part) and part.dtype == np.uint8 else np.float32


def values(column: Column, part: Any) -> np.ndarray:
    """A column's numbers. Those of a discrete part must be among its choices."""
    if not isinstance(part, common.env.spaces.DISCRETE):
        return column.load(dtype_for(part))
    array = column.load(float)
    low, high = np.array([(choices.start, choices.stop) for choices in common.env.adapter.classes_of(part)]).T
    table = array.reshape(len(array), -1)
    strays = table[(table % 1 != 0) | (table < low) | (table >= high)]
    require(not len(strays), f"{column.name} holds {np.unique(strays)[:3]}, which {part} does not.")
    return array.astype(np.int64)


def converted(adapter: Any, arrays: list[np.ndarray]) -> Any:
    obs = adapter.convert_tensors(list(map(torch.from_numpy, arrays)))
    return {name: obs[name].numpy() for name in sorted(obs)} if isinstance(obs, dict) else obs.numpy()


def actions(source: Source, entries: Entries, discrete: bool = False) -> np.ndarray:
    """`discrete` is what the file says of them."""
    entries = {name: entries[name] for name in in_order(entries)}
    if not source.env:
        if len(entries) > 1:
            source.note(f"The action is its entries joined in sorted order: {listed(entries)}.")
        columns = list(entries.values())
        array = (columns[0] if len(columns) == 1 else side_by_side(columns, source.name)).load()
        return array.astype(np.int64) if discrete else array

    adapter = adapters(source.env)[1]
    problem = f"{source.name} has discrete actions, but the environment's are continuous."
    is_discrete = isinstance(adapter.space, Discrete)
    remedy = "Name its own with --env. gail.py takes both kinds."
    require(is_discrete or not discrete, f"{problem}\n{remedy}")

    columns_by_part = matched(source, entries, adapter.parts, "action")
    arrays = [values(columns_by_part[path], part) for path, part in adapter.parts.items()]
    numbers = np.hstack([array.reshape(len(array), -1) for array in arrays])
    return adapter.from_numbers(numbers).reshape(len(numbers), *adapter.space.shape)
