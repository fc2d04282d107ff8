"""What the likelihoods for counts share: a log link in units that suit counts of any size."""

from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor

from ppmodels.likelihoods.closed_form import ClosedForm, mixture_moments
from ppmodels.process.sites import draw, normal
from ppmodels.process.sizes import Sizes, Theta

_MOST_ADDED = 400  # counts; up to here, adding up their probabilities is quicker than a search


class Counts(ClosedForm):
    """log mean = log_usual_count + count_spread × outputs.

    A fit holds those two at the log of the targets' mean, and at their standard deviation over
    their mean, up to 1. The outputs are then of unit size, as for a standardised target.
    """

    allowed = "counts (whole numbers, 0 or more)"
    has_unit_outputs = True

    def allows(self, y: Tensor) -> Tensor:
        return (y >= 0) & (y % 1 == 0)

    def on_link(self, c: Tensor) -> Tensor:
        return (c + 0.5).log()

    def prior(self, sizes: Sizes, hidden: int) -> Theta:
        shape = (sizes.targets,) if sizes.targets else ()
        return {
            "log_usual_count": normal("log_usual_count", 1.0, *shape),
            "count_spread": draw("count_spread", dist.LogNormal(-0.5, 0.5), *shape),
        }

    def fixed_sites(self, c: Tensor) -> Theta:
        mean = c.mean(0).clamp(min=0.5 / len(c))
        spread = c.var(0, correction=0).maximum(mean).sqrt() / mean
        return {"log_usual_count": mean.log(), "count_spread": spread.clamp(max=1)}

    def output_units(
        self, sizes: Sizes, theta: Theta, mean: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        return theta["log_usual_count"].reshape(-1), theta["count_spread"].reshape(-1)

    def log_mean(self, outputs: Tensor, theta: Theta) -> Tensor:
        log_mean = theta["log_usual_count"] + theta["count_spread"] * outputs
        return log_mean if theta["count_spread"].ndim else log_mean.squeeze(-1)

    def recurrence(self, *parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Panjer's P(0), a and b, with which P(k) = P(k − 1) (a + b / k)."""
        raise NotImplementedError

    def extra_zeros(self, *parameters: Tensor) -> Tensor | float:
        """The probability of 0 that the recurrence leaves out."""
        return 0.0

    def rank(self, c: Tensor, *parameters: Tensor) -> Tensor:
        return (super().rank(c, *parameters) + super().rank(c - 1, *parameters)) / 2

    def quantiles(self, levels: Sequence[float], *parameters: Tensor) -> Tensor:
        """The least count whose cdf reaches each level. A cdf here is smooth between the counts."""
        if self._bracket(max(levels), *mixture_moments(*parameters[:2]))[1].max() > _MOST_ADDED:
            return super().quantiles(levels, *parameters).ceil().clamp(min=0).abs()
        probability, a, b = self.recurrence(*parameters)
        wanted = probability.new_tensor(levels)
        total = (probability + self.extra_zeros(*parameters)).mean(0)[..., None]
        found = torch.zeros_like(total + wanted)
        for k in range(1, _MOST_ADDED + 1):
            if not (is_short := total < wanted).any():
                break
            found += is_short
            total += probability.mul_(a.add(b, alpha=1 / k)).mean(0)[..., None]
        return found

    def _bracket(self, level: float, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        low, high = super()._bracket(level, mean, std)
        return (low - 1).clamp(min=-1), high
