"""Time one decision of each script's exported policy, and write benchmarks/results/export-time.csv.

    python benchmarks/speed/export_time.py    # on an idle machine; needs the onnx extra

The networks have their default sizes, and are barely trained.
"""

import importlib
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import onnxruntime
import torch

import common
from benchmarks.shared import RESULTS, Row, fresh_run, write_table

BARELY = "--total-timesteps 2 --eval-episodes 1 --eval-max-steps 2 --onnx"
SCRIPTS = {
    "dreamer": "",
    "dreamer_v3": "",
    "dreamer_v3_nature": "",
    "planet": "",
    "tdmpc2": "",
    "dagger": "",
    "ctdagger": "--no-online",
    "gail": "--num-demos 1",
    "diffusion_policy": "",
    "sac_rnn": "",
    "diayn": "",
    "diffusion_critic": "--behavior-updates 1 --critic-updates 1",
}


def milliseconds(work: Callable[[], object]) -> float:
    return round(1e3 * statistics.median(timeit.repeat(work, number=1, repeat=50)), 3)


def measure(name: str, flags: str) -> Row:
    script = importlib.import_module(name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        script.train(common.parse_args(script.Args, fresh_run(f"{BARELY} {flags}", folder)))
        program = torch.export.load(folder / "policy.pt2")
        session = onnxruntime.InferenceSession(folder / "policy.onnx", options)

    policy = program.module()
    obs, state = program.example_inputs[0]
    inputs = {"obs": obs.numpy(), "state": state.numpy()}
    return {
        "script": name,
        "torch_ms": milliseconds(lambda: policy(obs, state)),
        "onnx_ms": milliseconds(lambda: session.run(None, inputs)),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_table([measure(name, flags) for name, flags in SCRIPTS.items()], RESULTS / "export-time.csv")
