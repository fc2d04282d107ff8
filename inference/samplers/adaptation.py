"""What warm-up learns: a step size inside each step, and a metric in growing windows."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .base import Running
from .learning import Groups

_COLLAPSED_BELOW = 1e-3  # in units of the adapted metric, where a healthy step is near 1
_MOST_KEPT = 500  # draws that a window holds at once, however long it is


def windows(draws: int, last: int) -> Iterator[tuple[int, bool]]:
    """Lengths that add up to `draws`, each with whether the metric is learnt from it."""
    if draws < 40:
        yield draws, False
        return
    yield 10, False
    left, length = draws - 10 - last, 10
    while left:
        length = left if left < 2.5 * length else length
        yield length, True
        left, length = left - length, math.ceil(1.5 * length)
    yield last, False


def adapt_metric(chains: Running, draws: int) -> Tensor:
    """Run a window, set each chain's `metric` from it, and return its positions."""
    thin = math.ceil(draws / _MOST_KEPT)
    chains.run(draws % thin)
    window = chains.run(draws // thin, thin, ("position", "gradient"))
    chains.set(metric=chains.state.metric.fitted(window["position"], window["gradient"]))
    return window["position"]


def group_means(values: Tensor, groups: Groups) -> Tensor:
    """For each chain, the mean over its group."""
    means = torch.empty_like(values)
    for group in groups:
        means[group] = values[group].mean()
    return means


def agreed_step_size(step_sizes: Tensor, groups: Groups) -> Tensor:
    """Each group's step size late in a window. A chain in a tight spot keeps nearer to its own."""
    own = step_sizes[:, step_sizes.shape[1] // 2 :].log().mean(1)
    return torch.minimum(group_means(own, groups).exp(), 2 * own.exp())


def judge_step_size(step_size: Tensor) -> tuple[dict[str, Any], list[str]]:
    least = float(step_size.min())
    if not least < _COLLAPSED_BELOW:
        return {}, []
    return {"collapsed_step_size": least}, [
        f"The step size collapsed to {least:.1g}, so the chains hardly move. Standardise the "
        "data, pass init_values near the posterior, raise num_warmup, or use float64."
    ]


class AcceptanceControl(NamedTuple):
    """A step size that seeks an acceptance rate, with a gain that dies away. A gain of 0 is off."""

    step_size: Tensor
    target: Tensor
    gain: Tensor
    draws: Tensor

    def updated(self, acceptance: Tensor) -> "AcceptanceControl":
        draws = self.draws + 1
        change = (self.gain * (acceptance - self.target) / draws.sqrt()).clamp(min=-2)
        return self._replace(step_size=self.step_size * change.exp(), draws=draws)


class EnergyControl(NamedTuple):
    """A step size that holds the squared energy error at a target, with a gain that dies away."""

    step_size: Tensor
    is_on: Tensor
    steps: Tensor

    def updated(self, excess: Tensor) -> "EnergyControl":
        """`excess` is one step's squared error, in units of the target."""
        gain = torch.where(self.is_on, 0.3 * (10 + self.steps) ** -0.6, 0)
        surprise = torch.where(excess.isfinite(), excess.clamp(max=30), 10)
        factor = (gain * (1 - surprise)).clamp(min=-0.5).exp()
        return self._replace(step_size=self.step_size * factor, steps=self.steps + 1)
