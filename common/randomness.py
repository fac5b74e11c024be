"""The global random generators: torch's, which a script draws from, and the two that environments often use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def own_random_state(seed: int) -> Iterator[None]:
    """Inside, torch draws from `seed`. Afterwards its generators are as they were."""
    if torch.backends.mps.is_available():
        kind = "mps"
        in_use = torch.mps.device_count()
    else:
        kind = "cuda"
        in_use = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with torch.random.fork_rng(range(in_use), device_type=kind):
        torch.manual_seed(seed)
        yield


def seed_globals(seed: int) -> None:
    """Seed np.random and random."""
    np.random.seed(seed % 2**32)
    random.seed(int(seed))


def get_globals() -> tuple[Any, Any]:
    return np.random.get_state(), random.getstate()


def set_globals(states: tuple[Any, Any]) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])


@contextmanager
def globals_kept() -> Iterator[None]:
    states = get_globals()
    try:
        yield
    finally:
        set_globals(states)
