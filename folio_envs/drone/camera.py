"""Pictures: the drone's view in the simulator, and the arena from above."""

import math
from functools import cache
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from .scene import SIDE, Layout, Pose, in_body_frame

# red, yellow, blue, white, black, orange, purple, cyan
COLOURS = np.array(
    [(225, 30, 30), (245, 230, 40), (30, 60, 230), (245, 245, 245), (20, 20, 20), (250, 140, 20), (160, 40, 190),
     (40, 225, 225)], np.uint8,
)  # fmt: skip
FENCES = np.array([(200, 90, 90), (90, 110, 200), (210, 200, 120), (225, 225, 225)])  # west, east, south, north
SKY = (170, 205, 240)
OUTSIDE = (120, 120, 120)
LAKE = (60, 110, 190)
FENCE_HEIGHT = 0.15
SIZE = 0.4  # a landmark's width and height
CELLS = 100  # across the ground
ALTITUDE = 1.0
PITCH = math.radians(25)


def colours_of(landmark_class: int) -> tuple[np.ndarray, np.ndarray]:
    """Lower and upper. With the shape, class mod 3, they tell 192 classes apart."""
    return COLOURS[landmark_class % 8], COLOURS[(landmark_class + landmark_class // 8) % 8]


def fenced(floor: np.ndarray) -> np.ndarray:
    """(2, CELLS + 2, CELLS + 2, 3). The rim is what lies outside: in layer 0 grey, and in layer 1 the fences."""
    ground = np.full((2, CELLS + 2, CELLS + 2, 3), OUTSIDE, np.uint8)
    ground[:, 1:-1, 1:-1] = floor
    ground[1, 0], ground[1, -1], ground[1, :, 0], ground[1, :, -1] = FENCES
    return ground


@cache
def grass() -> np.ndarray:
    mottle = gaussian_filter(np.random.default_rng(0).normal(size=(CELLS, CELLS)), 1.5)[..., None]
    return fenced((70, 135, 60) + 45 * mottle)


def with_lake(ground: np.ndarray, layout: Layout) -> np.ndarray:
    if len(layout.lake):
        ground = ground.copy()
        ground[:, *(1 + layout.lake.T)] = LAKE
    return ground


class Camera:
    """A pinhole with a horizontal field of view of 84°, at a fixed altitude and pitched down."""

    def __init__(self, width: int = 64, altitude: float = ALTITUDE, pitch: float = PITCH) -> None:
        self.altitude = altitude
        self.pitch = pitch
        self.width = width
        self.height = width * 3 // 4
        self.focal = width / 2 / math.tan(math.radians(42))

        # Each pixel's ray, per metre forward: how far it falls (rows), and how far it goes left (rows, columns).
        below = (np.arange(self.height) + 0.5 - self.height / 2) / self.focal
        forward = math.cos(self.pitch) - below * math.sin(self.pitch)
        self.falls = (math.sin(self.pitch) + below * math.cos(self.pitch)) / forward
        self.lefts = (width / 2 - 0.5 - np.arange(width)) / self.focal / forward[:, None]

        self.horizon = int((self.falls <= 0).sum())
        reach = self.altitude / self.falls[self.horizon :, None]
        self.on_ground = (reach * (1 + 1j * self.lefts[self.horizon :]) * CELLS / SIDE).astype(np.complex64)

    def sees(self, pose: Pose, x: float, y: float) -> bool:
        """Whether a point on the ground is in view."""
        forward, left = in_body_frame(pose, x, y)
        depth = forward * math.cos(self.pitch) + self.altitude * math.sin(self.pitch)
        below = self.altitude * math.cos(self.pitch) - forward * math.sin(self.pitch)
        return self.focal * max(abs(left) / self.width, abs(below) / self.height) < depth / 2

    def view(self, layout: Layout, pose: Pose, ground: np.ndarray | None = None, sky: Any = SKY) -> np.ndarray:
        """(height, width, 3) uint8. The sky is one colour, or one for each column."""
        frame = np.empty((self.height, self.width, 3), np.uint8)
        frame[: self.horizon] = sky
        frame[self.horizon :] = self.ground(with_lake(grass() if ground is None else ground, layout), pose)

        landmarks = zip((in_body_frame(pose, *spot) for spot in layout.positions.tolist()), layout.classes, strict=True)
        for (forward, left), landmark_class in sorted(landmarks, reverse=True):  # far to near
            if forward > 0 and abs(left) < forward + 2 * SIZE:
                self.draw(frame, forward, left, landmark_class)
        return frame

    def ground(self, ground: np.ndarray, pose: Pose) -> np.ndarray:
        """A ray meets a fence if it lands outside, but is still inside when it has fallen to the fence's height."""
        rays = (self.on_ground * np.complex64(np.exp(1j * pose[2]))).view(np.float32).reshape(-1, 2).T.copy()
        origin = np.array(pose[:2], np.float32)[:, None] * (CELLS / SIDE)
        i, j = np.minimum(np.maximum(origin + 1 + rays, 0), CELLS + 1).astype(np.int32)
        x, y = abs(origin - CELLS / 2 + (1 - FENCE_HEIGHT / self.altitude) * rays) < CELLS / 2
        return ground.reshape(-1, 3).take(((x & y) * (CELLS + 2) + i) * (CELLS + 2) + j, 0).reshape(-1, self.width, 3)

    def draw(self, frame: np.ndarray, forward: float, left: float, landmark_class: int) -> None:
        """An upright cut-out that faces the camera: a box, a cone or a ball."""
        heights = (self.altitude - forward * self.falls) / SIZE
        rows = ((heights >= 0) & (heights <= 1)).nonzero()[0]
        z = heights[rows, None]
        shape = landmark_class % 3
        if shape == 0:
            half_width = np.full_like(z, 0.5)
        elif shape == 1:
            half_width = (1 - z) / 2
        else:
            half_width = np.sqrt(z * (1 - z))

        row, column = (abs(forward * self.lefts[rows] - left) <= SIZE * half_width).nonzero()
        lower, upper = colours_of(landmark_class)
        frame[rows[row], column] = np.where(z[row] < 0.5, lower, upper)


def overhead(layout: Layout, pixels: int = 64) -> np.ndarray:
    """The whole arena, with landmarks as discs. Like a map, it is indexed [x, y]."""
    shares = (np.arange(pixels) + 0.5) / pixels
    cells = 1 + (CELLS * shares).astype(int)
    cells[[0, -1]] = 0, -1
    picture = with_lake(grass(), layout)[1].take(cells, 0).take(cells, 1)
    for (x, y), landmark_class in zip(layout.positions, layout.classes, strict=True):
        squared = (SIDE * shares[:, None] - x) ** 2 + (SIDE * shares - y) ** 2
        picture[squared < (SIZE / 2) ** 2], picture[squared < (SIZE / 4) ** 2] = colours_of(landmark_class)
    return picture
