"""What the two roads, Car and Stitch, share."""

from collections.abc import Iterable

import numpy as np

Row = tuple[np.ndarray, float, float, bool, bool]  # observation, action, reward, terminal, timeout


def as_dataset(parts: Iterable[list[Row]]) -> dict[str, np.ndarray]:
    """D4RL's keys. A part's last row ends an episode."""
    rows = [row for part in parts for row in [*part[:-1], (*part[-1][:4], True)]]
    obs, action, reward, terminal, timeout = map(np.array, zip(*rows, strict=True))
    flags = {"terminals": terminal, "timeouts": timeout & ~terminal}
    return {"observations": obs, "actions": action[:, None], "rewards": reward} | flags


def draw_road(position: float, prizes: tuple[float, float]) -> np.ndarray:
    """The ends lie at ±1, each as green as its prize."""
    x = np.linspace(-1.15, 1.15, 320)
    frame = np.full((64, 320, 3), 255, np.uint8)
    frame[40:44] = 150
    for side, prize in zip((-1, 1), prizes, strict=True):
        frame[:, side * x > 1] = 255 - prize * np.array([200, 90, 170])
    frame[26:40, abs(x - position) < 0.05] = (20, 40, 90)
    return frame
