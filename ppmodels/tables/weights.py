"""Check the user's `sample_weight`. A weight of 3 is the row three times, and 0 is no row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppmodels.frames import as_pandas
from ppmodels.inference.errors import warn

_REPEATED_ROWS = 2000  # or twice the table; beyond that, copies would only slow a fit down
_MOST_REPEATED_ROWS = 2**16  # a long table is never copied
_LEAST_MEAN = 0.05


def checked_weights(sample_weight: Any, rows: int) -> NDArray[np.float64]:
    """(rows,) finite numbers, none negative and not all zero. A single number is every row's."""
    try:
        weights = np.array(np.asarray(as_pandas(sample_weight)), dtype=float)
    except (TypeError, ValueError):
        raise ValueError("sample_weight must hold numbers, with none missing.") from None
    if weights.ndim == 0:
        weights = np.full(rows, weights)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {rows} rows.")
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"sample_weight must be finite and not negative, but at row {bad[0]} it is "
            f"{weights[bad[0]]}."
        )
    if not weights.any():
        raise ValueError("Every sample_weight is zero, so there is no row to fit.")
    return weights


def weighted_rows(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, NDArray[Any] | None]:
    """The rows that count, and their weights. Small whole weights become copies, and leave None."""
    if sample_weight is None or y is None:
        return X, y, None
    X, y = indexable(X), indexable(y)
    rows, targets = (data.shape[0] if hasattr(data, "shape") else len(data) for data in (X, y))
    if rows != targets:
        raise ValueError(f"X has {rows} rows, but y has {targets}.")
    weights = checked_weights(sample_weight, rows)
    kept, total = np.flatnonzero(weights), weights.sum()
    most = min(max(2 * len(kept), _REPEATED_ROWS), _MOST_REPEATED_ROWS)
    if not (weights % 1).any() and total <= most:
        copies = np.repeat(np.arange(rows), weights.astype(int))
        return take_rows(X, copies), take_rows(y, copies), None
    if total < _LEAST_MEAN * len(kept):
        warn(
            f"sample_weight adds up to {total:.3g}, so these {len(kept)} rows count as only that "
            "many against the prior. If the weights are relative, divide them by their mean."
        )
    if len(kept) == rows:
        return X, y, None if (weights == 1).all() else weights
    return take_rows(X, kept), take_rows(y, kept), weights[kept]


def indexable(data: Any) -> Any:
    data = as_pandas(data)
    return data if hasattr(data, "__getitem__") else np.atleast_1d(np.asarray(data))


def take_rows(data: Any, rows: NDArray[np.intp]) -> Any:
    if hasattr(data, "iloc"):
        return data.iloc[rows]
    if hasattr(data, "tocsr"):  # whether it may be sparse is for the process to say
        return data.tocsr()[rows]
    return data[rows] if hasattr(data, "shape") else [data[row] for row in rows]
