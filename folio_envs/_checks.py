"""What stops a benchmark from opening, as the Gymnasium errors that the scripts print without a traceback."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym


@contextmanager
def needs_extra(extra: str, *packages: str) -> Iterator[None]:
    """Around the imports of an extra's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'Run pip install ".[{extra}]" in a clone of folio-rl, or pip install {" ".join(packages)}'
        raise gym.error.DependencyNotInstalled(f"{error}.\n{remedy}") from error


def require_whole(name: str, value: object, least: int, most: float = math.inf) -> None:
    if type(value) is not int or not least <= value <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise gym.error.InvalidBound(f"{name} must be a whole number {span}.")


def require_boolean(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise gym.error.InvalidBound(f"{name} must be true or false.")
