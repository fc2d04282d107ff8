"""Which rows each fit learns from, and which it is scored on."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import get_routing_for_object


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


def grouped_folds(strata: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> list[Split]:
    """Deal whole groups, the largest first, each to the fold with least of its rarest stratum."""
    groups = np.unique(groups, return_inverse=True)[1]
    sizes, rarity = np.bincount(groups), np.bincount(strata).argsort().argsort()
    if not 2 <= folds <= len(sizes):
        raise ValueError(
            f"The number of folds must be from 2 to the number of groups, {len(sizes)}, "
            f"not {folds}."
        )
    rarest = np.full(len(sizes), len(rarity))
    np.minimum.at(rarest, groups, rarity[strata])
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    dealt, fold_of = np.zeros((len(rarity), folds)), np.empty(len(sizes), dtype=int)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        fold_of[group] = np.lexsort([dealt.sum(0), dealt[rarest[group]]])[0]
        dealt[rarest[group], fold_of[group]] += sizes[group]
    rows, fold = np.arange(len(groups)), fold_of[groups]
    return [Split(rows[fold != k], rows[fold == k]) for k in range(folds)]


def forward_folds(times: np.ndarray, folds: int) -> list[Split]:
    """Cut the rows into periods by their ranks in time. Test each on a fit to the earlier ones."""
    periods, rows = times * (folds + 1) // len(times), np.arange(len(times))
    if folds < 1 or not periods.any():
        raise ValueError(f"The rows cannot be cut into {folds + 1} periods by their times.")
    return [Split(rows[periods < k], rows[periods == k]) for k in np.unique(periods)[1:]]


def given_folds(splitter: Any, X: Any, y: np.ndarray, groups: np.ndarray | None) -> list[Split]:
    """From a scikit-learn splitter, or from pairs of training and test positions."""
    if isinstance(splitter, str | type) or not any(
        hasattr(splitter, name) for name in ("split", "__iter__")
    ):
        raise ValueError(
            "folds must be a whole number, a splitter such as TimeSeriesSplit(3), or pairs of "
            f"training and test positions, not {splitter!r}."
        )
    if type(splitter).__module__.startswith("sklearn.") and not get_routing_for_object(
        splitter
    ).consumes("split", ["groups"]):
        groups = None  # it would warn that it ignores them
    rows, pairs = np.arange(len(y)), check_cv(splitter).split(X, y, groups)
    try:
        splits = [Split(rows[training], rows[test]) for training, test in pairs]
    except (IndexError, TypeError) as error:
        raise ValueError(f"folds must give pairs of positions of rows ({error}).") from None
    for number, (training, test) in enumerate(splits, 1):
        if len(both := np.intersect1d(training, test)):
            raise ValueError(f"Fold {number} both trains on row {both[0]} and tests it.")
    return splits


def with_learnable_classes(splits: list[Split], codes: np.ndarray) -> list[Split]:
    """Test no row whose class its fit never saw, and fit nothing to one class."""
    kept = [
        Split(training, test[np.isin(codes[test], codes[training])]) for training, test in splits
    ]
    return [split for split in kept if len(split.test) and np.ptp(codes[split.training])]


def count_seen(groups: np.ndarray, splits: list[Split]) -> tuple[int, int]:
    """How many test rows have one of their group among their training rows, and out of how many."""
    seen = np.concatenate([np.isin(groups[test], groups[training]) for training, test in splits])
    return int(seen.sum()), len(seen)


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
