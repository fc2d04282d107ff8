"""What a fitted Classifier or Regressor predicts for held-out rows."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import Tensor

from ppmodels.comparison.predictions import INTERVAL, Predictions, class_predictions
from ppmodels.estimators.draws import log_mean_exp
from ppmodels.estimators.members import member_log_density_chunks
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
    if fitted.method == "committee":
        return replace(found, _chain_losses=_chain_losses(fitted, fitted.posterior_.samples, X, y))
    if (restarts := restarts_of(fitted)) is not None:
        return replace(found, _restart_losses=_chain_losses(fitted, restarts[0], X, y))
    return found


def restarts_of(fitted: Any) -> tuple[dict[str, Tensor], Tensor] | None:
    """The MAP's restarts and their log posteriors, if a search found it."""
    return fitted._restarts if fitted.method == "map" else None


def member_log_densities(
    fitted: Any, samples: Mapping[str, Tensor], X: Any, y: np.ndarray
) -> Iterator[Tensor]:
    """(members, rows) of log q(y|x,θ) in y's own units, a few rows at a time."""
    c, log_jacobian = torch.tensor(y), 0.0
    if not is_classifier(fitted):
        c, log_jacobian = (
            fitted._target_scaling.standardise(c),
            fitted._target_scaling.scale.log().sum(),
        )
    x = fitted._inputs(X)
    for chunk in member_log_density_chunks(fitted.process_, fitted.sizes_, samples, x, c):
        yield chunk - log_jacobian


def _chain_losses(fitted: Any, samples: Mapping[str, Tensor], X: Any, y: np.ndarray) -> np.ndarray:
    chains, draws = next(iter(samples.values())).shape[:2]
    losses = [
        -log_mean_exp(chunk.unflatten(0, (chains, draws)).movedim(1, 0)).T.numpy()
        for chunk in member_log_densities(fitted, samples, X, y)
    ]
    return np.concatenate(losses)
