"""Check the user's inputs and targets before any time is spent on fitting."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types


def check_rows(X: Any, y: Any, part: str) -> tuple[pd.DataFrame, pd.Series]:
    """Return finite float inputs and complete targets, both indexed by position."""
    if np.ndim(X) != 2:
        raise ValueError(f"The {part} inputs must be a dense table of shape (rows, features).")
    if np.ndim(y) == 0 or np.shape(y)[1:] not in [(), (1,)]:
        raise ValueError(f"The {part} targets must be one column, not of shape {np.shape(y)}.")
    inputs = _as_frame(X).rename(columns=str)
    targets = _as_frame(y).iloc[:, 0]
    if len(inputs) != len(targets):
        raise ValueError(f"The {part} data have {len(inputs)} rows but {len(targets)} targets.")
    if len(inputs) < 2 or inputs.columns.empty:
        raise ValueError(f"The {part} data need at least two rows and one feature.")
    if inputs.columns.has_duplicates:
        name = inputs.columns[inputs.columns.duplicated()][0]
        raise ValueError(f"The {part} data have two columns named {name!r}.")
    for name, column in inputs.items():
        _check_complete(column, f"The {part} column {name!r}")
        if not is_real(column):
            raise ValueError(f"The {part} column {name!r} is not numeric. Encode it or drop it.")
    _check_complete(targets, f"The {part} target")
    return inputs.astype(float), targets


def match_columns(test: pd.DataFrame, training: pd.DataFrame, *, by_name: bool) -> pd.DataFrame:
    """Put the test columns in the order of the training columns."""
    if not by_name:
        if test.shape[1] != training.shape[1]:
            raise ValueError(
                f"The test data have {test.shape[1]} features, "
                f"but the training data have {training.shape[1]}."
            )
        return test.set_axis(training.columns, axis=1)
    for name in training.columns.symmetric_difference(test.columns):
        part = "training" if name in training else "test"
        raise ValueError(f"Column {name!r} is only in the {part} data.")
    return test[training.columns]


def note_row_counters(inputs: pd.DataFrame) -> list[str]:
    """In a table sorted by its target, a row number gives the answer away."""
    return [
        f"Column {name!r} counts the rows. Drop it unless it is a real feature."
        for name, column in inputs.items()
        if (column.diff().iloc[1:] == 1).all()
    ]


def is_real(column: pd.Series) -> bool:
    return bool(types.is_numeric_dtype(column) and not types.is_complex_dtype(column))


def _as_frame(values: Any) -> pd.DataFrame:
    if not isinstance(values, pd.DataFrame | pd.Series):
        # As objects, so that one text cell does not turn every number into text.
        values = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
    return pd.DataFrame(values).reset_index(drop=True).infer_objects()


def _check_complete(column: pd.Series, subject: str) -> None:
    bad = np.flatnonzero(column.isna() | column.isin([np.inf, -np.inf]))
    if len(bad):
        raise ValueError(f"{subject} is missing (NaN) or infinite at position {bad[0]}.")
