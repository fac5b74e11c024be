"""Time sac_rnn.py's replay as it fills, and write benchmarks/results/replay-time.csv. It wants 8 idle minutes."""

import sys
import timeit
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from run import RESULTS, write_rows

import sac_rnn


def main() -> None:
    torch.set_num_threads(1)
    args = sac_rnn.Args(buffer_size=1_000_000)
    env = sac_rnn.make_env(args)
    blank = sac_rnn.blank_row(sac_rnn.SAC(env, args))
    replay, episode = sac_rnn.Replay(blank, args), [blank | {"step": torch.tensor(step)} for step in range(200)]

    def sample_and_prioritise() -> None:
        _, slots = replay.sample(args.batch_size)
        replay.prioritise(slots, torch.rand(args.batch_size) + 0.1)

    rows = []
    for size in (1000, 10_000, 100_000, 1_000_000):
        while replay.count < size:
            replay.add(episode[replay.count % 200], ended=replay.count % 200 == 199)
        seconds = min(timeit.repeat(sample_and_prioritise, number=200, repeat=5)) / 200
        rows.append({"rows": size, "ms_per_batch": round(1e3 * seconds, 2)})
    write_rows(rows, RESULTS / "replay-time.csv")


if __name__ == "__main__":
    main()
