"""Weights that are held as logarithms, and sums of them that stay in range."""

import math

import torch
from torch import Tensor

from ppmodels.inference.compiler.trace import held_fixed


def near_largest(log_weights: Tensor, dim: int | tuple[int, ...] = -1) -> Tensor:
    """A shift that keeps exponentials in range. Rounded, it has no gradient to compute."""
    return held_fixed(log_weights.amax(dim, keepdim=True).floor())


def relative_weights(log_weights: Tensor, dim: int | tuple[int, ...] = -1) -> tuple[Tensor, Tensor]:
    """Weights scaled to about 1, and the log of the factor. None can make a sum underflow.

    The floor is 70 nats below the largest in float32, and 567 in float64.
    """
    top = near_largest(log_weights, dim)
    floor = 0.8 * math.log(torch.finfo(log_weights.dtype).tiny)
    return (log_weights - top).clamp(min=floor).exp(), top.squeeze(dim)


def centred_log(counts: Tensor) -> Tensor:
    """Log weights of mean zero, in proportion to the counts with a half added."""
    logs = (counts + 0.5).log()
    return logs - logs.mean(-1, keepdim=True)
