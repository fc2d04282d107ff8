"""Choose the splits of a comparison, and say what a reader should know about them."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ppmodels.comparison.groups import find_copies, merge_groups, number_rows
from ppmodels.comparison.row_facts import RowFacts
from ppmodels.comparison.splits import (
    Split,
    count_seen,
    forward_folds,
    given_folds,
    grouped_folds,
    note_rare_classes,
    stratified_folds,
    with_learnable_classes,
)
from ppmodels.tables.cells import listed

_DEFAULT_FOLDS = 5
_FEWEST_SEEN = 0.05  # as a share of the test rows


class Folds(NamedTuple):
    splits: list[Split]
    groups: np.ndarray | None  # those of the facts, joined by any copies
    times: np.ndarray | None  # ranks, if the splits follow the rows' order in time
    notes: list[str]
    cautions: list[str]


def choose_folds(
    X: Any,
    y: np.ndarray,
    classes: list[str] | None,
    rows: int,
    facts: RowFacts,
    folds: Any,
    seed: int,
    *,
    finds_copies: bool,
) -> Folds:
    """X and y hold `rows` training rows, and then any test rows."""
    copies = find_copies(X, y) if finds_copies else None
    groups, times, notes = facts.groups, facts.times, []
    if copies is not None:
        groups = copies if groups is None else merge_groups(groups, copies)
    count = _DEFAULT_FOLDS if folds is None else folds

    if rows < len(y):
        splits = [Split(np.arange(rows), np.arange(rows, len(y)))]
    elif not isinstance(count, Integral):
        splits = given_folds(folds, X, y, groups if facts.groups is None else facts.groups)
        if all(len(a) and len(b) and a.max() < b.min() for a, b in splits):
            times = np.arange(rows)
    elif times is not None:
        splits = forward_folds(times, int(count))
        notes.append("Each fold was tested on one period, after training on the earlier ones.")
    else:
        strata = y if classes else np.zeros(rows, dtype=int)
        splits = _shuffled_folds(strata, groups, facts, folds, seed)
        notes += note_rare_classes(y, classes, len(splits)) if classes and groups is None else []
        if copies is not None and not count_seen(copies, splits)[0]:
            notes.append(
                f"{rows - copies.max() - 1:,} of the rows are copies of others, and were kept in "
                "one fold with them. If they are separate cases, set groups=False or add "
                "--no-groups."
            )

    if facts.weights is not None:
        splits = [Split(*(part[facts.weights[part] > 0] for part in split)) for split in splits]
    splits = [split for split in splits if len(split.test)]
    if any(len(split.training) < 2 for split in splits):
        raise ValueError("Each fold must leave at least two rows to train on. Use more folds.")
    if classes:
        learnable = with_learnable_classes(splits, y)
        notes += _note_unlearnable(splits, learnable, y, classes)
        splits = learnable
    if sum(len(split.test) for split in splits) < 2:
        raise ValueError(
            "Fewer than two rows can be tested. A fold needs test rows and, for classes, their "
            "class and one other among its training rows."
        )
    cautions = _note_shared_groups(facts.groups, splits)
    if copies is not None or rows < len(y):
        cautions += _note_copies(number_rows(X, y), splits)
    return Folds(splits, groups, times, notes, cautions)


def _shuffled_folds(
    strata: np.ndarray, groups: np.ndarray | None, facts: RowFacts, folds: int | None, seed: int
) -> list[Split]:
    """Groups that the user did not ask for never make it fail: they get fewer folds, or yield."""
    count = _DEFAULT_FOLDS if folds is None else folds
    is_asked = facts.groups is not None and not facts.are_groups_assumed
    if groups is not None and (is_asked or groups.max() > 0):
        if is_asked and groups.max() + 1 < count:
            groups = facts.groups  # copies may have joined the user's groups
        assert groups is not None
        most = max(int(groups.max()) + 1, 2)
        splits = grouped_folds(
            strata, groups, folds if is_asked and folds else min(count, most), seed
        )
        learnable = with_learnable_classes(splits, strata) if strata.any() else splits
        if is_asked or 2 * sum(len(split.test) for split in learnable) > len(strata):
            return splits
    return stratified_folds(strata, count, seed)


def _note_unlearnable(
    splits: list[Split], learnable: list[Split], y: np.ndarray, classes: list[str]
) -> list[str]:
    before, after = (
        sum(np.bincount(y[test], minlength=len(classes)) for _, test in each)
        for each in (splits, learnable)
    )
    if not (lost := np.subtract(before, after)).any():
        return []
    return [
        f"{lost.sum():,} of the test rows, of {listed([classes[c] for c in lost.nonzero()[0]])}, "
        "were not scored: their training rows lacked their class, or held no other."
    ]


def _note_shared_groups(groups: np.ndarray | None, splits: list[Split]) -> list[str]:
    seen, tested = (0, 0) if groups is None else count_seen(groups, splits)
    return [
        f"{seen:,} of the {tested:,} test rows share a group with their training rows, so the "
        "scores hold for known groups, and may flatter predictions for new ones."
    ] * (seen > 0)


def _note_copies(rows: np.ndarray, splits: list[Split]) -> list[str]:
    seen, tested = count_seen(rows, splits)
    return [
        f"{seen:,} of the {tested:,} test rows also occur among their training rows. If they are "
        "copies, and not separate cases that happen to agree, drop them: they flatter whichever "
        "method memorises most."
    ] * (seen >= _FEWEST_SEEN * tested)
