"""Counts that vary more than a Poisson's: their variance is mean + mean² / r."""

from typing import Any

import pyro.distributions as dist
import torch
from scipy import special
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.inference.model.sites import unwrapped
from ppmodels.likelihoods.counts import Counts
from ppmodels.process.sites import draw
from ppmodels.process.sizes import Sizes, Theta


class NegativeBinomial(Counts):
    """A Poisson whose mean has gamma noise of relative size 1 / √r = count_spread × noise_scale."""

    def prior(self, sizes: Sizes, hidden: int) -> Theta:
        theta = super().prior(sizes, hidden)
        noise = draw("noise_scale", dist.LogNormal(-1.0, 1.0), *theta["count_spread"].shape)
        return theta | {"noise_scale": noise}

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        return {"noise_scale": ("c",)}

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        log_r = -2 * (theta["count_spread"] * theta["noise_scale"]).log()
        logits = self.log_mean(outputs, theta) - log_r
        return dist.NegativeBinomial(log_r.exp(), logits=logits).to_event(logits.ndim - 1)

    def fisher(self, head: Any) -> list[Tensor]:
        """Exact for the mean. For r there is no closed form, and a normal's stands in."""
        each = unwrapped(head)
        log_r, share = each.total_count.log(), each.logits.detach().sigmoid()
        of_log_mean = (each.total_count.detach() * share).sqrt()
        return [of_log_mean * (each.logits + log_r), share * log_r / 2**0.5]

    def summary(self, head: Any) -> Tensor:
        return self.parameters(head)[..., :2]

    def parameters(self, head: Any) -> Tensor:
        r, odds = unwrapped(head).total_count, unwrapped(head).logits.exp()
        return torch.stack([r * odds, (r * odds * (1 + odds)).sqrt(), r], -1)

    def cdf(self, c: Tensor, *parameters: Tensor) -> Tensor:
        mean, _, r = (each.numpy() for each in parameters)
        return torch.from_numpy(special.betainc(r, (c + 1).clamp(min=0).numpy(), r / (r + mean)))

    def recurrence(self, *parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, _, r = parameters
        share = mean / (mean + r)
        return (-r * (mean / r).log1p()).exp(), share, share * (r - 1)
