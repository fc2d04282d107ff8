"""A number with several modes, or skewed noise: q(c|x) = Σₖ wₖ(x) N(mₖ(x), σₖ(x)²)."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.likelihoods.closed_form import ClosedForm
from ppmodels.likelihoods.normal import noise_prior, normal_cdf
from ppmodels.process.sites import draw
from ppmodels.process.sizes import Sizes, Theta

COMPONENTS = 3


class NormalMixture(ClosedForm):
    """Bishop's mixture density network. σₖ stays within e^±2 of noise_scale, so none collapses."""

    standardise_target = True

    def outputs(self, sizes: Sizes) -> int:
        if sizes.targets:
            raise ValueError("likelihood='mixture' takes one target: y must be a single column.")
        return 3 * COMPONENTS

    def output_units(
        self, sizes: Sizes, theta: Theta, mean: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_mean = torch.arange(3 * COMPONENTS) // COMPONENTS == 1
        return torch.where(is_mean, mean, 0.0), torch.where(is_mean, scale, 1.0)

    def prior(self, sizes: Sizes, hidden: int) -> Theta:
        return {"noise_scale": draw("noise_scale", noise_prior())}

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        return {"noise_scale": ("c",)}

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        logits, means, widths = outputs.chunk(3, -1)
        noise = theta["noise_scale"] * (2 * (widths / 3).tanh()).exp()
        return dist.MixtureSameFamily(dist.Categorical(logits=logits), dist.Normal(means, noise))

    def parameters(self, head: Any) -> Tensor:
        """The components are in units of the whole, which Laplace's method can then widen."""
        moments, each = self.summary(head), head.component_distribution
        mean, std = moments.split(1, -1)
        shape = head.mixture_distribution.probs, (each.loc - mean) / std, each.scale / std
        return torch.cat([moments, *shape], -1)

    def cdf(self, c: Tensor, *parameters: Tensor) -> Tensor:
        mean, std, *shape = parameters
        weights, means, stds = torch.stack(shape).chunk(3)
        return (weights * normal_cdf((c - mean) / std, means, stds)).sum(0)
