"""Reporting a user's mistake in a line or two."""

from collections.abc import Mapping

import psutil
from torch import Tensor


class UserError(SystemExit, Exception):
    """Uncaught, it prints its message with no traceback and exits with status 1. `except Exception` catches it."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_finite(values: Mapping[str, Tensor], when: str) -> None:
    for name, value in values.items():
        if value.is_floating_point() and not value.isfinite().all():
            remedy = "Try lower learning rates." if name.startswith("losses/") else "Check the environment."
            raise UserError(f"Stopped at {when}: {name} is not finite. The last checkpoint is intact. {remedy}")


def require_memory(size: int, what: str, remedy: str) -> None:
    total = psutil.virtual_memory().total
    require(size <= total, f"{what} needs {size / 1e9:,.1f} GB of memory; there is {total / 1e9:.1f}. {remedy}")
