"""What the priors and heads of Linear, Network and RBF have in common."""

import math
from numbers import Real
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppmodels.process.contract import Theta
from ppmodels.process.sizes import Sizes


def draw(theta: Theta, name: str, each: dist.TorchDistribution, *shape: int) -> Tensor:
    """Add to θ a site of independent entries."""
    theta[name] = pyro.sample(name, each.expand(shape).to_event())
    return theta[name]


def noise_prior() -> dist.TorchDistribution:
    """From 0.01 to 5 times a standardised target's spread, at two standard deviations."""
    return dist.LogNormal(-1.5, 1.55)


def draw_noise(theta: Theta, sizes: Sizes) -> None:
    """One overall scale, which the evidence can set, and each target's share of it."""
    if sizes.classes is None:
        draw(theta, "noise_scale", noise_prior())
    if sizes.targets is not None:
        draw(theta, "noise_ratio", dist.LogNormal(0.0, 1.5), sizes.targets)


def output_count(sizes: Sizes) -> int:
    if sizes.classes is None:
        return sizes.targets or 1
    return 1 if sizes.classes == 2 else sizes.classes


def for_each_class(outputs: Tensor) -> Tensor:
    """One output stands for two classes, of which the first has logit 0."""
    if outputs.shape[-1] > 1:
        return outputs
    return torch.cat([torch.zeros_like(outputs), outputs], dim=-1)


def check_prior_scale(scale: Any) -> None:
    if scale is not None and not (isinstance(scale, Real) and 0 < float(scale) < math.inf):
        raise ValueError(f"prior_scale must be None or a positive number, not {scale!r}.")
