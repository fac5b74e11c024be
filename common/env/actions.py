"""Between a network's actions and the environment's: scaling a Box to its bounds, and one-hot choices."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from ..errors import UserError, require
from .spaces import WHICH_SCRIPT

UNBOUNDED = 1e30  # some spaces write float32's largest number for infinity


class BoxActions(nn.Module):
    """A network sees `size` numbers, each scaled to [-1, 1]. Leading axes pass through.

    `low` and `high` are those of --action-low and --action-high, in a script that has them. With `skip_fixed`, the
    network does not see a dimension whose bounds are equal.
    """

    def __init__(
        self, space: Box, low: Sequence[float] | None = None, high: Sequence[float] = (), skip_fixed: bool = False
    ) -> None:
        super().__init__()
        lows, highs = bounds(space, low, high)
        seen = np.flatnonzero(lows < highs) if skip_fixed else np.arange(len(lows))
        self.low = nn.Buffer(torch.tensor(lows), persistent=False)
        self.high = nn.Buffer(torch.tensor(highs), persistent=False)
        self.seen = nn.Buffer(torch.tensor(seen), persistent=False)
        self.size = len(seen)
        self.shape = space.shape
        self.env_size = len(lows)
        self.facts = {"action_low": lows.tolist(), "action_high": highs.tolist()}

    def to_env(self, action: Tensor) -> Tensor:
        """(..., size) -> (..., *shape)"""
        share = (action.clamp(-1, 1) + 1) / 2
        if self.size < self.env_size:
            share = share.new_zeros(*action.shape[:-1], self.env_size).index_copy(-1, self.seen, share)
        return torch.lerp(self.low, self.high, share).reshape(action.shape[:-1] + self.shape)

    def from_env(self, action: Tensor) -> Tensor:
        """(..., *shape) -> (..., size)"""
        return self.from_flat(action.reshape(*action.shape[: action.ndim - len(self.shape)], self.env_size))

    def from_flat(self, action: Tensor) -> Tensor:
        """(..., env_size) -> (..., size). Beyond a bound counts as at it."""
        scaled = 2 * (action.to(self.low) - self.low) / (self.high - self.low).clamp(min=1e-30) - 1
        if self.size < self.env_size:
            scaled = scaled[..., self.seen]
        return scaled.clamp(-1, 1)

    def random(self) -> Tensor:
        """One uniform action, in the environment's units."""
        return self.to_env(2 * torch.rand(self.size).to(self.low) - 1)


class DiscreteActions(nn.Module):
    """The same for a network that sees one-hot vectors, and gives a score for each choice."""

    def __init__(self, space: Discrete) -> None:
        super().__init__()
        self.start = int(space.start)
        self.size = int(space.n)
        self.shape = ()
        self.env_size = 1
        self.facts = {"action_start": self.start, "action_count": self.size}

    def to_env(self, action: Tensor) -> Tensor:
        return self.start + action.argmax(-1)

    def from_env(self, action: Tensor) -> Tensor:
        return self.from_flat(action[..., None])

    def from_flat(self, action: Tensor) -> Tensor:
        return (action - self.start == torch.arange(self.size, device=action.device)).float()

    def random(self) -> Tensor:
        return self.start + torch.randint(self.size, ())


def make_actions(
    space: gym.Space, low: Sequence[float] | None = None, high: Sequence[float] = (), skip_fixed: bool = False
) -> BoxActions | DiscreteActions:
    """For a script that takes either kind."""
    if isinstance(space, Discrete):
        require(not low and not high, "--action-low and --action-high need Box actions.")
        return DiscreteActions(space)
    return BoxActions(action_box(space, takes_discrete=True), low, high, skip_fixed)


def action_box(space: gym.Space, takes_discrete: bool = False) -> Box:
    """The space, if it is a Box of floats. `takes_discrete` only chooses the remedy."""
    if isinstance(space, Box) and np.issubdtype(space.dtype, np.floating):
        return space
    remedy = f"This script takes continuous actions, a Box of floats. {WHICH_SCRIPT}"
    if takes_discrete:
        remedy = "Declare a Box of floats, or a Discrete or MultiDiscrete."
    raise UserError(f"Unsupported action space {space}.\n{remedy}")


def bounds(space: Box, low: Sequence[float] | None, high: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Flattened, in float32: the space's own, or the narrower ones given. `low` is None if there are no such flags."""
    flags = "--action-low and --action-high"
    with np.errstate(over="ignore"):
        space_low, space_high = (bound.astype(np.float32).ravel() for bound in (space.low, space.high))
        lows = np.array(low, np.float32) if low else space_low
        highs = np.array(high, np.float32) if high else space_high
    require(lows.shape == highs.shape == space_low.shape, f"{flags} take {len(space_low)} number(s) each here.")

    remedy = "Give its Box finite bounds." if low is None else f"Bound it with {flags}."
    require((np.abs([lows, highs]) < UNBOUNDED).all(), f"The action space {space} is unbounded. {remedy}")
    ordered = (space_low <= lows) & (lows <= highs) & (highs <= space_high)
    require(ordered.all(), f"{flags} must lie, in that order, within {space}.")
    require((lows < highs).any(), "The action's bounds fix every dimension. Leave one free.")
    return lows, highs
