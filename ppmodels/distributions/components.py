"""What mixtures and hidden Markov models share: Gaussian components, and sums over components.

A Gaussian has a `mean`, (..., inputs), and a `scale`: standard deviations of the same shape, or
the lower Cholesky factor of its covariance, (..., inputs, inputs).
"""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ppmodels.inference.compiler.trace import held_fixed
from ppmodels.inference.options import check_choice

COVARIANCES = ("spherical", "diagonal", "full")
LEAST_SCALE = 1e-3  # or a component could gain without limit by closing in on repeated rows


class Gaussian(dist.TorchDistribution):
    """N(mean, scale). Differences come before squares, so narrow components keep their digits."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, mean: Tensor, scale: Tensor) -> None:
        self.loc, self.scale, self.is_full = mean, scale, scale.ndim > mean.ndim
        super().__init__(mean.shape[:-1], mean.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        if self.is_full:
            widths = self.scale.diagonal(0, -2, -1)
            identity = torch.ones_like(widths).diag_embed()
            whitening = torch.linalg.solve_triangular(self.scale, identity, upper=False)
            squares = _times(whitening, value - self.loc).square().sum(-1)
        else:
            widths = self.scale
            squares = ((value - self.loc) * widths.reciprocal()).square().sum(-1)
        return -0.5 * squares - (widths.log() + 0.5 * math.log(2 * math.pi)).sum(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.loc.new_empty(self._extended_shape(torch.Size(sample_shape))).normal_()
        return self.loc + (_times(self.scale, noise) if self.is_full else self.scale * noise)

    def covariance_times(self, vector: Tensor) -> Tensor:
        if self.is_full:
            return _times(self.scale, _times(self.scale.mT, vector))
        return self.scale.square() * vector


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.einsum("...ij,...j->...i", matrix, vector)


def check_covariance(covariance: str) -> None:
    check_choice("covariance", covariance, COVARIANCES)


def free_entries(covariance: str, inputs: int) -> tuple[int, int]:
    """How many widths one Gaussian has, and how many shears."""
    shears = inputs * (inputs - 1) // 2 if covariance == "full" else 0
    return 1 if covariance == "spherical" else inputs, shears


def scale_of(log_width: Tensor, shear: Tensor | None, inputs: int, covariance: str) -> Tensor:
    """A Gaussian's scale, from its free entries."""
    widths = width(log_width).expand(*log_width.shape[:-1], inputs)
    if shear is not None:
        return _sheared(widths, shear)
    return widths.diag_embed() if covariance == "full" else widths


def width(log_width: Tensor) -> Tensor:
    return LEAST_SCALE + log_width.exp()


def _sheared(widths: Tensor, shear: Tensor) -> Tensor:
    """diag(widths) (I + N), where `shear` lists the entries of N below its diagonal."""
    inputs = widths.shape[-1]
    order = torch.arange(inputs, device=widths.device)
    row, column = order[:, None], order
    place = torch.where(column < row, row * (row - 1) // 2 + column, 0)
    return widths[..., None] * torch.where(column < row, shear[..., place], (column == row) * 1.0)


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
