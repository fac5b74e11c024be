"""robomimic's HDF5 file: a group data/demo_N for each episode."""

import re

import numpy as np

from .._common import require
from .ends import fell_short, from_lengths
from .source import Recording, Source, rows_of


def read_robomimic(source: Source) -> Recording:
    """`next_obs`, `states` and `mask` are not needed."""
    group = source.file["data"]
    names = sorted((name for name in group if re.fullmatch(r"demo_\d+", name)), key=lambda name: int(name[5:]))
    require(names, f"{source.name} has a group data, but none of robomimic's data/demo_0, data/demo_1, ...")
    demos = [Source(f"{source.name}: data/{name}", group[name], None) for name in names]
    remedy = "Extract them with robomimic's dataset_states_to_obs.py."
    require(demos[0].has("obs") or not demos[0].has("states"), f"{source.name} has states but no obs. {remedy}")

    actions = [demo.entries("actions") for demo in demos]
    sizes = list(map(rows_of, actions))
    episodes = list(zip(demos, sizes, strict=True))
    obs = source.gathered([demo.entries("obs", rows) for demo, rows in episodes], "obs")
    reward = np.concatenate([demo.optional("rewards", rows, np.nan) for demo, rows in episodes])
    done = np.concatenate([demo.optional("dones", rows, 1) for demo, rows in episodes]) != 0

    source.notes += demos[0].notes
    if "mask" in source.file:
        source.note(f"All demonstrations are read, whichever subset ({', '.join(source.file['mask'])}) they are in.")
    end = from_lengths(sizes)
    terminal = fell_short(source, end) & done  # `dones` may mark success, or every last row, or both
    return Recording("robomimic", obs, source.gathered(actions, "actions"), reward, terminal, end)
