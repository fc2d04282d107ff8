"""Score one method on held-out rows."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier

from .splits import Split

SMALLEST_PROBABILITY = float(np.finfo(float).eps)  # as in scikit-learn's log_loss


@dataclass(frozen=True, eq=False)
class Score:
    """One method's results, pooled over the folds.

    `row_losses` is −log q(y|x) in nats for each row, and NaN for a row that was never tested.
    `seconds` covers fitting and predicting, compilation included. `impossible_rows` counts those
    whose label had probability 0; each is scored as if it had SMALLEST_PROBABILITY.
    """

    log_loss: float
    error: float | None
    rmse: float | None
    seconds: float
    backend: str
    converged: bool
    row_losses: np.ndarray = field(repr=False)
    impossible_rows: int = 0


def score(estimator: Any, X: np.ndarray, y: np.ndarray, splits: list[Split]) -> Score:
    """Fit a fresh copy of the estimator to each split's training rows, and pool its test rows."""
    losses, predictions = np.full(len(y), np.nan), np.full(y.shape, np.nan)
    backends, converged = set(), True
    start = time.perf_counter()
    for training, test in splits:
        fitted = clone(estimator).fit(X[training], y[training])
        losses[test], predictions[test] = _losses_and_predictions(fitted, X[test], y[test])
        backends.add(fitted.posterior_.backend)
        converged &= bool(fitted.posterior_.diagnostics.get("converged", True))
    seconds = time.perf_counter() - start

    classifies = is_classifier(estimator)
    impossible = np.isposinf(losses) & classifies
    losses[impossible] = -np.log(SMALLEST_PROBABILITY)
    tested = np.concatenate([split.test for split in splits])
    if not np.isfinite(losses[tested]).all():
        raise ValueError(
            f"The {estimator.method} method gives a test row a log loss that is not finite. "
            "Look for an extreme value in the data."
        )
    misses = (predictions[tested] - y[tested]).ravel()
    return Score(
        log_loss=float(losses[tested].mean()),
        error=float(np.mean(misses != 0)) if classifies else None,
        rmse=None if classifies else float(np.hypot.reduce(misses) / np.sqrt(len(misses))),
        seconds=seconds,
        backend=" and ".join(sorted(backends)),
        converged=converged,
        row_losses=losses,
        impossible_rows=int(impossible.sum()),
    )


def _losses_and_predictions(fitted: Any, X: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    if not is_classifier(fitted):
        return -fitted.log_predictive(X, y), fitted.predict(X)
    log_q = fitted.predict_log_proba(X)  # one pass for both; every fold trains on every class
    return -log_q[np.arange(len(y)), y], log_q.argmax(1)


def note_impossible_rows(scores: dict[str, Score]) -> list[str]:
    return [
        f"The {method} fit gave probability 0 to the true label of {score.impossible_rows} of the "
        f"test rows, so its log loss is really infinite. Each was counted as "
        f"{SMALLEST_PROBABILITY:.1e}; the errors are the fairer comparison."
        for method, score in scores.items()
        if score.impossible_rows
    ]
