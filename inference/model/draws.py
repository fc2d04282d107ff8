"""Draws that follow a distribution's own density, and that `vmap` can make.

The stock samplers are wrong for LKJ, for the bivariate von Mises and for tiny concentrations, and
some loop until they accept.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.stable import _standard_stable
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    MixtureSameFamily,
    TransformedDistribution,
    VonMises,
    Wishart,
)

from .bijections import Sphere, bijection, support_of
from .branchless import log_sine_marginal
from .log_space import unconstrained
from .sites import WRAPPERS, Site

_CELLS = 4096
_VON_MISES_TRIES = 32  # each is accepted with probability over 0.65


def draw(fn: Any) -> Tensor:
    """Like `fn.sample()`. Raises NotImplementedError if the distribution has no sampler."""
    if isinstance(fn, WRAPPERS) and not isinstance(fn, ExpandedDistribution):
        return draw(fn.base_dist)
    if exact := unconstrained(fn):
        return bijection(fn)(exact.draw())
    sampler = type(fn).sample
    if sampler is MixtureSameFamily.sample:
        return _of_one_component(fn, draw(fn.component_distribution))
    if sampler is TransformedDistribution.sample:
        return ComposeTransform(fn.transforms)(draw(fn.base_dist))
    if sampler is VonMises.sample:
        return _von_mises(fn)
    if sampler is dist.TruncatedPolyaGamma.sample:  # Pyro's own is a short series
        return _by_quadrature(fn.log_prob, 0, fn.truncation_point, fn.batch_shape)
    if sampler is dist.SineBivariateVonMises.sample:
        return _sine_von_mises(fn)
    if isinstance(fn, dist.ProjectedNormal) and type(fn).rsample is dist.ProjectedNormal.rsample:
        return Sphere()(fn.concentration + torch.randn_like(fn.concentration))
    if isinstance(fn, dist.Stable) and type(fn).rsample is dist.Stable.rsample:
        angle, length = math.pi * (torch.rand_like(fn.loc) - 0.5), -torch.rand_like(fn.loc).log()
        return fn.loc + fn.scale * _standard_stable(fn.stability, fn.skew, angle, length, fn.coords)
    if sampler is dist.SineSkewed.sample:
        offset = draw(fn.base_dist) - fn.base_dist.mean
        skew = (fn.skewness * offset.sin()).sum(-1, keepdim=True)
        side = torch.where(2 * torch.rand_like(skew) < 1 + skew, 1, -1)
        return bijection(fn)(fn.base_dist.mean + side * offset)
    if isinstance(fn, Wishart) and type(fn).rsample is Wishart.rsample:
        return fn._bartlett_sampling()
    if sampler is dist.BetaBinomial.sample:
        return dist.Binomial(fn.total_count, draw(fn._beta)).sample()
    if sampler is dist.DirichletMultinomial.sample:
        total = int(fn.total_count.max())
        if fn.total_count.min() == total:
            return dist.Multinomial(total, draw(fn._dirichlet)).sample()
    return fn.sample()


def draw_unconstrained(fn: Any) -> Tensor:
    """z, such that `bijection(fn)(z)` is a draw. It is right even where that value saturates."""
    if isinstance(fn, WRAPPERS) and not isinstance(fn, ExpandedDistribution):
        return draw_unconstrained(fn.base_dist)
    if exact := unconstrained(fn):
        return exact.draw()
    if type(fn).sample is MixtureSameFamily.sample:
        components = fn.component_distribution
        if support_of(fn) is support_of(components):
            return _of_one_component(fn, draw_unconstrained(components))
    if support_of(fn) is dist.constraints.sphere:
        return Sphere().with_drawn_length(draw(fn))
    return bijection(fn).inv(draw(fn))


class DrawLatents(Messenger):
    """Draws every site that has no value yet by `draw`, for a forward run of a model."""

    def _pyro_sample(self, msg: Site) -> None:
        is_plain = isinstance(msg["fn"], Distribution) and not (msg["args"] or msg["kwargs"])
        if msg["value"] is None and is_plain and not site_is_subsample(msg):
            msg["value"] = draw(msg["fn"])


def _of_one_component(fn: MixtureSameFamily, of_each: Tensor) -> Tensor:
    axis, chosen = len(fn.batch_shape), fn.mixture_distribution.expand(fn.batch_shape).sample()
    index = chosen.view(*chosen.shape, *[1] * (of_each.ndim - axis))
    return of_each.take_along_dim(index, axis).squeeze(axis)


def _by_quadrature(
    log_density: Callable[[Tensor], Tensor], low: float, high: float, shape: torch.Size
) -> Tensor:
    """Draws of a scalar, each a cell of a fine grid and a point within that cell."""
    width = (high - low) / _CELLS
    middles = low + width * (torch.arange(_CELLS) + 0.5).view(-1, *[1] * len(shape))
    cumulative = log_density(middles).softmax(0).cumsum(0)
    cell, within = torch.rand((2, *shape), dtype=cumulative.dtype)
    return low + width * ((cumulative < cell).sum(0) + within)


def _sine_von_mises(fn: Any) -> Tensor:
    """φ from its marginal, and then ψ given φ, which is von Mises (Singh et al. 2002)."""
    phi = _by_quadrature(partial(log_sine_marginal, fn), -math.pi, math.pi, fn.batch_shape)
    along, across = fn.psi_concentration, fn.correlation * phi.sin()
    psi = _von_mises(VonMises(across.atan2(along), across.hypot(along)))
    return bijection(fn)(torch.stack([fn.phi_loc + phi, fn.psi_loc + psi], -1))


def _von_mises(fn: VonMises) -> Tensor:
    """Rejection from a wrapped Cauchy (Best and Fisher 1979), with a fixed number of tries."""
    kappa = fn.concentration.clamp(min=1e-8)
    root = (1 + 4 * kappa.square()).sqrt()
    r = (1 + root) / (2 * kappa)
    cosine = torch.ones_like(kappa)
    for _ in range(_VON_MISES_TRIES):
        turn = (math.pi * torch.rand_like(kappa)).cos()
        proposed = (1 + r * turn) / (r + turn)
        c = kappa * (r - proposed)
        cosine = torch.where(torch.rand_like(kappa) < c * (1 - c).exp(), proposed, cosine)
    side = torch.where(torch.rand_like(kappa) < 0.5, -1, 1)
    return bijection(fn)(fn.loc + side * cosine.clamp(-1, 1).acos())
