"""The HDF5 file of d3rlpy 2: a numbered set of arrays for each episode. plain.py reads those of d3rlpy 1."""

from itertools import count, takewhile

import numpy as np

from .._common import require
from .column import Entries
from .ends import from_lengths
from .source import Recording, Source, require_shape, rows_of


def read_d3rlpy(source: Source) -> Recording:
    numbers = range(int(source.take("num_episodes", 1)[0]))
    require(numbers, f"{source.name} is empty.")
    actions = [source.entries(f"actions_{number}") for number in numbers]
    sizes = list(map(rows_of, actions))

    obs = source.gathered([observations(source, number, sizes[number]) for number in numbers], "observations")
    action = source.gathered(actions, "actions")
    reward = np.concatenate([source.take(f"rewards_{number}", sizes[number]) for number in numbers])
    terminated = np.concatenate([source.take(f"terminated_{number}", 1) for number in numbers]) != 0

    end = from_lengths(sizes)
    return Recording("d3rlpy 2", obs, action, reward, end & np.repeat(terminated, sizes), end)


def observations(source: Source, number: int, rows: int) -> Entries:
    """The parts of a Tuple are observations_N_0, observations_N_1 and so on."""
    key = f"observations_{number}"
    keys = takewhile(source.file.__contains__, (f"{key}_{part}" for part in count()))
    parts = {str(part): source.file[name] for part, name in enumerate(keys)}
    entries = source.entries_in(parts or source.stored(key), key)
    return {name: require_shape(column, (rows, *column.shape[1:])) for name, column in entries.items()}
