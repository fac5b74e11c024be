"""Demonstrations for a script that learns sequences of actions, with or without an environment."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Graph
from torch import Tensor

from .._common import common, require, say
from .episodes import Episodes, space_of
from .frames import Shrink
from .held_out import fingerprints, rows_in, split_episodes, unseen
from .reader import read_demonstrations
from .tasks import Args, NoEnv, box_of, make_env, range_of

Description = dict[str, Any]  # of the training data, in plain values, for `Run.recording`


def open_demonstrations(
    args: Args, shrink: Shrink | None = None
) -> tuple[common.Recorder, Episodes | None, Description]:
    """The environment, closed again, for its spaces; the data, within its bounds; and what a checkpoint keeps of them.

    With no environment the data give the spaces. Under --evaluate the checkpoint does, and the data are only those
    episodes that its run has not seen, if any.
    `shrink(space)` is applied to each of a camera's images as it is read. The spaces stay those of the cameras.
    """
    if not args.env:
        say("There is no environment, so only held-out episodes score the policy. Name one with --env.")
        if args.evaluate:
            return open_again(args, shrink)
        episodes = read_demonstrations(args, None, shrink)
        description = describe(episodes, args)
        return spaces_in(description, args), episodes, description

    with make_env(args) as env:
        box = common.action_box(env.action_space)  # refused before any download
        require(not isinstance(env.observation_space, Graph), "No recording holds Graph observations. Use dagger.py.")
        if args.evaluate:
            return env, None, {}
        episodes = read_demonstrations(args, env, shrink)

    episodes = replace(episodes, action=episodes.action.clip(box.low, box.high).astype(np.float32))
    return env, episodes, describe(episodes, args)


def describe(episodes: Episodes, args: Args) -> Description:
    split = split_episodes(episodes, args)
    actions = episodes.action.reshape(len(episodes.action), -1)
    return episodes.labels() | {
        "entries": entries_of(episodes),
        "action_range": list(range_of(NoEnv.around(episodes).action_space)),
        "mean_action": actions[rows_in(split.training)].mean(0, dtype=float).tolist(),
        "seen": fingerprints(episodes, split.training + split.validation),
    }


def entries_of(episodes: Episodes) -> dict[str, tuple[tuple[int, ...], str]]:
    """The shape and type of each entry of the observation, as it was recorded. A lone array's name is empty."""
    entries = episodes.obs if isinstance(episodes.obs, dict) else {"": episodes.obs}
    return {name: (episodes.shrunk_from.get(name, x.shape[1:]), x.dtype.name) for name, x in entries.items()}


def spaces_in(description: Description, args: Args) -> common.Recorder:
    low, high = torch.tensor(description["action_range"]).chunk(2)
    env = NoEnv(0, low, high)
    if args.action_range:
        env.action_space = box_of(args.action_range, env.action_space)
    spaces = {name: space_of(shape, np.dtype(dtype)) for name, (shape, dtype) in description["entries"].items()}
    env.observation_space = spaces[""] if "" in spaces else Dict(dict(spaces))
    return common.Recorder(env)


# ---- Under --evaluate, with no environment ----


def open_again(args: Args, shrink: Shrink | None) -> tuple[common.Recorder, Episodes | None, Description]:
    saved = common.read_checkpoint(args.evaluate)
    own_args = common.resolve(type(args)(evaluate=args.evaluate))
    description = saved.get("recording", {})
    if "entries" not in description:
        description = recovered(own_args, args, description.get("digests", ()), shrink)
    env = spaces_in(description, args)

    if args.export and args.dataset == own_args.dataset and not is_here(args):
        say(f"{' + '.join(args.dataset)} is not here, so the policy is exported without a score.")
        return env, None, description
    if description["seen"] is None:
        say("The data have changed since this run, which did not store the episodes that it saw. So none is scored.")
        return env, None, description

    episodes = read_demonstrations(args, None, shrink)
    require_alike(episodes, description)
    held_out = unseen(episodes, description["seen"])
    if held_out is None:
        say(f"The run has seen every episode of {episodes.name}, so none is scored.")
    return env, held_out, description


def is_here(args: Args) -> bool:
    return all(Path(name).expanduser().exists() for name in args.dataset)


def recovered(own_args: Args, args: Args, digests: Sequence[str], shrink: Shrink | None) -> Description:
    """For a checkpoint that has no description: that of its own data. `digests` are of their files, if it has those."""
    has_moved = not is_here(own_args)
    problem = f"{args.evaluate} does not hold its spaces, and its data are missing: {' + '.join(own_args.dataset)}."
    require(not has_moved or (digests and is_here(args)), f"{problem}\nPut them back, or export where they are.")

    training = replace(own_args, evaluate=None, dataset=args.dataset if has_moved else own_args.dataset)
    episodes = read_demonstrations(training, None, shrink)
    is_unchanged = not digests or all(common.sources.digest_of(path) in digests for path in episodes.files)
    require(is_unchanged or not has_moved, f"{problem}\nPut them back, or name a copy of them with --dataset.")
    description = describe(episodes, training)
    return description if is_unchanged else description | {"seen": None}


def require_alike(episodes: Episodes, description: Description) -> None:
    def layout(entries: dict[str, Any], action_size: int) -> str:
        shapes = [f"{name or 'observations'} {shape} of {dtype}" for name, (shape, dtype) in sorted(entries.items())]
        return f"{', '.join(shapes)} and actions of width {action_size}"

    now = layout(entries_of(episodes), episodes.action[0].size)
    then = layout(description["entries"], len(description["mean_action"]))
    require(now == then, f"{episodes.name} has {now}, but the policy takes {then}.\nChoose entries with --obs-keys.")
    for key, names in description["names"].items():
        given = episodes.names.get(key, names)
        problem = f"{episodes.name} has {key} in the order {', '.join(given)}, but the policy has {', '.join(names)}."
        require(given == names or sorted(given) != sorted(names), f"{problem}\nRecord them in the policy's order.")


# ---- Places in an observation ----


def entry_indices(space: gym.Space, words: Sequence[str]) -> Tensor:
    """Places in an observation's vector, which is all but its images, joined in sorted order.

    Each word is the name of one of a Dict's entries, or an index.
    """
    entries = sorted(space.items()) if isinstance(space, Dict) else [("observation", space)]
    places = dict[str, range]()
    size = 0
    for name, entry in entries:
        if isinstance(entry, Box) and not common.is_image(entry):
            places[name] = range(size, size + math.prod(entry.shape))
            size = places[name].stop

    known = {str(index): range(index, index + 1) for index in range(size)} | places
    remedy = f"Name one of {', '.join(places)}, or an index below {size}." if places else "It holds only images."
    for word in words:
        require(word in known, f"The observation has no vector entry {word}. {remedy}")
    return torch.tensor([index for word in words for index in known[word]], dtype=torch.long)
