"""Demonstrations for a script that learns sequences of actions, with or without an environment."""

import math
from collections.abc import Sequence
from dataclasses import replace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Graph
from torch import Tensor

from .._common import common, require, say
from .episodes import Episodes
from .frames import Shrink
from .reader import read_demonstrations
from .tasks import Args, NoEnv, make_env


def open_demonstrations(args: Args, shrink: Shrink | None = None) -> tuple[common.Recorder, Episodes | None]:
    """The environment, closed again, for its spaces; and unless under --evaluate, the data, within its bounds.

    With no environment the data give the spaces, so they are read under --evaluate too.
    `shrink(space)` is applied to each of a camera's images as it is read. The spaces stay those of the cameras.
    """
    if not args.env:
        say("There is no environment, so only held-out episodes score the policy. Name one with --env.")
        episodes = read_demonstrations(args, None, shrink)
        return common.Recorder(NoEnv.like(episodes)), episodes

    with make_env(args) as env:
        box = common.action_box(env.action_space)  # refused before any download
        require(not isinstance(env.observation_space, Graph), "No recording holds Graph observations. Use dagger.py.")
        if args.evaluate:
            return env, None
        episodes = read_demonstrations(args, env, shrink)

    clipped = episodes.action.clip(box.low, box.high).astype(np.float32)
    return env, replace(episodes, action=clipped)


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
