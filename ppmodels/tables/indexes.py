"""Recognise the columns that only number a table's rows."""

import re

import numpy as np
import pandas as pd

from ppmodels.tables.cells import is_real, read_numbers

ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid|key))|.*[a-z]I[dD]")
SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|\.\.\.1")
_INDEX_LEVEL = re.compile(r"Unnamed: \d+|level_\d|index|rownames")
_INDEX_NAME = re.compile(r"#|idx|index|level_0|no\.?|row[ _.]?(names?|num|number)?|obs", re.I)
# These may also be measurements, so they must count the rows.
_COUNTER_NAME = re.compile(
    r"X|(?i:(sample|subject|case|record|patient|participant|observation|item|instance|entry)"
    r"([ _.]?(no|nr|num|number)\.?)?|nr\.?)"
)
_AXIS_NAME = re.compile(
    r"(.*[\W_])?([tx]|time\w*|date|age|ms|(sec|second|min|minute|hour|day|week|month|quarter|year"
    r"|step|epoch|period|cycle|frame|lag|iteration|generation)s?)([\W_].*)?",
    re.IGNORECASE,
)
_SURE_COUNT = 10  # rows from 0, whatever the column's name


def counts_rows(numbers: pd.Series) -> bool:
    """Whether each number is one more than the last."""
    return len(numbers) > 1 and bool((np.diff(numbers.to_numpy(float, na_value=np.nan)) == 1).all())


def resembles_index(numbers: pd.Series, *, dense: bool = True) -> bool:
    """Whether these could be row numbers, though shuffled, filtered, or starting again.

    If `dense`, they must be of the order of the number of rows.
    """
    values = numbers.to_numpy(float, na_value=np.nan)
    if len(values) < 3 or not np.isfinite(values).all() or (values % 1).any() or values.min() < 0:
        return False
    if dense and values.max() > 20 * len(values):
        return False
    return bool(numbers.is_unique or (np.diff(values) == 1).mean() >= 0.5)


def is_saved_index(column: pd.Series) -> bool:
    """Whether both the name and the values are those of an index that pandas or R wrote out."""
    name = str(column.name)
    if not is_real(column) or not (SAVED_INDEX.fullmatch(name) or _INDEX_LEVEL.fullmatch(name)):
        return False
    return resembles_index(column, dense=not SAVED_INDEX.fullmatch(name))


def may_be_identifier(numbers: pd.Series) -> bool:
    """By its name, or because it holds large whole numbers that hardly repeat."""
    if is_saved_index(numbers) or ID_NAME.fullmatch(str(numbers.name)):
        return numbers.nunique() > 2
    values = numbers.dropna().to_numpy(float)
    is_large = len(values) >= 20 and values.min() > 10**4 and np.median(values) > 10**6
    return bool(is_large and not (values % 1).any() and numbers.nunique() >= 0.9 * len(values))


def labels_rows(column: pd.Series, *, is_first: bool, is_named: bool) -> bool:
    """Whether a file's column is an index or identifier, by its name and its cells together."""
    name = str(column.name)
    if len(column) < 3 or not is_named:
        return is_first and len(column) > 2 and counts_from_start(column)
    if any(pattern.fullmatch(name) for pattern in (SAVED_INDEX, _INDEX_NAME, ID_NAME)):
        numbers, words = read_numbers(column)
        return bool(column.nunique() >= 0.9 * len(column) and (words | (numbers % 1 == 0)).all())
    as_in_pandas = is_first and len(column) >= _SURE_COUNT and column.iloc[0] in ("0", 0)
    may_count = _COUNTER_NAME.fullmatch(name) or (as_in_pandas and not _AXIS_NAME.fullmatch(name))
    return bool(may_count) and counts_from_start(column)


def counts_from_start(column: pd.Series) -> bool:
    numbers = read_numbers(column)[0]
    return numbers.iloc[0] in (0, 1) and counts_rows(numbers)
