"""A run's score against its seconds of training, with no evaluation on the clock.

The script trains with --keep-every and no evaluations. Each checkpoint that it keeps has its step and its seconds,
and is scored afterwards with --evaluate.
"""

import importlib
import math
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch._dynamo  # noqa: F401  (the first optimiser would import it, which takes seconds, on the clock)

import common
from benchmarks.shared import fresh_run


def call(name: str, argv: list[str]) -> dict[str, float]:
    """`python NAME.py ARGV`, in this process. It takes no --preset."""
    script = importlib.import_module(name)
    return script.train(common.parse_args(script.Args, argv))


def kept_checkpoints(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.pt"), key=lambda path: int(path.stem.removeprefix("step-")))


def kept_seconds(folder: Path) -> float:
    """Those of the latest kept checkpoint."""
    kept = kept_checkpoints(folder)
    return common.read_checkpoint(kept[-1])["seconds"] if kept else 0


def train(name: str, flags: str, folder: Path, limit: float) -> None:
    """In a process of its own, to the end of its budget or the first kept checkpoint after `limit` seconds."""
    process = multiprocessing.get_context("spawn").Process(target=call, args=(name, fresh_run(flags, folder)))
    process.start()
    try:
        while process.is_alive():
            if kept_seconds(folder) > limit:
                return
            process.join(timeout=1)
    finally:
        process.terminate()
        process.join()
    if process.exitcode != 0:
        sys.exit(f"Failed: {name}.py {flags}")


def timed_scores(name: str, flags: str, every: int, limit: float = math.inf) -> Iterator[dict[str, float]]:
    """The result after each `every` steps of a new run, with its `steps` and `seconds`."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        train(name, f"{flags} --eval-every 0 --keep-every {every}", folder, limit)
        for path in kept_checkpoints(folder):
            yield call(name, ["--evaluate", str(path), "--device", "cpu"])
