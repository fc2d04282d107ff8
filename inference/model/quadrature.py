"""Densities that need an integral, written so that no step depends on a parameter's value.

Pyro's own versions choose their formula, or their number of terms, in Python.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pyro.distributions import SineBivariateVonMises, Stable
from pyro.distributions import stable_log_prob as stable
from torch import Tensor
from torch.distributions.utils import lazy_property

_ANGLES = 256  # on half a circle: full precision up to Pyro's largest concentration, 10,000


@contextmanager
def fixed_quadrature() -> Iterator[None]:
    """Pyro's two classes use these versions meanwhile. The caller holds the lock of `isolated`.

    No handler could do it: a plate asks for the normaliser before any other handler sees the site.
    """
    before = vars(Stable)["log_prob"], vars(SineBivariateVonMises)["norm_const"]
    Stable.log_prob, SineBivariateVonMises.norm_const = _stable, lazy_property(norm_const)  # type: ignore[method-assign]
    try:
        yield
    finally:
        Stable.log_prob, SineBivariateVonMises.norm_const = before  # type: ignore[method-assign]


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
