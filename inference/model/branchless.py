"""Some of Pyro's densities, written so that the same steps run at every value.

Pyro's own versions choose their formula, their elements or their number of terms in Python.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import stable_log_prob as stable
from torch import Tensor
from torch.distributions.utils import lazy_property

_ANGLES = 256  # on half a circle: full precision up to Pyro's largest concentration, 10,000


@contextmanager
def branchless_densities() -> Iterator[None]:
    """Pyro's classes use these versions meanwhile. The caller holds the lock of `isolated`.

    No handler could do it: a plate asks for a normaliser before any other handler sees the site.
    """
    ours = {
        (dist.Stable, "log_prob"): _stable,
        (dist.SineBivariateVonMises, "norm_const"): lazy_property(norm_const),
        (dist.NanMaskedNormal, "log_prob"): _normal_with_gaps,
        (dist.NanMaskedMultivariateNormal, "log_prob"): _multivariate_normal_with_gaps,
    }
    before = {(kind, name): vars(kind)[name] for kind, name in ours}
    try:
        for place, method in ours.items():
            setattr(*place, method)
        yield
    finally:
        for place, method in before.items():
            setattr(*place, method)


def _normal_with_gaps(fn: Any, value: Tensor) -> Tensor:
    is_seen = value.isfinite()
    return torch.where(is_seen, dist.Normal.log_prob(fn, torch.where(is_seen, value, 0)), 0)


def _multivariate_normal_with_gaps(fn: Any, value: Tensor) -> Tensor:
    """Each gap becomes an independent standard normal at 0, whose density is then taken off."""
    is_seen, size = value.isfinite(), value.shape[-1]
    are_seen = is_seen[..., None] & is_seen[..., None, :]
    covariance = torch.where(are_seen, fn.covariance_matrix, torch.eye(size))
    filled = dist.MultivariateNormal(torch.zeros(size), covariance, validate_args=False)
    log_prob = filled.log_prob(torch.where(is_seen, value - fn.loc, 0))
    return log_prob + (~is_seen).sum(-1).to(log_prob.dtype) * math.log(2 * math.pi) / 2


def log_sine_marginal(fn: Any, phi: Tensor) -> Tensor:
    """The first angle's density about its centre, up to a constant (Singh et al. 2002)."""
    pull = fn.psi_concentration.hypot(fn.correlation * phi.sin())
    return fn.phi_concentration * phi.cos() + torch.special.i0e(pull).log() + pull


def norm_const(fn: Any) -> Tensor:
    """The midpoint rule converges geometrically on a periodic function, and this one is even."""
    phi = (torch.arange(_ANGLES) + 0.5).view(-1, *[1] * fn.correlation.ndim) * math.pi / _ANGLES
    return log_sine_marginal(fn, phi).logsumexp(0) + math.log(4 * math.pi**2 / _ANGLES)


def _stable(fn: Any, value: Tensor) -> Tensor:
    """Pyro's integral fails near a stability of 1, so the density there is interpolated."""
    alpha, beta, x = torch.broadcast_tensors(fn.stability, fn.skew, (value - fn.loc) / fn.scale)
    if fn.coords == "S":  # Pyro 1.9.2 takes the tangent of the whole, which is no density
        x = torch.where(alpha == 1, x, x - beta * (math.pi / 2 * alpha).tan())
    gap = stable.alpha_near_one_tolerance
    is_near = (alpha - 1).abs() < gap
    above = _stable_away_from_one(torch.where(is_near, 1 + gap, alpha), beta, x)
    below = _stable_away_from_one(torch.full_like(alpha, 1 - gap), beta, x)
    return _interpolated(is_near, (alpha - 1) / gap, below, above) - fn.scale.log()


def _stable_away_from_one(alpha: Tensor, beta: Tensor, x: Tensor) -> Tensor:
    """The integral also fails near one value of x."""
    x = x + beta * (math.pi / 2 * alpha).tan()
    peak = stable._unsafe_alpha_stable_log_prob_at_zero(alpha, 0).exp()
    gap = torch.minimum(
        stable.value_near_zero_tolerance_alpha * alpha / (1 - alpha).abs(),
        stable.value_near_zero_tolerance_density / peak,
    )
    is_near = x.abs() < gap
    above = stable._unsafe_stable_log_prob(alpha, beta, torch.where(is_near, gap, x))
    below = stable._unsafe_stable_log_prob(alpha, beta, -gap)
    return _interpolated(is_near, x / gap, below, above)


def _interpolated(is_near: Tensor, place: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """Where `is_near`, the density at a place between −1 and 1. Elsewhere, `above`."""
    share = torch.where(is_near, (1 + place) / 2, 0.5)
    return torch.where(is_near, (above + share.log()).logaddexp(below + (-share).log1p()), above)
