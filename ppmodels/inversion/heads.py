"""The network for one coordinate of the causes, and its heads, which keep to the prior's limits.

    a number    q(c|x) ∝ Σₖ wₖ(x) N(c; mₖ(x), σₖ(x)²), between a lower and an upper limit
    a count     the mass that a mixture of logistics, cut likewise, gives to the count's cell
    a class     a softmax over the classes that the prior allows

The mixtures are cut, and not stretched over the limits by the prior's distribution function. A
posterior is the likelihood cut by the prior, so its centre then stays a simple function of x.
"""

import math
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import logsigmoid

from ppmodels.inference.model.isolation import isolated
from ppmodels.likelihoods.mixture import NormalMixture
from ppmodels.process.likelihood import Likelihood
from ppmodels.process.sizes import Sizes, Theta
from ppmodels.processes.network import Network

COMPONENTS = 4
_NARROWEST = -9.0  # the log of a component's width, for causes that the effects fix exactly
_RULED_OUT = 1e4  # nats
_START = 0.4


class CutMixture(dist.TorchDistribution):
    """Normal components, on the last axis of each parameter."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support: Any = constraints.real

    def __init__(self, logits: Tensor, means: Tensor, log_widths: Tensor) -> None:
        self.logits, self.means, self.log_widths = logits, means, log_widths
        self.precisions = (-log_widths).exp()
        self.limits: tuple[Tensor, ...] = ()
        self.is_rough = False
        super().__init__(means.shape[:-1], torch.Size([2] * self.support.event_dim), False)

    def cut(self, limits: Tensor, is_rough: bool) -> Self:
        """`limits` has the lower and the upper one on its last axis, or is empty."""
        self.limits = tuple(self._standard(limits[..., k]) for k in range(limits.shape[-1]))
        self.is_rough = is_rough
        return self

    def log_prob(self, value: Tensor) -> Tensor:
        within = (self.logits + self._log_components(value)).logsumexp(-1)
        if not self.limits:
            return within - self.logits.logsumexp(-1)
        return within - (self.logits.exp() * self._masses()).sum(-1).log()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        weights = self.logits.softmax(-1) * (self._masses() if self.limits else 1)
        chosen = (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
        endless = torch.full_like(self.means, math.inf)
        low, high = (x.gather(-1, chosen) for x in self.limits or (-endless, endless))
        side, start, end = self._in_left_tail(low, high)
        level = (start + (end - start) * torch.rand_like(start)).clamp(1e-300, 1 - 1e-16)
        offset = (side * self._quantile(level)).clamp(low, high)
        return (self.means.gather(-1, chosen) + offset / self.precisions.gather(-1, chosen))[..., 0]

    def _standard(self, value: Tensor) -> Tensor:
        return (value[..., None] - self.means) * self.precisions

    def _log_components(self, value: Tensor) -> Tensor:
        return -0.5 * (self._standard(value).square() + math.log(2 * math.pi)) - self.log_widths

    def _masses(self) -> Tensor:
        """Of each component, between the limits."""
        if self.is_rough:  # the margin covers the error, so that a fit cannot profit by it
            return self._rough_cdf(self.limits[1]) - self._rough_cdf(self.limits[0]) + 3e-4
        _, start, end = self._in_left_tail(*self.limits)
        return (end - start).clamp(min=1e-300)

    def _in_left_tail(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A sign, and the limits' levels once it has mirrored them to where those are exact."""
        side = torch.where(low > 0, -1.0, 1.0)
        low, high = side * low, side * high
        return side, self._cdf(low.minimum(high)), self._cdf(low.maximum(high))

    def _rough_cdf(self, t: Tensor) -> Tensor:
        """Within 1.5e-4 of Φ (Page 1977), which would take most of a gradient's time."""
        return (t * (1.5976 + 0.070566 * t.square())).sigmoid()

    def _cdf(self, t: Tensor) -> Tensor:
        return 0.5 * (-math.sqrt(0.5) * t).erfc()

    def _quantile(self, level: Tensor) -> Tensor:
        return torch.special.ndtri(level)


class CellMixture(CutMixture):
    """Logistic components. A value is a cell: its start and its length. A draw is a point."""

    support = constraints.real_vector

    def _log_components(self, value: Tensor) -> Tensor:
        start, length = self._standard(value[..., 0]), value[..., 1:] * self.precisions
        return logsigmoid(start + length) + logsigmoid(-start) + (-(-length).expm1()).log()

    def _cdf(self, t: Tensor) -> Tensor:
        return t.sigmoid()

    _rough_cdf = _cdf

    def _quantile(self, level: Tensor) -> Tensor:
        return level.logit()


class Numbers(NormalMixture):
    """The widths are free to differ by orders of magnitude, as posteriors do."""

    mixture: ClassVar[type[CutMixture]] = CutMixture

    def outputs(self, sizes: Sizes) -> int:
        return 3 * COMPONENTS

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        return {}

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        logits, means, widths = outputs.chunk(3, -1)
        return self.mixture(logits, means, (widths + theta["noise_scale"].log()).clamp(_NARROWEST))


class Counts(Numbers):
    mixture = CellMixture


LIKELIHOODS: dict[str, Likelihood | str] = {
    "number": Numbers(),
    "count": Counts(),
    "class": "categorical",
}


class CauseNetwork(Network):
    """The columns of x after the network's inputs are the limits, or flag the possible classes."""

    def __init__(self, kind: str, hidden: tuple[int, ...] = (), is_rough: bool = False) -> None:
        super().__init__(hidden, linear_path=True, likelihood=LIKELIHOODS[kind])
        self.kind, self.is_rough = kind, is_rough

    def head(self, x: Tensor, theta: Theta) -> Distribution:
        inputs = theta["weight_path"].shape[-2]
        head: Any = super().head(x[..., :inputs], theta)
        if self.kind != "class":
            return head.cut(x[..., inputs:], self.is_rough)
        if inputs == x.shape[-1]:
            return head
        return dist.Categorical(logits=head.logits + _RULED_OUT * (x[..., inputs:] - 1))

    def small_weights(self, sizes: Sizes, seed: int) -> Theta:
        """A start at which the head is about the filter's, and no unit is saturated."""
        theta: Theta = {}
        with isolated(seed=seed):
            fan_in = sizes.inputs
            for layer, width in self._layers(sizes).items():
                theta[f"weight_{layer}"] = _START * torch.randn(fan_in, width) / math.sqrt(fan_in)
                theta[f"bias_{layer}"] = _START * torch.randn(width)
                fan_in = width
        theta["weight_path"] = torch.zeros(sizes.inputs, fan_in)
        return theta if self.kind == "class" else theta | {"noise_scale": torch.tensor(0.5)}

    def of_members(self, x: Tensor, members: Theta) -> Distribution:
        """Every member's head in float64, for x as (rows, columns) or (members, rows, columns)."""
        theta = {name: each.double() for name, each in members.items()}
        return self.head(
            x, {k: v.view(len(v), *[1] * (3 - v.ndim), *v.shape[1:]) for k, v in theta.items()}
        )
