"""Showing flights, for --video, --render and --instruction."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .._common import common
from .camera import Camera
from .flight import Flight
from .scene import Task


def task_showing(classes: set[int], tasks: Sequence[Task], camera: Camera) -> Task:
    """The first of the tasks that start with the most landmarks of these classes in view."""

    def shown(task: Task) -> int:
        landmarks = zip(task.layout.classes, task.layout.positions, strict=True)
        return sum(k in classes and camera.sees(task.start, *spot) for k, spot in landmarks)

    return max(tasks, key=shown)


def replay(env: gym.Env, flight: Flight) -> Iterator[Any]:
    env.reset(options={"task": flight.task})
    yield env.render()
    for action in flight.actions:
        env.step(np.array(action))
        yield env.render()


def record(env: gym.Env, flight: Flight, folder: Path) -> None:
    common.write_video(replay(env, flight), env.metadata["render_fps"], folder)


def show_live(env: gym.Env, flights: Sequence[Flight]) -> None:
    with gym.wrappers.HumanRendering(env) as window:
        for flight in flights:
            list(replay(window, flight))
