"""What this machine has: its devices and its memory."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import nn

from .errors import require
from .randomness import own_random_state

MAX_PARAMETERS = 2 * 10**9  # in all of a run's networks


def pick_device(name: str, option: str = "--device") -> torch.device:
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present.append("mps")
    if name != "cpu" and torch.cuda.is_available():  # with an outdated driver, devices are counted but not available
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name == "auto":
        name = "cuda" if "cuda" in present else "cpu"
    require(name in present, f"{option} {name} is not available here. Choose from: {', '.join(present)}.")
    return torch.device(name)


def memory_limit(root: Path = Path("/")) -> int:
    """In bytes: the least of the machine's, the Slurm job's, and those of this process's cgroups and their parents."""
    slurm = {name: int(text) for name, text in os.environ.items() if name.startswith("SLURM_") and text.isdecimal()}
    per_cpu = slurm.get("SLURM_MEM_PER_CPU", 0) * slurm.get("SLURM_CPUS_ON_NODE", 0)
    limits = [psutil.virtual_memory().total, 2**20 * (slurm.get("SLURM_MEM_PER_NODE") or per_cpu)]

    listing = root / "proc/self/cgroup"
    groups = listing.read_text() if listing.exists() else ""
    for kind, name in re.findall(r"^\d+:(|memory):/(.*)", groups, re.MULTILINE):
        for group in (Path(name), *Path(name).parents):
            path = root / "sys/fs/cgroup" / kind / group / ("memory.limit_in_bytes" if kind else "memory.max")
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int(path.read_text()))
    return min(filter(None, limits))


def require_memory(size: int, what: str, remedy: str) -> None:
    limit = memory_limit()
    require(size <= limit, f"{what} needs {size / 1e9:,.1f} GB of memory; this job has {limit / 1e9:.1f}. {remedy}")


def require_room(build: Callable[[], nn.Module], trained_on_cpu: bool) -> None:
    """Refuse networks that cannot fit, by first building them on torch's meta device, which allocates nothing."""
    try:
        with torch.device("meta"), own_random_state(0):
            count = sum(parameter.numel() for parameter in build().parameters())
    except RuntimeError:  # an edited constructor may read a tensor's value, which that device lacks
        return

    remedy = "Lower the sizes and layers."
    require(count <= MAX_PARAMETERS, f"The networks pass the limit of {MAX_PARAMETERS:,} parameters. {remedy}")
    copies = 4 if trained_on_cpu else 1  # with the gradients, and Adam's two moments
    require_memory(4 * copies * count, f"A model of {count:,} parameters", remedy)
