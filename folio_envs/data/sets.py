"""Several recordings as one: which of their episodes are kept, and how often each row is drawn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common import require
from .episodes import COLUMNS, Episodes, Labels, lengths
from .settings import DataArgs
from .source import Recording, Source

LISTED = 6  # tasks in a message, at most


def require_known(labels: Sequence[Labels], args: DataArgs) -> None:
    """What --only-... asks for must be in at least one of the recordings."""
    name = " + ".join(args.dataset) or "the data"
    knows_success = any(each.success is not None for each in labels)
    require(
        knows_success or not args.only_successful, f"--only-successful: {name} does not say which episodes succeed."
    )

    tasks = [task for each in labels for task in each.task or ()]
    for task in args.only_tasks:
        require(task in tasks, f"--only-tasks: {name} has no task {task!r}. It has {quoted(tasks)}.")
    masks = [mask for each in labels for mask in each.masks]
    problem = f"--only-mask: {name} has no mask {args.only_mask!r}. It has {quoted(masks)}."
    require(args.only_mask in ("", *masks), problem)


def quoted(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(names))
    text = ", ".join(map(repr, distinct[:LISTED])) or "none"
    return text if len(distinct) <= LISTED else f"{text} and {len(distinct) - LISTED} more"


def kept_episodes(source: Source, recording: Recording) -> Recording:
    """A choice applies to the recordings that have such labels, so that plain corrections can join them."""
    args = source.args
    labels = recording.labels
    choices: dict[str, np.ndarray | None] = {}
    if args.only_successful:
        choices["--only-successful"] = labels.success
    if args.only_tasks:
        choices["--only-tasks"] = None if labels.task is None else np.isin(labels.task, args.only_tasks)
    if args.only_mask:
        none = np.zeros(recording.end.sum(), bool)
        choices["--only-mask"] = labels.masks.get(args.only_mask, none) if labels.masks else None
    elif labels.masks:
        source.note(f"Its masks are not applied. --only-mask takes one of {quoted(list(labels.masks))}.")

    kept = np.ones(recording.end.sum(), bool)
    for flag, wanted in choices.items():
        if wanted is None:
            source.note(f"It has no labels for {flag}, which leaves it whole.")
        else:
            kept &= wanted
            require(kept.any(), f"{flag} leaves no episode of {source.name}. Drop the flag, or that recording.")
            source.note(f"{flag} leaves {kept.sum():,} of its {len(kept):,} episodes.")
    return recording if kept.all() else recording.select(np.repeat(kept, lengths(recording.end)))


def joined(sets: Sequence[Episodes]) -> Episodes:
    first = sets[0]
    if len(sets) == 1:
        return first
    for other in sets[1:]:
        problem = f"{first.name} has {layout(first)}, but {other.name} has {layout(other)}."
        require(layout(other) == layout(first), f"{problem}\nChoose the entries that they share with --obs-keys.")

    columns: dict[str, Any] = {name: np.concatenate([getattr(each, name) for each in sets]) for name in COLUMNS[2:]}
    obs: Any
    if isinstance(first.obs, dict):
        obs = {name: np.concatenate([each.obs.pop(name) for each in sets]) for name in list(first.obs)}
    else:
        obs = np.concatenate([each.obs for each in sets])
    actions = [each.action.reshape(-1, *first.action.shape[1:]) for each in sets]
    choices = [action for action in actions if action.dtype.kind == "i"]
    others = [action for action in actions if action.dtype.kind != "i"]  # corrections may all make the same choice
    is_discrete = choices and all(np.ptp(action) == 0 and action.flat[0] % 1 == 0 for action in others)
    return replace(
        first,
        obs=obs,
        action=np.concatenate(actions).astype(np.int64 if is_discrete else np.float32),
        **columns,
        name=" + ".join(each.name for each in sets),
        files=[file for each in sets for file in each.files],
        format=" + ".join(each.format for each in sets),
        notes=[f"{each.name}: {note}" for each in sets for note in each.notes],
        ordered=all(each.ordered for each in sets),
        origin=np.repeat(np.arange(len(sets)), [len(each.end) for each in sets]),
    )


def layout(episodes: Episodes) -> str:
    entries = episodes.obs if isinstance(episodes.obs, dict) else {"observations": episodes.obs}
    shapes = ", ".join(f"{name} {entry.shape[1:]} of {entry.dtype}" for name, entry in entries.items())
    return f"{shapes} and actions of width {episodes.action[0].size}"


def weighted(origin: np.ndarray, weights: Sequence[float]) -> Tensor:
    """A pool of row numbers in which each set has its weight's share, and every row occurs at least once.

    `origin` is each row's set. With no weights, every row occurs once.
    """
    rows = torch.arange(len(origin))
    if not weights:
        return rows
    weight = np.array(weights)[origin] / np.bincount(origin)[origin]
    extra = np.cumsum(weight / weight.min() - 1).round()  # rounding the running sum spreads the fractions evenly
    return rows.repeat_interleave(torch.from_numpy(1 + np.diff(extra, prepend=0).astype(int)))
