"""Find what makes scores too good: a column that gives the target away, or copied rows."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppmodels.comparison.splits import Split
from ppmodels.tables.cells import is_real

_FEWEST_PAIRS = 15
_MOST_ROWS = 5000
_FEWEST_COPIES = 0.05  # as a share of the test rows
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


def note_copies(X: Any, y: NDArray[Any], splits: list[Split]) -> list[str]:
    """Count the test rows that their fit has seen, inputs and target alike."""
    if not isinstance(X, pd.DataFrame):
        X = pd.Series([str(np.asarray(sequence).tolist()) for sequence in X])
    inputs = pd.util.hash_pandas_object(X, index=False).to_numpy()
    rows = pd.util.hash_pandas_object(pd.DataFrame(y).assign(inputs=inputs), index=False).to_numpy()
    seen = np.concatenate([np.isin(rows[test], rows[training]) for training, test in splits])
    if seen.mean() < _FEWEST_COPIES:
        return []
    return [
        f"{seen.sum():,} of the {len(seen):,} test rows also occur among their training rows. If "
        "they are copies, and not separate cases that happen to agree, drop them: they flatter "
        "whichever method memorises most."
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
