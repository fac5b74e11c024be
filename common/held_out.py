"""Judging predicted chunks of actions against recorded episodes, where there is no environment to play in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from . import run_dir
from .errors import say
from .files import write_atomically
from .run import Run

CHUNKS_PICTURE = "chunks.png"
MOST_PANELS = 32


@dataclass
class Forecast:
    """N chunks of L actions, each predicted at one step of a recording."""

    chunks: Tensor  # (N, L, A)
    rows: Tensor  # (N, L), those of the recording that they stand for. Past an episode's end, its last row repeats
    actions: Tensor  # (T, A), all that were recorded
    executed: int  # how many of a chunk's actions would be executed

    def recorded(self) -> Tensor:
        """False past an episode's end. (N, L)"""
        return self.rows.diff(prepend=self.rows[:, :1] - 1) > 0

    def errors(self, guesses: Tensor) -> Tensor:
        """Each dimension's root mean square error over the executed steps, for guesses that broadcast to the chunks."""
        errors = (guesses - self.actions[self.rows])[:, : self.executed]
        return errors[self.recorded()[:, : self.executed]].double().square().mean(0).sqrt()

    def error(self) -> float:
        return overall(self.errors(self.chunks))


def overall(errors: Tensor) -> float:
    return errors.square().mean().sqrt().item()


def action_names(recording: dict[str, Any], size: int) -> list[str]:
    names = recording["names"].get("action", [])
    return names if len(set(names)) == size else [f"action_{index}" for index in range(size)]


def error_scores(forecast: Forecast, first_rows: Sequence[int], recording: dict[str, Any]) -> dict[str, float]:
    """The error beside those of two trivial policies, which are also printed for each dimension.

    One holds the action recorded just before the chunk, or at one of the episodes' `first_rows`, the action there.
    """
    now = forecast.rows[:, :1]
    before = torch.where(torch.isin(now, torch.tensor(first_rows)), now, now - 1)
    policy = forecast.errors(forecast.chunks)
    repeat = forecast.errors(forecast.actions[before])
    mean = forecast.errors(torch.tensor(recording["mean_action"]))

    names = action_names(recording, len(policy))
    table = list(zip(names, policy.tolist(), repeat.tolist(), mean.tolist(), strict=True))
    table.append(("all", overall(policy), overall(repeat), overall(mean)))
    width = max(len(row[0]) for row in table)
    say(f"Root mean square error on {len(first_rows):,} held-out episode(s):")
    say(f"{'':{width}}  {'policy':>12}  {'repeat last':>12}  {'mean action':>12}")
    for name, *errors in table:
        say(f"{name:{width}}" + "".join(f"  {error:12.4g}" for error in errors))

    scores = {
        "held_out_error": overall(policy),
        "repeat_last_error": overall(repeat),
        "mean_action_error": overall(mean),
    }
    return scores | {f"held_out_error/{name}": error for name, error in zip(names, policy.tolist(), strict=True)}


def join_scores(replayed: Forecast, delay: int) -> dict[str, float]:
    """The mean step of the dimension that moves most: where one chunk meets the next, within chunks, and as recorded.

    `replayed` holds each episode's actions from its start. A new chunk takes over `delay` steps after it is due.
    """
    sent, recorded = (x.diff(dim=1).abs().amax(-1) for x in (replayed.chunks, replayed.actions[replayed.rows]))
    taken = replayed.recorded()[:, 1:]
    since_due = torch.arange(1, replayed.rows.shape[1]) - delay
    is_join = (since_due > 0) & (since_due % replayed.executed == 0)
    joins = sent[taken & is_join]
    within = sent[taken & ~is_join]
    if replayed.executed == 1 or not (len(joins) and within.any()):
        return {}

    at_joins, in_chunks, as_recorded = (steps.mean().item() for steps in (joins, within, recorded[taken]))
    steps = f"{at_joins:.3g} at the joins (at most {joins.max():.3g}), {in_chunks:.3g} within chunks"
    say(f"The largest step among the action's dimensions averages {steps}, and {as_recorded:.3g} as recorded.")
    return {"join_ratio": at_joins / in_chunks}


def draw_chunks(forecast: Forecast, run: Run) -> None:
    """Those of one episode over its recorded actions, a panel for each dimension. --evaluate needs a --run-dir."""
    if run.args.evaluate:
        if not run.args.run_dir:
            return
        run_dir.check_outputs(run.dir, [CHUNKS_PICTURE])
    names = action_names(run.recording, forecast.actions.shape[1])[:MOST_PANELS]
    columns = math.ceil(len(names) / 8)
    lines = math.ceil(len(names) / columns)
    figure = Figure(figsize=(3 + 6 * columns, 1 + 1.5 * lines), layout="constrained")

    fps = run.recording["fps"]
    episode = torch.arange(int(forecast.rows.min()), int(forecast.rows.max()) + 1)
    times = (forecast.rows - episode[0]) / (fps or 1)
    for index, name in enumerate(names):
        axes = figure.add_subplot(lines, columns, index + 1)
        (recorded,) = axes.plot((episode - episode[0]) / (fps or 1), forecast.actions[episode, index], color="black")
        for time, chunk, kept in zip(times, forecast.chunks[..., index], forecast.recorded(), strict=True):
            points = time[kept], chunk[kept]
            (rest,) = axes.plot(*points, color="tab:orange", alpha=0.35, linewidth=1)
            (executed,) = axes.plot(*(x[: forecast.executed] for x in points), ".-", color="tab:blue", markersize=3)
        axes.set_ylabel(name, parse_math=False)
    figure.supxlabel("seconds" if fps else "steps", fontsize="medium")
    labels = ["recorded", "predicted, to be executed", "the rest of that chunk"]
    figure.legend([recorded, executed, rest], labels, loc="outside upper center", ncols=3, frameon=False)

    with write_atomically(run.file(CHUNKS_PICTURE)) as partial:
        figure.savefig(partial, dpi=100)
    say(f"Chunks: {run.dir / CHUNKS_PICTURE}")
