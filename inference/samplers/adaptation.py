"""What warm-up learns: a step size by dual averaging, and a metric in growing windows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Running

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


def adapt_scale(chains: Running, draws: int) -> None:
    """Run a window, and set each chain's `scale` (a vector, or a matrix square root) from it.

    The covariance is the geometric mean of cov(z) and cov(∇log p)⁻¹ (Seyboldt 2024). For a
    Gaussian this is exact after a few draws, even while the chain has explored very little.
    """
    thin = math.ceil(draws / _MOST_KEPT)
    chains.run(draws % thin)
    window = chains.run(draws // thin, thin, ("position", "gradient"))
    z, gradient = (x.double() - x.double().mean(1, keepdim=True) for x in window.values())
    old = chains.state.scale.double()
    spread, slope = z.square().mean(1).sqrt(), gradient.square().mean(1).sqrt()
    # Where the gradient hardly changes, as between walls, only the draws tell of the width.
    scale = torch.where(slope * spread > 1e-3, (spread / slope).sqrt(), spread)
    has_moved = (scale > 0) & scale.isfinite()
    if old.ndim == 2:
        chains.set(scale=torch.where(has_moved, scale, old))
        return
    scale = torch.where(has_moved, scale, old.norm(dim=-1))
    shape = _geometric_mean(_covariance(z / scale[:, None]), _covariance(gradient * scale[:, None]))
    chains.set(scale=scale[..., None] * _power(shape, 0.5))


def _covariance(x: Tensor) -> Tensor:
    """Shrunk towards its own mean variance, the more so the fewer draws there are."""
    draws, size = x.shape[1:]
    covariance = (x.mT @ x / draws).nan_to_num(0, 0, 0)
    level = covariance.diagonal(dim1=1, dim2=2).mean(-1).clamp(min=1e-30)
    ridge = level * min((size / draws) ** 2, 100) + level * 1e-8
    return covariance + ridge[:, None, None] * torch.eye(size, dtype=x.dtype, device=x.device)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    values = torch.maximum(values, 1e-16 * values[:, -1:])
    return (vectors * values[:, None] ** exponent) @ vectors.mT


def _geometric_mean(covariance: Tensor, precision: Tensor) -> Tensor:
    """The Σ with Σ · precision · Σ = covariance."""
    root, inverse_root = _power(precision, 0.5), _power(precision, -0.5)
    return inverse_root @ _power(root @ covariance @ root, 0.5) @ inverse_root


class Averaging(NamedTuple):
    """Nesterov's dual averaging of the log step size, as in Hoffman and Gelman (2014)."""

    count: Tensor
    shortfall: Tensor  # the mean amount by which acceptance missed its target
    centre: Tensor
    average: Tensor

    def updated(self, shortfall: Tensor) -> tuple["Averaging", Tensor]:
        """The state after one more draw, and the step size to try next."""
        count = self.count + 1
        mean = self.shortfall + (shortfall - self.shortfall) / (count + 10)
        root = count.sqrt()
        log_step = self.centre - root * mean / 0.05
        average = self.average + (log_step - self.average) / (root * root.sqrt())
        return Averaging(count, mean, self.centre, average), log_step.exp()
