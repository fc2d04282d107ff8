"""Judge an approximation by its importance weights (Vehtari, Simpson, Gelman, Yao, Gabry 2024)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.contract import Density
from ..model.chunks import at_once
from ..model.joint import LogJoint
from ..optimisers.curvature import evaluate
from ..results.runs import Run
from .base import Options
from .gaussian import GaussianFit

PARETO_K_BELOW = 0.7
_EVEN = 0.85  # the effective share of the draws
_ENOUGH_TO_JUDGE = 4000  # draws
_REMEDY = "Use method='nuts' if the answer matters."


@dataclass(frozen=True)
class Weighted:
    """Draws from an approximation at which the density is finite, and their smoothed weights."""

    z: Tensor
    log_density: Tensor
    log_approximation: Tensor
    weights: Tensor  # they add up to 1
    pareto_k: float
    outside: float  # the share of draws that were dropped

    @property
    def effective_size(self) -> float:
        return float(1 / self.weights.square().sum())

    def advice(self) -> list[str]:
        """Doubts about the draws, once they are weighted.

        k describes only the shape of the weights' tail. It can be large while they hardly differ.
        """
        if self.pareto_k <= PARETO_K_BELOW or self.effective_size > _EVEN * len(self.z):
            return []
        return [
            f"The approximation is unreliable (Pareto k is {self.pareto_k:.2f}; wanted: at most "
            f"{PARETO_K_BELOW}): the posterior has mass where it has almost none. {_REMEDY}"
        ]

    def unweighted_advice(self) -> list[str]:
        """Doubts about the draws as they are. Pareto k passes a Gaussian that is too wide."""
        if self.outside > 0.01:
            return [
                f"The posterior is zero on {self.outside:.0%} of the Gaussian; those draws were "
                f"made again. Put any hard limit into a site's support. {_REMEDY}"
            ]
        spread = (self.weights @ (self.z - self.weights @ self.z).square()).sqrt()
        factor = float((spread / self.z.std(0)).log().abs().max().exp())
        if self.advice() or factor < 1.5:
            return self.advice()
        return [
            "The approximation is unreliable: importance weights change a standard deviation by a "
            f"factor of {factor:.2g}. {_REMEDY}"
        ]

    def run(
        self, joint: LogJoint, density: Density, chosen: Tensor, found: dict[str, Any], **more: Any
    ) -> Run:
        """The run whose draws are those `chosen`, by indices of shape (chain, draw)."""
        statistics = {
            "log_density": self.log_density[chosen],
            "log_approximation": self.log_approximation[chosen],
        }
        found = {"pareto_k": self.pareto_k, "importance_ess": self.effective_size, **found}
        z = self.z[chosen].to(density.dtype)
        return Run(joint, z, density.backend, statistics, found, **more)


def weighted_draws(
    density: Density,
    mixture: Sequence[GaussianFit],
    options: Options,
    generator: np.random.Generator,
) -> Weighted:
    """At least as many draws as the options ask for, from an equal mixture of Gaussians."""
    enough = max(min(_ENOUGH_TO_JUDGE, 4 * at_once(density.size)), 200)
    wanted = max(options.num_chains * options.num_samples, enough)
    each = min(math.ceil(wanted / len(mixture)), at_once(density.size * len(mixture)))
    parts, kept, made = [], 0, 0
    while kept < wanted:
        if made > 100 * wanted:
            raise ValueError(
                "The model's density is zero on almost all of the approximation. Put any hard "
                "limit into a site's support, or use method='nuts'."
            )
        z = torch.cat([gaussian.draw(each, generator) for gaussian in mixture])
        log_q = torch.stack([gaussian.log_prob(z) for gaussian in mixture]).logsumexp(0)
        log_p = evaluate(density, z)[0]
        is_kept = (log_p + log_q).isfinite()
        parts.append([x[is_kept] for x in (z, log_p, log_q - math.log(len(mixture)))])
        kept, made = kept + len(parts[-1][0]), made + len(z)
    z, log_p, log_q = map(torch.cat, zip(*parts, strict=True))
    return Weighted(z, log_p, log_q, *smoothed(log_p - log_q), 1 - kept / made)


def first_draws(options: Options) -> Tensor:
    return torch.arange(options.num_chains * options.num_samples).view(options.num_chains, -1)


def smoothed(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Pareto-smoothed weights, and k."""
    from arviz_stats.base import array_stats  # slow, and sampling does not need it

    if log_ratios.max() - np.quantile(log_ratios.numpy(), 0.9) < 0.05:
        return log_ratios.softmax(0), 0.0  # no tail: k would be fitted to rounding errors
    with np.errstate(all="ignore"):
        # ArviZ takes log likelihoods, as for leaving one out, and negates them.
        log_weights, k = array_stats.psislw(-log_ratios.numpy())
    if not np.isfinite(k):
        return log_ratios.softmax(0), math.inf
    return torch.from_numpy(log_weights).softmax(0), float(k)


def elbo(density: Density, gaussian: GaussianFit, noise: Tensor) -> float:
    """The evidence lower bound of the Gaussian, cut to where the density is finite."""
    z = gaussian.at(noise)
    ratios = evaluate(density, z)[0] - gaussian.log_prob_at(noise)
    inside = ratios.isfinite().double().mean()
    # In the neck of a funnel, the draws are so close that rounding would decide their densities.
    is_resolved = (z.std(0) > 4 * torch.finfo(density.dtype).eps * gaussian.mean.abs()).all()
    if inside < 0.25 or not is_resolved:
        return -math.inf
    return float(ratios[ratios.isfinite()].mean() + inside.log())
