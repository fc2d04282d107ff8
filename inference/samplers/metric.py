"""A metric, as a square root of the covariance: a vector if it is diagonal, else a matrix."""

import torch
from torch import Tensor


def times(scale: Tensor, vector: Tensor, *, transposed: bool = False) -> Tensor:
    if scale.ndim == 1:
        return scale * vector
    return vector @ scale if transposed else scale @ vector


def estimate_scale(z: Tensor, gradient: Tensor, old: Tensor) -> Tensor:
    """Each chain's scale, from its draws and their gradients, of shape (chain, draw, size).

    The covariance is the geometric mean of cov(z) and cov(∇log p)⁻¹, as in nutpie. For a Gaussian
    this is exact after a few draws, even while the chain has explored very little. A coordinate
    that has not moved keeps its `old` scale, whose shape also says if the result is dense.
    """
    z, gradient = (x.double() - x.double().mean(1, keepdim=True) for x in (z, gradient))
    spread, slope = z.square().mean(1).sqrt(), gradient.square().mean(1).sqrt()
    # Where the gradient hardly changes, as between walls, only the draws tell of the width.
    scale = torch.where(slope * spread > 1e-3, (spread / slope).sqrt(), spread)
    has_moved = (scale > 0) & scale.isfinite()
    if old.ndim == 2:
        return torch.where(has_moved, scale, old.double())
    scale = torch.where(has_moved, scale, old.double().norm(dim=-1))
    shape = _geometric_mean(_covariance(z / scale[:, None]), _covariance(gradient * scale[:, None]))
    return scale[..., None] * _power(shape, 0.5)


def dense_if_useful(z: Tensor, gradient: Tensor, scale: Tensor) -> Tensor:
    """Each chain's dense scale, unless it fits hardly better than a diagonal one, and badly.

    On a curved ridge, as in a network, one window's correlations are wrong in the next, and cause
    divergences. The fit is the correlation of whitened draws and gradients: 1 for a Gaussian.
    """
    diagonal = estimate_scale(z, gradient, scale.norm(dim=-1)).diag_embed()
    z, gradient = (x.double() - x.double().mean(1, keepdim=True) for x in (z, gradient))

    def fit(root: Tensor) -> Tensor:
        white, slope = (
            torch.linalg.solve_ex(root, z.mT)[0].mT.flatten(1),
            (gradient @ root).flatten(1),
        )
        return -(white * slope).sum(1) / (white.norm(dim=1) * slope.norm(dim=1))

    is_useful = fit(scale) > (3 * fit(diagonal)).clamp(max=0.5)
    return torch.where(is_useful[:, None, None], scale, diagonal)


def _covariance(x: Tensor) -> Tensor:
    """Shrunk towards its diagonal, the more so the fewer draws there are."""
    draws, size = x.shape[1:]
    covariance = (x.mT @ x / draws).nan_to_num(0, 0, 0)
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances = torch.where(variances > 1e-6, variances, 1)  # a flat or still coordinate
    return covariance + torch.diag_embed(variances * (min((size / draws) ** 2, 100) + 1e-8))


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    values = torch.maximum(values, 1e-16 * values[:, -1:])
    return (vectors * values[:, None] ** exponent) @ vectors.mT


def _geometric_mean(covariance: Tensor, precision: Tensor) -> Tensor:
    """The Σ with Σ · precision · Σ = covariance."""
    root, inverse_root = _power(precision, 0.5), _power(precision, -0.5)
    return inverse_root @ _power(root @ covariance @ root, 0.5) @ inverse_root
