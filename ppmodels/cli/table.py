"""Read a clean CSV file, and refuse anything that could be misread."""

import re
from pathlib import Path
from typing import NamedTuple, TypeVar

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
Inputs = TypeVar("Inputs")


class Table(NamedTuple):
    path: Path
    cells: pd.DataFrame  # of text, under checked column names and indexed by row from 1


def read_rows(table: Table, test_path: Path | None, target: str | None) -> tuple[Rows, Rows | None]:
    """Return the features and targets of the table, and of the test table if there is one."""
    target = table.cells.columns[-1] if target is None else target
    training = _split(table, target)
    test = None if test_path is None else _split(read_cells(test_path), target)
    return with_typed_targets(table.path, training, test_path, test)


def with_typed_targets(
    path: Path,
    training: tuple[Inputs, pd.Series],
    test_path: Path | None,
    test: tuple[Inputs, pd.Series] | None,
) -> tuple[tuple[Inputs, pd.Series], tuple[Inputs, pd.Series] | None]:
    """The training targets settle the type for both files, so that their labels match."""
    if to_numbers(training[1]).isna().any():
        return training, test
    problem = "is not a finite number, unlike the targets in training"
    training = training[0], require_numbers(path, training[1], "is not a finite number")
    if test is not None and test_path is not None:
        test = test[0], require_numbers(test_path, test[1], problem)
    return training, test


def read_cells(path: Path) -> Table:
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

    cells = cells.fillna("").apply(lambda column: column.str.strip().str.normalize("NFC"))
    names, body = cells.iloc[0], cells.iloc[1:]
    body = body[(body != "").any(axis=1)]
    if len(names) == 1:
        raise ValueError(f"{path} has only one column, {names[0][:60]!r}. {_EXPECTED}")
    if body.empty:
        raise ValueError(f"{path} has no rows below its first line.")
    numeric = to_numbers(names).notna()
    if numeric.any() and (numeric | (body == names).any() | names.str.lower().isin(_GAPS)).all():
        raise ValueError(f"The first line of {path} looks like data. Add a line of column names.")
    if (names == "").any():
        raise ValueError(
            f"Column {(names == '').argmax() + 1} of {path} has no name. The first line must name "
            "every column; remove a column that is empty or only numbers the rows."
        )
    if names.duplicated().any():
        raise ValueError(f"{path} has two columns named {names[names.duplicated()].iloc[0]!r}.")
    return Table(path, body.set_axis(list(names), axis=1))


def _split(table: Table, target: str) -> Rows:
    path, cells = table
    require_column(table, target)
    for name, column in cells.items():
        refuse_gaps(path, column)
        if _ROW_LABEL.fullmatch(name) and len(column) > 2 and column.is_unique:
            raise ValueError(
                f"Column {name!r} of {path} looks like a row label, which can give the answer "
                "away. Remove it, or rename it if it is a measurement."
            )
    features = cells.drop(columns=target).replace(_TRUTHS)
    problem = "is not a finite number. Only the target (see --target) may be text"
    return features.apply(lambda column: require_numbers(path, column, problem)), cells[target]


def require_column(table: Table, name: str) -> None:
    if name not in table.cells:
        raise ValueError(f"{table.path} has no column {name!r}. It has: {', '.join(table.cells)}.")


def refuse_gaps(path: Path, column: pd.Series) -> None:
    gaps = column.str.lower().isin(_GAPS)
    refuse_cells(path, column, gaps, "is missing or infinite. Fill it in or remove the row")


def to_numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells, errors="coerce")


def require_numbers(path: Path, column: pd.Series, problem: str) -> pd.Series:
    numbers = to_numbers(column)
    refuse_cells(path, column, ~np.isfinite(numbers), problem)
    return numbers


def refuse_cells(path: Path, column: pd.Series, bad: pd.Series, problem: str) -> None:
    if bad.any():
        row = bad.idxmax()
        raise ValueError(
            f"{path}, data row {row}, column {column.name!r}: {column[row][:60]!r} {problem}."
        )
