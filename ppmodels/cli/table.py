"""Read a clean CSV file, and refuse anything that could be misread."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

_EXPECTED = "Expected comma-separated values, with one line of column names first."
# "None" is left out: it is more often the name of a class than a gap.
_GAPS = {"", "?", "-", ".", "na", "n/a", "#n/a", "<na>", "nan", "null", "inf", "-inf"}
_TRUTHS = {"True": "1", "TRUE": "1", "true": "1", "False": "0", "FALSE": "0", "false": "0"}
_ROW_LABEL = re.compile(
    r"(?i:#|id|idx|index|no\.?|row([ _]?(names?|num|number))?|unnamed: \d+|.*[ _]id)|.*[a-z]I[dD]"
)

Rows = tuple[pd.DataFrame, pd.Series]


def read_tables(path: Path, test_path: Path | None, target: str | None) -> tuple[Rows, Rows | None]:
    """Return the features and targets of the table, and of the test table if there is one."""
    cells = _read_cells(path)
    target = cells.columns[-1] if target is None else target
    training = _split(path, cells, target)
    test = None if test_path is None else _split(test_path, _read_cells(test_path), target)

    # The training targets settle the type for both files, so that their labels match.
    if _to_numbers(training[1]).isna().any():
        return training, test
    training = training[0], _require_numbers(path, training[1])
    if test is not None and test_path is not None:
        test = test[0], _require_numbers(test_path, test[1])
    return training, test


def _read_cells(path: Path) -> pd.DataFrame:
    """Return the text of every cell, under checked column names and indexed by row from 1."""
    try:
        with path.open("rb") as file:
            # Given a header, pandas renames repeated names and makes an index of surplus cells.
            cells = pd.read_csv(
                file, header=None, dtype=str, keep_default_na=False, skipinitialspace=True
            )
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
    except pd.errors.EmptyDataError as error:
        raise ValueError(f"{path} is empty.") from error
    except pd.errors.ParserError as error:
        detail = str(error).rpartition("error: ")[2].strip()
        raise ValueError(f"{path} has uneven rows ({detail}). {_EXPECTED}") from error

    cells = cells.fillna("").apply(lambda column: column.str.strip())
    names, body = cells.iloc[0], cells.iloc[1:]
    body = body[(body != "").any(axis=1)]
    if len(names) == 1:
        raise ValueError(f"{path} has only one column, {names[0][:60]!r}. {_EXPECTED}")
    if body.empty:
        raise ValueError(f"{path} has no rows below its first line.")
    numeric = _to_numbers(names).notna()
    if numeric.any() and (numeric | (body == names).any() | names.str.lower().isin(_GAPS)).all():
        raise ValueError(f"The first line of {path} looks like data. Add a line of column names.")
    if (names == "").any():
        raise ValueError(
            f"Column {(names == '').argmax() + 1} of {path} has no name. The first line must name "
            "every column; remove a column that is empty or only numbers the rows."
        )
    if names.duplicated().any():
        raise ValueError(f"{path} has two columns named {names[names.duplicated()].iloc[0]!r}.")
    return body.set_axis(list(names), axis=1)


def _split(path: Path, cells: pd.DataFrame, target: str) -> Rows:
    if target not in cells:
        raise ValueError(f"{path} has no column {target!r}. It has: {', '.join(cells.columns)}.")
    for name, column in cells.items():
        gaps = column.str.lower().isin(_GAPS)
        _refuse_cells(path, column, gaps, "is missing or infinite. Fill it in or remove the row")
        if _ROW_LABEL.fullmatch(name) and len(column) > 2 and column.is_unique:
            raise ValueError(
                f"Column {name!r} of {path} looks like a row label, which can give the answer "
                "away. Remove it, or rename it if it is a measurement."
            )
    features = cells.drop(columns=target).replace(_TRUTHS)
    return features.apply(lambda column: _require_numbers(path, column)), cells[target]


def _to_numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells, errors="coerce")


def _require_numbers(path: Path, column: pd.Series) -> pd.Series:
    numbers = _to_numbers(column)
    problem = "is not a finite number. Only the target (see --target) may be text"
    _refuse_cells(path, column, ~np.isfinite(numbers), problem)
    return numbers


def _refuse_cells(path: Path, column: pd.Series, bad: pd.Series, problem: str) -> None:
    if bad.any():
        row = bad.idxmax()
        raise ValueError(
            f"{path}, data row {row}, column {column.name!r}: {column[row][:60]!r} {problem}."
        )
