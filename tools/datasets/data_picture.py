"""The figure of a dataset: each episode's return and length, and frames from the first."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from folio_envs._common import common

from ..reports.tables import printable

FRAMES = 6  # of each camera
CAMERAS = 6  # at most


def draw_episodes(panel: Any, measures: dict[str, np.ndarray]) -> None:
    for axes, (name, values) in zip(panel.subplots(1, len(measures), squeeze=False)[0], measures.items(), strict=True):
        axes.plot(values, ".", markersize=8 if len(values) < 100 else 3)
        axes.axhline(values.mean(), color="0.4", linewidth=1, linestyle="--", label="Mean")
        axes.set(xlabel="Episode", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def draw_frames(panel: Any, name: str, frames: np.ndarray) -> None:
    steps = np.unique(np.linspace(0, len(frames) - 1, FRAMES).round().astype(int))
    low, high = (0, 255) if frames.dtype == np.uint8 else (frames.min(), frames.max())
    panel.suptitle(f"{printable(name):.80}, in the first episode", fontsize="medium")
    row = panel.subplots(1, FRAMES)
    for axes in row:
        axes.set_axis_off()

    for axes, step in zip(row, steps, strict=False):
        channels = common.as_frames(torch.tensor(frames[step]))[-1].numpy()  # of a stack, the latest frame
        shades = (channels.astype(float) - low) / (high - low or 1)
        axes.imshow(np.moveaxis(shades, 0, -1) if len(shades) == 3 else shades[-1], cmap="gray", vmin=0, vmax=1)
        axes.set_title(f"Step {step}", fontsize="small")


def draw(title: str, returns: np.ndarray, lengths: np.ndarray, frames: dict[str, np.ndarray], path: Path) -> None:
    cameras = list(frames.items())[:CAMERAS]
    measures = {"Return": returns} if np.isfinite(returns).all() else {}
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        heights = [3.2] + [2.1] * len(cameras)
        figure = Figure(figsize=(10, sum(heights)), layout="constrained")
        top, *panels = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
        top.suptitle(f"{title:.100}")
        draw_episodes(top, measures | {"Length (steps)": lengths})
        for panel, camera in zip(panels, cameras, strict=True):
            draw_frames(panel, *camera)
        with common.write_atomically(path) as partial:
            figure.savefig(partial, format="png", dpi=110)
