"""Plain SAC: rlpd.py beside Stable-Baselines3, both on their defaults, with one environment and one thread.

    python -m venv /tmp/sb3
    /tmp/sb3/bin/pip install torch==2.13.0 stable-baselines3==2.9.2 mujoco imageio box2d pygame
    python benchmarks/speed/sac_beside_sb3.py /tmp/sb3/bin/python Hopper-v5 --steps 20000    # for the returns
    python benchmarks/speed/sac_beside_sb3.py /tmp/sb3/bin/python Hopper-v5 --steps 5000     # on an idle machine

Rows go to benchmarks/results/sac-beside-sb3.csv. Our seconds include the final evaluation, and theirs do not.
"""

import json
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro

from benchmarks.shared import RESULTS, ROOT, RUNS, commit_of, replace_rows, run_script

THEIRS = """
import json, sys, time
import gymnasium, torch, torch._dynamo
from stable_baselines3 import SAC
from benchmarks.speed.peers import evaluate

env, steps, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
began = time.perf_counter()
model = SAC("MlpPolicy", env, seed=seed, device="cpu").learn(steps)
seconds = time.perf_counter() - began
print(json.dumps({"seconds": seconds, "return_mean": evaluate(model, lambda: gymnasium.make(env))}))
"""


def main(python: Path, env: str, /, steps: int = 20_000, seed: int = 1) -> None:
    """Train each for so many steps, and score it on the same 20 episodes.

    Args:
        python: of the peer's virtual environment
        env: a Gymnasium id
        steps: of the environment
        seed: of both
    """
    flags = f"--env {env} --total-timesteps {steps} --eval-every 0 --seed {seed}"
    ours = run_script("rlpd", flags, RUNS / "rlpd" / f"{env}-{steps}" / f"seed-{seed}")
    output = subprocess.check_output([python, "-c", THEIRS, env, str(steps), str(seed)], text=True, cwd=ROOT)
    theirs = json.loads(output.splitlines()[-1])

    for entry, result in (("rlpd", ours), ("sb3", theirs)):
        row = {"env": env, "steps": steps, "entry": entry, "seed": seed, "commit": commit_of(ROOT)}
        row |= {name: round(result[name], 1) for name in ("return_mean", "seconds")}
        print(row)
        replace_rows([row], RESULTS / "sac-beside-sb3.csv", by=("env", "steps", "entry", "seed"))


if __name__ == "__main__":
    tyro.cli(main)
