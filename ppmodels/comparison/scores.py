"""One method's scores, from its predictions for held-out rows."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ppmodels.comparison.predictions import Predictions, floored, joined
from ppmodels.comparison.splits import Split
from ppmodels.inference.errors import HeldWarning

_CALIBRATION_BINS = 10


@dataclass(frozen=True, eq=False)
class Fold:
    """What comes back from one fit. A baseline has no estimator, and no diagnostics."""

    predictions: Predictions
    seconds: float
    backend: str = "scikit-learn"
    diagnostics: dict[str, Any] | None = None
    estimator: Any = None
    restart_log_posteriors: np.ndarray | None = None
    warnings: list[HeldWarning] = field(default_factory=list)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Score(Predictions):
    """One method's results, pooled over the folds. A score that does not apply is None.

    Its arrays are those of `Predictions`, with NaN for a row that was never tested.

    Attributes:
        method, process: What was fitted. A baseline has no process.
        log_loss, error, rmse, brier: As in scikit-learn.
        calibration_error: The mean gap between confidence and accuracy, in ten bins of confidence.
        coverage: The share of targets inside their central 90% intervals.
        seconds: For fitting and predicting, compilation included.
        impossible_rows: Those whose label had probability 0; each is scored as if it had 2.2e-16.
        diagnostics: Those of each fold's fit.
        monte_carlo_error: The standard error that a committee's log loss owes to its chains.
        restarts: For the MAP network, each restart's log posterior and log loss.
        estimator: The fit to the first split. A baseline has none.
    """

    method: str
    process: str | None
    log_loss: float
    error: float | None = None
    rmse: float | None = None
    brier: float | None = None
    calibration_error: float | None = None
    coverage: float | None = None
    seconds: float
    backend: str
    converged: bool
    impossible_rows: int
    diagnostics: list[dict[str, Any]]
    monte_carlo_error: float | None
    restarts: pd.DataFrame | None
    _estimators: list[Any]  # each split's, if the plan keeps every fit

    @property
    def estimator(self) -> Any:
        return self._estimators[0] if self._estimators else None

    def __repr__(self) -> str:
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, float)}
        return f"Score({self.method}, {', '.join(f'{k}={v:.4g}' for k, v in numbers.items())})"


class Difference(NamedTuple):
    mean: float
    standard_error: float

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > 2 * self.standard_error


def paired_difference(losses: np.ndarray, others: np.ndarray) -> Difference:
    """Of two methods' row losses, over the rows that were tested."""
    differences = losses - others
    differences = differences[~np.isnan(differences)]
    standard_error = differences.std(ddof=1) / np.sqrt(len(differences))
    return Difference(float(differences.mean()), float(standard_error))


def pool(
    method: str, process: str | None, folds: list[Fold], y: np.ndarray, splits: list[Split]
) -> Score:
    """Score the test rows of all the folds together."""
    tested = np.concatenate([split.test for split in splits])
    held_out, truth = joined([fold.predictions for fold in folds]), y[tested]
    arrays, classifies = dict(vars(held_out)), held_out.probabilities is not None
    for name in ("row_losses", "_restart_losses"):
        if classifies and arrays[name] is not None:
            arrays[name] = floored(arrays[name])
    if not np.isfinite(arrays["row_losses"]).all():
        raise ValueError(
            f"The {method} method gives a test row a log loss that is not finite. "
            "Look for an extreme value in the data."
        )

    def by_row(values: np.ndarray | None) -> Any:
        if values is None:
            return None
        placed = np.full((len(y), *values.shape[1:]), np.nan)
        placed[tested] = values
        return placed

    diagnostics = [fold.diagnostics for fold in folds if fold.diagnostics is not None]
    return Score(
        **{name: by_row(values) for name, values in arrays.items()},
        **(_class_scores if classifies else _regression_scores)(held_out, truth),
        method=method,
        process=process,
        log_loss=float(arrays["row_losses"].mean()),
        seconds=sum(fold.seconds for fold in folds),
        backend=" and ".join(sorted({fold.backend for fold in folds})),
        converged=all(found.get("converged", True) for found in diagnostics),
        impossible_rows=int(np.isposinf(held_out.row_losses).sum()),
        diagnostics=diagnostics,
        monte_carlo_error=monte_carlo_error(held_out._chain_losses),
        restarts=_restarts(folds, arrays["_restart_losses"]),
        _estimators=[fold.estimator for fold in folds if fold.estimator is not None],
    )


def monte_carlo_error(chain_losses: np.ndarray | None) -> float | None:
    """The jackknife over chains, which are independent though a chain's draws are not.

    The folds share a seed, so a chain is left out of all of them at once.
    """
    if chain_losses is None or (chains := chain_losses.shape[1]) < 2:
        return None
    without = [
        floored(
            np.log(chains - 1) - special.logsumexp(-np.delete(chain_losses, chain, 1), 1)
        ).mean()
        for chain in range(chains)
    ]
    return float(np.sqrt((chains - 1) * np.var(without)))


def _class_scores(held_out: Predictions, y: np.ndarray) -> dict[str, Any]:
    q, is_right = held_out.probabilities, held_out.predictions == y
    assert q is not None
    squares = np.square(q - (np.arange(q.shape[1]) == y[:, None])).sum(1)
    confidence = q.max(1)
    bins = (confidence * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
    return {
        "error": float(np.mean(~is_right)),
        "brier": float(squares.mean() / (2 if q.shape[1] == 2 else 1)),
        "calibration_error": float(np.abs(np.bincount(bins, confidence - is_right)).sum() / len(y)),
    }


def _regression_scores(held_out: Predictions, y: np.ndarray) -> dict[str, Any]:
    misses = (held_out.predictions - y).ravel()
    return {
        "rmse": float(np.hypot.reduce(misses) / np.sqrt(len(misses))),  # squares could overflow
        "coverage": float(np.mean((held_out.lower <= y) & (y <= held_out.upper))),
    }


def _restarts(folds: list[Fold], losses: np.ndarray | None) -> pd.DataFrame | None:
    """Row k pools each fold's k-th most probable restart."""
    if losses is None:
        return None
    heights = [fold.restart_log_posteriors for fold in folds]
    mean_height = np.mean([each[: losses.shape[1]] for each in heights if each is not None], 0)
    table = pd.DataFrame({"log_posterior": mean_height, "log_loss": losses.mean(0)})
    return table.rename_axis("restart")
