"""Priors whose mass lies beyond floating point, as distributions of the unconstrained value z.

Half of Gamma(0.001, 0.001) is below 1e-300, and half of Beta(0.001, 0.001) within 1e-16 of one.
Their density and their draws are therefore worked out for z, and never pass through the value.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as stock
from torch.distributions import Distribution, TransformedDistribution, constraints
from torch.distributions.transforms import ExpTransform, SigmoidTransform, StickBreakingTransform
from torch.nn.functional import logsigmoid

from .bijections import Simplex, elementwise, has_usual_support, log_sech_squared, support_of


class Unconstrained(NamedTuple):
    """The distribution of z, with the Jacobian of `bijection` included."""

    log_prob: Callable[[Tensor], Tensor]
    draw: Callable[[], Tensor]


def _exponential(like: Tensor) -> Tensor:
    return -(-torch.rand_like(like)).log1p()


def _log_gamma(concentration: Tensor) -> Tensor:
    """The log of a Gamma(a, 1) draw, which is Gamma(a + 1, 1) × Uniform^(1/a)."""
    boosted = torch._standard_gamma(concentration + 1).log()
    return boosted - _exponential(concentration) / concentration


def _log_beta_function(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def _gamma(fn: Any, sign: int = 1) -> Unconstrained:
    a, rate = fn.concentration, fn.rate
    return Unconstrained(
        lambda z: a * (sign * z + rate.log()) - rate * (sign * z).exp() - a.lgamma(),
        lambda: sign * (_log_gamma(a) - rate.log()),
    )


def _weibull(fn: Any) -> Unconstrained:
    k, log_scale = fn.concentration, fn.scale.log()
    return Unconstrained(
        lambda z: k.log() + k * (z - log_scale) - (k * (z - log_scale)).exp(),
        lambda: log_scale + _log_gamma(torch.ones_like(k)) / k,
    )


def _beta(fn: Any) -> Unconstrained:
    a, b = (x.expand(fn.batch_shape) for x in (fn.concentration1, fn.concentration0))
    return Unconstrained(
        lambda z: a * logsigmoid(z) + b * logsigmoid(-z) - _log_beta_function(a, b),
        lambda: _log_gamma(a) - _log_gamma(b),
    )


def _dirichlet(fn: Any) -> Unconstrained:
    a, simplex = fn.concentration, Simplex()

    def log_prob(z: Tensor) -> Tensor:
        return (a * simplex.logarithms(z) - a.lgamma()).sum(-1) + a.sum(-1).lgamma()

    def draw() -> Tensor:  # each break of the stick is an independent Beta
        rest = a[..., 1:].flip(-1).cumsum(-1).flip(-1)
        return _log_gamma(a[..., :-1]) - _log_gamma(rest) + simplex.offsets(rest)

    return Unconstrained(log_prob, draw)


def _lkj(fn: Any) -> Unconstrained:
    """The partial correlations tanh z are independent, each a Beta(a, a) on (−1, 1).

    See Lewandowski, Kurowicka and Joe (2009), section 2.4.
    """
    columns = torch.tril_indices(fn.dim, fn.dim, -1)[1]
    a = fn.concentration.expand(fn.batch_shape)[..., None] + (fn.dim - 2 - columns) / 2
    log_normaliser = a.lgamma() + math.lgamma(0.5) - (a + 0.5).lgamma()
    return Unconstrained(
        lambda z: (a * log_sech_squared(z) - log_normaliser).sum(-1),
        lambda: (_log_gamma(a) - _log_gamma(a)) / 2,
    )


_FAMILIES: dict[type[Distribution], Callable[[Any], Unconstrained]] = {
    stock.Gamma: _gamma,
    stock.InverseGamma: lambda fn: _gamma(fn, sign=-1),
    stock.Weibull: _weibull,
    stock.Beta: _beta,
    dist.AffineBeta: _beta,
    stock.Dirichlet: _dirichlet,
    stock.LKJCholesky: _lkj,
    dist.LKJ: _lkj,
}
_SAME_AS_BIJECTION = (ExpTransform, SigmoidTransform, StickBreakingTransform)


def unconstrained(fn: Distribution) -> Unconstrained | None:
    """None unless `fn` is one of these families, with its own density and support unchanged."""
    if not has_usual_support(fn):
        return None
    for family, describe in _FAMILIES.items():
        if isinstance(fn, family) and type(fn).log_prob is family.log_prob:
            return describe(fn)
    if isinstance(fn, TransformedDistribution) and is_mapped_like_z(fn):  # such as LogNormal
        return Unconstrained(fn.base_dist.log_prob, fn.base_dist.sample)
    return None


def is_mapped_like_z(fn: TransformedDistribution) -> bool:
    return (
        type(fn).log_prob is TransformedDistribution.log_prob
        and len(fn.transforms) == 1
        and type(fn.transforms[0]) in _SAME_AS_BIJECTION
        and support_of(fn) is elementwise(fn.transforms[0].codomain)
        and support_of(fn.base_dist) is constraints.real
    )
