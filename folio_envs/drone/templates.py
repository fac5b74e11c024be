"""Random layouts with templated instructions. A split's name and an index decide a task, so nothing is stored."""

import cmath
import math
import random
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .camera import Camera
from .flight import Flight
from .scene import SIDE, Layout, Pose, Task, along, in_body_frame

NAMES = [
    ("red box", "crate"), ("yellow cone", "tent"), ("blue ball", "blueberry"), ("white box", "fridge"),
    ("black cone", "volcano"), ("orange ball", "pumpkin"), ("purple box", "chest"), ("cyan cone", "glacier"),
]  # fmt: skip
CLAUSES = {  # the degrees to go round the landmark, and the wordings
    "to": (0, ["go to the {x}", "fly up to the {x}", "head towards the {x} and stop"]),
    "beside": (90, ["stop on the {side} of the {x}", "go to the {side} side of the {x}", "end up {side} of the {x}"]),
    "behind": (180, [
        "go behind the {x}, keeping to its {side}", "pass {side} of the {x} and stop behind it",
        "fly to the far side of the {x} by the {side}",
    ]),
    "circle": (270, ["circle the {x} {way}", "go {way} around the {x}", "make a {way} loop round the {x}"]),
    "between": (0, [
        "stop between the {x} and the {y}", "go halfway from the {x} to the {y}",
        "fly to the middle of the {x} and the {y}",
    ]),
}  # fmt: skip
SIDES = {1: {"side": "left", "way": "clockwise"}, -1: {"side": "right", "way": "anticlockwise"}}
HELD_OUT = {("to", 3), ("beside", 1), ("behind", 2), ("circle", 0), ("beside", 4)}  # (clause, class)
SPLITS = ("train", "dev", "test", "compositional")
PER_LAYOUT = 4  # instructions from one start
RADIUS = 0.6  # of the circle round a landmark
CAMERA = Camera()


def corpus() -> list[str]:
    """Texts that hold every word."""
    wordings = [wording for _, wordings in CLAUSES.values() for wording in wordings]
    texts = [wording.format(x="", y="", **side) for wording in wordings for side in SIDES.values()]
    return [*texts, *(name for names in NAMES for name in names), "turn and then"]


class Generated(Sequence):
    def __init__(self, split: str, layouts: int, two_clauses: float) -> None:
        self.split = split
        self.two_clauses = two_clauses
        self.layout_ids = np.arange(layouts).repeat(PER_LAYOUT)

    def __len__(self) -> int:
        return len(self.layout_ids)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        return tasks_of_layout(self.split, int(self.layout_ids[index]), self.two_clauses)[index % PER_LAYOUT]


@lru_cache(10_000)
def tasks_of_layout(split: str, number: int, two_clauses: float) -> list[Task]:
    """They share a start, so the image alone cannot give the goal away."""
    draw = random.Random(f"{split} {number}")
    wishes = []
    for _ in range(PER_LAYOUT):
        in_view = draw.random() < 0.7
        clauses = 2 if draw.random() < two_clauses else 1
        wishes.append((in_view, clauses))

    while True:
        layout = draw_layout(draw)
        for _ in range(10):
            start = (draw.uniform(0.2, SIDE - 0.2), draw.uniform(0.2, SIDE - 0.2), draw.uniform(-math.pi, math.pi))
            distances = np.hypot(*(layout.positions - start[:2]).T)
            in_range = [k for k, distance in enumerate(distances) if 1.2 <= distance <= 3]
            seen = [k for k in in_range if CAMERA.sees(start, *layout.positions[k])]
            choices = {True: seen, False: [k for k in in_range if k not in seen]}
            if distances.min() < RADIUS or len(seen) < 2 or not all(choices[in_view] for in_view, _ in wishes):
                continue

            tasks = [draw_task(draw, layout, start, choices[in_view], clauses, split) for in_view, clauses in wishes]
            if all(tasks):
                return [task for task in tasks if task]


def draw_layout(draw: random.Random) -> Layout:
    count = draw.randint(4, 6)
    while True:
        spots: list[tuple[float, float]] = []
        for _ in range(100):
            spot = (draw.uniform(0.7, SIDE - 0.7), draw.uniform(0.7, SIDE - 0.7))
            if all(math.dist(spot, other) >= 1.2 for other in spots):
                spots.append(spot)
            if len(spots) == count:
                return Layout(np.array(spots), draw.sample(range(len(NAMES)), count))


def draw_task(
    draw: random.Random, layout: Layout, start: Pose, firsts: list[int], clauses: int, split: str
) -> Task | None:
    """One that begins with a landmark in `firsts`, if a few tries find it."""
    everyone = range(len(layout.classes))
    for _ in range(20):
        targets = [draw.choice(firsts)]
        second = draw.choice([k for k in everyone if k != targets[0]])
        if clauses == 2:
            targets.append(second)
        kinds = draw.choices(list(CLAUSES), k=clauses)
        held_out = any((kind, layout.classes[k]) in HELD_OUT for kind, k in zip(kinds, targets, strict=True))
        if held_out != (split == "compositional"):
            continue

        points = [complex(*start[:2])]
        texts = []
        named: set[int] = set()
        must_see = []
        for kind, target in zip(kinds, targets, strict=True):
            other = draw.choice([k for k in everyone if k != target])
            side = draw.choice([1, -1])
            x, y = (draw.choice(NAMES[layout.classes[k]]) for k in (target, other))
            texts.append(draw.choice(CLAUSES[kind][1]).format(x=x, y=y, **SIDES[side]))
            points += route(kind, side, points[-1], *(complex(*layout.positions[k]) for k in (target, other)))
            if kind == "between":
                must_see.append(other)
            named |= {layout.classes[k] for k in [target, *must_see]}

        text = ", then ".join(texts)
        corners = np.array(points).view(float).reshape(-1, 2)
        if not CAMERA.sees(start, *layout.positions[targets[0]]):
            _, left = in_body_frame(start, *layout.positions[targets[0]])
            way = "left" if left > 0 else "right"
            text = f"turn {way} and {text}"
        if np.isfinite(corners).all():
            task = Task(text, layout, start, along(corners), named, kinds[0] if clauses == 1 else "")
            if is_fair(task, must_see):
                return task
    return None


def route(kind: str, side: int, start: complex, target: complex, other: complex) -> list[complex]:
    """The tangent to the circle and then its arc, on the side named as seen from the start; NaN from inside it."""
    distance = abs(start - target)
    nearest = cmath.phase(start - target)
    if distance <= RADIUS:
        return [complex("nan")]
    if kind == "between":
        return [(target + other) / 2]
    end = math.radians(CLAUSES[kind][0])
    angles = np.linspace(math.acos(RADIUS / distance), end, 30) if end else np.zeros(1)
    return (target + RADIUS * np.exp(1j * (nearest - side * angles))).tolist()


def is_fair(task: Task, must_see: list[int]) -> bool:
    """The path stays inside and clear of landmarks, gets somewhere, and shows the oracle what it is told of."""
    path = task.path
    positions = task.layout.positions
    clearance = abs(path.view(complex) - positions.view(complex).T).min()
    if path.min() < 0 or path.max() > SIDE or clearance < 0.35 or math.dist(path[0], path[-1]) < 0.7:
        return False
    poses = Flight(task).follow_oracle().poses if must_see else []
    return all(any(CAMERA.sees(pose, *positions[k]) for pose in poses) for k in must_see)
