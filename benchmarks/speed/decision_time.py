"""Time each call of an exported Diffusion Policy, on one thread.

python diffusion_policy.py --evaluate runs/pusht/last.pt --export
python benchmarks/speed/decision_time.py runs/pusht/policy.pt2
"""

import statistics
import time
from pathlib import Path

import torch
import tyro


def main(path: Path, /, calls: int = 800) -> None:
    """Prints milliseconds: the median of the calls that sample a chunk, that of the others, and the mean of all.

    Args:
        path: a policy.pt2 of diffusion_policy.py
        calls: timed, after 100 that warm it up
    """
    torch.set_num_threads(1)
    program = torch.export.load(path)
    policy = program.module()
    obs, state = program.example_inputs[0]

    sampling = []
    waiting = []
    for call in range(-100, calls):
        began = time.perf_counter()
        _, state = policy(obs, state)
        milliseconds = 1e3 * (time.perf_counter() - began)
        if call < 0:
            continue
        if state[0] == 1:  # the state counts the actions used
            sampling.append(milliseconds)
        else:
            waiting.append(milliseconds)

    print(f"sampling: {statistics.median(sampling):.2f} ms")
    if waiting:
        print(f"within a chunk: {statistics.median(waiting):.2f} ms")
    print(f"mean: {statistics.mean(sampling + waiting):.2f} ms")


if __name__ == "__main__":
    tyro.cli(main)
