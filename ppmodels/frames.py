"""The tables and columns of other libraries, as pandas and NumPy hold them."""

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa


def as_pandas(data: Any) -> Any:
    """A polars or Arrow table or column as pandas has it, and masked cells as NaN.

    The items of a list, such as rows or sequences, are converted too. A tensor comes to the CPU.
    Anything else is unchanged.
    """
    if isinstance(data, np.ndarray | pd.DataFrame | pd.Series):
        return unmasked(data)
    if isinstance(data, list | tuple):
        plain = (list, tuple, str, int, float, np.generic)
        is_plain = all(issubclass(kind, plain) for kind in set(map(type, data)))
        return data if is_plain else [as_pandas(item) for item in data]
    if hasattr(data, "requires_grad"):  # a tensor, which NumPy can read only like this
        return data.detach().cpu()
    if isinstance(data, pa.Array | pa.RecordBatch):
        data = pa.chunked_array([data]) if isinstance(data, pa.Array) else pa.table(data)
    wrapped = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        wrapped = wrapped.collect()
    if isinstance(wrapped, nw.Series):
        return wrapped.to_pandas().rename(wrapped.name or None)
    return wrapped.to_pandas() if isinstance(wrapped, nw.DataFrame) else data


def unmasked(data: Any) -> Any:
    """A masked array with NaN in its masked cells, where NumPy would show the hidden values."""
    if not isinstance(data, np.ma.MaskedArray):
        return data
    if not np.ma.is_masked(data):
        return np.ma.getdata(data)
    kind = data.dtype if data.dtype.kind == "f" else float if data.dtype.kind in "biu" else object
    return np.where(data.mask, np.nan, np.ma.getdata(data).astype(kind))
