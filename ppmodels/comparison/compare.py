"""Does the Bayes committee beat a single network on this table?"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..estimators.classifier import Classifier
from ..estimators.regressor import Regressor
from ..process import Process
from ..sequences import SequenceProcess
from .inputs import check_table, check_targets, join_targets
from .result import Comparison
from .scores import note_impossible_rows, score
from .sequences import check_sequences, keep_unscorable_in_training
from .splits import Split, note_rare_classes, stratified_folds
from .targets import as_classes, as_quantities, choose_task, note_similar_classes
from .verdict import judge

_DEFAULT_FOLDS = 5
_JUDGED = ("map", "committee")


def compare(
    process: Process,
    X: Any,
    y: Any,
    *,
    test: tuple[Any, Any] | None = None,
    folds: int | None = None,
    task: str | None = None,
    methods: Sequence[str] = _JUDGED,
    objective: str = "conditional",
    seed: int = 0,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_samples: int | None = None,
    backend: str = "auto",
    progress: bool = True,
) -> Comparison:
    """Fit `process` by each method, and score the fits on rows that they have not seen.

    Those rows are `test=(X_test, y_test)`, or else each of `folds` shuffled, stratified folds
    (five by default). `task` is "classify" or "regress"; if it is left out, the result says what
    was assumed. `objective`, and the settings from `num_chains` on, go to the estimators.
    The result prints as a
    table, and shows itself in a notebook.
    """
    _check_settings(process, test, folds, task, methods, seed)
    X_test, y_test = test or (None, None)
    notes = []
    if isinstance(process, SequenceProcess):
        inputs, features = check_sequences(X, X_test, process._takes_symbols())
    else:
        table, notes = check_table(X, X_test)
        inputs, features = table.to_numpy(), list(table.columns)

    rows, vectors = len(X), process.vector_targets and task != "classify"
    targets = check_targets(y, rows, "training", vectors=vectors)
    names = [name for name in targets.columns if isinstance(name, str)]
    if task is None:
        task, assumption = choose_task(targets, process)
        notes.insert(0, assumption)
    process._check_task(task)
    if test is not None:
        held_out = check_targets(y_test, len(inputs) - rows, "test", vectors=vectors)
        targets = join_targets(targets, held_out)

    if task == "classify":
        values, classes = as_classes(targets.iloc[:, 0], rows)
        notes += note_similar_classes(classes)
    else:
        values, classes = as_quantities(targets), None

    if test is not None:
        splits = [Split(np.arange(rows), np.arange(rows, len(inputs)))]
    else:
        folds = _DEFAULT_FOLDS if folds is None else folds
        splits = stratified_folds(values if classes else np.zeros(rows, dtype=int), folds, seed)
        notes += note_rare_classes(values, classes, folds) if classes else []
        if isinstance(process, SequenceProcess):
            splits, untested = keep_unscorable_in_training(process, inputs, splits)
            notes += untested

    estimator = (Classifier if classes else Regressor)(
        process,
        objective=objective,
        num_chains=num_chains,
        num_warmup=num_warmup,
        num_samples=num_samples,
        backend=backend,
        progress=progress,
        random_state=seed,
    )
    # Further methods go first, so that a misspelt one fails before the long fits.
    order = sorted(dict.fromkeys(methods), key=lambda method: method in _JUDGED)
    scores = {
        method: score(estimator.set_params(method=method), inputs, values, splits)
        for method in order
    }
    notes += [
        f"The {method} fit did not converge, so its scores are doubtful."
        for method in order
        if method != "committee" and not scores[method].converged  # the verdict speaks for that
    ]
    notes += note_impossible_rows(scores)
    return Comparison(
        rows=rows,
        test_rows=sum(len(split.test) for split in splits),
        folds=None if test is not None else len(splits),
        features=features,
        target=", ".join(names) or None,
        task=task,
        classes=classes,
        methods={method: scores[method] for method in methods},
        verdict=judge(scores["map"], scores["committee"]),
        notes=notes,
        sequences=isinstance(process, SequenceProcess),
    )


def _check_settings(
    process: Process,
    test: Any,
    folds: int | None,
    task: str | None,
    methods: Sequence[str],
    seed: int,
) -> None:
    if not isinstance(process, Process):
        raise TypeError(
            f"The first argument must be a Process, such as Network(), not {process!r}."
        )
    if test is not None and folds is not None:
        raise ValueError("Give either test data or a number of folds, not both.")
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise ValueError("test must be a pair, (X_test, y_test).")
    if task not in (None, "classify", "regress"):
        raise ValueError(f"The task must be 'classify' or 'regress', not {task!r}.")
    if not set(_JUDGED) <= set(methods):
        raise ValueError("methods must include 'map' and 'committee', which the verdict compares.")
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise ValueError(f"The seed must be a whole number from 0 to 2**32 - 1, not {seed!r}.")
