"""Time sac_rnn.py's replay buffer as it fills, and write benchmarks/results/replay-time.csv.

python benchmarks/speed/replay_time.py    # about 8 minutes of an idle machine
"""

import sys
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch

import common
import sac_rnn
from benchmarks.shared import RESULTS, Row, write_table

SIZES = (1000, 10_000, 100_000, 1_000_000)
LENGTH = 200  # of an episode
BATCHES = 200  # in one timing


def measure(sizes: Sequence[int]) -> Iterator[Row]:
    args = sac_rnn.Args(buffer_size=max(sizes))
    with common.make_env(args) as env:
        agent = sac_rnn.SAC(env.observation_space, env.action_space, args)
    blank = sac_rnn.blank_row(agent)
    replay = sac_rnn.Replay(blank, args)
    episode = [blank | {"step": torch.tensor(step)} for step in range(LENGTH)]

    def sample_and_prioritise() -> None:
        _, slots = replay.sample(args.batch_size)
        replay.prioritise(slots, torch.rand(args.batch_size) + 0.1)

    for size in sizes:
        while replay.count < size:
            step = replay.count % LENGTH
            replay.add(episode[step], ended=step == LENGTH - 1)
        seconds = min(timeit.repeat(sample_and_prioritise, number=BATCHES, repeat=5)) / BATCHES
        yield {"rows": size, "ms_per_batch": round(1e3 * seconds, 2)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_table(list(measure(SIZES)), RESULTS / "replay-time.csv")
