"""Check the user's inputs and targets before any time is spent on fitting."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types


def check_table(X: Any, X_test: Any) -> pd.DataFrame:
    """Return the training and then the test rows, as finite floats under the training columns."""
    inputs = _check_inputs(X, "training")
    if X_test is None:
        return inputs
    by_name = isinstance(X, pd.DataFrame) and isinstance(X_test, pd.DataFrame)
    return pd.concat(
        [inputs, _match_columns(_check_inputs(X_test, "test"), inputs, by_name=by_name)]
    )


def check_targets(y: Any, rows: int, part: str, *, vectors: bool = False) -> pd.DataFrame:
    """Return complete targets, indexed by position: one column, unless `vectors` allows more."""
    if np.ndim(y) not in (1, 2) or (np.shape(y)[1:] not in [(), (1,)] and not vectors):
        raise ValueError(f"The {part} targets must be one column, not of shape {np.shape(y)}.")
    targets = _as_frame(y)
    if len(targets) != rows:
        raise ValueError(f"The {part} data have {rows} rows but {len(targets)} targets.")
    if rows < 2 or targets.columns.empty:
        raise ValueError(f"The {part} data need at least two rows, and a target.")
    for _, column in targets.items():
        _check_complete(column, f"The {part} target")
    return targets


def join_targets(training: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """The training and then the test targets. Several named columns are matched by name."""
    if test.shape[1] != training.shape[1]:
        raise ValueError(
            f"The test data have {test.shape[1]} targets, but the training data have "
            f"{training.shape[1]}."
        )
    by_name = test.shape[1] > 1 and not any(
        isinstance(frame.columns, pd.RangeIndex) for frame in (training, test)
    )
    return pd.concat([training, _match_columns(test, training, by_name=by_name)])


def _check_inputs(X: Any, part: str) -> pd.DataFrame:
    if np.ndim(X) != 2:
        raise ValueError(f"The {part} inputs must be a dense table of shape (rows, features).")
    inputs = _as_frame(X).rename(columns=str)
    if len(inputs) < 2 or inputs.columns.empty:
        raise ValueError(f"The {part} data need at least two rows and one feature.")
    if inputs.columns.has_duplicates:
        name = inputs.columns[inputs.columns.duplicated()][0]
        raise ValueError(f"The {part} data have two columns named {name!r}.")
    for name, column in inputs.items():
        _check_complete(column, f"The {part} column {name!r}")
        if not is_real(column):
            raise ValueError(f"The {part} column {name!r} is not numeric. Encode it or drop it.")
    return inputs.astype(float)


def _match_columns(test: pd.DataFrame, training: pd.DataFrame, *, by_name: bool) -> pd.DataFrame:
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
