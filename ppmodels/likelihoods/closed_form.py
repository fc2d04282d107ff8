"""Likelihoods with a known distribution function, so that a committee's quantiles need no draws."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppmodels.process.likelihood import Likelihood

_TOLERANCE = 1e-6  # in standard normal units; one more step then gains several digits
_SECANT_STEPS, _MOST_STEPS = 8, 300


class ClosedForm(Likelihood):
    """Each target on its own. The `parameters` come with the members on their first axis."""

    def parameters(self, head: Any) -> Tensor:
        """On a last axis: the mean, the standard deviation, and whatever else fixes the shape."""
        return self.summary(head)

    def cdf(self, c: Tensor, *parameters: Tensor) -> Tensor:
        """Each member's probability of a target up to c."""
        raise NotImplementedError

    def rank(self, c: Tensor, *parameters: Tensor) -> Tensor:
        """The equal mixture's probability of a target below c, plus half that of c itself."""
        return self.cdf(c, *parameters).mean(0)

    def quantiles(self, levels: Sequence[float], *parameters: Tensor) -> Tensor:
        """Of the members' equal mixture, on a last axis."""
        mean, std = mixture_moments(*parameters[:2])
        return torch.stack([self._quantile(level, mean, std, parameters) for level in levels], -1)

    def _quantile(
        self, level: float, mean: Tensor, std: Tensor, parameters: Sequence[Tensor]
    ) -> Tensor:
        """Secants of Φ⁻¹(cdf), which is nearly straight, kept inside a shrinking bracket."""
        wanted = torch.special.ndtri(mean.new_tensor(level))
        low, high = self._bracket(level, mean, std)
        value, slope, last = (mean + wanted * std).clamp(low, high), 1 / std, None
        is_open = torch.ones_like(mean, dtype=torch.bool)
        for step in range(_MOST_STEPS):
            excess = torch.zeros_like(mean)
            own = parameters if is_open.all() else [each[:, is_open] for each in parameters]
            share = self.cdf(value if is_open.all() else value[is_open], *own).mean(0)
            excess[is_open] = torch.special.ndtri(share.clamp(0, 1)).flatten() - wanted
            low, high = torch.where(excess < 0, value, low), torch.where(excess > 0, value, high)
            if last is not None:
                slope = (excess - last[1]) / (value - last[0])
            secant, middle = value - excess / slope, (low + high) / 2
            is_near, is_inside = excess.abs() < _TOLERANCE, (low < secant) & (secant < high)
            if step >= _SECANT_STEPS and step % 2:  # between far modes, secants can crawl
                is_inside &= is_near
            last = value, excess
            value = torch.where(is_inside, secant, torch.where(is_near, value, middle))
            is_open &= ~is_near & (low < middle) & (middle < high)
            if not is_open.any():
                break
        return value

    def _bracket(self, level: float, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """By Cantelli's inequality, which holds for every distribution."""
        odds = (level / (1 - level)) ** 0.5
        return mean - std / odds, mean + std * odds


def mixture_moments(means: Tensor, stds: Tensor) -> tuple[Tensor, Tensor]:
    """The law of total variance: the members' mean variance, plus the variance of their means."""
    mean = means.mean(0)
    return mean, (stds.square().mean(0) + (means - mean).square().mean(0)).sqrt()
