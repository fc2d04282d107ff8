"""The user's X as an array of any shape, for a process that takes its values as they are."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import sparse

from ppmodels.frames import as_pandas
from ppmodels.inference.model.chunks import at_once
from ppmodels.tables.cells import is_real, refuse_cells

_AS_IT_IS = "This process takes X as it is, so"


def as_array(X: Any) -> NDArray[Any]:
    """(rows, ...) of finite numbers, in their own type. It is a view of X wherever it can be."""
    if sparse.issparse(X) or (isinstance(X, torch.Tensor) and X.layout != torch.strided):
        raise ValueError("X is sparse. Make it dense first, with toarray() or to_dense().")
    X = as_pandas(X)
    array = _numbers(_of_frame(X) if isinstance(X, pd.DataFrame) else _stacked(X))
    if array.ndim < 2:
        raise ValueError(
            f"X must have the shape (rows, ...), not {array.shape}. Reshape your data: "
            "X.reshape(-1, 1) is one number in each row, and X[None] is a single row."
        )
    if not array.size:
        raise ValueError(f"X needs a row with a value in it, but its shape is {array.shape}.")
    _refuse_missing(array, getattr(X, "columns", None))
    return array


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A view, even of a read-only array or memory map. Nothing may write to it."""
    if array.dtype.kind == "u" and array.itemsize > 1:  # torch has few operations for these
        array = array.astype(np.int64)
    if not (array.dtype.isnative and array.flags.aligned) or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    # torch has no read-only tensors, and warns of an array that says that it is one.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, of=array)))


def _of_frame(table: pd.DataFrame) -> NDArray[Any]:
    for name, column in table.items():
        if not is_real(column.infer_objects()):
            raise ValueError(
                f"Column {name!r} holds {column.dtype}, not numbers. {_AS_IT_IS} encode the column "
                "first, as with pandas' get_dummies or scikit-learn's ColumnTransformer."
            )
    if all(isinstance(dtype, np.dtype) for dtype in table.dtypes) and table.dtypes.nunique() == 1:
        return table.to_numpy()
    for _, column in table.items():
        refuse_cells(column, column.isna(), f"is missing. {_AS_IT_IS} impute it or drop the row")
    kinds = [column.infer_objects().iloc[:1].to_numpy().dtype for _, column in table.items()]
    return table.to_numpy(np.result_type(*kinds) if kinds else float)


def _stacked(X: Any) -> NDArray[Any]:
    if isinstance(X, torch.Tensor):
        return (X.float() if X.dtype == torch.bfloat16 else X).numpy(force=True)
    if isinstance(X, pd.Series):
        X = X.to_numpy()
    if isinstance(X, np.ndarray) and X.dtype == object and X.ndim == 1:
        X = list(X)
    if not isinstance(X, list | tuple) or not len(X):
        return np.asarray(X)
    rows = [_stacked(row) if isinstance(row, torch.Tensor) else np.asarray(row) for row in X]
    for place, row in enumerate(rows):
        if row.shape != rows[0].shape:
            raise ValueError(
                f"The rows of X must have one shape, but row 0 has {rows[0].shape} and row {place} "
                f"has {row.shape}. Pad or crop them."
            )
    return np.stack(rows)


def _numbers(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == object:
        cells = [math.nan if cell is None or cell is pd.NA else cell for cell in array.flat]
        array = np.array(cells).reshape(array.shape)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"X must hold real numbers, not {array.dtype}. {_AS_IT_IS} turn any text into token "
            "numbers first."
        )
    return array.astype(float) if array.itemsize > 8 else array


def _refuse_missing(array: NDArray[Any], names: Any) -> None:
    step = at_once(array[0].size)
    for start in range(0, len(array), step) if array.dtype.kind == "f" else ():
        if not (is_finite := np.isfinite(array[start : start + step])).all():
            row, *place = map(int, np.unravel_index(is_finite.argmin(), is_finite.shape))
            value = array[start + row, *place]
            where = f"position {tuple(place)}" if names is None else f"column {names[place[0]]!r}"
            raise ValueError(
                f"X contains {'NaN' if np.isnan(value) else 'infinity'} in row {start + row}, at "
                f"{where}. {_AS_IT_IS} impute the value or drop the row."
            )
