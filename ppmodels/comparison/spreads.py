"""From a baseline's point predictions to a distribution that can be scored.

Its spread comes from rows that were left out of the fit that predicted them, since training
residuals would make it overconfident.
"""

from typing import Any

import numpy as np
from scipy import stats

from ppmodels.comparison.predictions import INTERVAL, Predictions
from ppmodels.estimators.scaling import Scaling

_DISPERSIONS = np.logspace(-2, 5, 57)  # the largest is as good as a Poisson
_SHARES_OF_THE_MEAN = (0.001, 0.01, 0.03, 0.1, 0.3)


def normal_predictions(
    mean: np.ndarray,
    residuals: np.ndarray,
    widening: np.ndarray,
    weights: np.ndarray | None,
    scaling: Scaling,
    y_test: np.ndarray,
) -> Predictions:
    """From standardised (rows, targets). `widening` multiplies each test row's covariance."""
    centre, scale = scaling.mean.numpy(), scaling.scale.numpy()
    weights = np.ones(len(residuals)) if weights is None else weights
    # One more row, with no correlations, keeps the covariance of many targets invertible. As in
    # the Regressor, a constant target is known to within its rounding error.
    variances = np.average(np.square(residuals), 0, weights)
    variances += 1e-12 + scaling.constant.numpy() * len(residuals)
    products = residuals.T @ (weights[:, None] * residuals)
    covariance = (products + np.diag(variances)) / (weights.sum() + 1)
    misses = (y_test.reshape(mean.shape) - centre) / scale - mean
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), misses.T).T
    log_determinant = np.linalg.slogdet(covariance)[1] + len(scale) * np.log(2 * np.pi * widening)
    losses = (np.square(whitened).sum(1) / widening + log_determinant) / 2 + np.log(scale).sum()

    spread = scale * np.sqrt(np.outer(widening, covariance.diagonal()))
    normal = stats.norm((centre + scale * mean).reshape(y_test.shape), spread.reshape(y_test.shape))
    lower, upper = map(normal.ppf, INTERVAL)
    pit = normal.cdf(y_test)
    return Predictions(
        row_losses=losses, predictions=normal.mean(), lower=lower, upper=upper, pit=pit
    )


def count_predictions(
    mean: np.ndarray,
    left_out: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    y_test: np.ndarray,
) -> Predictions:
    """A negative binomial. Its mean is drawn towards that of all rows, so that it is never zero."""
    overall = max(float(np.average(y, weights=weights)), 1 / len(y))

    def counts(means: np.ndarray, share: float, dispersion: float) -> Any:
        means = (1 - share) * means.clip(min=0) + share * overall
        return dispersion, dispersion / (dispersion + means)

    def fit(choice: tuple[float, float]) -> float:
        return float(np.average(stats.nbinom.logpmf(y, *counts(left_out, *choice)), None, weights))

    best = max(((s, d) for s in _SHARES_OF_THE_MEAN for d in _DISPERSIONS), key=fit)
    found = stats.nbinom(*counts(mean, *best))
    lower, upper = map(found.ppf, INTERVAL)
    return Predictions(
        row_losses=-found.logpmf(y_test),
        predictions=mean,
        lower=lower,
        upper=upper,
        pit=found.cdf(y_test) - found.pmf(y_test) / 2,
    )
