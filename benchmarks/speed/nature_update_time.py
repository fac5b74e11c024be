"""Time an update of dreamer_v3_nature.py on one idle thread, and write benchmarks/results/nature-update-time.csv.

python benchmarks/speed/nature_update_time.py                       # size 1m beside dreamer_v3.py --preset 1M
python benchmarks/speed/nature_update_time.py walker-walk boxing    # its tasks in benchmarks/tasks/; only printed
"""

import shlex
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
import tyro

import common
import dreamer_v3
import dreamer_v3_nature as nature
from benchmarks.shared import RESULTS, Row, tasks_of, write_table
from benchmarks.speed.update_time import Work, seconds, world_model_work


def nature_update(flags: str) -> Work:
    """A function that samples, updates and stores the new states, on a replay buffer of random numbers."""
    args = common.parse_args(nature.Args, [*shlex.split(flags), "--buffer-size", "2000"], **nature.PRESETS)
    with common.make_env(args) as env:
        agent = nature.Dreamer(env.observation_space, env.action_space, args)
        replay = nature.Replay(agent, env.observation_space)

    replay.count = replay.capacity
    for column in replay.columns.values():
        if column.is_floating_point():
            column.normal_()
        else:
            column.random_(2)

    def update() -> torch.Tensor:
        context, batch, index = replay.sample()
        states, metrics = agent.update(context, batch)
        replay.refresh(index, states)
        return metrics["losses/total"]

    return update


def both_on_pendulum() -> dict[str, Work]:
    simplified = dreamer_v3.Args(**dreamer_v3.PRESETS["1M"])
    return {
        "dreamer_v3 --preset 1M": world_model_work("dreamer_v3", simplified, "cpu").update,
        "dreamer_v3_nature --preset paper --size 1m": nature_update("--preset paper --size 1m"),
    }


def time_in_turns(entries: dict[str, Work], repeats: int) -> list[Row]:
    """The entries take turns, so that a drift in speed meets them all."""
    times: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(1 + repeats):
        for name, update in entries.items():
            times[name].append(seconds(update, 1))
    return [{"entry": name, "update_ms": round(1e3 * statistics.median(times[name][1:]))} for name in entries]


def main(tasks: tuple[str, ...] = (), /, repeats: int = 9) -> None:
    """The median of `repeats` updates after the first."""
    torch.set_num_threads(1)
    if tasks:
        entries = {name: nature_update(task["flags"]) for name, task in tasks_of("dreamer_v3_nature", tasks).items()}
    else:
        entries = both_on_pendulum()

    rows = time_in_turns(entries, repeats)
    print(*rows, sep="\n")
    if not tasks:
        write_table(rows, RESULTS / "nature-update-time.csv")


if __name__ == "__main__":
    tyro.cli(main)
