"""The user's inputs and targets, checked and dealt into training and test rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppmodels.comparison.sequences import check_sequences, keep_unscorable_in_training
from ppmodels.comparison.splits import Split, note_copies, note_rare_classes, stratified_folds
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

_DEFAULT_FOLDS = 5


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
    _labels: np.ndarray | None  # the classes as the user has them
    _sequences: bool
    notes: list[str]
    _cautions: list[str]  # those of the notes that cast doubt on every score

    @property
    def tested(self) -> np.ndarray:
        """The positions of the rows that were scored."""
        return np.sort(np.concatenate([split.test for split in self.splits]))

    @property
    def test_rows(self) -> int:
        return len(self.tested)


def read_data(
    processes: Sequence[Process],
    X: Any,
    y: Any,
    test: tuple[Any, Any] | None,
    folds: int | None,
    task: str | None,
    seed: int,
) -> Data:
    """The same rows and splits for every process. The first settles what is left to infer."""
    first = processes[0]
    if len({isinstance(process, SequenceProcess) for process in processes}) > 1:
        raise ValueError("The processes must all take tables, or all take sequences.")
    X_test, y_test = test or (None, None)
    X, X_test = as_pandas(X), as_pandas(X_test)
    notes: list[str] = []
    inputs: Any
    if isinstance(first, SequenceProcess):
        inputs, features = check_sequences(X, X_test)
    else:
        by_position = not all(process.standardise_inputs for process in processes)
        inputs, notes = check_table(X, X_test, by_position=by_position)
        features = list(inputs.columns)

    rows = len(X)
    vectors = task != "classify" and all(process.vector_targets for process in processes)
    targets = target_frame(y, rows, "training", vectors=vectors)
    names = [name for name in targets.columns if isinstance(name, str)]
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

    if test is not None:
        splits = [Split(np.arange(rows), np.arange(rows, len(inputs)))]
    else:
        folds = _DEFAULT_FOLDS if folds is None else folds
        splits = stratified_folds(values if classes else np.zeros(rows, dtype=int), folds, seed)
        notes += note_rare_classes(values, classes, folds) if classes else []
        for process in processes:
            if isinstance(process, SequenceProcess):
                splits, untested = keep_unscorable_in_training(process, inputs, splits)
                notes += untested
    if min(len(split.training) for split in splits) < 2:
        raise ValueError("Each fold must leave at least two rows to train on. Use more folds.")
    cautions = note_copies(inputs, values, splits)
    if not isinstance(first, SequenceProcess):
        cautions += note_leaks(inputs.iloc[:rows], values[:rows], task)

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
        _labels=labels,
        _sequences=isinstance(first, SequenceProcess),
        notes=notes + cautions,
        _cautions=cautions,
    )
