"""What warm-up learns: a step size by dual averaging, and a metric in growing windows."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from .base import Running
from .metric import dense_if_useful, estimate_scale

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


def adapt_scale(chains: Running, draws: int) -> Tensor:
    """Run a window, set each chain's `scale` from it, and return its positions."""
    thin = math.ceil(draws / _MOST_KEPT)
    chains.run(draws % thin)
    window = chains.run(draws // thin, thin, ("position", "gradient"))
    z, gradient = window["position"], window["gradient"]
    scale = estimate_scale(z, gradient, chains.state.scale)
    chains.set(scale=dense_if_useful(z, gradient, scale) if scale.ndim == 3 else scale)
    return z


def judge_step_size(step_size: Tensor) -> tuple[dict[str, Any], list[str]]:
    least = float(step_size.min())
    if not least < _COLLAPSED_BELOW:
        return {}, []
    return {"collapsed_step_size": least}, [
        f"The step size collapsed to {least:.1g}, so the chains hardly move. Standardise the "
        "data, pass init_values near the posterior, raise num_warmup, or use float64."
    ]


class Averaging(NamedTuple):
    """Nesterov's dual averaging of the log step size, as in Hoffman and Gelman (2014)."""

    draws: Tensor
    shortfall: Tensor  # the mean amount by which acceptance missed its target
    centre: Tensor
    average: Tensor

    def updated(self, shortfall: Tensor) -> tuple["Averaging", Tensor]:
        """The state after one more draw, and the step size to try next."""
        count = self.draws + 1
        mean = self.shortfall + (shortfall - self.shortfall) / (count + 10)
        root = count.sqrt()
        log_step = self.centre - root * mean / 0.05
        average = self.average + (log_step - self.average) / (root * root.sqrt())
        return Averaging(count, mean, self.centre, average), log_step.exp()
