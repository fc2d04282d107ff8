"""The distributions of a Gibbs model: a standard normal b(x), tilted by exp(t · U(x))."""

import logging
import math
from collections.abc import Sequence
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ppmodels.distributions.gibbs.simulation import Potentials, by_mcmc, by_rejection, can_reject
from ppmodels.inference.errors import ConvergenceWarning, warn
from ppmodels.inference.model.chunks import at_once

LEAST_EFFECTIVE_DRAWS = 200  # a standard error of about 7% in Z

logger = logging.getLogger(__name__)


def log_tilts(exponents: Tensor) -> Tensor:
    """Terms whose logsumexp over the base draws, on axis 0, estimates log E_b exp(exponent)."""
    effective_draws = 1 / exponents.detach().softmax(0).square().sum(0)
    if not (effective_draws >= LEAST_EFFECTIVE_DRAWS).all():
        warn(
            f"The Monte Carlo estimate of Z(c) has an effective sample size below "
            f"{LEAST_EFFECTIVE_DRAWS}, so Q(c) and the density of x are unreliable. Use smaller "
            "output weights or more noise. To simulate x alone, pass c. The head is unaffected.",
            ConvergenceWarning,
        )
    return exponents - math.log(len(exponents))


class TiltedNormal(dist.TorchDistribution):
    """b(x) exp(t · U(x)) / Z(t), where t = tilts[which]. Z is a Monte Carlo estimate."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, potentials: Potentials, tilts: Tensor, which: Tensor) -> None:
        self.potentials = potentials
        self.tilts = tilts
        self.which = which
        super().__init__(which.shape, torch.Size([potentials.inputs]), validate_args=False)

    @classmethod
    def of(cls, potentials: Potentials, tilts: Tensor) -> "TiltedNormal":
        """From a tilt for each member of the batch, on the last axis."""
        batch = tilts.shape[:-1]
        which = torch.arange(batch.numel(), device=tilts.device).view(batch)
        return cls(potentials, tilts.reshape(-1, tilts.shape[-1]), which)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "TiltedNormal":
        return TiltedNormal(self.potentials, self.tilts, self.which.expand(batch_shape))

    @cached_property
    def method(self) -> str:
        """How `sample` draws: "rejection", which is exact, or "mcmc"."""
        with torch.no_grad():
            exact = can_reject(self.potentials, self.tilts[self.which.unique()])
        return "rejection" if exact else "mcmc"

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        which = self.which.expand(shape[:-1]).flatten()
        simulate = by_rejection if self.method == "rejection" else by_mcmc
        logger.info("Drawing %d rows of x by %s.", len(which), self.method)
        with torch.no_grad():
            return simulate(self.potentials, self.tilts[which]).reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        at_base = self.potentials.at_base_draws()
        log_z = torch.cat(
            [
                log_tilts(at_base @ part.T).logsumexp(0)
                for part in self.tilts.split(at_once(len(at_base)))
            ]
        )
        log_base = -(value.square() + math.log(2 * math.pi)).sum(-1) / 2
        exponent = (self.tilts[self.which] * self.potentials.function(value)).sum(-1)
        return log_base + exponent - log_z[self.which]


class NormalMixture(dist.TorchDistribution):
    """Σₘ wₘ N(meanₘ, scaleₘ²). Unlike MixtureSameFamily, no row holds a copy of the components.

    `means` and `scales` are (components, outputs). A lone output may be a number or a vector.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self,
        log_weights: Tensor,
        means: Tensor,
        scales: Tensor,
        is_vector: bool,
        batch_shape: Sequence[int] = (),
    ) -> None:
        self.log_weights = log_weights.log_softmax(0)
        self.means = means
        self.scales = scales
        event_shape = means.shape[1:] if is_vector else torch.Size()
        super().__init__(torch.Size(batch_shape), event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.real_vector if self.event_shape else constraints.real

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "NormalMixture":
        is_vector = bool(self.event_shape)
        return NormalMixture(self.log_weights, self.means, self.scales, is_vector, batch_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        batch = torch.Size(sample_shape) + self.batch_shape
        component = dist.Categorical(logits=self.log_weights).sample(batch)
        return dist.Normal(self.means[component], self.scales[component]).sample().reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        value, _ = torch.broadcast_tensors(value, torch.empty(self.shape()))
        components = dist.Normal(self.means, self.scales)
        parts = [
            (self.log_weights + components.log_prob(part).sum(-1)).logsumexp(-1)
            for part in value.reshape(-1, 1, self.means.shape[-1]).split(
                at_once(self.means.numel())
            )
        ]
        return torch.cat(parts).reshape(value.shape[: value.ndim - self.event_dim])
