"""The density of a row's known inputs, with its missing ones summed out."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributions

from ppmodels.inference.model.log_prob import bounded_log_prob

_RIDGE = 1e-7  # of each variance; many inputs' covariance can be singular to within rounding


class NoMarginal(ValueError):
    """The process cannot sum out what is missing."""


def log_marginal(fn: Any, x: Tensor, known: Tensor) -> Tensor:
    """`fn.log_prob(x)` for the `known` entries alone. The others hold 0.

    A distribution of any other kind can say how, by a method `log_marginal(x, known)`.
    """
    if hasattr(fn, "log_marginal"):
        return fn.log_marginal(x, known)
    if isinstance(fn, distributions.Independent) and not fn.base_dist.event_shape:
        return torch.where(known, bounded_log_prob(fn.base_dist, x, known), 0).sum(-1)
    if isinstance(fn, distributions.MultivariateNormal):
        root = fn._unbroadcasted_scale_tril  # classes that share it share its factorisations
        return GivenKnown.of(x - fn.loc, root @ root.mT, known).log_density
    if isinstance(fn, distributions.LowRankMultivariateNormal):
        return GivenKnown.of(x - fn.loc, fn.covariance_matrix, known).log_density
    if isinstance(fn, distributions.MixtureSameFamily):
        each = log_marginal(fn.component_distribution, x.unsqueeze(-2), known.unsqueeze(-2))
        return (fn.mixture_distribution.logits + each).logsumexp(-1)
    raise NoMarginal(
        f"X has missing values, which the joint objective sums out, but a {type(fn).__name__} has "
        "no known marginals. Use an effect of independent columns (.to_event(1)), a multivariate "
        "normal or a mixture of those; or impute the values first, as SimpleImputer does."
    )


class GivenKnown(NamedTuple):
    """A multivariate normal, given the known entries of each row."""

    gaps: Tensor  # x less its mean, and 0 where it is missing
    covariance: Tensor
    known: Tensor
    root: Tensor  # of the known entries' covariance, with the identity in place of the others
    white: Tensor  # root⁻¹ gaps

    @classmethod
    def of(cls, gaps: Tensor, covariance: Tensor, known: Tensor) -> "GivenKnown":
        identity = torch.eye(gaps.shape[-1], dtype=gaps.dtype, device=gaps.device)
        both = known[..., :, None] & known[..., None, :]
        root = torch.linalg.cholesky(
            torch.where(both, covariance * (1 + _RIDGE * identity), identity)
        )
        gaps = torch.where(known, gaps, 0)
        white = torch.linalg.solve_triangular(root, gaps[..., None], upper=False)
        return cls(gaps, covariance, known, root, white)

    @property
    def log_density(self) -> Tensor:
        log_widths = self.root.diagonal(0, -2, -1).log() + math.log(math.tau) / 2
        return -torch.where(self.known, self.white[..., 0].square() / 2 + log_widths, 0).sum(-1)

    def moments(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and covariance of (x less its mean) @ slopes, which are (inputs, outputs)."""
        known = self.known[..., None]
        of_missing = torch.where(known, 0, slopes)
        cross = self.covariance @ of_missing
        explained = torch.linalg.solve_triangular(self.root, cross * known, upper=False)
        mean = (self.gaps[..., None] * slopes + self.white * explained).sum(-2)
        return mean, of_missing.mT @ cross - explained.mT @ explained
