"""Which rows each fit learns from, and which it is scored on."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_FEWEST_COPIES = 0.05  # as a share of the test rows


class Split(NamedTuple):
    training: np.ndarray
    test: np.ndarray


def stratified_folds(strata: np.ndarray, folds: int, seed: int) -> list[Split]:
    """Shuffle each stratum and deal its rows to the folds in turn.

    Unlike scikit-learn's splitter, this leaves every stratum in every training set, however
    small it is: a row that is alone in its stratum is never tested.
    """
    rows = np.arange(len(strata))
    testable = rows[np.bincount(strata)[strata] > 1]
    if not isinstance(folds, Integral) or not 2 <= folds <= len(testable):
        raise ValueError(
            f"The number of folds must be a whole number from 2 to {len(testable)} "
            f"(the rows that can be tested), not {folds!r}."
        )
    shuffled = np.random.default_rng(seed).permutation(testable)
    deck = shuffled[np.argsort(strata[shuffled], kind="stable")]
    tests = [np.sort(deck[fold::folds]) for fold in range(folds)]
    return [Split(np.setdiff1d(rows, test), test) for test in tests]


def shrink_training(split: Split, strata: np.ndarray, size: int, seed: int) -> Split:
    """Keep a row of each stratum, then others in proportion. A larger size keeps these rows too."""
    shuffled = np.random.default_rng(seed).permutation(split.training)
    turns = np.empty(len(shuffled))
    for stratum in np.unique(strata[shuffled]):
        is_in = strata[shuffled] == stratum
        turns[is_in] = np.arange(is_in.sum()) / is_in.sum()
    return Split(np.sort(shuffled[np.argsort(turns, kind="stable")[:size]]), split.test)


def note_rare_classes(codes: np.ndarray, classes: list[str], folds: int) -> list[str]:
    return [
        f"Class {name!r} has one row, which was always trained on and never tested."
        if count == 1
        else f"Class {name!r} has only {count} rows, so some of the {folds} folds test none of it."
        for name, count in zip(classes, np.bincount(codes), strict=True)
        if count < folds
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
