"""Time updates on a GPU, plain and as a CUDA graph, and compare their losses.

python benchmarks/speed/cuda_time.py > benchmarks/results/update-time-cuda.csv
"""

import importlib
import shlex
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import torch
import tyro
from torch.utils._pytree import tree_leaves

import common
from benchmarks.speed.update_time import seconds

PIXELS = "--preset paper --pixels --prefill 200 --buffer-size 1000"
NATURE = "--preset paper --pixels --start-windows 40 --buffer-size 1000"
WALKER = "--preset dmc_proprio --start-windows 40 --buffer-size 2000 --num-envs 1"
CASES = {
    "nature-walker-12m": ("dreamer_v3_nature", f"{WALKER} --size 12m"),
    "nature-walker-1m": ("dreamer_v3_nature", WALKER),
    "dreamer": ("dreamer", PIXELS),
    "dreamer_v3": ("dreamer_v3", PIXELS),
    "planet": ("planet", PIXELS),
    "tdmpc2": ("tdmpc2", "--preset paper --prefill 200"),
    "sac_rnn": ("sac_rnn", "--prefill 200"),
    "diayn": ("diayn", "--prefill 200"),
    "rlpd": ("rlpd", "--preset paper --prefill 200"),
    "fql": ("fql", "--preset paper"),
    "diffusion_policy": ("diffusion_policy", ""),
    "nature-pixels-200m": ("dreamer_v3_nature", NATURE),
}


class FirstUpdate(Exception):
    """Carries an agent's `update` out of its loop, with the inputs of the first call."""


def first_update(name: str, flags: str) -> tuple[Any, Any]:
    build = common.Run.build

    def intercepted(run: common.Run, *inputs: Any) -> Any:
        agent: Any = build(run, *inputs)
        update = agent.update

        def stop(*batch: Any) -> None:
            raise FirstUpdate(update, batch)

        agent.update = stop
        return agent

    script = importlib.import_module(name)
    presets = getattr(script, "PRESETS", {"paper": getattr(script, "PAPER", {})})
    with TemporaryDirectory() as folder, mock.patch.object(common.Run, "build", intercepted):
        argv = [*shlex.split(flags), "--device", "cuda", "--run-dir", folder]
        try:
            script.train(common.parse_args(script.Args, argv, **presets))
        except FirstUpdate as first:
            return first.args[0], first.args[1]
    raise SystemExit(f"{name}.py {flags} made no update.")


def measure(name: str, flags: str) -> tuple[float, float, torch.Tensor]:
    """The seconds of the first five updates, the median ms of later ones, and the metrics of the fifth."""
    torch.backends.cuda.matmul.allow_tf32 = False  # torch's defaults, which an earlier script may have changed
    torch.backends.cudnn.benchmark = False
    update, batch = first_update(name, flags)
    history = []

    def work() -> torch.Tensor:
        history.append(torch.stack([x.float() for x in tree_leaves(update(*batch)) if x.ndim == 0]))
        return history[-1]

    start = sum(seconds(work, 1) for _ in range(5))
    return start, 1e3 * seconds(work, 15), history[4]


def main(cases: tuple[str, ...] = tuple(CASES), /) -> None:
    print("case,gpu,plain_ms,graph_ms,plain_start_seconds,graph_start_seconds,largest_difference", flush=True)
    for case in cases:
        name, flags = CASES[case]
        plain_start, plain_ms, plain = measure(name, f"{flags} --no-cuda-graph")
        graph_start, graph_ms, graphed = measure(name, flags)
        difference = ((graphed - plain).abs() / plain.abs().clamp(min=1)).max()
        times = f"{plain_ms:.1f},{graph_ms:.1f},{plain_start:.1f},{graph_start:.1f}"
        print(f"{case},{torch.cuda.get_device_name()},{times},{difference:.1e}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
