"""OGBench's .npz files. They hold no rewards, so one recording serves every task of its domain."""

import numpy as np

from .._common import require
from .column import Column
from .episodes import Labels
from .source import Recording, Source, rows_of

KEYS = {"observations", "actions", "terminals", "qpos", "qvel"}
STATES = ("qpos", "button_states")  # from which a task's reward follows


def is_ogbench(source: Source) -> bool:
    return set(source.file) - {"button_states"} == KEYS


def read_ogbench(source: Source) -> Recording:
    """Its `terminals` are time limits. Play goes on at the goal, where each row becomes a termination."""
    obs = source.entries("observations")
    rows = rows_of(obs)
    action = source.entries("actions", rows)
    end = source.take("terminals", rows) != 0
    end[-1] = True

    env = source.env
    if env is None or not env.has_wrapper_attr("label_states"):
        source.note("Its rewards come from the task, which is an --env such as folio_envs:ogbench/scene-task1-v0.")
        return Recording("OGBench", obs, action, np.full(rows, np.nan), np.zeros(rows, bool), end, discrete=False)

    problem = f"{source.name} has observations of shape {obs[''].shape[1:]}, so it is not of this task's domain."
    require(obs[""].shape[1:] == env.unwrapped.observation_space.shape, f"{problem} Name its own with --env.")
    states = {key: Column.of(source.file[key], f"{source.name}: {key}").load() for key in STATES if key in source.file}
    reward = env.get_wrapper_attr("label_states")(states).astype(float)
    at_goal = reward == 0
    source.note(f"Its rewards are this task's. Each of the {at_goal.sum():,} steps at the goal ends an episode.")
    end |= at_goal
    return Recording("OGBench", obs, action, reward, at_goal, end, False, Labels(at_goal[end]))
