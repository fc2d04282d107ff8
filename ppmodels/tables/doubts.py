"""Notes on what is doubtful in a table of training rows, though a model can be fitted to it."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppmodels.tables.cells import is_real, listed
from ppmodels.tables.indexes import counts_rows, may_be_identifier

_DATE_NAME = re.compile(r"(.*[ _])?(date|timestamp)([ _].*)?", re.IGNORECASE)
_FEWEST_ROWS = 5  # in fewer, a real feature may count up by chance
_FEWEST_PAIRS = 15
_MOST_ROWS = 5000
# How much of the difference between two random rows' targets a leaking column leaves.
_MOST_LEFT = {"classify": 0.02, "regress": 0.001}


def note_row_numbers(table: pd.DataFrame) -> list[str]:
    """In a table sorted by its target, a row number or an identifier gives the answer away."""
    notes = []
    for name, column in table.items():
        if not is_real(column) or len(column) < _FEWEST_ROWS:
            continue
        if counts_rows(column.iloc[:_FEWEST_ROWS]) and counts_rows(column):
            notes.append(f"Column {name!r} counts the rows. Drop it unless it is a real feature.")
        elif _DATE_NAME.fullmatch(str(name)) and column.min() > 10**4:
            notes.append(f"Column {name!r} was taken as numbers. Drop it if it holds dates.")
        elif may_be_identifier(column):
            notes.append(f"Column {name!r} was taken as numbers. Drop it if it is an identifier.")
    return notes


def note_sentinels(table: pd.DataFrame) -> list[str]:
    """Name a repeated number, such as -200 or 999, that stands far from the rest of its column."""
    columns: dict[float, list[Any]] = {}
    for name, column in table.items():
        if is_real(column):
            for sentinel in _sentinels(column.dropna().to_numpy(dtype=float)):
                columns.setdefault(sentinel, []).append(name)
    return [
        f"{sentinel:.15g} recurs far from the other numbers of {listed(names)}, and was taken as a "
        f"number. If it stands for a missing value, make it NaN or add --missing={sentinel:.15g}."
        for sentinel, names in list(columns.items())[:3]
    ]


def _sentinels(values: NDArray[np.float64]) -> list[float]:
    found = []
    for end in (values.min(initial=0), values.max(initial=0)):
        has_nines = re.fullmatch(r"-?99[9.]*(\.0)?", f"{end:.7g}")
        if end == 0 or not (end % 1 == 0 or has_nines) or (values == end).sum() < 2:
            continue
        rest = np.unique(values[values != end])
        if len(rest) < (2 if has_nines else 4):
            continue
        gap, span = np.abs(rest - end).min(), np.ptp(rest)
        is_only_negative = end < 0 <= rest[0] and (len(rest) > 10 or gap > 1)
        if is_only_negative or gap > span * (0.25 if has_nines else 2):
            found.append(float(end))
    return found


def note_leaks(table: pd.DataFrame, target: Any, task: str) -> list[str]:
    """Sort the rows by each column in turn, and see whether neighbours share their target."""
    rows = np.random.default_rng(0).permutation(len(table))[:_MOST_ROWS]
    targets = pd.DataFrame(target).iloc[rows]
    left = _classes_left if task == "classify" else _variance_left
    return [
        f"Column {name!r} gives the target away: by itself it predicts almost every row. Drop it "
        "unless it will be known when you predict."
        for name, column in table.iloc[rows].items()
        if any(left(*_neighbours(column), y) <= _MOST_LEFT[task] for _, y in targets.items())
    ]


def _neighbours(column: pd.Series) -> tuple[NDArray[Any], NDArray[Any], bool]:
    """The rows in order, which successive ones count as neighbours, and if order means anything."""
    codes = pd.factorize(column, sort=True, use_na_sentinel=False)[0]
    order = np.argsort(codes, kind="stable")
    tied = np.diff(codes[order]) == 0
    ordered = is_real(column) and tied.mean() < 0.9
    return order, tied | ordered, ordered


def _classes_left(order: NDArray[Any], pairs: NDArray[Any], ordered: bool, y: pd.Series) -> float:
    classes = pd.factorize(y)[0][order]
    by_chance = pairs.sum() * (1 - np.square(np.bincount(classes) / len(y)).sum())
    boundaries = classes.max() if ordered else 0
    if by_chance - boundaries < _FEWEST_PAIRS:
        return 1.0
    return float(((np.diff(classes) != 0)[pairs].sum() - boundaries) / by_chance)


def _variance_left(order: NDArray[Any], pairs: NDArray[Any], ordered: bool, y: pd.Series) -> float:
    ranks = y.rank().to_numpy()[order]
    if pairs.sum() < _FEWEST_PAIRS or ranks.var() == 0:
        return 1.0
    # Successive ranks differ by one, even if the column is the target itself.
    return float((np.square(np.diff(ranks))[pairs].mean() - ordered) / (2 * ranks.var()))
