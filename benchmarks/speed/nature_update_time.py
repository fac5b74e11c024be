"""Time an update of dreamer_v3_nature.py on one thread of an idle machine, and write results/nature-update-time.csv.

python benchmarks/speed/nature_update_time.py                       # size 1m beside dreamer_v3.py --preset 1M, on Pendulum
python benchmarks/speed/nature_update_time.py walker-walk boxing    # tasks of dreamer_v3_nature.toml; only printed
"""

import shlex
import statistics
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import tyro
from run import RESULTS, ROOT, write_rows
from update_time import ready_to_update, seconds

import common
import dreamer_v3
import dreamer_v3_nature as nature


def nature_update(flags: str) -> Callable[[], torch.Tensor]:
    """A function that samples, updates and stores the new states, on a replay buffer of random numbers."""
    args = common.parse_args(nature.Args, [*shlex.split(flags), "--buffer-size", "2000"], **nature.PRESETS)
    with nature.make_env(args) as env:
        agent = nature.Dreamer(env, args)
        replay = nature.Replay(agent, env.observation_space)
    replay.count = replay.capacity
    for column in replay.columns.values():
        column.normal_() if column.is_floating_point() else column.random_(2)

    def update() -> torch.Tensor:
        context, batch, index = replay.sample()
        states, metrics = agent.update(context, batch)
        replay.refresh(index, states)
        return metrics["losses/total"]

    return update


def main(tasks: tuple[str, ...] = (), /, repeats: int = 9) -> None:
    """The median of `repeats` updates after the first. The entries take turns, so a drift in speed meets them all."""
    torch.set_num_threads(1)
    table = tomllib.loads((ROOT / "benchmarks" / "dreamer_v3_nature.toml").read_text())
    common.require(set(tasks) <= table.keys(), f"Choose tasks from: {' '.join(table)}")
    entries = {task: nature_update(table[task]["flags"]) for task in tasks}
    if not tasks:
        simplified = dreamer_v3.Args(**dreamer_v3.PRESETS["1M"])
        entries["dreamer_v3 --preset 1M"] = ready_to_update("dreamer_v3", simplified, "cpu")[0]
        entries["dreamer_v3_nature --preset paper --size 1m"] = nature_update("--preset paper --size 1m")

    rounds = [{name: seconds(update, 1) for name, update in entries.items()} for _ in range(1 + repeats)][1:]
    medians = {name: statistics.median(times[name] for times in rounds) for name in entries}
    rows = [{"entry": name, "update_ms": round(1e3 * taken)} for name, taken in medians.items()]
    print(*rows, sep="\n")
    if not tasks:
        write_rows(rows, RESULTS / "nature-update-time.csv")


if __name__ == "__main__":
    tyro.cli(main)
