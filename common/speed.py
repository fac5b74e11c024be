"""How the arithmetic runs on this machine: its precision, its compiler and its memory allocator."""

import ctypes
import platform
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

# bf16 is quicker in wide layers and slower in narrow ones, so it is taken where the wide ones have enough to do.
WIDE = 50_000  # weights in a layer
ENOUGH = 20_000_000  # multiplications by them, in one pass of a batch


@dataclass
class Precision:
    """That of an update's matrix products and convolutions. Weights, losses, acting and evaluation stay in float32."""

    device: torch.device
    bf16: bool
    reason: str

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)

    def __str__(self) -> str:
        return f"Updates run in {'bf16' if self.bf16 else 'float32'}, {self.reason}."


def cpu_has_bf16() -> bool:
    """Every processor with AMX has these instructions too."""
    return torch.cpu._is_avx512_bf16_supported()


def pick_precision(asked: str, device: torch.device | str, networks: nn.Module, rows: int) -> Precision:
    """For --precision. `rows` is the number of inputs that a batch takes through the networks."""
    device = torch.device(device)
    if asked != "auto":
        return Precision(device, asked == "bf16", "as --precision says")
    if device.type != "cpu":
        return Precision(device, False, "unless --precision bf16 is given")
    if not cpu_has_bf16():
        return Precision(device, False, "as this processor has no bf16 instructions")

    sizes = [weight.numel() for weight in networks.parameters() if weight.requires_grad]
    if rows * sum(size for size in sizes if size >= WIDE) < ENOUGH:
        return Precision(device, False, "which is the quicker for networks this small")
    return Precision(device, True, "which is the quicker for networks this large on this processor")


def compile_unrolled(function: Callable[..., Any], asked: bool, device: torch.device) -> Callable[..., Any]:
    """For --compile, a function with a recurrent loop, which the compiler unrolls."""
    if not asked or device.type == "meta":  # where networks are only measured
        return function
    if device.type == "cpu":
        warnings.warn("--compile is left out: a CPU takes longer to compile this update than it saves.", stacklevel=1)
        return function
    return torch.compile(function)


def use_tf32(device: torch.device) -> None:
    """On CUDA, multiply float32 matrices on tensor cores, and time the convolution kernels to take the quickest."""
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.benchmark = True


def keep_freed_memory() -> None:
    """glibc returns a large tensor's memory to the system when it is freed, so every update would fault it in anew."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, 2**31 - 1)
