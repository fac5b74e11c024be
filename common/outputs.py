"""The exported policy and the video."""

import copy
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
import torch
from torch import nn

from .files import write_atomically


def write_json(contents: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as partial:
        partial.write_text(json.dumps(contents, indent=2) + "\n")


def export_policy(policy: nn.Module, obs: Any, facts: dict[str, Any], folder: Path) -> None:
    """Write policy.pt2, traced on the example `obs`, and `facts` as policy.json. The live networks are untouched."""
    frozen = copy.deepcopy(policy).cpu().requires_grad_(False)
    program = torch.export.export(frozen, (obs, torch.zeros(facts["state_size"])))
    write_json(facts, folder / "policy.json")
    with write_atomically(folder / "policy.pt2") as partial:
        torch.export.save(program, partial)
    print(f"Policy: {folder / 'policy.pt2'}", file=sys.stderr)


def write_video(frames: Iterable[Any], fps: float, folder: Path) -> None:
    with (
        write_atomically(folder / "video.mp4") as partial,
        imageio.get_writer(partial.resolve(), fps=fps, macro_block_size=1) as video,
    ):
        for frame in frames:
            zoom = max(1, 256 // max(frame.shape[:2]))  # the codec would blur a tiny frame
            frame = frame.repeat(zoom, 0).repeat(zoom, 1)
            padding = [(0, side % 2 if axis < 2 else 0) for axis, side in enumerate(frame.shape)]
            video.append_data(np.pad(frame, padding, "edge"))  # H.264 needs even sides
    print(f"Video: {folder / 'video.mp4'}", file=sys.stderr)
