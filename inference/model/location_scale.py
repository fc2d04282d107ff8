"""Where a prior puts its unconstrained value z, and how widely, in terms of its parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyro.distributions as dist
from torch import Tensor
from torch import distributions as stock
from torch.distributions import Distribution, TransformedDistribution

from .bijections import has_usual_support
from .log_space import is_mapped_like_z, unconstrained
from .sites import WRAPPERS, unwrapped


class LocationScale(NamedTuple):
    """z = location + scale × u, where the density of u hardly depends on the parameters.

    With a `factor`, z = location + factor @ u, and the scale is that triangle's diagonal.
    """

    location: Tensor
    scale: Tensor
    log_prob: Callable[[Tensor], Tensor]  # of each element of u
    factor: Tensor | None = None


def _standard(family: Any) -> Callable[[Any], LocationScale]:
    return lambda fn: LocationScale(fn.loc, fn.scale, family(0.0, 1.0).log_prob)


def _multivariate_normal(fn: Any) -> LocationScale:
    factor = fn._unbroadcasted_scale_tril
    return LocationScale(fn.loc, factor.diagonal(0, -2, -1), dist.Normal(0.0, 1.0).log_prob, factor)


def _around_mode(fn: Any, mode: Tensor, variance: Tensor) -> LocationScale:
    """For a family whose z is nearly normal when it is narrow."""
    exact, scale = unconstrained(fn), variance.sqrt()
    assert exact is not None
    return LocationScale(mode, scale, lambda u: exact.log_prob(mode + scale * u) + scale.log())


def _gamma(fn: Any, sign: int = 1) -> LocationScale:
    return _around_mode(fn, sign * (fn.concentration / fn.rate).log(), 1 / fn.concentration)


def _beta(fn: Any) -> LocationScale:
    a, b = fn.concentration1, fn.concentration0
    return _around_mode(fn, (a / b).log(), 1 / a + 1 / b)


_FAMILIES: dict[type[Distribution], Callable[[Any], LocationScale]] = {
    **{
        family: _standard(family)
        for family in (stock.Normal, stock.Cauchy, stock.Laplace, dist.Logistic, dist.SoftLaplace)
    },
    stock.StudentT: lambda fn: LocationScale(fn.loc, fn.scale, dist.StudentT(fn.df).log_prob),
    stock.MultivariateNormal: _multivariate_normal,
    stock.Gamma: _gamma,
    stock.InverseGamma: lambda fn: _gamma(fn, sign=-1),
    stock.Beta: _beta,
}


def location_scale(fn: Distribution) -> LocationScale | None:
    """None unless `fn` is one of these families, unchanged, or is made of one as LogNormal is."""
    fn = unwrapped(fn)
    if not has_usual_support(fn):
        return None
    for family, describe in _FAMILIES.items():
        if isinstance(fn, family) and type(fn).log_prob is family.log_prob:
            return describe(fn)
    is_mapped = isinstance(fn, TransformedDistribution) and is_mapped_like_z(fn)
    if is_mapped and not fn.event_shape and not isinstance(fn.base_dist, WRAPPERS):
        return location_scale(fn.base_dist)
    return None
