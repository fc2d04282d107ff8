"""Metrics, or inverse mass matrices, each held as a square root of the posterior's covariance.

Dynamics run in coordinates that the root has whitened, so momenta are standard normal. A metric is
part of a sampler's state. It is learnt from draws and gradients of shape (..., draw, size).
"""

from typing import NamedTuple

import torch
from torch import Tensor


class DiagonalMetric(NamedTuple):
    root: Tensor  # (..., size)

    @classmethod
    def identity(cls, position: Tensor) -> "DiagonalMetric":
        return cls(torch.ones_like(position))

    @property
    def scale(self) -> Tensor:
        return self.root

    def velocity(self, momentum: Tensor) -> Tensor:
        return self.root * momentum

    def force(self, gradient: Tensor) -> Tensor:
        return self.root * gradient

    def whitened(self, z: Tensor) -> Tensor:
        """The inverse of `velocity`."""
        return z / self.root

    def log_volume(self) -> Tensor:
        """The root's log determinant."""
        return self.root.log().sum(-1)

    def fitted(self, z: Tensor, gradient: Tensor) -> "DiagonalMetric":
        """The geometric mean of var(z) and 1 / var(∇log p), as in nutpie.

        For a Gaussian this is exact after a few draws, even while the chain has explored very
        little. A coordinate that has not moved keeps its old root.
        """
        spread, slope = (centred(x).square().mean(-2).sqrt() for x in (z, gradient))
        # Where the gradient hardly changes, as between walls, only the draws tell of the width.
        root = torch.where(slope * spread > 1e-3, (spread / slope).sqrt(), spread)
        return DiagonalMetric(torch.where((root > 0) & root.isfinite(), root, self.root.double()))

    def stretches_to(self, root: Tensor) -> Tensor:
        """The factors, along the principal axes, that make this root into another."""
        return root / self.root


class LowRankMetric(NamedTuple):
    """The root diag(scale) (I + Σ stretch · direction directionᵀ), at O(size · rank) a step."""

    scale: Tensor  # (..., size)
    directions: Tensor  # (..., rank, size), orthonormal or zero
    stretches: Tensor  # (..., rank), each above −1

    def velocity(self, momentum: Tensor) -> Tensor:
        return self.scale * self._stretched(momentum)

    def force(self, gradient: Tensor) -> Tensor:
        return self._stretched(self.scale * gradient)

    def whitened(self, z: Tensor) -> Tensor:
        return self._replace(stretches=1 / (1 + self.stretches) - 1)._stretched(z / self.scale)

    def log_volume(self) -> Tensor:
        return self.scale.log().sum(-1) + self.stretches.log1p().sum(-1)

    def dense(self) -> "DenseMetric":
        shape = (self.directions.mT * self.stretches[..., None, :]) @ self.directions
        return DenseMetric(self.scale.diag_embed() + self.scale[..., None] * shape)

    def _stretched(self, x: Tensor) -> Tensor:
        return x + (self.stretches * (x @ self.directions.mT)) @ self.directions


class DenseMetric(NamedTuple):
    root: Tensor  # (..., size, size)

    @classmethod
    def identity(cls, position: Tensor) -> "DenseMetric":
        return cls(torch.ones_like(position).diag_embed())

    @property
    def scale(self) -> Tensor:
        return self.root.norm(dim=-1)

    def velocity(self, momentum: Tensor) -> Tensor:
        return self.root @ momentum

    def force(self, gradient: Tensor) -> Tensor:
        return gradient @ self.root

    def whitened(self, z: Tensor) -> Tensor:
        return torch.linalg.solve_ex(self.root.mT, z, left=False).result

    def log_volume(self) -> Tensor:
        return self.root.slogdet().logabsdet

    def fitted(self, z: Tensor, gradient: Tensor) -> "DenseMetric":
        """The geometric mean of cov(z) and cov(∇log p)⁻¹."""
        widths = DiagonalMetric(self.scale.double()).fitted(z, gradient).root[..., None, :]
        white, force = centred(z) / widths, centred(gradient) * widths
        shape = _geometric_mean(_covariance(white), _covariance(force))
        return DenseMetric(widths.mT * _power(shape, 0.5))

    def stretches_to(self, root: Tensor) -> Tensor:
        return torch.linalg.svdvals(torch.linalg.solve(self.root, root))


Metric = DiagonalMetric | LowRankMetric | DenseMetric


def centred(x: Tensor) -> Tensor:
    return x.double() - x.double().mean(-2, keepdim=True)


def _covariance(x: Tensor) -> Tensor:
    """Shrunk towards its diagonal, the more so the fewer draws there are."""
    draws, size = x.shape[-2:]
    covariance = (x.mT @ x / draws).nan_to_num(0, 0, 0)
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    variances = torch.where(variances > 1e-6, variances, 1)  # a flat or still coordinate
    return covariance + torch.diag_embed(variances * (min((size / draws) ** 2, 100) + 1e-8))


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    values = torch.maximum(values, 1e-16 * values[..., -1:])
    return (vectors * values[..., None, :] ** exponent) @ vectors.mT


def _geometric_mean(covariance: Tensor, precision: Tensor) -> Tensor:
    """The Σ with Σ · precision · Σ = covariance."""
    root, inverse_root = _power(precision, 0.5), _power(precision, -0.5)
    return inverse_root @ _power(root @ covariance @ root, 0.5) @ inverse_root
