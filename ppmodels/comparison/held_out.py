"""What a fitted Classifier or Regressor predicts for held-out rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from torch import Tensor

from ppmodels.comparison.predictions import INTERVAL, Predictions, class_predictions
from ppmodels.estimators.fits import log_mean_exp
from ppmodels.estimators.inspection import map_search_of, member_log_densities
from ppmodels.estimators.uncertainty import (
    noise_and_ignorance,
    predictive_cdf,
    predictive_quantiles,
)


def predict_held_out(fitted: Any, X: Any, y: np.ndarray) -> Predictions:
    if is_classifier(fitted):
        found = class_predictions(fitted.predict_log_proba(X), y)
    else:
        lower, upper = predictive_quantiles(fitted, X, INTERVAL)
        found = Predictions(
            row_losses=-fitted.log_predictive(X, y),
            predictions=fitted.predict(X),
            lower=lower,
            upper=upper,
            pit=predictive_cdf(fitted, X, y),
        )
    noise, ignorance = noise_and_ignorance(fitted, X)
    found = replace(found, noise=noise, ignorance=ignorance)
    if (search := map_search_of(fitted)) is not None:
        return replace(found, _restart_losses=_chain_losses(fitted, search.restarts, X, y))
    samples = fitted.posterior_.samples
    if min(next(iter(samples.values())).shape[:2]) > 1:  # several chains, of several draws
        return replace(found, _chain_losses=_chain_losses(fitted, samples, X, y))
    return found


def _chain_losses(fitted: Any, samples: Mapping[str, Tensor], X: Any, y: np.ndarray) -> np.ndarray:
    chains, draws = next(iter(samples.values())).shape[:2]
    losses = [
        -log_mean_exp(chunk.unflatten(0, (chains, draws)).movedim(1, 0)).T.numpy()
        for chunk in member_log_densities(fitted, samples, X, y)
    ]
    return np.concatenate(losses)
