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

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import peer_sheeprl
import torch
import tyro
from race import ours
from run import RESULTS, write_rows
from torch.utils.flop_counter import FlopCounterMode
from update_time import ready_to_update, seconds

import dreamer_v3

Rows = Iterator[dict[str, Any]]


def peer(python: Path, work: str, args: dreamer_v3.Args, limit: float, reinforce: bool = False) -> Any:
    settings = json.dumps(vars(args) | {"reinforce": reinforce})
    output = subprocess.check_output([python, peer_sheeprl.__file__, work, settings, str(limit)], text=True)
    return json.loads(output.splitlines()[-1])


def update(python: Path) -> Rows:
    """`matmul_share` is the update's rate of matrix arithmetic over that of one large matrix product."""
    matrix = torch.randn(1024, 1024)
    best_rate = 2 * 1024**3 / seconds(lambda: (matrix @ matrix)[0, 0], 20)

    for size, preset, repeats in [
        ("default", {}, 50),
        ("1M", dreamer_v3.PRESETS["1M"], 5),
        ("paper", dreamer_v3.PAPER, 3),
    ]:
        args = dreamer_v3.Args(**preset)
        for every in sorted({args.dream_every, 1}):  # sheeprl dreams from every state
            work, _ = ready_to_update("dreamer_v3", replace(args, dream_every=every), "cpu")
            with FlopCounterMode(display=False) as counter:
                work()
            taken = seconds(work, repeats)
            share = round(counter.get_total_flops() / taken / best_rate, 2)
            entry = f"dreamer_v3 --dream-every {every}"
            yield {"size": size, "entry": entry, "update_ms": round(1e3 * taken), "matmul_share": share}
        for entry, reinforce in [("sheeprl", False), ("sheeprl-reinforce", True)]:
            yield {"size": size, "entry": entry, "update_ms": round(peer(python, "time", args, repeats, reinforce))}


def race(python: Path, limit: float = 300) -> Rows:
    for seed in (1, 2, 3):
        for name in ("dreamer", "dreamer_v3"):
            row = ours(name, seed, limit, num_envs=4, eval_every=peer_sheeprl.EVAL_EVERY)
            yield {"entry": name, "seed": seed} | row
        yield {"entry": "sheeprl", "seed": seed} | peer(python, "race", dreamer_v3.Args(seed=seed), limit)


def main(part: Literal["update", "race"], python: Path, /) -> None:
    torch.set_num_threads(1)
    write_rows(list(update(python) if part == "update" else race(python)), RESULTS / f"sheeprl-{part}.csv")


if __name__ == "__main__":
    tyro.cli(main)
