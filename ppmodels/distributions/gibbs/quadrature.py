"""Nodes and weights for integrals against any prior on one or two continuous dimensions.

The prior's support is mapped to all of space, where u = median + spread × sinh(t) reaches heavy
tails in few steps. The trapezium rule in t then converges exponentially for a smooth density.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to

from ppmodels.inference.model.isolation import isolated
from ppmodels.inference.model.promotion import Promotion

NODE_COUNTS = {1: (64, 128, 256, 512, 1024), 2: (32, 48, 64, 96)}  # on each axis, tried in turn
MASS_TOLERANCE = 1e-3
PILOT_DRAWS = 20_000
REACH = 1.75  # times the furthest pilot draw: 7 standard deviations of a normal


@dataclass(frozen=True)
class Nodes:
    prior: Distribution
    count: int
    to_support: Transform
    median: Tensor
    spread: Tensor
    first: Tensor
    step: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count,) * len(self.step)

    def indices(self) -> Tensor:
        """(nodes, dimensions): the place of each node on each axis."""
        axes = [torch.arange(self.count, dtype=self.step.dtype)] * len(self.step)
        return torch.cartesian_prod(*axes).reshape(-1, len(self.step))

    def at(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """c at whole or fractional indices, and the log of the prior's mass for each cell."""
        t = self.first + self.step * indices
        u = (self.median + self.spread * t.sinh()).reshape(-1, *self.prior.event_shape)
        with Promotion(t.dtype, t.device):
            c = self.to_support(u)
            log_density = self.prior.log_prob(c) + self.to_support.log_abs_det_jacobian(u, c)
        log_volume = (self.step * self.spread * t.cosh()).log().sum(-1)
        # Where c has rounded onto a bound the density may be infinite, but the mass is nothing.
        log_mass = (log_density + log_volume).nan_to_num(-1e30, -1e30, -1e30)
        return c.reshape(t.shape), log_mass


@lru_cache(maxsize=16)
def quadrature(prior: Distribution, count: int | None) -> tuple[Nodes, Tensor, Tensor]:
    """The coarsest grid on which the prior integrates to 1, its nodes, and their log masses."""
    with isolated(seed=0), torch.no_grad(), Promotion(torch.float64, torch.device("cpu")):
        to_support = _bijection(prior)
        u = to_support.inv(prior.sample(torch.Size([PILOT_DRAWS]))).reshape(PILOT_DRAWS, -1)
        u = u[u.isfinite().all(-1)]
        least, lower, median, upper, most = u.quantile(torch.linspace(0, 1, 5), dim=0)
        spread = upper - lower
        first, last = ((REACH * (end - median) / spread).asinh() for end in (least, most))
        for size in (count,) if count else NODE_COUNTS[u.shape[1]]:
            grid = Nodes(
                prior, size, to_support, median, spread, first, (last - first) / (size - 1)
            )
            nodes, log_mass = grid.at(grid.indices())
            total = float(log_mass.exp().sum())
            if abs(total - 1) < MASS_TOLERANCE:
                return grid, nodes, log_mass
    raise ValueError(
        f"The prior for c integrates to {total:.4f}, not 1, on {size} nodes an axis. Give more "
        "nodes, or a prior without jumps or narrow peaks inside its support."
    )


def check_prior(prior: Any, targets: int | None) -> None:
    if targets not in (None, 2):
        raise ValueError(f"c must be a number or a pair, but it has length {targets}.")
    shape = (2,) if targets else ()
    if prior is not None and not (
        isinstance(prior, TorchDistributionMixin)
        and (prior.batch_shape, prior.event_shape) == ((), shape)
    ):
        raise ValueError(
            f"cause_prior must be a Pyro distribution with no batch shape and event shape "
            f"{shape}, not {prior!r}."
        )


def check_covered(prior: Distribution, count: int | None, c: Tensor) -> None:
    """Refuse targets that the prior rules out, or that mostly lie beyond its outermost nodes."""
    _, nodes, _ = quadrature(prior, count)
    with Promotion(c.dtype, c.device):
        is_allowed = prior.support.check(c).all()  # type: ignore[union-attr]
    middle = c.median(0).values
    if not (is_allowed and ((nodes.amin(0) <= middle) & (middle <= nodes.amax(0))).all()):
        raise ValueError(
            f"y runs from {c.min():.3g} to {c.max():.3g}, outside the support or beyond the tails "
            f"of cause_prior, {prior}. Give cause_prior in the units of y."
        )


def _bijection(prior: Distribution) -> Transform:
    if isinstance(prior, torch.distributions.MixtureSameFamily):
        support = prior.component_distribution.support
    else:
        support = prior.support
    try:
        to_support = biject_to(support)
    except NotImplementedError:
        raise ValueError(f"The prior for c must be continuous, but it is {prior}.") from None
    shape = prior.event_shape
    if to_support.inverse_shape(shape) != shape or to_support.forward_shape(shape) != shape:
        raise ValueError(
            f"The prior for c must have one support, of full dimension, not {support}."
        )
    return to_support
