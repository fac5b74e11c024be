"""Scripted controllers for Gymnasium's classic tasks. Use one as `--expert folio_envs.experts:pendulum`."""

import numpy as np


def pendulum(obs: np.ndarray) -> float:
    """Pump energy until the rod would just reach the top; near the top, balance it."""
    cos, sin, speed = obs
    energy = 0.5 * speed**2 + 15 * (cos - 1)  # 0 when at rest on top
    torque = -(10 * np.arctan2(sin, cos) + 2 * speed) if cos > 0.85 else -0.5 * energy * speed
    return float(np.clip(torque, -2, 2))


def cartpole(obs: np.ndarray) -> int:
    """Push the cart under the pole."""
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


def acrobot(obs: np.ndarray) -> int:
    """Push the elbow the way that it is already turning."""
    return 2 if obs[-1] > 0 else 0
