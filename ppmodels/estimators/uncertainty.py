"""The predictive distribution of a fitted estimator: its quantiles, and where its spread is from.

A committee predicts a mixture, which can be skewed or have several modes, so nothing here assumes
that it is normal. Vector targets are treated one by one, on a last axis.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import is_classifier
from torch import Tensor

from ppmodels.estimators.fits import summarise


def noise_and_ignorance(fitted: Any, X: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """What the members agree is random, and what they disagree on, for each row.

    For classes these are their mean entropy and the mutual information, in nats. For regression
    they are their mean variance and the variance of their means, in y's units squared.
    """

    def entropies(log_q: Tensor) -> Tensor:
        weighted = fitted._weighted(log_q)
        shares = weighted.logsumexp(-1).softmax(0)  # equal, unless the class prior was changed
        noise = (shares * torch.special.entr(weighted.softmax(-1)).sum(-1)).sum(0)
        total = torch.special.entr(fitted._log_mean(log_q).exp()).sum(-1)
        return torch.stack([noise, (total - noise).clamp(min=0)])

    def variances(outputs: Tensor) -> Tensor:
        means, stds = outputs.unbind(-1)
        parts = torch.stack([stds.square().mean(0), means.var(0, correction=0)])
        return parts * fitted._target_scaling.scale.square()

    split = entropies if is_classifier(fitted) else variances
    parts = fitted._summarise(fitted._inputs(X), lambda outputs: split(outputs).movedim(0, -1))
    return parts[..., 0].numpy(), parts[..., 1].numpy()


def predictive_cdf(regressor: Any, X: Any, y: Any) -> NDArray[np.float64]:
    """The probability of a target below each row's own y."""
    x = regressor._inputs(X)
    values = torch.tensor(np.asarray(regressor._checked_target(y, len(x)), dtype=float))
    c, done = regressor._target_scaling.standardise(values), 0

    def at_next_rows(means: Tensor, stds: Tensor) -> Tensor:
        nonlocal done
        done += means.shape[1]
        distances = c[done - means.shape[1] : done].reshape(means.shape[1:]) - means
        return torch.special.ndtr((distances / stds).nan_to_num(0)).mean(0)

    return _over_mixtures(regressor, x, at_next_rows).numpy()


def predictive_quantiles(regressor: Any, X: Any, levels: Sequence[float]) -> NDArray[np.float64]:
    """(levels, rows): the quantiles of the predictive distribution, in y's units."""

    def quantiles(means: Tensor, stds: Tensor) -> Tensor:
        if not stds.any():
            return torch.from_numpy(np.quantile(means.numpy(), levels, axis=0)).movedim(0, -1)
        return torch.stack([mixture_quantile(means, stds, level) for level in levels], -1)

    found = _over_mixtures(regressor, regressor._inputs(X), quantiles)
    return regressor._target_scaling.restore(found.movedim(-1, 0)).numpy()


def mixture_quantile(means: Tensor, stds: Tensor, level: float) -> Tensor:
    """Of the equal mixture of normals on the first axis: Newton's method, kept inside a bracket."""
    each = means + stds * torch.special.ndtri(means.new_tensor(level))
    low, high, value = each.amin(0), each.amax(0), each.median(0).values
    for _ in range(100):
        z = (value - means) / stds
        excess = torch.special.ndtr(z).mean(0) - level
        is_found = (excess.abs() < 1e-10) | (low == high)
        if is_found.all():
            break
        low, high = torch.where(excess < 0, value, low), torch.where(excess < 0, high, value)
        density = ((-z.square() / 2).exp() / stds).mean(0) / math.sqrt(2 * math.pi)
        newton = value - excess / density
        step = torch.where((low < newton) & (newton < high), newton, (low + high) / 2)
        value = torch.where(is_found, value, step)
    return value


def _over_mixtures(
    regressor: Any, x: Tensor, summary: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """summary(means, stds) of normal components, a few rows at a time and in their order."""
    return summarise(regressor._result.normal_chunks(x), lambda y: summary(*y.unbind(-1)), len(x))
