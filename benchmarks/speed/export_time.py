"""Time one decision of each script's exported policy, and write benchmarks/results/export-time.csv.

python benchmarks/speed/export_time.py    # on an idle machine; the networks have their default sizes, and are barely trained
"""

import importlib
import statistics
import timeit
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from run import RESULTS, write_rows

import common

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


def milliseconds(work: Any) -> float:
    return round(1e3 * statistics.median(timeit.repeat(work, number=1, repeat=50)), 3)


def measure(name: str, flags: str) -> dict[str, Any]:
    script, folder = importlib.import_module(name), Path("runs/benchmarks/export", name)
    if not (folder / "policy.onnx").exists():
        shared = f"--total-timesteps 2 --eval-episodes 1 --eval-max-steps 2 --onnx --device cpu --run-dir {folder}"
        script.train(common.parse_args(script.Args, f"{shared} {flags}".split()))

    program, options = torch.export.load(folder / "policy.pt2"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    policy, session = program.module(), onnxruntime.InferenceSession(folder / "policy.onnx", options)
    obs, state = program.example_inputs[0]
    inputs = {"obs": obs.numpy(), "state": state.numpy()}
    return {
        "script": name,
        "torch_ms": milliseconds(lambda: policy(obs, state)),
        "onnx_ms": milliseconds(lambda: session.run(None, inputs)),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    write_rows([measure(name, flags) for name, flags in SCRIPTS.items()], RESULTS / "export-time.csv")
