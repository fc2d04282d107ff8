"""Score one method on held-out rows."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier

from .splits import Split


@dataclass(frozen=True, eq=False)
class Score:
    """One method's results, pooled over the folds.

    `row_losses` is −log q(y|x) in nats for each row, and NaN for a row that was never tested.
    `seconds` covers fitting and predicting, compilation included.
    """

    log_loss: float
    error: float | None
    rmse: float | None
    seconds: float
    backend: str
    converged: bool
    row_losses: np.ndarray = field(repr=False)


def score(estimator: Any, X: np.ndarray, y: np.ndarray, splits: list[Split]) -> Score:
    """Fit a fresh copy of the estimator to each split's training rows, and pool its test rows."""
    losses, predictions = np.full((2, len(y)), np.nan)
    backends, converged = set(), True
    start = time.perf_counter()
    for training, test in splits:
        fitted = clone(estimator).fit(X[training], y[training])
        losses[test] = -fitted.log_predictive(X[test], y[test])
        predictions[test] = fitted.predict(X[test])
        backends.add(fitted.posterior_.backend)
        converged &= bool(fitted.posterior_.diagnostics.get("converged", True))
    seconds = time.perf_counter() - start

    tested = np.concatenate([split.test for split in splits])
    if not np.isfinite(losses[tested]).all():
        raise ValueError(
            f"The {estimator.method} method gives a test row a log loss that is not finite. "
            "Look for an extreme value in the data."
        )
    misses = predictions[tested] - y[tested]
    classifies = is_classifier(estimator)
    return Score(
        log_loss=float(losses[tested].mean()),
        error=float(np.mean(misses != 0)) if classifies else None,
        rmse=None if classifies else float(np.hypot.reduce(misses) / np.sqrt(len(misses))),
        seconds=seconds,
        backend=" and ".join(sorted(backends)),
        converged=converged,
        row_losses=losses,
    )
