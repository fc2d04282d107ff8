"""The user's inputs and targets, checked and dealt into training and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ppmodels.comparison.arrays import as_columns, check_arrays, hold_tokens
from ppmodels.comparison.folds import choose_folds
from ppmodels.comparison.pairing import Pairing
from ppmodels.comparison.row_facts import read_facts
from ppmodels.comparison.sequences import check_sequences, without_unscorable
from ppmodels.comparison.splits import Split
from ppmodels.frames import as_pandas
from ppmodels.process.contract import Process, check_task
from ppmodels.process.sequences import SequenceProcess
from ppmodels.tables.doubts import note_leaks, note_sentinels
from ppmodels.tables.inputs import check_table, join_targets
from ppmodels.tables.targets import (
    as_classes,
    as_quantities,
    choose_task,
    note_similar_classes,
    target_frame,
)


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """`X` and `y` hold the training rows and then any test rows; classes are numbered in `y`."""

    X: Any
    y: np.ndarray
    splits: list[Split]
    rows: int
    folds: int | None
    features: list[str]
    target: str | None
    task: str
    classes: list[str] | None
    groups: np.ndarray | None
    sample_weight: np.ndarray | None
    _group_name: str | None
    _times: np.ndarray | None
    _labels: np.ndarray | None  # the classes as the user has them
    _sequences: bool
    _tokens: bool  # whether X holds the numbers of tokens, for an embedding
    notes: list[str]
    _cautions: list[str]  # those of the notes that cast doubt on every score

    @property
    def tested(self) -> np.ndarray:
        """The positions of the rows that were scored."""
        return np.unique(np.concatenate([split.test for split in self.splits]))

    @property
    def test_rows(self) -> int:
        return len(self.tested)

    @property
    def _has_columns(self) -> bool:
        """Whether X is a table, and not sequences, images or the like."""
        return self.X.ndim == 2

    @property
    def _is_grouped(self) -> bool:
        """A stray copy or two makes groups, but too few to change how a baseline is tuned."""
        return self.groups is not None and self.groups.max() < 0.95 * len(self.groups)

    def _pairing(self) -> Pairing:
        return Pairing.of(self.splits, self.sample_weight, self.groups, self._times)


def read_data(
    processes: Sequence[Process],
    X: Any,
    y: Any,
    test: tuple[Any, Any] | None,
    *,
    folds: Any,
    groups: Any,
    time: Any,
    sample_weight: Any,
    task: str | None,
    seed: int,
) -> Data:
    """The same rows and splits for every process. The first settles what is left to infer."""
    first = processes[0]
    if len({isinstance(process, SequenceProcess) for process in processes}) > 1:
        raise ValueError("The processes must all take tables, or all take sequences.")
    X_test, y_test = test or (None, None)
    X, X_test = as_pandas(X), as_pandas(X_test)
    tables = [X] if test is None else [X, X_test]
    by_position = not all(process.standardise_inputs for process in processes)
    takes_arrays = any(process.takes_arrays for process in processes)
    inputs: Any = None
    if isinstance(first, SequenceProcess):
        inputs, features = check_sequences(X, X_test)
    elif takes_arrays and not isinstance(X, pd.DataFrame):
        inputs = check_arrays(X, X_test)
        features = [str(place) for place in range(inputs.shape[1] * (inputs.ndim == 2))]
    elif np.ndim(X) != 2:
        raise ValueError("The training inputs must be a dense table of shape (rows, features).")

    rows = len(X)
    vectors = task != "classify" and all(process.vector_targets for process in processes)
    targets = target_frame(y, rows, "training", vectors=vectors)
    names = [name for name in targets.columns if isinstance(name, str)]
    facts = read_facts(tables, targets, groups, time, sample_weight, by_position=by_position)
    notes = list(facts.notes)
    if inputs is None:
        if facts.set_aside:
            X, X_test = _without(facts.set_aside, X, X_test)
        if takes_arrays:  # a table's checks would let text and missing values through
            is_named = isinstance(X_test, pd.DataFrame) and set(X.columns) <= set(X_test.columns)
            exact = check_arrays(X, X_test[X.columns] if is_named else X_test)
        inputs, remarks = check_table(X, X_test, by_position=by_position)
        features, notes = list(inputs.columns), notes + remarks
        if takes_arrays:
            inputs = pd.DataFrame(exact, columns=features)
    if task is None:
        task, assumption = choose_task(targets, processes)
        notes.insert(0, assumption)
    for process in processes:
        check_task(process, task)
    if test is not None:
        held_out = target_frame(y_test, len(inputs) - rows, "test", vectors=vectors)
        targets = join_targets(targets, held_out)

    if task == "classify":
        values, classes = as_classes(targets.iloc[:, 0], rows)
        labels = targets.iloc[:, 0].to_numpy()[np.unique(values, return_index=True)[1]]
        notes += note_similar_classes(classes)
    else:
        values, classes, labels = as_quantities(targets), None, None
        if (values[:rows] == values[0]).all(0).any():
            raise ValueError("A target has one value in every row, so there is nothing to predict.")
        notes += note_sentinels(targets.iloc[:rows])

    chosen = choose_folds(
        inputs, values, classes, rows, facts, folds, seed, finds_copies=groups is not False
    )
    splits, cautions = chosen.splits, chosen.cautions
    notes += chosen.notes
    for process in processes:
        if isinstance(process, SequenceProcess) and test is None:
            is_shuffled = isinstance(folds, Integral | None) and time is None
            may_train = is_shuffled and chosen.groups is None
            splits, untested = without_unscorable(process, inputs, splits, may_train)
            notes += untested
    if (table := as_columns(inputs)) is not None:
        cautions += note_leaks(table.iloc[:rows], values[:rows], task)

    return Data(
        X=inputs,
        y=values,
        splits=splits,
        rows=rows,
        folds=None if test is not None else len(splits),
        features=features,
        target=", ".join(names) or None,
        task=task,
        classes=classes,
        groups=chosen.groups,
        sample_weight=facts.weights,
        _group_name=facts.group_name,
        _times=chosen.times,
        _labels=labels,
        _sequences=isinstance(first, SequenceProcess),
        _tokens=hold_tokens(inputs, processes),
        notes=notes + cautions,
        _cautions=cautions,
    )


def _without(names: list[str], X: pd.DataFrame, X_test: Any) -> tuple[pd.DataFrame, Any]:
    if X_test is not None and not isinstance(X_test, pd.DataFrame):
        X_test = pd.DataFrame(X_test, columns=X.columns)
    test = None if X_test is None else X_test.drop(columns=names, errors="ignore")
    return X.drop(columns=names), test
