"""Counts of independent events: q(c|x) = Poisson(mean)."""

from typing import Any

import pyro.distributions as dist
import torch
from scipy import special
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.inference.model.sites import unwrapped
from ppmodels.likelihoods.counts import Counts
from ppmodels.process.sizes import Theta


class Poisson(Counts):
    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        mean = self.log_mean(outputs, theta).exp()
        return dist.Poisson(mean).to_event(mean.ndim - 1)

    def fisher(self, head: Any) -> list[Tensor]:
        return [2 * unwrapped(head).rate.sqrt()]

    def cdf(self, c: Tensor, *parameters: Tensor) -> Tensor:
        mean, _ = parameters
        return torch.from_numpy(special.gammaincc((c + 1).clamp(min=0).numpy(), mean.numpy()))

    def recurrence(self, *parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, _ = parameters
        return (-mean).exp(), torch.zeros_like(mean), mean
