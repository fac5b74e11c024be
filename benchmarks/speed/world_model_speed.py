"""Time DreamerV3 beside sheeprl's, on one thread of an idle machine, and write benchmarks/results/sheeprl-PART.csv.

python -m venv /tmp/sheeprl && /tmp/sheeprl/bin/pip install torch==2.13.0 sheeprl==0.8.4
python benchmarks/speed/world_model_speed.py update /tmp/sheeprl/bin/python    # milliseconds per update
python benchmarks/speed/world_model_speed.py race /tmp/sheeprl/bin/python      # seconds to -250 on Pendulum
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import dreamer_v3
from benchmarks.shared import RESULTS, Row, write_table
from benchmarks.speed import peer_sheeprl
from benchmarks.speed.race import Entry, ours
from benchmarks.speed.update_time import seconds, world_model_work

REPEATS = {"default": 50, "1M": 5, "paper": 3}  # updates that are timed at each size


def peer(python: Path, work: str, args: dreamer_v3.Args, limit: float, reinforce: bool = False) -> Any:
    settings = json.dumps(vars(args) | {"reinforce": reinforce})
    output = subprocess.check_output([python, peer_sheeprl.__file__, work, settings, str(limit)], text=True)
    return json.loads(output.splitlines()[-1])


def peak_rate() -> float:
    """Floating-point operations a second, in one large matrix product."""
    matrix = torch.randn(1024, 1024)
    return 2 * 1024**3 / seconds(lambda: (matrix @ matrix)[0, 0], 20)


def our_update(args: dreamer_v3.Args, repeats: int, best_rate: float) -> Row:
    """`matmul_share` is the update's rate of matrix arithmetic over `best_rate`."""
    work = world_model_work("dreamer_v3", args, "cpu").update
    with FlopCounterMode(display=False) as counter:
        work()
    taken = seconds(work, repeats)
    rate = counter.get_total_flops() / taken
    return {
        "entry": f"dreamer_v3 --dream-every {args.dream_every}",
        "update_ms": round(1e3 * taken),
        "matmul_share": round(rate / best_rate, 2),
    }


def update(python: Path) -> Iterator[Row]:
    best_rate = peak_rate()
    for size, repeats in REPEATS.items():
        args = dreamer_v3.Args(**dreamer_v3.PRESETS.get(size, {}))
        for every in sorted({args.dream_every, 1}):  # sheeprl imagines from every state
            yield {"size": size} | our_update(replace(args, dream_every=every), repeats, best_rate)
        for entry, reinforce in [("sheeprl", False), ("sheeprl-reinforce", True)]:
            milliseconds = peer(python, "time", args, repeats, reinforce)
            yield {"size": size, "entry": entry, "update_ms": round(milliseconds)}


def race(python: Path, limit: float = 300) -> Iterator[Row]:
    for seed in (1, 2, 3):
        for script in ("dreamer", "dreamer_v3"):
            yield ours(Entry(script, "", peer_sheeprl.EVAL_EVERY), seed, limit)
        yield {"entry": "sheeprl", "seed": seed} | peer(python, "race", dreamer_v3.Args(seed=seed), limit)


def main(part: Literal["update", "race"], python: Path, /) -> None:
    torch.set_num_threads(1)
    rows = update(python) if part == "update" else race(python)
    write_table(list(rows), RESULTS / f"sheeprl-{part}.csv")


if __name__ == "__main__":
    tyro.cli(main)
