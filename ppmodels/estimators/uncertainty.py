"""The predictive distribution of a fitted estimator: its quantiles, and where its spread is from.

A committee predicts a mixture, which can be skewed or have several modes, so nothing here assumes
that it is normal. Vector targets are treated one by one, on a last axis.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import is_classifier
from torch import Tensor

from ppmodels.estimators.fits import summarise
from ppmodels.estimators.target import Target
from ppmodels.likelihoods.closed_form import ClosedForm

_LOG_OF_NOTHING = -700.0  # in place of −∞, which times a probability of 0 would be NaN


def noise_and_ignorance(fitted: Any, X: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """What the members agree is random, and what they disagree on, for each row.

    For classes these are their mean entropy and the mutual information, in nats. For regression
    they are their mean variance and the variance of their means, in y's units squared.
    """

    def entropies(log_q: Tensor) -> Tensor:
        return _entropies_and_mean(fitted, log_q)[:, :2].T

    def variances(outputs: Tensor) -> Tensor:
        means, stds, _, unit = fitted._target.moments(outputs)
        parts = [stds.square().mean(0), (means - means.mean(0)).square().mean(0)]
        return torch.stack(parts) * unit.square()

    split = entropies if is_classifier(fitted) else variances
    parts = fitted._summarise(fitted._rows(X), lambda outputs: split(outputs).movedim(0, -1))
    return parts[..., 0].numpy(), parts[..., 1].numpy()


def probabilities_and_ignorance(
    classifier: Any, X: Any
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """`predict_proba` and the members' disagreement, in one pass over them."""
    found = classifier._summarise(classifier._rows(X), partial(_entropies_and_mean, classifier))
    q = classifier.predict_proba(X) if classifier._result.has_closed_form else found[:, 2:].numpy()
    return q, found[:, 1].numpy()


def _entropies_and_mean(fitted: Any, log_q: Tensor) -> Tensor:
    """For each row: the noise, the ignorance, and then each class's mean probability."""
    shares, log_q = fitted._reweighted(log_q)
    q = log_q.exp().mul_(shares)
    mean = q.sum(0)
    noise = -q.mul_(log_q.clamp(min=_LOG_OF_NOTHING)).sum(0).sum(-1)
    ignorance = (torch.special.entr(mean).sum(-1) - noise).clamp(min=0)
    return torch.column_stack([noise, ignorance, mean])


def predictive_cdf(regressor: Any, X: Any, y: Any) -> NDArray[np.float64]:
    """The probability of a target below each row's own y, plus half that of y itself."""
    x = regressor._rows(X)
    values = torch.tensor(np.asarray(regressor._checked_target(y, len(x)), dtype=float))
    target, done = regressor._target, 0
    c = target.standardise(values).nan_to_num(-torch.inf)  # from the log of a negative number
    form, chunks = regressor._components(x)

    def at_next_rows(chunk: Tensor) -> Tensor:
        nonlocal done
        own = c[done : (done := done + chunk.shape[1])]
        if form is None:
            return ((own - chunk).sign().mean(0) + 1) / 2
        return form.rank(own, *chunk.unbind(-1))

    ranks = summarise(chunks, at_next_rows, len(x))
    if target.knee is not None:
        at_zero = torch.where((values == 0) & (target.knee == 0), ranks / 2, 0)
        ranks = torch.where((values <= 0) & (target.knee >= 0), at_zero, ranks)
    return ranks.numpy()


def predictive_quantiles(regressor: Any, X: Any, levels: Sequence[float]) -> NDArray[np.float64]:
    """(levels, rows): the quantiles of the predictive distribution, in y's units."""
    x = regressor._rows(X)
    form, chunks = regressor._components(x)
    found = summarise(chunks, partial(_quantiles, regressor._target, form, levels), len(x))
    return found.movedim(-1, 0).numpy()


def moments_and_quantiles(regressor: Any, X: Any, levels: Sequence[float]) -> NDArray[np.float64]:
    """(2 + levels, rows): the mean, the standard deviation and the quantiles, in one pass."""
    x, target = regressor._rows(X), regressor._target
    form, chunks = regressor._components(x)

    def summary(chunk: Tensor) -> Tensor:
        return torch.cat([target.mean_and_std(chunk), _quantiles(target, form, levels, chunk)], -1)

    if form is None:
        moments = regressor.predict(X, return_std=True)
        return np.concatenate([moments, predictive_quantiles(regressor, X, levels)])
    return summarise(chunks, summary, len(x)).movedim(-1, 0).numpy()


def _quantiles(
    target: Target, form: ClosedForm | None, levels: Sequence[float], chunk: Tensor
) -> Tensor:
    if form is None:
        found = torch.from_numpy(np.quantile(chunk.numpy(), levels, 0, method="inverted_cdf"))
    else:
        found = form.quantiles(levels, *chunk.movedim(-1, 0).contiguous()).movedim(-1, 0)
    return target.restore(found).movedim(0, -1)
