"""The predictive distribution of a fitted estimator: its quantiles, and where its spread is from.

A committee predicts a mixture, which can be skewed or have several modes, so nothing here assumes
that it is normal. Vector targets are treated one by one, on a last axis.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import is_classifier
from torch import Tensor

from ppmodels.estimators.draws import summarise
from ppmodels.estimators.members import member_chunks, member_thetas
from ppmodels.inference.model.isolation import isolated
from ppmodels.likelihoods.table import likelihood_of
from ppmodels.process.contract import in_float64

_DRAWS = 4096  # from heads that are not normal; a 5% tail's mass is then right to 0.0034
_ROWS_DRAWN_AT_ONCE = 512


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
    """summary(means, stds) of normal components, a few rows at a time and in their order.

    A head of any other shape is stood in for by its draws, as components with no spread.
    """
    thetas = member_thetas(regressor.process_, regressor.sizes_, regressor.posterior_.samples)
    with in_float64():
        head = regressor.process_.head(x[:1], {name: value[0] for name, value in thetas.items()})
    if likelihood_of(regressor.process_, regressor.sizes_).is_normal(head):
        return regressor._summarise_predictive(x, lambda outputs: summary(*outputs.unbind(-1)))
    chunks = _draws(regressor, thetas, x)
    return summarise(chunks, lambda draws: summary(draws, torch.zeros_like(draws)), len(x))


def _draws(regressor: Any, thetas: dict[str, Tensor], x: Tensor) -> Iterator[Tensor]:
    """(draws, rows) from the members' heads, a few rows at a time."""
    each = -(-_DRAWS // len(next(iter(thetas.values()))))

    def draw(theta: dict[str, Tensor], x: Tensor) -> Tensor:
        return regressor.process_.head(x, theta).sample((each,)).movedim(0, 1)

    for seed, rows in enumerate(x.split(_ROWS_DRAWN_AT_ONCE)):
        with isolated(seed=seed):
            draws = torch.cat(list(member_chunks(draw, thetas, rows)), dim=1)
        draws = draws.movedim(2, 1).flatten(0, 1)
        if regressor._gaussian is not None:  # Laplace's method stretches the head about its mean
            mean, wide = regressor._summarise_predictive(rows, lambda one: one[0]).unbind(-1)
            narrow = regressor._summarise(rows, lambda members: members[0, ..., 1])
            draws = mean + (draws - mean) * wide / narrow
        yield draws
