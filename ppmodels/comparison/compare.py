"""Does the Bayes committee beat a single network on this table?"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ..estimators.classifier import Classifier
from ..estimators.regressor import Regressor
from ..process import Process
from .inputs import check_rows, match_columns, note_row_counters
from .result import Comparison
from .scores import score
from .splits import Split, note_rare_classes, stratified_folds
from .targets import as_classes, as_quantities, infer_task, note_similar_classes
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
    was assumed. The settings from `num_chains` on go to the estimators. The result prints as a
    table, and shows itself in a notebook.
    """
    _check_settings(test, folds, task, methods, seed)
    inputs, targets = check_rows(X, y, "training")
    rows, target = len(inputs), targets.name if isinstance(targets.name, str) else None
    notes = note_row_counters(inputs)
    if task is None:
        task, assumption = infer_task(targets)
        notes.insert(0, assumption)

    if test is not None:
        test_inputs, test_targets = check_rows(*test, "test")
        by_name = isinstance(X, pd.DataFrame) and isinstance(test[0], pd.DataFrame)
        inputs = pd.concat([inputs, match_columns(test_inputs, inputs, by_name=by_name)])
        targets = pd.concat([targets, test_targets])

    if task == "classify":
        values, classes = as_classes(targets, rows)
        notes += note_similar_classes(classes)
    else:
        values, classes = as_quantities(targets), None

    if test is not None:
        splits = [Split(np.arange(rows), np.arange(rows, len(inputs)))]
    else:
        folds = _DEFAULT_FOLDS if folds is None else folds
        splits = stratified_folds(values if classes else np.zeros(rows, dtype=int), folds, seed)
        notes += note_rare_classes(values, classes, folds) if classes else []

    estimator = (Classifier if classes else Regressor)(
        process,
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
        method: score(estimator.set_params(method=method), inputs.to_numpy(), values, splits)
        for method in order
    }
    notes += [
        f"The {method} fit did not converge, so its scores are doubtful."
        for method in order
        if method != "committee" and not scores[method].converged  # the verdict speaks for that
    ]
    return Comparison(
        rows=rows,
        test_rows=sum(len(split.test) for split in splits),
        folds=None if test is not None else len(splits),
        features=list(inputs.columns),
        target=target,
        task=task,
        classes=classes,
        methods={method: scores[method] for method in methods},
        verdict=judge(scores["map"], scores["committee"]),
        notes=notes,
    )


def _check_settings(
    test: Any, folds: int | None, task: str | None, methods: Sequence[str], seed: int
) -> None:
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
