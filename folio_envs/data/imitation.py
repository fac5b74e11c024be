"""The `imitation` library's .npz and its Hugging Face folder. Both keep each episode's final observation.

Their `infos` are pickles, and are never touched.
"""

import json
from pathlib import Path

import numpy as np

from .._common import require
from .arrow import as_column
from .column import end_to_end
from .ends import fell_short, from_lengths, without_finals
from .source import Recording, Source, rows_of


def read_imitation(source: Source) -> Recording:
    """`indices` are the rows at which to split the actions."""
    action = source.entries("acts")
    over = source.take("terminal") != 0
    rows = rows_of(action)
    sizes = np.diff(source.take("indices", len(over) - 1), prepend=0, append=rows).astype(int)
    require((sizes > 0).all(), f"{source.name}: indices must rise, and stay below {rows}.")

    end = from_lengths(sizes)
    obs = {name: column.select(without_finals(end)) for name, column in source.entries("obs", rows + len(over)).items()}
    terminal = fell_short(source, end) & np.repeat(over, sizes)  # `over` is true at a time limit too
    return Recording("imitation", obs, action, source.optional("rews", rows, np.nan), terminal, end)


def read_imitation_folder(source: Source, folder: Path) -> Recording:
    """Arrow streams with a row for each episode. They are mapped into memory, and laid out as the .npz is."""
    pa = source.library("pyarrow", "parquet")
    shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
    source.files = [folder / Path(shard["filename"]).name for shard in shards]
    streams = [source.closing.enter_context(pa.memory_map(str(path))) for path in source.files]
    table = pa.concat_tables(pa.ipc.open_stream(stream).read_all() for stream in streams)

    problem = f"{source.name} is a Hugging Face data set with the columns {', '.join(table.column_names)}"
    require({"obs", "acts", "terminal"} <= {*table.column_names}, f"{problem}, not imitation's obs, acts and terminal.")
    require(len(table), f"{source.name} is empty.")
    episodes = {
        key: [as_column(cell.values, f"{source.name}: {key}") for cell in table[key]]
        for key in ("obs", "acts", "rews")
        if key in table.column_names
    }

    arrays = {key: end_to_end(pieces, key) for key, pieces in episodes.items()}
    stops = np.cumsum([piece.rows for piece in episodes["acts"]])
    source.file = {**arrays, "indices": stops[:-1], "terminal": table["terminal"].to_numpy()}
    recording = read_imitation(source)
    recording.format = "imitation (Hugging Face)"
    return recording
