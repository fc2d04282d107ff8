"""The Gaussian components of mixtures and hidden Markov models, and their fit to weighted rows.

A Gaussian has a `mean`, (..., inputs), and a `scale`: standard deviations of the same shape, or
the lower Cholesky factor of its covariance, (..., inputs, inputs).
"""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from ppmodels.process.marginals import GivenKnown

COVARIANCES = ("spherical", "diagonal", "full")
LEAST_SCALE = 1e-3  # or a component could gain without limit by closing in on repeated rows
VAGUE_VARIANCE = 0.1  # with the weight of one row, so that no component starts collapsed
_MOST_DISCRETE_VALUES = 20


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

    def log_marginal(self, value: Tensor, known: Tensor) -> Tensor:
        """The log density of the known entries alone."""
        if self.is_full:
            return GivenKnown.of(value - self.loc, self.scale @ self.scale.mT, known).log_density
        squares = ((value - self.loc) * self.scale.reciprocal()).square()
        each = 0.5 * squares + (self.scale.log() + 0.5 * math.log(2 * math.pi))
        return -torch.where(known, each, 0).sum(-1)

    def moments_along(self, slope: Tensor, value: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of slope · (x − mean), given the known entries of x."""
        if self.is_full:
            given = GivenKnown.of(value - self.loc, self.scale @ self.scale.mT, known)
            mean, variance = given.moments(slope[..., None])
            return mean[..., 0], variance[..., 0, 0]
        mean = torch.where(known, slope * (value - self.loc), 0).sum(-1)
        return mean, torch.where(known, 0, (slope * self.scale).square()).sum(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.loc.new_empty(self._extended_shape(torch.Size(sample_shape))).normal_()
        return self.loc + (_times(self.scale, noise) if self.is_full else self.scale * noise)

    def covariance_times(self, vector: Tensor) -> Tensor:
        if self.is_full:
            return _times(self.scale, _times(self.scale.mT, vector))
        return self.scale.square() * vector


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.einsum("...ij,...j->...i", matrix, vector)


def free_entries(covariance: str, inputs: int) -> tuple[int, int]:
    """How many widths one Gaussian has, and how many shears."""
    shears = inputs * (inputs - 1) // 2 if covariance == "full" else 0
    return 1 if covariance == "spherical" else inputs, shears


def scale_of(
    log_width: Tensor,
    shear: Tensor | None,
    inputs: int,
    covariance: str,
    least: Sequence[float] | None = None,
) -> Tensor:
    """A Gaussian's scale, from its free entries and any `least` width of each input."""
    widths = width(log_width).expand(*log_width.shape[:-1], inputs)
    if least is not None:
        widths = (widths.square() + widths.new_tensor(least).square()).sqrt()
    if shear is not None:
        return widths[..., None] * unit_triangles(shear, inputs)
    return widths.diag_embed() if covariance == "full" else widths


def rounding_widths(x: Tensor) -> tuple[float, ...] | None:
    """For each input with few values, such as an indicator, a quarter of the step between them.

    A Gaussian that closed in on one such value would gain far more than any real cluster gives.
    """
    widths = []
    for column in x.T:
        values = column.unique()
        is_discrete = 1 < len(values) <= min(_MOST_DISCRETE_VALUES, len(x) // 2)
        widths.append(float(values.diff().median()) / 4 if is_discrete else 0.0)
    return tuple(widths) if any(widths) else None


def width(log_width: Tensor) -> Tensor:
    return LEAST_SCALE + log_width.exp()


def unit_triangles(shear: Tensor, size: int) -> Tensor:
    """I + N, where `shear` lists the entries of N below its diagonal, row by row."""
    order = torch.arange(size, device=shear.device)
    row, column = order[:, None], order
    place = torch.where(column < row, row * (row - 1) // 2 + column, 0)
    return torch.where(column < row, shear[..., place], (column == row) * 1.0)


def fit_gaussians(
    x: Tensor, shares: Tensor, covariance: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The M step: means, log widths and shears from `shares` of shape (rows, components)."""
    counts = shares.sum(0)[:, None]
    mean = (shares.T @ x + 1e-3 * x.mean(0)) / (counts + 1e-3)
    centred = (x - mean[:, None]) * shares.T[..., None].sqrt()
    if not free_entries(covariance, x.shape[1])[1]:
        variance = (centred.square().sum(1) + VAGUE_VARIANCE) / (counts + 1)
        if covariance == "spherical":
            variance = variance.mean(-1, keepdim=True)
        return mean, variance.log() / 2, None
    scatter = centred.mT @ centred + VAGUE_VARIANCE * torch.eye(x.shape[1], dtype=x.dtype)
    factor = torch.linalg.cholesky(scatter / (counts[..., None] + 1))
    widths = factor.diagonal(0, -2, -1)
    rows, columns = torch.tril_indices(x.shape[1], x.shape[1], offset=-1)
    return mean, widths.log(), (factor / widths[..., None])[:, rows, columns]
