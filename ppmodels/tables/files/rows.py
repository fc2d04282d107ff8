"""A table whose rows are the cases, as features and a target."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from ppmodels.tables.cells import is_real, listed, require_numbers
from ppmodels.tables.column_kinds import settle_columns
from ppmodels.tables.files.labels import drop_unlabelled, read_target
from ppmodels.tables.files.reading import Form, Reading
from ppmodels.tables.files.table import Table

_REMEDY = "add --categorical {name}"
_GAP_REMEDY = "name it with --missing"
_FAR = 20  # standard deviations
_DATE_NAME = re.compile(r"(.*[ _])?(date|timestamp)([ _].*)?", re.IGNORECASE)


class Data(NamedTuple):
    X: Any  # a settled table, or a list of one table for each sequence
    y: pd.Series
    form: Form
    numbers: list[str]  # the features that are numbers
    texts: list[str]  # and those that are categories or symbols
    dropped: list[str]
    notes: list[str]


def read_rows(table: Table, reading: Reading) -> Data:
    target = str(table.form.target)
    y, notes = read_target(table.cells[target], reading.task, target in table.categorical)
    y, lost = drop_unlabelled(y, "rows")
    X, dropped, remarks = read_features(table.cells.loc[y.index].drop(columns=target), table)
    numbers = [name for name, column in X.items() if is_real(column)]
    texts = [name for name in X if name not in numbers]
    notes = table.notes + notes + lost + remarks
    return Data(X, y, table.form, numbers, texts, table.dropped + dropped, notes)


def read_features(cells: pd.DataFrame, table: Table) -> tuple[pd.DataFrame, list[str], list[str]]:
    """The settled columns, the names of those that were dropped, and notes."""
    declared = [name for name in cells if name in table.categorical]
    given = cells.copy(deep=False)
    for name in declared:
        given[name] = cells[name].mask(cells[name] == "").astype("category")
    X, dropped, notes = settle_columns(given, _REMEDY, _GAP_REMEDY)
    constant = [name for name, column in X.items() if column.nunique(dropna=False) == 1]
    if len(constant) == X.shape[1]:
        raise ValueError("Every feature is constant, so there is nothing to learn from.")
    notes += [f"Dropped column {name!r}, which holds one value." for name in constant]
    X = X.drop(columns=constant)
    for name, column in X.items():
        if is_real(column) and (kind := _coded(cells[name], column, name == table.form.columns[0])):
            notes.append(f"Column {name!r} was taken as numbers. If it holds {kind} {name!r}.")
    return X, [*dropped, *constant], notes


def typed_rows(cells: pd.DataFrame, numbers: list[str]) -> pd.DataFrame:
    """The cells of a later file, as numbers where training had numbers, and else as they are."""
    problem = f"is not a number, unlike the column in training. If it is a gap, {_GAP_REMEDY}"
    return pd.DataFrame(
        {
            name: require_numbers(column, problem) if name in numbers else column
            for name, column in cells.items()
        }
    )


def note_far_numbers(X: pd.DataFrame, spreads: Mapping[str, tuple[float, float]]) -> list[str]:
    """Point out numbers so far from those of training that their units may differ."""
    notes = []
    for name, (mean, deviation) in spreads.items():
        far = X[name][(X[name] - mean).abs() > _FAR * deviation]
        if deviation > 0 and len(far):
            notes.append(
                f"Warning: column {name!r}, {X.index.name} {listed(far.index.tolist())}: "
                f"{far.iloc[0]:g} is over {_FAR} standard deviations from the training mean, "
                f"{mean:.4g}. Check its units and its decimal mark."
            )
    return notes


def _coded(cells: pd.Series, numbers: pd.Series, is_first: bool) -> str | None:
    """What else a column of whole numbers might be, and the flag for that."""
    if not (numbers.dropna() % 1 == 0).all():
        return None
    if _DATE_NAME.fullmatch(str(numbers.name)) and numbers.min() > 10**4:
        return "dates, add --drop"
    is_varied = numbers.nunique() >= max(20, 0.9 * len(numbers))
    if is_varied and numbers.min() >= 0 and numbers.median() >= (1000 if is_first else 10**7):
        return "identifiers, add --drop"
    return "codes, add --categorical" if cells.str.match(r"0\d").any() else None
