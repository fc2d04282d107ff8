"""Recognise the columns that only number a table's rows."""

import re

import numpy as np
import pandas as pd

from ppmodels.tables.cells import is_real

ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid|key))|.*[a-z]I[dD]")
SAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|\.\.\.1")
_INDEX_LEVEL = re.compile(r"Unnamed: \d+|level_\d|index|rownames")
_FEWEST_ROWS = 5  # in fewer, a real feature may count up by chance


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


def note_row_numbers(settled: pd.DataFrame) -> list[str]:
    """In a table sorted by its target, a row number or an identifier gives the answer away."""
    notes = []
    for name, column in settled.items():
        if not is_real(column) or len(column) < _FEWEST_ROWS:
            continue
        if counts_rows(column[:_FEWEST_ROWS]) and counts_rows(column):
            notes.append(f"Column {name!r} counts the rows. Drop it unless it is a real feature.")
        elif ID_NAME.fullmatch(str(name)) and column.nunique() > 2:
            notes.append(f"Column {name!r} was taken as numbers. Drop it if it is an identifier.")
    return notes
