"""Counts whose zeros have a cause of their own: 0 with probability g(x), or a negative binomial."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.inference.model.sites import unwrapped
from ppmodels.likelihoods.negative_binomial import NegativeBinomial
from ppmodels.process.sizes import Sizes, Theta


class ZeroInflated(NegativeBinomial):
    """The first half of the outputs set the negative binomial's mean, and the rest are logit g.

    Without g, a zero among thousands can be explained only by a mean that leaps from row to row.
    """

    def outputs(self, sizes: Sizes) -> int:
        return 2 * super().outputs(sizes)

    def fixed_sites(self, c: Tensor) -> Theta:
        columns = c.reshape(len(c), -1).T
        each = [NegativeBinomial().fixed_sites(y[y > 0] if y.any() else y) for y in columns]
        return {name: torch.stack([s[name] for s in each]).view(c.shape[1:]) for name in each[0]}

    def output_units(
        self, sizes: Sizes, theta: Theta, mean: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        offset, unit = super().output_units(sizes, theta, mean, scale)
        return torch.cat([offset, torch.zeros_like(offset)]), torch.cat(
            [unit, torch.ones_like(unit)]
        )

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        sizes, gates = outputs.chunk(2, -1)
        counts = unwrapped(super().head(sizes, theta, hidden))
        head = dist.ZeroInflatedDistribution(counts, gate_logits=gates.reshape(counts.batch_shape))
        return head.to_event(theta["count_spread"].ndim)

    def fisher(self, head: Any) -> list[Tensor]:
        """As if each zero's cause were known, which is nearly so unless the counts are small."""
        each = unwrapped(head)
        gate = each.gate_logits.detach().sigmoid()
        of_counts = [(1 - gate).sqrt() * part for part in super().fisher(each.base_dist)]
        return [*of_counts, (gate * (1 - gate)).sqrt() * each.gate_logits]

    def parameters(self, head: Any) -> Tensor:
        each = unwrapped(head)
        mean, std, r = super().parameters(each.base_dist).unbind(-1)
        gate, rest = each.gate_logits.sigmoid(), (-each.gate_logits).sigmoid()
        variance = rest * (std.square() + gate * mean.square())
        return torch.stack([rest * mean, variance.sqrt(), r, mean, gate], -1)

    def cdf(self, c: Tensor, *parameters: Tensor) -> Tensor:
        _, std, r, mean, gate = parameters
        return gate * (c + 1).clamp(0, 1) + (1 - gate) * super().cdf(c, mean, std, r)

    def recurrence(self, *parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, std, r, mean, gate = parameters
        first, a, b = super().recurrence(mean, std, r)
        return (1 - gate) * first, a, b

    def extra_zeros(self, *parameters: Tensor) -> Tensor:
        return parameters[-1]
