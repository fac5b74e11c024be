"""Reporting a user's mistake in a line or two."""

from collections.abc import Mapping

import psutil
from torch import Tensor


class UserError(SystemExit, Exception):
    """Uncaught, it prints its message with no traceback and exits with status 1. `except Exception` catches it."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_finite(metrics: Mapping[str, Tensor], step: int) -> None:
    for tag, value in metrics.items():
        problem = f"Stopped at training step {step}: {tag} is not finite."
        require(value.isfinite(), f"{problem} Try lower learning rates; the checkpoint is intact.")


def require_memory(size: int, what: str, remedy: str) -> None:
    total = psutil.virtual_memory().total
    require(size <= total, f"{what} needs {size / 1e9:,.1f} GB of memory; there is {total / 1e9:.1f}. {remedy}")
