"""Where a mixture's chains start: the generative fit to standardised data, by EM."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ppmodels.distributions.gaussian import VAGUE_VARIANCE, Gaussian, fit_gaussians, scale_of
from ppmodels.distributions.k_means import clusters
from ppmodels.distributions.log_weights import centred_log
from ppmodels.process.sizes import Theta

_MOST_ROWS = 2000
_ROUNDS = 10


def mixture_start(
    x: Tensor,
    c: Tensor,
    classes: int | None,
    count: int,
    covariance: str,
    least: Sequence[float] | None,
    seed: int,
) -> Theta:
    """EM for Q(x, c), from k-means on the pairs (x, c)."""
    generator = torch.Generator().manual_seed(seed)
    some = torch.randperm(len(x), generator=generator)[:_MOST_ROWS]
    x, c = x[some].double(), c[some]
    targets = c[:, None].double() if classes is None else torch.eye(classes).double()[c]
    shares = clusters(torch.cat([x, x.shape[1] ** 0.5 * targets], dim=1), count, seed)
    for _ in range(_ROUNDS):
        mean, log_width, shear = fit_gaussians(x, shares, covariance)
        if classes is None:
            sites, log_joint = _fit_filters(x, targets[:, 0], shares, mean)
        else:
            sites, log_joint = _fit_weights(targets, shares)
        pool = Gaussian(mean, scale_of(log_width, shear, x.shape[1], covariance, least))
        shares = (log_joint + pool.log_prob(x[:, None])).softmax(1)
    sites |= {"mean": mean, "log_width": log_width}
    return sites if shear is None else sites | {"shear": shear}


def _fit_weights(one_hot: Tensor, shares: Tensor) -> tuple[Theta, Tensor]:
    """The M step for classes, and log Q(i|c) at each row."""
    log_weight = centred_log(one_hot.T @ shares)
    sites = {"class_logit": centred_log(one_hot.sum(0)), "log_weight": log_weight}
    return sites, one_hot @ log_weight.log_softmax(-1)


def _fit_filters(x: Tensor, c: Tensor, shares: Tensor, mean: Tensor) -> tuple[Theta, Tensor]:
    """The M step for a continuous c, by ridge regression, and log Qᵢ Qᵢ(c|x) at each row."""
    counts, centred = shares.sum(0), x - mean[:, None]
    intercept = shares.T @ c / (counts + 1e-3)
    weighted, targets = (centred * shares.T[..., None]).mT, c - intercept[:, None]
    gram = weighted @ centred + torch.eye(x.shape[1], dtype=x.dtype)
    slope = torch.linalg.solve(gram, weighted @ targets[..., None])
    squares = (targets - (centred @ slope)[..., 0]).square().T
    log_noise = (((shares * squares).sum(0) + VAGUE_VARIANCE) / (counts + 1)).log() / 2
    sites = {
        "log_weight": centred_log(counts),
        "intercept": intercept,
        "slope": slope[..., 0],
        "log_noise_shared": log_noise.mean(),
        "log_noise": log_noise - log_noise.mean(),
    }
    return sites, sites["log_weight"] - log_noise - squares / (2 * log_noise).exp() / 2
