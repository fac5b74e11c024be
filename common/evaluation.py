"""Playing a policy's evaluation episodes, for their scores or for a video."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .outputs import write_video
from .recorder import Recorder
from .run import own_random_state

FIRST_SEED = 1000  # episode i resets with this + i
Play = Callable[[int], Iterable[Any]]  # resets the environment with a seed and plays an episode, pausing at each state


def evaluate(env: Recorder, play: Play, episodes: int) -> dict[str, float]:
    """The returns' mean and deviation, and the mean of each entry of `env.scores` over the episodes that have it."""
    returns, cut, columns = [], 0, dict[str, list[float]]()
    with own_random_state(0), env.seeding_globals():
        for episode in range(episodes):
            for _ in play(FIRST_SEED + episode):
                pass
            returns.append(env.episode_return)
            cut += not env.ended
            for name, value in env.scores.items():
                columns.setdefault(name, []).append(value)

    means = {name: float(np.mean(values)) for name, values in columns.items()}
    if env.reports_success:  # an episode that never mentions success has failed
        means["success_rate"] = sum(columns["success_rate"]) / episodes
    if env.has_wrapper_attr("summarise_scores"):  # for a score that is no mean over episodes
        means |= env.get_wrapper_attr("summarise_scores")(means)
    return (
        {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns))} | means | {"episodes_cut": cut}
    )


def record_video(env: Recorder, play: Play, episodes: int, folder: Path) -> None:
    """Of the last evaluation episode."""
    with own_random_state(0), env.seeding_globals():
        frames = (env.render() for _ in play(FIRST_SEED + episodes - 1))
        write_video(frames, env.metadata.get("render_fps") or 30, folder)
