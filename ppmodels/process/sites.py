"""Short ways to write a prior's sites, each a tensor of independent entries."""

import math
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from ppmodels.process import rules


def draw(name: str, each: dist.TorchDistribution, *shape: int) -> Tensor:
    return pyro.sample(name, each.expand(shape).to_event())


def normal(name: str, scale: Tensor | float, *shape: int) -> Tensor:
    """N(0, scale²)."""
    return draw(name, dist.Normal(0.0, scale), *shape)


def spread(name: str, median: float, *shape: int) -> Tensor:
    """A prior scale that the data set."""
    return draw(name, dist.LogNormal(math.log(median), 1.0), *shape)


def check_prior_scale(scale: Any) -> None:
    rules.scale("prior_scale", scale)
