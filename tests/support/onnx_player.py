"""Plays policy.onnx in a process that cannot import torch, and prints each episode's actions and return.

python tests/onnx_player.py FOLDER EPISODES
"""

import json
import sys
from pathlib import Path

sys.modules["torch"] = None

import gymnasium as gym  # noqa: E402
import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

DTYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64}


def play(session, env, facts, seed):
    obs, _ = env.reset(seed=seed)
    state, actions, total, over = np.zeros(facts["state_size"], np.float32), [], 0.0, False
    while not over:
        parts = {f"obs.{key}": value for key, value in obs.items()} if isinstance(obs, dict) else {"obs": obs}
        given = parts | {"state": state}
        inputs = {entry.name: np.asarray(given[entry.name], DTYPES[entry.type]) for entry in session.get_inputs()}
        action, state = session.run(["action", "next_state"], inputs)
        obs, reward, terminated, truncated, _ = env.step(action[()])
        actions.append(action.tolist())
        total, over = total + reward, terminated or truncated
    return {"actions": actions, "return": total}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    args, facts = (json.loads((folder / name).read_text()) for name in ("args.json", "policy.json"))
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    env = gym.make(args["env"], **json.loads(args["env_kwargs"]))
    print(json.dumps([play(session, env, facts, 1000 + episode) for episode in range(int(sys.argv[2]))]))
