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

    def velocity(self, momentum: Tensor) -> Tensor:
        return self.root * momentum

    def force(self, gradient: Tensor) -> Tensor:
        return self.root * gradient

    def fitted(self, z: Tensor, gradient: Tensor) -> "DiagonalMetric":
        """The geometric mean of var(z) and 1 / var(∇log p), as in nutpie.

        For a Gaussian this is exact after a few draws, even while the chain has explored very
        little. A coordinate that has not moved keeps its old root.
        """
        spread, slope = (_centred(x).square().mean(-2).sqrt() for x in (z, gradient))
        # Where the gradient hardly changes, as between walls, only the draws tell of the width.
        root = torch.where(slope * spread > 1e-3, (spread / slope).sqrt(), spread)
        return DiagonalMetric(torch.where((root > 0) & root.isfinite(), root, self.root.double()))

    def adapted(self, z: Tensor, gradient: Tensor) -> "DiagonalMetric":
        return self.fitted(z, gradient)

    def stretches_to(self, root: Tensor) -> Tensor:
        """The factors, along the principal axes, that make this root into another."""
        return root / self.root


class DenseMetric(NamedTuple):
    root: Tensor  # (..., size, size)

    @classmethod
    def identity(cls, position: Tensor) -> "DenseMetric":
        return cls(torch.ones_like(position).diag_embed())

    def velocity(self, momentum: Tensor) -> Tensor:
        return self.root @ momentum

    def force(self, gradient: Tensor) -> Tensor:
        return gradient @ self.root

    def fitted(self, z: Tensor, gradient: Tensor) -> "DenseMetric":
        """The geometric mean of cov(z) and cov(∇log p)⁻¹."""
        widths = self._diagonal(z, gradient)[..., None, :]
        white, force = _centred(z) / widths, _centred(gradient) * widths
        shape = _geometric_mean(_covariance(white), _covariance(force))
        return DenseMetric(widths.mT * _power(shape, 0.5))

    def adapted(self, z: Tensor, gradient: Tensor) -> "DenseMetric":
        """The fitted metric, unless it fits hardly better than a diagonal one, and badly.

        On a curved ridge, as in a network, one window's correlations are wrong in the next, and
        cause divergences.
        """
        dense = self.fitted(z, gradient)
        diagonal = DenseMetric(dense._diagonal(z, gradient).diag_embed())
        is_useful = dense._fit(z, gradient) > (3 * diagonal._fit(z, gradient)).clamp(max=0.5)
        return DenseMetric(torch.where(is_useful[..., None, None], dense.root, diagonal.root))

    def stretches_to(self, root: Tensor) -> Tensor:
        return torch.linalg.svdvals(torch.linalg.solve(self.root, root))

    def _diagonal(self, z: Tensor, gradient: Tensor) -> Tensor:
        return DiagonalMetric(self.root.double().norm(dim=-1)).fitted(z, gradient).root

    def _fit(self, z: Tensor, gradient: Tensor) -> Tensor:
        """Minus the correlation of whitened draws and gradients: 1 for a Gaussian's own metric."""
        white = torch.linalg.solve_ex(self.root, _centred(z).mT)[0].mT.flatten(-2)
        force = self.force(_centred(gradient)).flatten(-2)
        return -(white * force).sum(-1) / (white.norm(dim=-1) * force.norm(dim=-1))


Metric = DiagonalMetric | DenseMetric


def _centred(x: Tensor) -> Tensor:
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
