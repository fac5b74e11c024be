"""The flags that say which recordings a script learns from, and how they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from .._common import require

Names = str | Path | Sequence[str | Path]
Acceptable = Literal["units", "order", "resets", "env", "tasks", "counters", "integers", "frames"]
GREATEST_RATIO = 100  # of two weights; it bounds the size of the pool that rows are drawn from


@dataclass(kw_only=True)
class DataArgs:
    """A script's Args derive from this and from `common.RunArgs`, in that order."""

    dataset: tuple[str, ...] = ()  # recordings: files, folders, D4RL ids or Minari ids (docs/data.md)
    dataset_weights: tuple[float, ...] = ()  # each one's share of the samples; by default every step counts alike

    only_successful: bool = False  # keep only the episodes that succeed
    only_tasks: tuple[str, ...] = ()  # keep only the episodes of these tasks, in the recording's own words
    only_mask: str = ""  # keep only the episodes in this mask of robomimic's, such as train

    obs_keys: tuple[str, ...] = ()  # the entries of the recorded observations to use, in order; NEW=OLD renames one
    action_keys: tuple[str, ...] = ()  # the same for the recorded actions
    join_entries: bool = False  # take every entry, joined in sorted order, instead of matching them by name
    flat_order: Literal["gymnasium", "sorted"] = "gymnasium"  # of the entries, where one side is a single array
    depth_as_colour: bool = False  # read LeRobot's depth cameras as 8-bit colour, which loses their distances
    accept: tuple[Acceptable, ...] = ()  # take these as they are, instead of refusing them or leaving them out

    REPEATABLE: ClassVar[tuple[str, ...]] = ("dataset", "dataset_weights", "only_tasks", "accept")

    def __post_init__(self) -> None:
        self.dataset = names_in(self.dataset)


def names_in(dataset: Names | None) -> tuple[str, ...]:
    several = dataset if isinstance(dataset, list | tuple) else [dataset]
    return tuple(str(name) for name in several if name)


def check_settings(args: DataArgs) -> None:
    require(not (args.obs_keys and args.join_entries), "Pass --obs-keys or --join-entries, not both.")
    for name in args.dataset:
        require(args.dataset.count(name) == 1, f"--dataset names {name} twice. Use --dataset-weights instead.")

    if weights := args.dataset_weights:
        problem = f"--dataset-weights has {len(weights)} numbers for {len(args.dataset)} data sets."
        require(len(weights) == len(args.dataset), f"{problem} Give one for each.")
        in_range = all(weight > 0 and max(weights) / weight <= GREATEST_RATIO for weight in weights)
        require(in_range, f"--dataset-weights must be above 0, and none over {GREATEST_RATIO} times another.")
