"""The "real" style, a stand-in for a real camera. Light, floor, clutter and viewpoint differ between episodes."""

import math
import zlib
from functools import lru_cache

import numpy as np
from scipy.ndimage import gaussian_filter, uniform_filter

from .camera import ALTITUDE, CELLS, PITCH, SKY, Camera, fenced
from .scene import Layout, Pose, Task

HUE_SHIFT = np.array([[2, 2, -1], [-1, 2, 2], [2, -1, 2]], np.float32) / 3  # a turn of 60° about the grey axis
PANELS = 48  # of the walls, all the way round
SCRAPS = 40  # on the floor, at a variety of 1


class Look:
    """One episode's room and camera. `variety`, from 0 to 1, scales all that is drawn from the seed."""

    def __init__(self, seed: int, width: int, variety: float) -> None:
        self.random = np.random.default_rng(seed)
        self.variety = variety

        # The camera is not quite where the drone's pose says.
        altitude = ALTITUDE * (1 + self.deviation(0.1))
        pitch = PITCH + self.deviation(math.radians(3))
        self.camera = Camera(width, altitude, pitch)
        self.yaw_error = self.deviation(math.radians(3))

        self.ground = fenced(self.littered(self.floor()))
        self.walls = SKY + variety * (self.random.uniform(0, 255, (PANELS, 3)) - SKY)

        # The light has a colour, and is brighter on one side. The camera's response is a power law.
        tint = np.exp([self.deviation(0.3) for _ in range(3)])
        slope = 1 + self.deviation(0.4) * np.linspace(-1, 1, width)[:, None]
        self.light = (slope * tint).astype(np.float32)  # (width, 3)
        self.gamma = math.exp(self.deviation(0.4))

    def deviation(self, most: float) -> float:
        return self.variety * self.random.uniform(-most, most)

    def floor(self) -> np.ndarray:
        """Two colours, in stripes or in blotches of some size. (CELLS, CELLS, 3)"""
        boards = (125, 105, 70) + 30 * (np.arange(CELLS) // 6 % 2)[:, None, None]
        grain = self.random.uniform(1, 8, 2)
        pattern = gaussian_filter(self.random.normal(size=(CELLS, CELLS)), grain) > 0
        colours = self.random.uniform(40, 180, 3) + self.random.uniform(-35, 35, (2, 3))
        return boards + self.variety * (colours[pattern.astype(int)] - boards)

    def littered(self, floor: np.ndarray) -> np.ndarray:
        """With flat scraps of any colour, each smaller than a landmark."""
        for _ in range(round(self.variety * SCRAPS)):
            x, y = self.random.integers(CELLS, size=2)
            length, breadth = self.random.integers(2, 6, 2)
            floor[x : x + length, y : y + breadth] = self.random.uniform(0, 255, 3)
        return floor

    def view(self, layout: Layout, pose: Pose) -> np.ndarray:
        """(height, width, 3) uint8"""
        x, y, yaw = pose
        yaw += self.yaw_error
        bearings = yaw + np.arctan(self.camera.lefts[0])
        walls = self.walls[np.floor(bearings / math.tau * PANELS).astype(int) % PANELS]
        frame = self.camera.view(layout, (x, y, yaw), self.ground, walls)

        response = (255 * (np.arange(256) / 255) ** self.gamma).astype(np.float32)
        return through_sensor(response[frame] * self.light, pose)


def through_sensor(frame: np.ndarray, pose: Pose) -> np.ndarray:
    """Shifted hues, blur, noise and an exposure that varies by frame. The pose is its seed."""
    random = np.random.default_rng(np.array(pose, np.float32).view(np.uint32))
    shifted = uniform_filter(frame @ HUE_SHIFT, (2, 2, 1)) * random.uniform(0.6, 1.1)
    return (shifted + 10 * random.standard_normal(frame.shape, np.float32)).clip(0, 255).astype(np.uint8)


def look_of(task: Task, width: int, variety: float) -> Look:
    """It follows from the start and the goal, so a task always looks the same."""
    seed = zlib.crc32(np.array([*task.start, *task.path[-1]], "<f4").tobytes())
    return cached_look(seed, width, variety)


cached_look = lru_cache(256)(Look)
