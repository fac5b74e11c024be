"""Record a dataset of mixed quality, in the manner of D4RL's medium-expert ones.

    python benchmarks/recordings/medium_expert.py Hopper-v5    # writes runs/data/Hopper-v5-medium-expert.npz

Half of it comes from the expert that export_expert.py wrote, and half from a policy that PPO trains briefly.
Two policies make the data's actions multimodal, which one policy with more or less noise would not.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tyro

ROOT = Path(__file__).resolve().parents[1]
PPO = "--algo rl --total-timesteps 100000 --gamma 0.99 --lam 0.95 --policy-lr 1e-3 --num-envs 8 --eval-every 0 --export"


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, check=True)


def main(env_id: str, /, steps: int = 50_000, noise: float = 0.1) -> None:
    """Record `steps` steps of each policy, with Gaussian action noise of this standard deviation."""
    runs, halves = ROOT / "runs", []
    python("gail.py", *PPO.split(), "--env", env_id, "--seed", 101, "--run-dir", runs / "medium" / env_id)
    (runs / "data").mkdir(exist_ok=True)

    for seed, quality in enumerate(["medium", "experts"]):
        policy, half = runs / quality / env_id / "policy.pt2", runs / "data" / f"{env_id}-{quality}.npz"
        flags = ["--env", env_id, "--expert", policy, "--steps", steps, "--noise", noise, "--seed", seed]
        python("-m", "tools", "record", *flags, "--out", half, "--overwrite")
        halves.append(np.load(half))

    columns = [name for name in halves[0] if halves[0][name].ndim]
    mixed: dict[str, Any] = {name: np.concatenate([half[name] for half in halves]) for name in columns}
    np.savez(runs / "data" / f"{env_id}-medium-expert.npz", **mixed)


if __name__ == "__main__":
    tyro.cli(main)
