"""Reporting a user's mistake in a line or two."""

import importlib.util
import sys
from collections.abc import Mapping

import torch
from torch import Tensor
from tqdm import tqdm


class UserError(SystemExit, Exception):
    """Uncaught, it prints its message with no traceback and exits with status 1. `except Exception` catches it."""


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_extra(option: str, extra: str, *packages: str) -> None:
    remedy = f'Install it with: pip install {" ".join(packages)}, or pip install ".[{extra}]" in a clone.'
    for package in packages:
        require(importlib.util.find_spec(package), f"{option} needs the package {package}.\n{remedy}")


def require_finite(metrics: Mapping[str, Tensor], step: int) -> None:
    values = list(metrics.values())
    if values and torch.stack([x.to(values[0].device) for x in values]).isfinite().all():  # one wait for a GPU in all
        return
    for tag, value in metrics.items():
        problem = f"Stopped at training step {step}: {tag} is not finite."
        require(value.isfinite(), f"{problem} Try a new run with lower learning rates; the checkpoint is intact.")
