"""Arrow's arrays, which Parquet files are read into, as NumPy's."""

from typing import Any

import numpy as np

from .._common import require
from .column import Column


def as_array(values: Any, name: str) -> np.ndarray:
    """Nested lists of equal lengths become axes. A missing number becomes NaN."""
    values = values.combine_chunks() if hasattr(values, "combine_chunks") else values
    shape = [len(values)]
    values = getattr(values, "storage", values)  # an extension type is never asked to convert
    while hasattr(values, "value_lengths"):
        sizes = np.unique(values.value_lengths().to_numpy(zero_copy_only=False))
        require(len(sizes) == 1 and not values.null_count, f"{name} has rows that are missing or differ in length.")
        shape.append(int(sizes[0]))
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def with_gaps(values: Any, name: str) -> np.ndarray:
    """As `as_array`, but a row of numbers may be missing or an empty list, and is then NaN."""
    values = values.combine_chunks()
    values = getattr(values, "storage", values)
    present = values.is_valid().to_numpy(zero_copy_only=False)
    if hasattr(values, "value_lengths"):
        present = present & (values.value_lengths().fill_null(0).to_numpy() > 0)
    if present.all():
        return as_array(values, name)
    if not present.any():
        return np.full(len(values), np.nan)

    rows = as_array(values.filter(present), name)
    dtype = np.result_type(rows, np.float32) if rows.dtype.kind in "biuf" else object
    array = np.full((len(values), *rows.shape[1:]), np.nan, dtype)
    array[present] = rows
    return array


def as_column(values: Any, name: str) -> Column:
    """Its shape is that of the first row, so the others are not read yet."""
    first = as_array(values[:1], name)
    return Column(name, (len(values), *first.shape[1:]), first.dtype, lambda: [as_array(values, name)])
