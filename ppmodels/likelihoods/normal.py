"""Numbers with independent normal noise: q(c|x) = N(outputs, σ²)."""

import math
from typing import Any

import pyro.distributions as dist
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.likelihoods.closed_form import ClosedForm
from ppmodels.process.sites import draw, normal
from ppmodels.process.sizes import Sizes, Theta


def noise_prior() -> dist.TorchDistribution:
    """From 0.01 to 5 times a standardised target's spread, at two standard deviations."""
    return dist.LogNormal(-1.5, 1.55)


class Normal(ClosedForm):
    """σ = noise_scale × noise_ratio × exp(hidden · weight_noise).

    Only vector targets have ratios, whose geometric mean is 1. The last factor is there if the
    network offers hidden units to move the noise. If θ holds least_noise, σ² gains its square.
    """

    standardise_target = True

    def prior(self, sizes: Sizes, hidden: int) -> Theta:
        theta = {"noise_scale": draw("noise_scale", noise_prior())}
        if sizes.targets:
            theta["noise_ratio"] = draw("noise_ratio", dist.LogNormal(0.0, 1.5), sizes.targets)
        if hidden:
            # Narrow, or the noise would swell to excuse whatever the mean has not yet fitted.
            scale = 0.3 / math.sqrt(hidden)
            theta["weight_noise"] = normal("weight_noise", scale, hidden, self.outputs(sizes))
        return theta

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        return {"noise_scale": ("c",)}

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        noise = constant_noise(theta)
        is_vector = noise.ndim > 0
        if "weight_noise" in theta:
            noise = noise * (hidden @ theta["weight_noise"]).exp()
        if "least_noise" in theta:
            noise = (noise.square() + theta["least_noise"].square()).sqrt()
        if is_vector:
            return dist.Normal(outputs, noise).to_event(1)
        return dist.Normal(outputs.squeeze(-1), noise.squeeze(-1) if noise.ndim else noise)

    def fisher(self, head: Any) -> list[Tensor]:
        each = head.base_dist if head.event_shape else head
        return [each.mean / each.stddev.detach(), math.sqrt(2) * each.stddev.log()]

    def cdf(self, c: Tensor, *parameters: Tensor) -> Tensor:
        return normal_cdf(c, *parameters)


def normal_cdf(c: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return (mean - c).div_(std).mul_(math.sqrt(0.5)).erfc_().div_(2)


def constant_noise(theta: Theta) -> Tensor:
    """The part of σ that does not vary with x, in the shape of c."""
    if "noise_ratio" not in theta:
        return theta["noise_scale"]
    log_ratio = theta["noise_ratio"].log()
    return theta["noise_scale"] * (log_ratio - log_ratio.mean()).exp()
