"""The .npz of Stable-Baselines 2, which marks each episode's first row."""

import numpy as np

from .ends import fell_short
from .source import Recording, Source, rows_of


def read_baselines(source: Source) -> Recording:
    obs = source.entries("obs")
    rows = rows_of(obs)
    action = source.entries("actions", rows)
    reward = source.optional("rewards", rows, np.nan)
    end = np.append(source.take("episode_starts", rows)[1:] != 0, True)
    return Recording("Stable-Baselines 2", obs, action, reward, fell_short(source, end), end)
