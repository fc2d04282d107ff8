"""The distributions of x given c that a pool of mixture components gives rise to."""

from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ppmodels.distributions.gaussian import Gaussian
from ppmodels.distributions.log_weights import relative_weights
from ppmodels.inference.model.log_prob import bounded_log_prob
from ppmodels.process.marginals import log_marginal


class Pooled(dist.TorchDistribution):
    """Σᵢ wᵢ Qᵢ(x). Unlike MixtureSameFamily, all the mixtures share one evaluation of each Qᵢ."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, log_weights: Tensor, components: Distribution) -> None:
        self.log_weights, self.components = log_weights, components
        super().__init__(log_weights.shape[:-1], components.event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        relative, shift = self._split_log_prob(value)
        return relative + shift

    def log_marginal(self, value: Tensor, known: Tensor) -> Tensor:
        each = log_marginal(self.components, value.unsqueeze(-2), known.unsqueeze(-2))
        relative, shift = self._mixed(each)
        return relative + shift

    def log_ratios(self, x: Tensor) -> Tensor:
        """(rows, mixtures): each mixture's log density at each row, less a term that all share."""
        return self._split_log_prob(x.unsqueeze(-2))[0]

    def _split_log_prob(self, value: Tensor) -> tuple[Tensor, Tensor]:
        return self._mixed(bounded_log_prob(self.components, value.unsqueeze(-2)))

    def _mixed(self, each: Tensor) -> tuple[Tensor, Tensor]:
        """`log_prob` in two terms. All mixtures share the second, which is huge for an outlier."""
        # With the exact maximum, a lone narrow component's huge gradient cancels exactly too.
        shift = each.amax(-1, keepdim=True).clamp(min=torch.finfo(each.dtype).min)
        weights, top = relative_weights(self.log_weights)
        return ((each - shift).exp() * weights).sum(-1).log() + top, shift.squeeze(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        which = dist.Categorical(logits=self.log_weights).sample(torch.Size(sample_shape))
        return _chosen(self.components.sample(which.shape), which)


class LinearFilters:
    """Joint Gaussians over (x, c), written as N(x; μᵢ, Σᵢ) N(c; aᵢ + bᵢ·(x − μᵢ), σᵢ²)."""

    def __init__(self, inputs: Gaussian, intercept: Tensor, slope: Tensor, noise: Tensor) -> None:
        self.inputs, self.intercept, self.slope, self.noise = inputs, intercept, slope, noise

    def log_density_of(self, x: Tensor) -> Tensor:
        """log Qᵢ(x) at each row, with the components on a last axis."""
        return self.inputs.log_prob(x.unsqueeze(-2))

    def targets_at(self, x: Tensor) -> dist.Normal:
        """Qᵢ(c|x) likewise."""
        return self.target_given(x.unsqueeze(-2))

    def given_known(self, x: Tensor, known: Tensor) -> tuple[Tensor, dist.Normal]:
        """Both, with the inputs that are not known summed out."""
        x, known = x.unsqueeze(-2), known.unsqueeze(-2)
        shift, variance = self.inputs.moments_along(self.slope, x, known)
        targets = dist.Normal(self.intercept + shift, (self.noise.square() + variance).sqrt())
        return self.inputs.log_marginal(x, known), targets

    def target_given(self, x: Tensor) -> dist.Normal:
        """Qᵢ(c|x), for an x of shape (..., 1 or components, inputs)."""
        shift = (self.slope * (x - self.inputs.loc)).sum(-1)
        return dist.Normal(self.intercept + shift, self.noise)

    def cross_covariance(self) -> Tensor:
        """Cov(x, c) = Σᵢ bᵢ."""
        return self.inputs.covariance_times(self.slope)

    def target(self) -> dist.Normal:
        """Qᵢ(c) = N(aᵢ, bᵢᵀ Σᵢ bᵢ + σᵢ²)."""
        variance = (self.slope * self.cross_covariance()).sum(-1) + self.noise.square()
        return dist.Normal(self.intercept, variance.sqrt())


class GivenTarget(dist.TorchDistribution):
    """Q(x|c) = Σᵢ wᵢ Qᵢ(x) Qᵢ(c|x) / Σᵢ wᵢ Qᵢ(c), for a continuous c."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, log_weights: Tensor, filters: LinearFilters, c: Tensor) -> None:
        self.log_weights, self.filters, self.c = log_weights, filters, c.unsqueeze(-1)
        self.log_shares = log_weights + filters.target().log_prob(self.c)
        super().__init__(c.shape, filters.inputs.event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        joint = self.filters.log_density_of(value) + self.filters.targets_at(value).log_prob(self.c)
        return (self.log_weights + joint).logsumexp(-1) - self.log_shares.logsumexp(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw a free pair, then move its x by the regression of x on the gap in c."""
        which = dist.Categorical(logits=self.log_shares).sample(torch.Size(sample_shape))
        x = self.filters.inputs.sample(which.shape)
        gap = (self.c - self.filters.target_given(x).sample()) / self.filters.target().variance
        return _chosen(x + gap[..., None] * self.filters.cross_covariance(), which)


def _chosen(draws: Tensor, which: Tensor) -> Tensor:
    return draws.take_along_dim(which[..., None, None], -2).squeeze(-2)
