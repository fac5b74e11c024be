"""Reporting a user's mistake in a line or two."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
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
    for tag, value in metrics.items():
        problem = f"Stopped at training step {step}: {tag} is not finite."
        require(value.isfinite(), f"{problem} Try a new run with lower learning rates; the checkpoint is intact.")


def require_memory(size: int, what: str, remedy: str) -> None:
    limit = memory_limit()
    require(size <= limit, f"{what} needs {size / 1e9:,.1f} GB of memory; this job has {limit / 1e9:.1f}. {remedy}")


def memory_limit(root: Path = Path("/")) -> int:
    """In bytes: the least of the machine's, the Slurm job's, and those of this process's cgroups and their parents."""
    slurm = {name: int(text) for name, text in os.environ.items() if name.startswith("SLURM_") and text.isdecimal()}
    per_cpu = slurm.get("SLURM_MEM_PER_CPU", 0) * slurm.get("SLURM_CPUS_ON_NODE", 0)
    limits = [psutil.virtual_memory().total, 2**20 * (slurm.get("SLURM_MEM_PER_NODE") or per_cpu)]

    listing = root / "proc/self/cgroup"
    for kind, name in re.findall(r"^\d+:(|memory):/(.*)", listing.read_text() if listing.exists() else "", re.M):
        for group in (Path(name), *Path(name).parents):
            path = root / "sys/fs/cgroup" / kind / group / ("memory.limit_in_bytes" if kind else "memory.max")
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(path.read_text()))
    return min(filter(None, limits))
