"""The arena and a task in it. x is east and y north, in metres from the south-west corner; yaw is from +x."""

from dataclasses import dataclass, field

import numpy as np

SIDE = 4.7  # L
SPACING = 0.02  # between a path's points

Pose = tuple[float, float, float]  # x, y, yaw


@dataclass(eq=False)
class Layout:
    positions: np.ndarray  # of the landmarks, (K, 2)
    classes: list[int]
    lake: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))  # cells of a 100 x 100 grid


@dataclass(eq=False)
class Task:
    instruction: str
    layout: Layout
    start: Pose
    path: np.ndarray  # (points, 2), every SPACING; its end is the goal
    mentioned: set[int]  # the classes that the instruction names
    kind: str = ""  # its clause, where it has just one


def arc_lengths(points: np.ndarray) -> np.ndarray:
    return np.append(0, np.hypot(*np.diff(points, axis=0).T).cumsum())


def along(points: np.ndarray, count: int | None = None) -> np.ndarray:
    """Equally spaced points from end to end: `count` of them, or else one about every SPACING."""
    arcs = arc_lengths(points)
    wanted = np.linspace(0, arcs[-1], count or round(arcs[-1] / SPACING) + 1)
    return np.stack([np.interp(wanted, arcs, column) for column in points.T], 1)


def in_body_frame(pose: Pose, x: float, y: float) -> tuple[float, float]:
    """Metres forward and to the left."""
    turned = complex(x - pose[0], y - pose[1]) * np.exp(-1j * pose[2])
    return turned.real, turned.imag
