"""Between an environment's own spaces and the Boxes and Discretes that a script sees."""

import itertools
import math
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, flatten, flatten_space
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..errors import require
from .spaces import DISCRETE, NUMERIC, Keys, is_image, nest, parts_of

MAX_COMBINATIONS = 1024


def name_of(keys: Keys, root: str = "observation") -> str:
    return ".".join(map(str, (root, *keys)))


def classes_of(part: Any) -> list[range]:
    """The values that each entry of a discrete space takes."""
    if isinstance(part, MultiBinary):
        return [range(2)] * math.prod(part.shape)
    counts = np.ravel(part.n if isinstance(part, Discrete) else part.nvec).tolist()
    return [range(start, start + count) for start, count in zip(np.ravel(part.start).tolist(), counts, strict=True)]


class Observations:
    """A Box, a Dict of Boxes and a Graph stay. Otherwise each image is an entry, and the rest one vector."""

    def __init__(self, own: gym.Space, frames_as_vector: bool = False, sort_entries: bool = False) -> None:
        parts = parts_of(own)
        for keys, part in parts.items():
            varies = isinstance(part, Sequence) or (isinstance(part, Graph) and keys)
            require(not varies, f"{name_of(keys)} is a {type(part).__name__}, of no fixed size. Pad it into a Box.")
        self.own = own
        self.parts = {keys: part for keys, part in parts.items() if isinstance(part, (*NUMERIC, Graph))}
        self.left_out = [name_of(keys) for keys in parts if keys not in self.parts]
        require(self.parts, f"The observation space, a {type(own).__name__}, holds no numbers. Encode it as a Box.")

        only_boxes = all(isinstance(part, Box | Graph) and len(keys) < 2 for keys, part in parts.items())
        simple = only_boxes and not isinstance(own, gym.spaces.Tuple)
        self.entries: dict[Any, list[Keys]] = {}  # the parts that make up each entry of what a script sees
        self.whole: set[Keys] = set()  # the parts that keep their shape
        order = sorted(self.parts) if sort_entries and not simple else self.parts
        for keys in order:
            part = self.parts[keys]
            flattened = frames_as_vector and len(part.shape or ()) > 3
            if (simple or (isinstance(part, Box) and is_image(part))) and not flattened:
                self.whole.add(keys)
            name = name_of(keys, "image") if keys in self.whole else "vector"
            self.entries.setdefault(keys[0] if simple and keys else name, []).append(keys)

        self.unchanged = simple and self.whole == parts.keys()
        self.is_dict = len(self.entries) > 1 or (simple and isinstance(own, Dict))
        self.space = own
        if not self.unchanged:
            spaces = [(name, self.joined_space(group)) for name, group in self.entries.items()]
            self.space = Dict(spaces) if self.is_dict else spaces[0][1]

    def joined_space(self, group: list[Keys]) -> gym.Space:
        if group[0] in self.whole:
            return self.parts[group[0]]
        boxes: list[Any] = [flatten_space(self.parts[keys]) for keys in group]
        return Box(np.hstack([box.low for box in boxes]), np.hstack([box.high for box in boxes]), dtype=np.float64)

    def join(self, values: dict[Keys, Any], concatenate: Any) -> Any:
        entries = {
            name: values[group[0]] if group[0] in self.whole else concatenate([values[keys] for keys in group], -1)
            for name, group in self.entries.items()
        }
        return entries if self.is_dict else next(iter(entries.values()))

    def convert(self, obs: Any) -> Any:
        if self.unchanged:
            return obs
        values = {keys: reduce(getitem, keys, obs) for keys in self.parts}
        for keys in self.parts.keys() - self.whole:
            part = self.parts[keys]
            value = np.asarray(values[keys], np.int64) if isinstance(part, DISCRETE) else values[keys]
            values[keys] = np.asarray(flatten(part, value), np.float64)
        return self.join(values, np.concatenate)

    def convert_tensors(self, tensors: list[Tensor]) -> Any:
        """The same in torch, for an export or a recording: one tensor for each of `parts`, with any leading axes."""
        values = dict(zip(self.parts, tensors, strict=True))
        for keys in self.parts.keys() - self.whole:
            part = self.parts[keys]
            value = values[keys]
            own_axes = 1 if part.shape is None else len(part.shape)  # a OneOf comes flattened
            value = value.reshape(*value.shape[: value.ndim - own_axes], -1)
            if isinstance(part, Discrete | MultiDiscrete):
                entry, label = torch.tensor([(i, k) for i, ks in enumerate(classes_of(part)) for k in ks]).T
                value = value[..., entry] == label
            values[keys] = value.float()
        return self.join(values, torch.cat)


class Actions:
    """A Box and a Discrete stay. Several Boxes become one, and multi-discrete actions a single Discrete.

    An action's `numbers` are those of its parts, flattened and joined.
    """

    def __init__(self, own: gym.Space) -> None:
        self.own = own
        self.space = own
        self.parts = parts_of(own)
        self.unchanged = isinstance(own, Box | Discrete)
        self.classes: list[range] = []
        parts = self.parts.values()
        if self.unchanged:
            return
        if parts and all(isinstance(part, Box) and np.issubdtype(part.dtype, np.floating) for part in parts):
            self.space = flatten_space(own)
            return

        remedy = "Actions are either Boxes of floats or discrete choices. Convert them with one of your --wrappers."
        require(parts and all(isinstance(part, DISCRETE) for part in parts), f"Unsupported actions {own}.\n{remedy}")
        self.classes = [entry for part in parts for entry in classes_of(part)]
        count = math.prod(entry.stop - entry.start for entry in self.classes)
        amount = f"{count:,}" if count < 1e18 else "over 10^18"
        problem = f"The action space has {amount} combinations"
        require(count <= MAX_COMBINATIONS, f"{problem}, and the limit is {MAX_COMBINATIONS:,}. Offer fewer, or a Box.")
        self.space = Discrete(count)
        self.combinations = np.array(list(itertools.product(*self.classes)))

    def split(self, numbers: Any) -> list[Any]:
        stops = itertools.accumulate((math.prod(part.shape) for part in self.parts.values()), initial=0)
        spans = zip(itertools.pairwise(stops), self.parts.values(), strict=True)
        return [numbers[start:stop].reshape(part.shape) for (start, stop), part in spans]

    def numbers(self, action: Any) -> np.ndarray:
        return self.combinations[action] if self.classes else np.ravel(action)

    def to_env(self, action: Any) -> Any:
        if self.unchanged:
            return action
        pieces = zip(self.split(self.numbers(action)), self.parts.values(), strict=True)
        return nest(self.own, (piece.astype(part.dtype)[()] for piece, part in pieces))

    def from_env(self, action: Any) -> np.ndarray:
        """The reverse of `to_env`, clipped. Raises ValueError, TypeError or LookupError if it is no action."""
        space: Any = self.space
        if isinstance(action, bool | np.bool_):  # a flag, which must not pass for the action 0 or 1
            raise TypeError
        numbers = np.concatenate([np.ravel(reduce(getitem, keys, action)) for keys in self.parts]).astype(float)
        action = self.from_numbers(numbers).reshape(space.shape)
        if isinstance(space, Box) and np.isfinite(action).all():
            return action.clip(space.low, space.high)
        if isinstance(space, Discrete) and action.item() in classes_of(space)[0]:
            return action.astype(int)
        raise ValueError(f"not in {self.own}")

    def from_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """The script's actions, with any leading axes. Raises ValueError for a choice that the space lacks."""
        if not self.classes:
            return numbers
        if numbers.shape[-1] != len(self.classes) or (numbers % 1).any():
            raise ValueError(f"not in {self.own}")
        offsets = np.moveaxis(numbers.astype(int) - self.combinations[0], -1, 0)
        return np.asarray(np.ravel_multi_index(tuple(offsets), [len(entry) for entry in self.classes]))


class InOwnSpaces(nn.Module):
    """A script's policy, taking the environment's own observations and giving its own actions.

    If the policy remembers which combination it chose, that action's numbers are kept at the end of the state.
    """

    def __init__(self, policy: nn.Module, observations: Observations, actions: Actions, facts: dict[str, Any]) -> None:
        super().__init__()
        self.policy = policy
        self.observations = observations
        self.actions = actions
        self.facts = dict(facts)
        self.size = facts["state_size"]
        self.slot = None  # where the policy keeps the number of its last combination
        if actions.classes:
            self.combinations = nn.Buffer(torch.from_numpy(actions.combinations))
            self.facts["action_start"] = [entry.start for entry in actions.classes]
            self.facts["action_count"] = [len(entry) for entry in actions.classes]
            if "last_action" in facts:
                self.slot = facts["last_action"][0]
                stop = self.size + len(actions.classes)
                self.facts |= {"state_size": stop, "last_action": [self.size, stop]}

    def forward(self, obs: Any, state: Tensor) -> tuple[Any, Tensor]:
        if self.slot is not None:
            chosen = (self.combinations == state[self.size :]).all(-1).float().argmax(0, keepdim=True)
            state = torch.cat([state[: self.slot], chosen, state[self.slot + 1 : self.size]])
        action, state = self.policy(self.observations.convert_tensors(tree_leaves(obs)), state)

        if self.actions.classes:
            action = self.combinations[action.reshape(1)][0]
        if self.slot is not None:
            state = torch.cat([state, action])
        return action if self.actions.unchanged else nest(self.actions.own, iter(self.actions.split(action))), state
