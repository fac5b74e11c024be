"""Record a dataset of mixed quality, in the manner of D4RL's medium-expert ones.

    python benchmarks/recordings/medium_expert.py Hopper-v5    # writes runs/data/Hopper-v5-medium-expert.npz

Half of it comes from the expert that export_expert.py wrote, and half from a policy that PPO trains briefly.
Two policies make the data's actions multimodal, which one policy with more or less noise would not.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import numpy as np
import tyro

from benchmarks.shared import ROOT, with_project

DATA = Path("runs", "data")
PPO = """--algo rl --total-timesteps 100000 --gamma 0.99 --lam 0.95 --actor-lr 1e-3 --num-envs 8 --eval-every 0
    --rollout-steps 1024 --entropy-bonus 0.01 --first-log-std 0 --seed 101 --export"""


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], env=with_project(), check=True)


def main(env_id: str, /, steps: int = 50_000, noise: float = 0.1) -> None:
    """Record `steps` steps of each policy, with Gaussian action noise of this standard deviation."""
    python(ROOT / "gail.py", *PPO.split(), "--env", env_id, "--run-dir", Path("runs", "medium", env_id))
    DATA.mkdir(exist_ok=True)

    halves = []
    for seed, quality in enumerate(["medium", "experts"]):
        policy = Path("runs", quality, env_id, "policy.pt2")
        path = DATA / f"{env_id}-{quality}.npz"
        flags = ["--env", env_id, "--expert", policy, "--steps", steps, "--noise", noise, "--seed", seed]
        python("-m", "tools", "record", *flags, "--out", path, "--overwrite")
        halves.append(np.load(path))

    columns = [name for name, array in halves[0].items() if array.ndim > 0]
    mixed: dict[str, Any] = {name: np.concatenate([half[name] for half in halves]) for name in columns}
    np.savez(DATA / f"{env_id}-medium-expert.npz", **mixed)


if __name__ == "__main__":
    tyro.cli(main)
