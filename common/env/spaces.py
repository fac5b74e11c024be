"""Observation and action spaces: which ones a script can take, and their values as tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, OneOf, Tuple
from torch import Tensor

from ..errors import require

Keys = tuple[Any, ...]  # the way to one part of a nested value
DISCRETE = (Discrete, MultiDiscrete, MultiBinary)
NUMERIC = (Box, OneOf, *DISCRETE)
WHICH_SCRIPT = "docs/own-environment.md lists the scripts that take it."


def parts_of(space: gym.Space, keys: Keys = ()) -> dict[Keys, Any]:
    """The innermost spaces, in the order of `gymnasium.spaces.flatten`."""
    if not isinstance(space, Dict | Tuple):
        return {keys: space}
    entries = space.items() if isinstance(space, Dict) else enumerate(space)
    return {inner: part for key, entry in entries for inner, part in parts_of(entry, (*keys, key)).items()}


def nest(space: gym.Space, values: Iterator[Any]) -> Any:
    """One value for each of `parts_of(space)`, in the space's dicts and tuples."""
    if isinstance(space, Dict):
        return {key: nest(entry, values) for key, entry in space.items()}
    return tuple(nest(entry, values) for entry in space) if isinstance(space, Tuple) else next(values)


def has_numbers(space: gym.Space) -> bool:
    return any(isinstance(part, NUMERIC) for part in parts_of(space).values())


def is_image(space: Box) -> bool:
    return len(space.shape) in (3, 4) or (len(space.shape) == 2 and space.dtype == np.uint8)


def as_frames(x: Tensor) -> Tensor:
    """An image or a stack of them, with the channels first, last or absent, as (frames, channels, height, width)."""
    x = torch.atleast_3d(x)
    x = x if x.shape[-1] > max(4, x.shape[-3]) else x.movedim(-1, -3)
    return x.reshape(-1, *x.shape[-3:])


def by_name(obs: Any) -> dict[str, Any]:
    """An observation, or its space, under the names of the replay buffer's columns."""
    if isinstance(obs, dict | Dict):
        return {f"observation.{key}": value for key, value in obs.items()}
    return {"observation": obs}


def as_tensors(obs: Any, space: gym.Space) -> Any:
    """A copy of an observation's numbers: uint8 images stay so, discrete parts are int64, and the rest float32."""
    if isinstance(space, Dict):
        return {key: as_tensors(obs[key], entry) for key, entry in space.items() if has_numbers(entry)}
    if isinstance(space, Tuple):
        return tuple(as_tensors(value, entry) for value, entry in zip(obs, space, strict=True) if has_numbers(entry))
    dtype: Any = np.int64 if isinstance(space, DISCRETE) else np.float32
    if isinstance(space, Box) and is_image(space) and space.dtype == np.uint8:
        dtype = np.uint8
    return torch.from_numpy(np.array(gym.spaces.flatten(space, obs) if isinstance(space, OneOf) else obs, dtype))


def as_batch(observations: Sequence[Any], space: gym.Space) -> Any:
    """The same for several, stacked. The space is a Box or a Dict of them."""
    if isinstance(space, Dict):
        return {key: as_batch([obs[key] for obs in observations], entry) for key, entry in space.items()}
    return as_tensors(observations, space)


def blank_obs(space: gym.Space) -> Any:
    def blank(part: gym.Space) -> Any:
        if isinstance(part, Box):
            return np.zeros(part.shape, part.dtype)
        return part.sample() if has_numbers(part) else None

    return nest(space, map(blank, parts_of(space).values()))


def flat(obs: Any) -> Tensor:
    """An observation as a float32 vector, with a Dict's entries in the order of their names."""
    if isinstance(obs, Mapping):
        return torch.cat([flat(obs[key]) for key in sorted(obs)])
    return obs.flatten().float() if isinstance(obs, Tensor) else torch.from_numpy(np.array(obs, np.float32).ravel())


def vector_size(space: gym.Space) -> int:
    """The length of the flattened observation, for a script that takes no images."""
    parts = parts_of(space).values()
    for part in parts:
        require(isinstance(part, Box), f"Unsupported observations: a {type(part).__name__}. {WHICH_SCRIPT}")
        remedy = f"{WHICH_SCRIPT} If it is small, pass --wrappers gymnasium.wrappers:FlattenObservation."
        is_flat = len(part.shape) < 3 and not is_image(part)
        require(is_flat, f"This script takes no images, and the observation has one of shape {part.shape}.\n{remedy}")
    return sum(math.prod(part.shape) for part in parts)


def count_numbers(space: gym.Space) -> int:
    """In one of its values. A Discrete counts one for each choice, and a Graph nothing."""
    return sum(gym.spaces.flatdim(part) for part in parts_of(space).values() if isinstance(part, NUMERIC))


def graph_sizes(observations: Any, actions: Any) -> tuple[int, int]:
    """From the two spaces: the number of nodes, which is that of the action's rows, and of features per node."""
    problem = f"Unsupported observations: a {type(observations).__name__}, not a Graph."
    require(isinstance(observations, Graph), f"{problem} {WHICH_SCRIPT}")
    nodes = observations.node_space
    edges = observations.edge_space
    fits = isinstance(nodes, Box) and len(nodes.shape) == 1 and isinstance(edges, Box) and edges.shape == (1,)
    require(fits, "A Graph needs a flat Box for each node, and a Box of one weight for each edge.")
    require(isinstance(actions, Box) and len(actions.shape) == 2, "A Graph needs Box actions, one row per node.")
    alike = (actions.low == actions.low[0]).all() and (actions.high == actions.high[0]).all()
    require(alike, "All nodes share one policy, so every row of the action needs the same bounds.")
    return actions.shape[0], nodes.shape[0]
