"""Check the user's X before any time is spent on fitting, and learn how to encode its columns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppmodels import limits
from ppmodels.frames import as_pandas
from ppmodels.tables.cells import is_real, match_categories
from ppmodels.tables.column_kinds import settle_columns
from ppmodels.tables.columns import MOST_CATEGORIES, Column, encode_columns
from ppmodels.tables.doubts import note_row_numbers, note_sentinels

_MOST_LISTED = 10
_MOST_LEVELS_KEPT = 4 * MOST_CATEGORIES


class LearntTable(NamedTuple):
    table: pd.DataFrame  # the columns that are kept: numbers, or the dtype "category"
    columns: tuple[Column, ...]  # the dropped ones too
    notes: list[str]


def as_table(X: Any) -> pd.DataFrame:
    """Any dense table as a data frame whose columns have distinct strings for names."""
    if not isinstance(X := as_pandas(X), pd.DataFrame):
        from sklearn.utils import check_array  # slow to import

        if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "SU":
            X = np.asarray(X, dtype=object)  # or one text cell would turn every number into text
        cells = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
        X = pd.DataFrame(cells, copy=False)
    if X.empty:
        raise ValueError(f"X needs a row and a column, but its shape is {X.shape}.")
    table = X.set_axis([str(name) for name in X.columns], axis=1)
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise ValueError(f"The data have two columns named {name!r}.")
    return table


def learn_table(
    table: pd.DataFrame,
    weights: NDArray[np.float64] | None = None,
    *,
    by_position: bool = False,
    keep_missing: bool = False,
) -> LearntTable:
    """Settle what each column of the training rows is, and say what was assumed.

    For a process that finds its inputs `by_position`, each column of numbers is exactly one input.
    With `keep_missing`, missing cells are neither imputed nor marked.
    """
    limits.check_table(*table.shape)
    settled, units, notes = settle_columns(table, keep_numbers=by_position)
    options = {"may_mark": not by_position, "keep_missing": keep_missing}
    columns = tuple(
        Column.of(settled[name], units.get(name, ""), weights, **options)
        if name in settled
        else Column(name, "dropped")
        for name in table
    )
    limits.check_table(len(table), sum(len(column.input_names) for column in columns))
    notes += _note_missing(settled, columns) + note_sentinels(settled)
    notes += [
        f"Column {column.name!r} has more than {MOST_CATEGORIES} categories: the rarer ones were "
        "taken as one. Drop it if it is an identifier."
        for column in columns
        if column.pools
    ]
    return LearntTable(settled, columns, notes)


def telling_rows(settled: pd.DataFrame) -> Iterator[int]:
    """The positions that a sample must not miss: of each column's extremes, levels and gaps."""
    for _, column in settled.items():
        yield int(column.isna().argmax())
        if not is_real(column):
            yield from np.flatnonzero(~column.duplicated())[:_MOST_LEVELS_KEPT]
        elif column.count():
            yield from (int(column.argmin()), int(column.argmax()))


def check_table(
    X: Any, X_test: Any, *, by_position: bool = False
) -> tuple[pd.DataFrame, list[str]]:
    """Return a comparison's training and then its test rows, and notes on their columns.

    The training rows settle which columns are kept, and which are numbers and which categories,
    so that every fold treats a column alike.
    """
    given = _compared(X, "training")
    limits.check_held(*given.shape)
    training, columns, notes = learn_table(given, by_position=by_position)
    limits.check_held(len(given), sum(len(column.input_names) for column in columns))
    constant = [name for name, column in training.items() if column.nunique(dropna=False) == 1]
    notes += [f"Column {name!r} is constant, so it tells nothing." for name in constant]
    notes += note_row_numbers(training)
    if X_test is None:
        return training.reset_index(drop=True), notes
    test = _compared(X_test, "test")
    if not (hasattr(X, "columns") and hasattr(X_test, "columns")):
        test = _match_columns(test, given, by_name=False)
    for name in training.columns.difference(test.columns):
        raise ValueError(f"Column {name!r} is only in the training data.")
    try:
        notes += [f"In the test data: {note}" for note in encode_columns(columns, test)[1]]
    except ValueError as error:
        raise ValueError(f"In the test data: {error}") from None
    read = {
        column.name: column.numbers(test[column.name])
        if column.kind == "number"
        else match_categories(test[column.name], training[column.name].cat.categories)
        for column in columns
        if column.kind != "dropped"
    }
    kinds = {name: float if is_real(column) else object for name, column in training.items()}
    joined = pd.concat([training.astype(kinds), pd.DataFrame(read)], ignore_index=True)
    return joined.astype({n: "category" for n, kind in kinds.items() if kind is object}), notes


def encode_fold(table: pd.DataFrame, training: NDArray[Any]) -> NDArray[np.float64]:
    """Every row of a checked table as finite numbers, by what the training rows show. Unscaled."""
    columns = tuple(Column.of(column) for _, column in table.iloc[training].items())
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


def _compared(X: Any, part: str) -> pd.DataFrame:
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


def _note_missing(settled: pd.DataFrame, columns: tuple[Column, ...]) -> list[str]:
    counts = settled.isna().sum()
    treated: dict[str, list[str]] = {}
    for column in columns:
        if counts.get(column.name) and not column.keeps_missing:
            imputed = "imputed by the median" + " and marked in a further input" * column.has_gaps
            how = imputed if column.kind == "number" else "taken as a category of their own"
            treated.setdefault(how, []).append(f"{column.name!r} ({counts[column.name]})")
    return [
        f"Missing values in {', '.join(names[:_MOST_LISTED])}"
        f"{' and more columns' * (len(names) > _MOST_LISTED)} were {how}."
        for how, names in treated.items()
    ]
