"""Observation and action spaces: which ones a script can take, and their values as tensors."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Graph
from torch import Tensor

from .errors import UserError, require


def is_image(space: Box) -> bool:
    return len(space.shape) == 3 or (len(space.shape) == 2 and space.dtype == np.uint8)


def by_name(obs: Any) -> dict[str, Any]:
    """An observation, or its space, under the names of the replay's columns."""
    if isinstance(obs, dict | Dict):
        return {f"observation.{key}": value for key, value in obs.items()}
    return {"observation": obs}


def as_tensors(obs: Any, space: gym.Space) -> Any:
    """A copy of an observation: uint8 images stay so, and the rest becomes float32."""
    if isinstance(space, Dict):
        return {key: as_tensors(obs[key], entry) for key, entry in space.items()}
    as_bytes = isinstance(space, Box) and is_image(space) and space.dtype == np.uint8
    return torch.from_numpy(np.array(obs, dtype=np.uint8 if as_bytes else np.float32))


def blank_obs(space: gym.Space) -> Any:
    return gym.spaces.unflatten(space, np.zeros(gym.spaces.flatdim(space)))


def flat(obs: Any) -> Tensor:
    """A copy of an observation, as a vector."""
    return torch.from_numpy(np.array(obs, dtype=np.float32).ravel())


def vector_size(space: gym.Space) -> int:
    """Of the flattened observation, for a script that takes no images."""
    remedy = "gymnasium.wrappers.FlattenObservation makes a flat Box. dreamer.py takes images and Dicts."
    is_flat = isinstance(space, Box) and len(space.shape) < 3 and not is_image(space)
    require(is_flat, f"Unsupported observations: a {type(space).__name__} of shape {space.shape}.\n{remedy}")
    return math.prod(space.shape or ())


def graph_sizes(env: gym.Env) -> tuple[int, int]:
    """The count of nodes, which is that of the action's rows, and of each one's features."""
    space: Any = env.observation_space
    actions: Any = env.action_space
    require(
        isinstance(space, Graph), f"Unsupported observations: a {type(space).__name__}, not a Graph. Use dagger.py."
    )
    nodes, edges = space.node_space, space.edge_space
    fits = isinstance(nodes, Box) and len(nodes.shape) == 1 and isinstance(edges, Box) and edges.shape == (1,)
    require(fits, "A Graph needs a flat Box for each node, and a Box of one weight for each edge.")
    require(isinstance(actions, Box) and len(actions.shape) == 2, "A Graph needs Box actions, one row per node.")
    alike = (actions.low == actions.low[0]).all() and (actions.high == actions.high[0]).all()
    require(alike, "All nodes share one policy, so every row of the action needs the same bounds.")
    return actions.shape[0], nodes.shape[0]


def action_box(space: gym.Space, takes_discrete: bool = False) -> Box:
    """The space, if it is a Box of floats. `takes_discrete` only chooses the remedy."""
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        return space
    elsewhere = "This script takes a Box of floats. dreamer.py and gail.py take Discrete actions too."
    remedy = "Wrap it as a Box of floats or a Discrete." if takes_discrete else elsewhere
    raise UserError(f"Unsupported action space {space}.\n{remedy}")


def action_bounds(space: Box, action_low: Sequence[float], action_high: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Flattened: the space's own, or those of --action-low and --action-high."""
    space_low, space_high = (torch.tensor(bound).float().flatten() for bound in (space.low, space.high))
    low = torch.tensor(action_low).float() if len(action_low) else space_low
    high = torch.tensor(action_high).float() if len(action_high) else space_high

    flags = "--action-low and --action-high"
    require(low.shape == high.shape == space_low.shape, f"{flags} take {len(space_low)} number(s) each here.")
    require((high - low).isfinite().all(), f"The action space {space} is unbounded. Bound it with {flags}.")
    ordered = (space_low <= low) & (low <= high) & (high <= space_high)
    require(ordered.all(), f"{flags} must lie, in that order, within {space}.")
    require((low < high).any(), f"{flags} fix every dimension. Leave one free.")
    return low, high
