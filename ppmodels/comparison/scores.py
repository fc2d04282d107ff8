"""One method's scores, from its predictions for held-out rows."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ppmodels.comparison.pairing import Difference, Pairing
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
    training: dict[str, float] = field(default_factory=dict)  # `main_scores` of training rows
    members: int = 1
    is_mass: bool = False  # whether a regression's losses are from probabilities, not densities
    rounded_losses: np.ndarray | None = None  # from a density's mass around each whole target

    def as_mass(self) -> "Fold":
        """Scored so that it can be compared with a fit to counts."""
        if self.rounded_losses is None:
            return self
        shift = self.rounded_losses - self.predictions.row_losses
        found = replace(
            self.predictions,
            row_losses=self.rounded_losses,
            _shuffled_losses=self.predictions._shuffled_losses + shift,  # so its cost is unchanged
            _chain_losses=None,
            _restart_losses=None,
        )
        return replace(self, predictions=found)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Score(Predictions):
    """One method's results, pooled over the folds. A score that does not apply is None.

    Its arrays are those of `Predictions`, with NaN for a row that was never tested. A row that was
    tested several times has its mean loss, and otherwise the first fit's predictions.

    Attributes:
        method, process: What was fitted. A baseline has no process.
        log_loss, error, rmse, brier: As in scikit-learn.
        calibration_error: The mean gap between confidence and accuracy, in ten bins of confidence.
        coverage: The share of targets inside their central 90% intervals.
        seconds: For fitting and predicting, compilation included.
        impossible_rows: Those whose label had probability 0; each is scored as if it had 2.2e-16.
        folds: Each fold's log loss and error or RMSE, on its test rows and on its training rows.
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
    folds: pd.DataFrame
    diagnostics: list[dict[str, Any]]
    monte_carlo_error: float | None
    restarts: pd.DataFrame | None
    _members: int
    _pairing: Pairing
    _estimators: list[Any]  # each split's, if the plan keeps every fit

    @property
    def estimator(self) -> Any:
        return self._estimators[0] if self._estimators else None

    def _minus(self, other: "Score") -> Difference:
        return self._pairing.difference(self.row_losses, other.row_losses)

    def __repr__(self) -> str:
        numbers = {name: value for name, value in vars(self).items() if isinstance(value, float)}
        return f"Score({self.method}, {', '.join(f'{k}={v:.4g}' for k, v in numbers.items())})"


def pool(
    method: str,
    process: str | None,
    folds: list[Fold],
    y: np.ndarray,
    splits: list[Split],
    weights: np.ndarray | None = None,
    pairing: Pairing | None = None,
) -> Score:
    """Score the test rows of all the folds together. A row counts each time that it is tested."""
    weights = np.ones(len(y)) if weights is None else weights
    pairing = pairing or Pairing.of(splits, weights)
    tests = np.concatenate([split.test for split in splits])
    held_out, truth = joined([fold.predictions for fold in folds]), y[tests]
    arrays, classifies = dict(vars(held_out)), held_out.probabilities is not None
    for name in ("row_losses", "_restart_losses"):
        if classifies and arrays[name] is not None:
            arrays[name] = floored(arrays[name])
    if not np.isfinite(arrays["row_losses"]).all():
        raise ValueError(
            f"The {method} method gives a test row a log loss that is not finite. "
            "Look for an extreme value in the data."
        )
    tested, first, repeats = np.unique(tests, return_index=True, return_counts=True)

    def by_row(name: str, values: np.ndarray | None) -> Any:
        if values is None:
            return None
        placed = np.full((len(y), *values.shape[1:]), np.nan)
        placed[tested] = values[first]
        if name.endswith("losses") and len(tested) < len(tests):
            placed[tested] = 0
            np.add.at(placed, tests, values)
            placed[tested] = (placed[tested].T / repeats).T
        return placed

    diagnostics = [fold.diagnostics for fold in folds if fold.diagnostics is not None]
    each_fold = [
        {"test_rows": len(test), "training_rows": len(training)}
        | main_scores(fold.predictions, y[test], weights[test])
        | {f"training_{name}": value for name, value in fold.training.items()}
        for fold, (training, test) in zip(folds, splits, strict=True)
    ]
    return Score(
        **{name: by_row(name, values) for name, values in arrays.items()},
        **main_scores(held_out, truth, weights[tests]),
        **_calibration(held_out, truth, weights[tests] / weights[tests].sum()),
        method=method,
        process=process,
        seconds=sum(fold.seconds for fold in folds),
        backend=" and ".join(sorted({fold.backend for fold in folds})),
        converged=all(map(_is_settled, diagnostics)),
        impossible_rows=int(np.isposinf(held_out.row_losses).sum()),
        folds=pd.DataFrame(each_fold, pd.RangeIndex(1, len(folds) + 1, name="fold")),
        diagnostics=diagnostics,
        monte_carlo_error=monte_carlo_error(held_out._chain_losses, weights[tests]),
        restarts=_restarts(folds, arrays["_restart_losses"], weights[tests]),
        _members=min(fold.members for fold in folds),
        _pairing=pairing,
        _estimators=[fold.estimator for fold in folds if fold.estimator is not None],
    )


def main_scores(found: Predictions, y: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
    """The log loss, and the error or the RMSE."""
    shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    log_loss = float(shares @ floored(found.row_losses))
    if found.probabilities is not None:
        return {"log_loss": log_loss, "error": float(shares @ (found.predictions != y))}
    misses = (found.predictions - y).reshape(len(y), -1)
    misses = misses * np.sqrt(shares / misses.shape[1])[:, None]
    return {"log_loss": log_loss, "rmse": float(np.hypot.reduce(misses.ravel()))}  # no overflow


def monte_carlo_error(
    chain_losses: np.ndarray | None, weights: np.ndarray | None = None
) -> float | None:
    """The jackknife over chains, which are independent though a chain's draws are not.

    The folds share a seed, so a chain is left out of all of them at once.
    """
    if chain_losses is None or (chains := chain_losses.shape[1]) < 2:
        return None
    without = [
        floored(np.log(chains - 1) - special.logsumexp(-np.delete(chain_losses, chain, 1), 1))
        for chain in range(chains)
    ]
    return float(np.sqrt((chains - 1) * np.average(without, 1, weights).var()))


def _is_settled(diagnostics: dict[str, Any]) -> bool:
    """A fit gives no advice if more computing would not change its predictions."""
    return bool(diagnostics.get("converged", True)) or diagnostics.get("advice") == []


def _calibration(found: Predictions, y: np.ndarray, shares: np.ndarray) -> dict[str, Any]:
    if (q := found.probabilities) is None:
        is_inside = (found.lower <= y) & (y <= found.upper)
        return {"coverage": float(np.mean(shares @ is_inside))}
    squares = np.square(q - (np.arange(q.shape[1]) == y[:, None])).sum(1)
    excess = q.max(1) - (found.predictions == y)
    bins = (q.max(1) * _CALIBRATION_BINS).astype(int).clip(max=_CALIBRATION_BINS - 1)
    return {
        "brier": float(shares @ squares / (2 if q.shape[1] == 2 else 1)),
        "calibration_error": float(np.abs(np.bincount(bins, shares * excess)).sum()),
    }


def _restarts(
    folds: list[Fold], losses: np.ndarray | None, weights: np.ndarray
) -> pd.DataFrame | None:
    """Row k pools each fold's k-th most probable restart."""
    if losses is None:
        return None
    heights = [fold.restart_log_posteriors for fold in folds]
    mean_height = np.mean([each[: losses.shape[1]] for each in heights if each is not None], 0)
    table = pd.DataFrame({"log_posterior": mean_height, "log_loss": np.average(losses, 0, weights)})
    return table.rename_axis("restart")
