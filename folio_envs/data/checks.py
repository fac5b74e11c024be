"""The check of a recording, whatever its format: against time, its own account of itself, and the environment's bounds.

Each finding has a word that --accept takes. fit.py matches the entries.
"""

import inspect
import json
import math
import re
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from .._common import common
from .episodes import lengths
from .sets import kept_episodes, quoted
from .source import Recording, Source
from .tasks import wrappers_in

SAMPLE = 2**20  # numbers that a judgement rests on, at most
MOST_ENVS = 256  # the longest stride at which interleaved rows are looked for


def repaired(source: Source, recording: Recording) -> Recording:
    """Without its false rows, and without the episodes that the user does not want."""
    if is_step_log(recording) and source.ordered and "resets" not in source.args.accept:
        false = reset_rows(source, recording)
        if false.any():
            source.note(f"Left out the false row that next-step autoreset leaves after each end: {false.sum():,}.")
            recording = recording.select(~false)
    return kept_episodes(source, recording)


def check(source: Source, recording: Recording) -> None:
    if is_step_log(recording) and source.ordered and (count := interleaved_envs(source, recording)):
        problem = f"{source.name} is not in time order: the rows of {count} environments take turns"
        remedy = "Set timeouts at each one's last step, and save them in sequence, with swapaxes(0, 1) before reshape"
        source.refuse("order", problem, "Add an `env` column" if recording.format.endswith("log") else remedy)

    tasks = recording.labels.task or ()
    if len(set(tasks)) > 1 and not source.args.only_tasks:
        problem = f"{source.name} has {len(set(tasks))} tasks, which a policy would mix up: {quoted(tasks)}"
        source.refuse("tasks", problem, "Choose with --only-tasks")

    if source.env and source.env.spec and recording.env_specs:
        found = [differences(spec, source.env) for spec in recording.env_specs]
        if all(found):
            problem = f"{source.name} was recorded {' and '.join(found[0])}, unlike this {source.env.spec.id}"
            source.refuse("env", problem, "Drop --env to take its own, match it with --env-kwargs and --wrappers")


# ---- Time ----


def is_step_log(recording: Recording) -> bool:
    """Written by a user's own loop. The other formats' libraries are handed whole episodes."""
    return recording.format.endswith(("flat arrays", "log"))


def first_states(recording: Recording) -> np.ndarray:
    """The first rows of the observation's numbers that vary, in units of their standard deviations. (rows, numbers)"""
    columns = [column for column in recording.obs.values() if not column.is_image]
    rows = min(len(recording.end), 4096, 1 + SAMPLE // (1 + sum(column.width for column in columns)))
    tables = [column.head(rows).reshaped((column.width,)).blocks() for column in columns]
    states = np.hstack([np.empty((rows, 0)), *(np.concatenate(list(table)) for table in tables)])
    states = states[:, np.isfinite(states).all(0)]  # an entry that is not wanted may have gaps
    states = states[:, np.ptp(states, axis=0) > 0][:, :32]
    return states / states.std(0)


def reset_rows(source: Source, recording: Recording) -> np.ndarray:
    """After each end, Gymnasium's vector environments return a reward of 0 for a step that only resets.

    That row holds the old episode's final observation. The rewards, the time limit or the observations may show it.
    Where several environments' episodes are in one file, each one's first has no such row.
    """
    after_end = np.append(False, recording.end[:-1])
    reward = recording.reward
    unpaid = after_end & (np.nan_to_num(reward) == 0)
    inside = ~recording.end  # a last step may earn 0 too, and may be an episode's only one
    inside[-1] = after_end[-1]  # the file may stop at a false row
    if unpaid[inside].sum() <= after_end.sum() / 2:
        return np.zeros_like(after_end)

    only_zeros = np.array_equal(reward[inside] == 0, unpaid[inside])
    first, *later = lengths(recording.end)
    one_too_long = bool(source.limit) and first <= source.limit == max(later) - 1
    return unpaid & (only_zeros or one_too_long or jumps_late(first_states(recording), recording.end))


def jumps_late(states: np.ndarray, end: np.ndarray) -> bool:
    """Whether the observation runs on smoothly past the episodes' ends, and jumps a row later."""
    moves = np.abs(np.diff(states, axis=0)).sum(1)
    ends = end[: len(moves)][:-1].nonzero()[0]
    if len(ends) < 2:
        return False
    across, after = moves[ends], moves[ends + 1]
    is_jump = np.median(after) > 3 * max(np.median(across), np.median(moves))
    return bool(is_jump and np.mean(after > across) >= 0.9)


def interleaved_envs(source: Source, recording: Recording) -> int:
    """How many environments' rows take turns, or 0."""
    # Environments that reach the time limit together seem to leave one long episode, and then several of one row.
    cut = lengths(recording.end)[:-1][~recording.terminal[recording.end][:-1]]
    if len(cut) and np.mean(cut == 1) >= 0.5 and cut.max() > (source.limit or 2):
        return round(len(cut) / np.sum(cut > 1))

    # Otherwise neighbouring rows differ much as any two do, and those that lie a fixed stride apart are alike.
    states = first_states(recording)
    if len(states) < 100 or not states.size:
        return 0
    episode = np.append(0, recording.end.cumsum())[: len(states)]
    neighbours = np.abs(np.diff(states, axis=0)).mean(0)
    if np.quantile(neighbours, 0.2, method="lower") < 0.4:
        return 0
    for stride in range(2, MOST_ENVS + 1):
        together = episode[stride:] == episode[:-stride]
        if together.sum() < 50:
            break
        apart = np.abs(states[stride:] - states[:-stride])[together].mean(0)
        if 0 < np.median(apart / neighbours) < 0.4:
            is_gait = unexplained(states, episode, 1) < 2 * unexplained(states, episode, stride)  # of that period
            return 0 if is_gait else stride
    return 0


def unexplained(states: np.ndarray, episode: np.ndarray, lag: int) -> float:
    """The mean error of a linear prediction of each row from the one so many before it."""
    together = episode[lag:] == episode[:-lag]
    before = np.column_stack([states[:-lag], np.ones(len(together))])[together]
    after = states[lag:][together]
    return float(np.abs(before @ np.linalg.lstsq(before, after)[0] - after).mean())


# ---- The environment that it names ----


def differences(recorded: dict[str, Any], env: gym.Env) -> list[str]:
    """`recorded` is an EnvSpec as JSON. Another version or time limit, and the user's own --env-kwargs, are none."""
    assert env.spec is not None
    maker = type(env.unwrapped)
    same_name = re.sub(r".*/|-v\d+$", "", recorded["id"]) == env.spec.name
    if not same_name and str(recorded.get("entry_point")).rpartition(":")[2] != maker.__name__:
        return [f"in {recorded['id']}"]

    defaults = {name: parameter.default for name, parameter in inspect.signature(maker).parameters.items()}
    chosen = json.loads(env.args.env_kwargs) if isinstance(env, common.Recorder) else {}
    settings = as_json(defaults | env.spec.kwargs)
    found = [
        f"with {name}={value!r:.40}"
        for name, value in recorded["kwargs"].items()
        if name not in (*chosen, "render_mode") and settings.get(name, value) != value
    ]

    theirs = wrappers_in(recorded)
    ours = {wrapper.name: as_json(wrapper.kwargs) for wrapper in env.spec.additional_wrappers}
    for wrapper in theirs:
        if wrapper["name"] not in ours or wrapper["kwargs"] not in (None, ours[wrapper["name"]]):
            found.append(f"through {wrapper['name']}({json.dumps(wrapper['kwargs'] or {})[1:-1]:.100})")
    added = ours.keys() - {wrapper["name"] for wrapper in theirs}
    return found + [f"without {name}" for name in sorted(added) if name.startswith("Rescale")]


def as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))


# ---- Units ----

# A number is in other units if such a share of its values lies over so many half-ranges from its range's middle.
# An expert's unclipped actions stray further than observations do.
FAR = {"observation": (0.1, 2), "action": (0.25, 5)}


def check_units(source: Source, name: str, array: np.ndarray, space: Box, kind: str) -> None:
    low, high = (bound.ravel().astype(float) for bound in (space.low, space.high))
    bounded = (np.abs([low, high]).max(0) < common.env.actions.UNBOUNDED) & (low < high)
    if not bounded.any() or array.dtype == np.uint8:
        return
    low, high = low[bounded], high[bounded]
    table = array.reshape(len(array), -1)[:: math.ceil(array.size / SAMPLE), bounded]
    scaled = 2 * (table - low) / (high - low) - 1
    outside = (np.abs(scaled) > 1).mean(0)

    share, distance = FAR[kind]
    is_far = (np.abs(scaled) > distance).mean(0) > share
    is_speck = 0 < np.ptp(scaled, axis=0).max() < 0.04 and outside.mean() > 0.25  # such as ±1 for 0 to 512
    if is_far.any() or is_speck:
        worst = (outside + is_far).argmax()
        values = f"from {table[:, worst].min():.3g} to {table[:, worst].max():.3g}"
        bounds = f"{outside[worst]:.0%} of it outside the environment's {low[worst]:.3g} to {high[worst]:.3g}"
        problem = f"{name} is in other units: number {bounded.nonzero()[0][worst]} goes {values}, with {bounds}"
        source.refuse("units", problem, "Convert the recording, mend the environment's bounds")
