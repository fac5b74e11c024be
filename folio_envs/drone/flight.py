"""One flight: the drone's motion, the oracle that would fly it, and its scores."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from .scene import SIDE, SPACING, Task, along, in_body_frame

DT = 0.5  # seconds
TOP_SPEED = 0.7  # m/s
TOP_TURN = 1.0  # rad/s
MOST_STEPS = 40
LOOK_AHEAD = round(0.5 / SPACING)  # in points of the path

Action = tuple[float, float, float]  # m/s, rad/s, and stop if above 0.5


class Flight:
    """It is cheap, so a program may hold a batch of them. `labels[t]` is the oracle's action at `poses[t]`."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.poses = [task.start]
        self.progress = 0
        self.actions: list[Action] = []
        self.labels = [self.oracle()]
        self.stopped = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.actions) >= MOST_STEPS

    def step(self, action: Sequence[float]) -> None:
        speed = min(max(action[0], 0), TOP_SPEED)
        turn = min(max(action[1], -TOP_TURN), TOP_TURN)
        self.actions.append((speed, turn, action[2]))
        self.stopped = bool(action[2] > 0.5)
        if not self.stopped:
            x, y, yaw = self.poses[-1]
            x += speed * DT * math.cos(yaw + turn * DT / 2)
            y += speed * DT * math.sin(yaw + turn * DT / 2)
            self.poses.append((min(max(x, 0), SIDE), min(max(y, 0), SIDE), math.remainder(yaw + turn * DT, math.tau)))
            self.labels.append(self.oracle())

    def oracle(self) -> Action:
        """Steer at a point 0.5 m further along. Progress is sought just as far, so that no loop is cut short."""
        path = self.task.path
        pose = self.poses[-1]
        ahead = path[self.progress : self.progress + LOOK_AHEAD + 1]
        self.progress += int(np.hypot(*(ahead - pose[:2]).T).argmin())
        to_goal = math.dist(pose[:2], path[-1])
        aim = min(self.progress + LOOK_AHEAD, len(path) - 1)
        if len(path) - 1 - self.progress < LOOK_AHEAD and to_goal < 0.2:
            return 0.0, 0.0, 1.0

        forward, left = in_body_frame(pose, *path[aim])
        bearing = math.atan2(left, forward)
        speed = TOP_SPEED * max(0, math.cos(bearing)) ** 2 * min(1, to_goal / 0.5)
        return speed, min(max(2 * bearing, -TOP_TURN), TOP_TURN), 0.0

    def follow_oracle(self) -> "Flight":
        while not self.done:
            self.step(self.labels[-1])
        return self

    def distance_from_path(self) -> float:
        return float(np.hypot(*(self.task.path - self.poses[-1][:2]).T).min())

    def scores(self) -> dict[str, float]:
        distance = math.dist(self.poses[-1][:2], self.task.path[-1])
        emd = earth_movers_distance(np.array(self.poses)[:, :2], self.task.path)
        return {"is_success": distance < 0.1 * SIDE, "stop_distance": distance, "emd": emd}


def earth_movers_distance(path: np.ndarray, other: np.ndarray, count: int = 32) -> float:
    """The mean distance under the best matching of equally spaced points."""
    distances = cdist(along(path, count), along(other, count))
    return float(distances[linear_sum_assignment(distances)].mean())
