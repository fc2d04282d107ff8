"""Starting points for mixtures and hidden Markov models, from standardised data."""

import torch
from torch import Tensor

from ppmodels.distributions.components import Gaussian, free_entries, scale_of
from ppmodels.process.contract import Theta
from ppmodels.process.sizes import Sizes

_MOST_ROWS = 2000
_ROUNDS = 10
_VAGUE_VARIANCE = 0.1  # with the weight of one row, so that no component starts collapsed


def k_means(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Each point's cluster, one-hot. Clusters may be empty if few points are distinct."""
    if len(points) > _MOST_ROWS:
        some = points[torch.randperm(len(points), generator=generator)[:_MOST_ROWS]]
    else:
        some = points
    centres, gaps = some[:0], torch.ones_like(some[:, 0])
    for _ in range(count):  # k-means++
        centres = torch.cat([centres, some[torch.multinomial(gaps, 1, generator=generator)]])
        gaps = torch.cdist(some, centres).amin(1).square() + 1e-12
    members = torch.eye(count, dtype=points.dtype)
    for _ in range(_ROUNDS):
        shares = members[torch.cdist(some, centres).argmin(1)]
        centres = (shares.T @ some + 1e-6 * centres) / (shares.sum(0)[:, None] + 1e-6)
    return members[torch.cdist(points, centres).argmin(1)]


def fit_gaussians(
    x: Tensor, shares: Tensor, covariance: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The M step: means, log widths and shears from `shares` of shape (rows, components)."""
    counts = shares.sum(0)[:, None]
    mean = (shares.T @ x + 1e-3 * x.mean(0)) / (counts + 1e-3)
    gaps = (x - mean[:, None]) * shares.T[..., None].sqrt()
    if not free_entries(covariance, x.shape[1])[1]:
        variance = (gaps.square().sum(1) + _VAGUE_VARIANCE) / (counts + 1)
        if covariance == "spherical":
            variance = variance.mean(-1, keepdim=True)
        return mean, variance.log() / 2, None
    scatter = gaps.mT @ gaps + _VAGUE_VARIANCE * torch.eye(x.shape[1], dtype=x.dtype)
    factor = torch.linalg.cholesky(scatter / (counts[..., None] + 1))
    widths = factor.diagonal(0, -2, -1)
    rows, columns = torch.tril_indices(x.shape[1], x.shape[1], offset=-1)
    return mean, widths.log(), (factor / widths[..., None])[:, rows, columns]


def mixture_start(
    x: Tensor, c: Tensor, classes: int | None, count: int, covariance: str, seed: int
) -> Theta:
    """EM for Q(x, c), from k-means on the pairs (x, c)."""
    generator = torch.Generator().manual_seed(seed)
    some = torch.randperm(len(x), generator=generator)[:_MOST_ROWS]
    x, c = x[some].double(), c[some]
    targets = c[:, None].double() if classes is None else torch.eye(classes).double()[c]
    shares = k_means(torch.cat([x, x.shape[1] ** 0.5 * targets], dim=1), count, generator)
    for _ in range(_ROUNDS):
        mean, log_width, shear = fit_gaussians(x, shares, covariance)
        if classes is None:
            sites, log_joint = _fit_filters(x, targets[:, 0], shares, mean)
        else:
            sites, log_joint = _fit_weights(targets, shares)
        pool = Gaussian(mean, scale_of(log_width, shear, x.shape[1], covariance))
        shares = (log_joint + pool.log_prob(x[:, None])).softmax(1)
    sites |= {"mean": mean, "log_width": log_width}
    return sites if shear is None else sites | {"shear": shear}


def centred_log(counts: Tensor) -> Tensor:
    """Log weights of mean zero, in proportion to the counts with a half added."""
    logs = (counts + 0.5).log()
    return logs - logs.mean(-1, keepdim=True)


def _fit_weights(one_hot: Tensor, shares: Tensor) -> tuple[Theta, Tensor]:
    """The M step for classes, and log Q(i|c) at each row."""
    log_weight = centred_log(one_hot.T @ shares)
    sites = {"class_logit": centred_log(one_hot.sum(0)), "log_weight": log_weight}
    return sites, one_hot @ log_weight.log_softmax(-1)


def _fit_filters(x: Tensor, c: Tensor, shares: Tensor, mean: Tensor) -> tuple[Theta, Tensor]:
    """The M step for a continuous c, by ridge regression, and log Qᵢ Qᵢ(c|x) at each row."""
    counts, gaps = shares.sum(0), x - mean[:, None]
    intercept = shares.T @ c / (counts + 1e-3)
    weighted, targets = (gaps * shares.T[..., None]).mT, c - intercept[:, None]
    gram = weighted @ gaps + torch.eye(x.shape[1], dtype=x.dtype)
    slope = torch.linalg.solve(gram, weighted @ targets[..., None])
    squares = (targets - (gaps @ slope)[..., 0]).square().T
    log_noise = (((shares * squares).sum(0) + _VAGUE_VARIANCE) / (counts + 1)).log() / 2
    sites = {
        "log_weight": centred_log(counts),
        "intercept": intercept,
        "slope": slope[..., 0],
        "log_noise_shared": log_noise.mean(),
        "log_noise": log_noise - log_noise.mean(),
    }
    return sites, sites["log_weight"] - log_noise - squares / (2 * log_noise).exp() / 2


def chain_start(
    x: Tensor, c: Tensor, sizes: Sizes, states: int, covariance: str, in_order: bool, seed: int
) -> Theta:
    """Each class's Gaussians, as (classes, states, ...), from one hard assignment of the steps.

    States are equal stretches of each sequence if they come `in_order`. Otherwise they are clusters
    of the steps, standardised class by class, so that every class has a use for every state.
    """
    is_real = x[..., -1] > 0
    values, labels = x[..., :-1][is_real].double(), c[:, None].expand_as(is_real)[is_real]
    groups = [labels == label for label in range(sizes.classes or 0)]
    if in_order:
        progress = (is_real.cumsum(1) - 1) / is_real.sum(1, keepdim=True)
        shares = torch.eye(states).double()[(progress[is_real] * states).long()]
    else:
        within = values.clone()
        for own in filter(torch.any, groups):
            gaps = values[own] - values[own].mean(0)
            within[own] = gaps / (gaps.square().mean(0) + 1e-6).sqrt()
        shares = k_means(within, states, torch.Generator().manual_seed(seed))
    rows = [own if own.any() else ~own for own in groups]
    fits = zip(*(fit_gaussians(values[own], shares[own], covariance) for own in rows), strict=True)
    names = ("mean", "log_width", "shear")
    return {n: torch.stack(fit) for n, fit in zip(names, fits, strict=True) if fit[0] is not None}
