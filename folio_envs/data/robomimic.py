"""robomimic's HDF5 file: a group data/demo_N for each episode."""

import re

import numpy as np

from .._common import require
from .ends import fell_short, from_lengths
from .episodes import Labels, at_some_step
from .source import Recording, Source, rows_of


def read_robomimic(source: Source) -> Recording:
    """`next_obs` and `states` are not needed."""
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
    dones = np.concatenate([demo.optional("dones", rows, np.nan) for demo, rows in episodes])

    source.notes += demos[0].notes
    end = from_lengths(sizes)
    done = np.where(np.isnan(dones), end, dones != 0)
    success = successes(reward, done, end)
    if not done[end].all():  # so `dones` does not merely mark each last row
        terminal = done & end
    elif success is not None:
        terminal = np.repeat(success, sizes) & end
    else:
        terminal = fell_short(source, end)

    labels = Labels(success, masks=masks(source, names))
    return Recording("robomimic", obs, source.gathered(actions, "actions"), reward, terminal, end, labels=labels)


def successes(reward: np.ndarray, done: np.ndarray, end: np.ndarray) -> np.ndarray | None:
    """A sparse reward is 1 while the task is solved. `dones` marks those rows, or every last row, or both."""
    is_sparse = np.isin(reward, (0, 1)).all() and reward.any() and not reward[np.roll(end, 1)].any()
    if is_sparse:
        return at_some_step(reward, end)
    early = done & ~end
    if early.any():
        return at_some_step(early if done[end].all() else done, end)
    return None


def masks(source: Source, names: list[str]) -> dict[str, np.ndarray]:
    """Each mask lists the names of its demonstrations."""
    listed = source.file.get("mask", {})
    return {mask: np.isin(names, np.asarray(listed[mask], bytes).astype(str)) for mask in listed}
