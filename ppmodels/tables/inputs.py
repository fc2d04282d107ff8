"""Check the user's inputs and targets before any time is spent on fitting."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppmodels import limits
from ppmodels.tables.cells import is_real, match_categories, require_numbers
from ppmodels.tables.column_kinds import note_gaps, settle_columns
from ppmodels.tables.columns import as_table, encode_columns, learn_columns, note_pooling
from ppmodels.tables.indexes import note_row_numbers


def check_table(X: Any, X_test: Any) -> tuple[pd.DataFrame, list[str]]:
    """Return the training and then the test rows, and notes on their columns.

    The training rows settle which columns are kept, and which are numbers and which categories,
    so that every fold treats a column alike.
    """
    given = _check_inputs(X, "training")
    limits.check_table(*given.shape)
    training, _, notes = settle_columns(given)
    columns = learn_columns(training, list(training.columns))
    limits.check_table(len(given), sum(len(column.input_names) for column in columns))
    notes += note_gaps(training) + note_pooling(columns) + _note_idle_columns(training)
    if X_test is None:
        return training.reset_index(drop=True), notes
    test = _check_inputs(X_test, "test")
    if not (hasattr(X, "columns") and hasattr(X_test, "columns")):
        test = _match_columns(test, given, by_name=False)
    try:
        test = read_like(test, training)
    except ValueError as error:
        raise ValueError(f"In the test data: {error}") from None
    notes += [f"In the test data: {note}" for note in encode_columns(columns, test)[1]]
    kinds = {name: float if is_real(column) else object for name, column in training.items()}
    joined = pd.concat([training.astype(kinds), test], ignore_index=True)
    return joined.astype({n: "category" for n, kind in kinds.items() if kind is object}), notes


def read_like(table: pd.DataFrame, settled: pd.DataFrame) -> pd.DataFrame:
    """The columns that the settled table has, as numbers or text just as they are there."""
    read = {}
    for name, column in settled.items():
        if name not in table:
            raise ValueError(f"Column {name!r} is only in the training data.")
        read[name] = (
            require_numbers(table[name], "is not a number, unlike the column in training")
            if is_real(column)
            else match_categories(table[name], column.cat.categories)
        )
    return pd.DataFrame(read)


def encode_fold(table: pd.DataFrame, training: NDArray[Any]) -> NDArray[np.float64]:
    """Every row of a checked table as finite numbers, by what the training rows show. Unscaled."""
    columns = learn_columns(table.iloc[training], list(table.columns))
    return np.asarray(encode_columns(columns, table)[0], dtype=float)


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
    if np.shape(X)[0] < 2 or np.shape(X)[1] < 1:
        raise ValueError(f"The {part} data need at least two rows and one feature.")
    return as_table(X)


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


def _note_idle_columns(table: pd.DataFrame) -> list[str]:
    constant = [name for name, column in table.items() if column.nunique(dropna=False) == 1]
    notes = [f"Column {name!r} is constant, so it tells nothing." for name in constant]
    return notes + note_row_numbers(table)
