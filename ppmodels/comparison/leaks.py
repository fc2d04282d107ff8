"""Find a column that gives the target away."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppmodels.tables.cells import is_real

_FEWEST_PAIRS = 15
_MOST_ROWS = 5000
# How much of the difference between two random rows' targets a leaking column leaves.
_MOST_LEFT = {"classify": 0.02, "regress": 0.001}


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
