"""Record short trips in PointMaze, none of which leads all the way from the start to the goal.

    pip install gymnasium-robotics
    python benchmarks/recordings/point_maze.py    # writes runs/data/point_maze.npz

The start and the goal are 10 cells apart, and a trip joins two random cells at most 6 apart. So an offline learner must
stitch trips together. Score it with `--env benchmarks.point_maze:Maze-v0`, where the return is the success rate.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.wrappers import FilterObservation, FlattenObservation

Cell = tuple[int, int]
# The medium maze of Gymnasium-Robotics: 1 is a wall, r the start and g the goal.
ROWS = ["11111111", "1r011001", "10010001", "11000111", "10010001", "10100101", "100010g1", "11111111"]
CELLS = [(row, column) for row, marks in enumerate(ROWS) for column, mark in enumerate(marks) if mark != "1"]


def make(**kwargs: Any) -> gym.Env:
    """The observation is the position and the velocity. An episode terminates at the goal, with a reward of 1."""
    maze_map = [[int(mark) if mark.isdigit() else mark for mark in marks] for marks in ROWS]
    env = gym.make("gymnasium_robotics:PointMaze_Medium-v3", maze_map=maze_map, continuing_task=False, **kwargs)
    return FlattenObservation(FilterObservation(env.unwrapped, ["observation"]))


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


def main(steps: int = 100_000, longest: int = 6, noise: float = 0.3) -> None:
    """Record trips of up to `longest` cells by a PD controller, with Gaussian action noise, until there are `steps`."""
    trips = [(start, route) for start in CELLS for route in routes_from(start).values() if 0 < len(route) <= longest]
    trips = [(start, route) for start, route in trips if ROWS[start[0]][start[1]] != "g"]
    env, draw = gym.make("Maze-v0"), np.random.default_rng(0)
    columns: dict[str, Any] = defaultdict(list)

    while len(columns["rewards"]) < steps:
        start, route = trips[draw.integers(len(trips))]
        waypoints = [env.get_wrapper_attr("maze").cell_rowcol_to_xy(cell) for cell in route]
        obs, _ = env.reset(seed=int(draw.integers(2**31)), options={"reset_cell": start})
        over = False
        while not over:
            action = np.clip(
                np.clip(10 * (waypoints[0] - obs[:2]) - 2 * obs[2:], -1, 1) + draw.normal(0, noise, 2), -1, 1
            )
            after, reward, terminated, truncated, _ = env.step(action)
            if np.linalg.norm(waypoints[0] - after[:2]) < (0.4 if len(waypoints) > 1 else 0.1):
                waypoints.pop(0)

            over = terminated or truncated or not waypoints
            row = {"observations": obs, "actions": action, "rewards": reward, "terminals": terminated}
            for name, value in (row | {"timeouts": over and not terminated}).items():
                columns[name].append(value)
            obs = after

    out = Path(__file__).resolve().parents[1] / "runs" / "data" / "point_maze.npz"
    out.parent.mkdir(parents=True, exist_ok=True)
    np.savez(out, allow_pickle=False, **columns)
    arrivals = sum(columns["terminals"])
    print(f"{out}: {arrivals + sum(columns['timeouts'])} trips, of which {arrivals} end at the goal.")


if __name__ == "__main__":
    tyro.cli(main)
