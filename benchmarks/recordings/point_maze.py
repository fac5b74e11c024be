"""Record short trips in PointMaze, none of which leads all the way from the start to the goal.

    pip install gymnasium-robotics
    python benchmarks/recordings/point_maze.py    # writes runs/data/point_maze.npz

The start and the goal are 10 cells apart, and a trip joins two random cells at most 6 apart. So an offline learner must
stitch trips together. Score it with `--env benchmarks.recordings.point_maze:Maze-v0`.
The return is the success rate.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.wrappers import FilterObservation, FlattenObservation

Cell = tuple[int, int]
Row = dict[str, Any]

# The medium maze of Gymnasium-Robotics: 1 is a wall, r the start and g the goal.
ROWS = ["11111111", "1r011001", "10010001", "11000111", "10010001", "10100101", "100010g1", "11111111"]
CELLS = [(row, column) for row, marks in enumerate(ROWS) for column, mark in enumerate(marks) if mark != "1"]


def make(**kwargs: Any) -> gym.Env:
    """The observation is the position and the velocity. An episode terminates at the goal, with a reward of 1."""
    maze_map = [[int(mark) if mark.isdigit() else mark for mark in marks] for marks in ROWS]
    env = gym.make("gymnasium_robotics:PointMaze_Medium-v3", maze_map=maze_map, continuing_task=False, **kwargs)
    env = FlattenObservation(FilterObservation(env.unwrapped, ["observation"]))
    env.metadata = env.metadata | {"independent": True}
    return env


gym.register("Maze-v0", make, max_episode_steps=600)


def routes_from(start: Cell) -> dict[Cell, list[Cell]]:
    """A shortest route to every cell, by breadth-first search."""
    routes: dict[Cell, list[Cell]] = {start: []}
    queue = [start]
    for row, column in queue:
        for cell in [(row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)]:
            if cell in CELLS and cell not in routes:
                routes[cell] = [*routes[row, column], cell]
                queue.append(cell)
    return routes


def short_trips(longest: int) -> list[tuple[Cell, list[Cell]]]:
    """Each start but the goal, with each route from it of up to `longest` cells."""
    trips = []
    for row, column in CELLS:
        if ROWS[row][column] != "g":
            routes = routes_from((row, column)).values()
            trips += [((row, column), route) for route in routes if 0 < len(route) <= longest]
    return trips


def drive(env: gym.Env, start: Cell, route: list[Cell], noise: float, random: np.random.Generator) -> Iterator[Row]:
    """The time steps of one trip by a PD controller."""
    waypoints = [env.get_wrapper_attr("maze").cell_rowcol_to_xy(cell) for cell in route]
    obs, _ = env.reset(seed=int(random.integers(2**31)), options={"reset_cell": start})
    ended = False
    while not ended:
        position, velocity = obs[:2], obs[2:]
        force = np.clip(10 * (waypoints[0] - position) - 2 * velocity, -1, 1)
        action = np.clip(force + random.normal(0, noise, 2), -1, 1)
        next_obs, reward, terminated, truncated, _ = env.step(action)

        near_enough = 0.4 if len(waypoints) > 1 else 0.1
        if np.linalg.norm(waypoints[0] - next_obs[:2]) < near_enough:
            waypoints.pop(0)

        ended = terminated or truncated or not waypoints
        timeout = ended and not terminated
        yield {"observations": obs, "actions": action, "rewards": reward, "terminals": terminated, "timeouts": timeout}
        obs = next_obs


def main(steps: int = 100_000, longest: int = 6, noise: float = 0.3) -> None:
    """Record trips of up to `longest` cells, with Gaussian action noise, until there are `steps`."""
    trips = short_trips(longest)
    random = np.random.default_rng(0)
    rows: list[Row] = []
    with gym.make("Maze-v0") as env:
        while len(rows) < steps:
            start, route = trips[random.integers(len(trips))]
            rows += drive(env, start, route, noise, random)

    columns: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
    out = Path("runs", "data", "point_maze.npz")
    out.parent.mkdir(parents=True, exist_ok=True)
    np.savez(out, allow_pickle=False, **columns)
    arrivals = sum(columns["terminals"])
    print(f"{out}: {arrivals + sum(columns['timeouts'])} trips, of which {arrivals} end at the goal.")


if __name__ == "__main__":
    tyro.cli(main)
