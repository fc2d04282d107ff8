"""A Gaussian at a mode θ* of k weights, and the evidence that follows (MacKay 1992).

    log evidence ≈ log p(data|θ*) + log p(θ*) + (k/2) log 2π − ½ log det H

H is the Gauss-Newton curvature, prior included. The last three terms are the log Occam factor.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.joint import LogJoint, is_data
from .curvature import Information, information, row_chunks
from .evidence import Scales

LARGEST_DENSE = 3000
_FLAT = 1e-3  # a prior's curvature, times its variance, below which the variance is used instead


@dataclass(frozen=True)
class Gaussian:
    """z = mode + R H^−½ ε, where R Rᵀ is the prior's covariance and H = I + Vᵀ diag(λ) V."""

    sites: tuple[str, ...]  # the latent sites that make up z
    mode: Tensor
    prior_root: Tensor  # R, or its diagonal
    directions: Tensor  # V, whose rows are orthonormal
    curvatures: Tensor  # λ

    def response(self, jacobian: Tensor) -> Tensor:
        """From a function's derivatives by z, on the last axis, to those by the noise ε."""
        white = _times(jacobian, self.prior_root)
        shrinkage = 1 - (1 + self.curvatures).rsqrt()
        return white - (white @ self.directions.T * shrinkage) @ self.directions


@dataclass(frozen=True)
class Evidence:
    """The Laplace approximation to the evidence, at the prior and noise scales of the fit.

    Attributes:
        log_evidence: `log_likelihood + log_occam_factor`, in nats. For regression it is a density
            in the units of y. It is the mass of one mode.
        log_likelihood: Of the training rows, at the mode.
        log_occam_factor: The log of the share of the prior that the data leave.
        weights: How many parameters were integrated over. Scales are not among them.
        well_determined: Σγ: how many of those the data determine, rather than the prior.
        log_equivalent_modes: What to add to count the modes that differ only by swapped or
            negated hidden units, log(h! 2^h) for a tanh layer. None if that is not known.
        curvature: "exact", or "sketched" if both the weights and the rows were too many.
    """

    log_evidence: float
    log_likelihood: float
    log_occam_factor: float
    weights: int
    well_determined: float
    log_equivalent_modes: float | None
    curvature: str


def approximate(joint: LogJoint, z: Tensor) -> tuple[Gaussian, Evidence]:
    """At the mode z of a model whose args are its rows, and whose latents are all weights."""
    first_row = joint.on_rows(slice(1))
    root = _prior_root(first_row, z)
    found = information(joint, z, lambda J: _times(J, root), LARGEST_DENSE)
    curvatures, directions = _spectrum(found)
    log_volume = root.log().sum() if root.ndim == 1 else torch.linalg.slogdet(root)[1]
    log_volume += (len(z) * math.log(2 * math.pi) - curvatures.log1p().sum()) / 2
    log_occam = float(_log_prior(first_row, z) + log_volume)
    log_likelihood = sum(float(some.total(some.scored(z), is_data)) for some in row_chunks(joint))
    evidence = Evidence(
        log_evidence=log_likelihood + log_occam,
        log_likelihood=log_likelihood,
        log_occam_factor=log_occam,
        weights=len(z),
        well_determined=float((curvatures / (1 + curvatures)).sum()),
        log_equivalent_modes=None,
        curvature="sketched" if found.is_sketched else "exact",
    )
    return Gaussian(tuple(joint.latents), z, root, directions, curvatures), evidence


def _times(jacobian: Tensor, root: Tensor) -> Tensor:
    return jacobian * root if root.ndim == 1 else jacobian @ root


def _log_prior(joint: LogJoint, z: Tensor) -> Tensor:
    return joint.total(joint.scored(z), lambda site: not is_data(site))


def _prior_root(joint: LogJoint, z: Tensor) -> Tensor:
    """A root of the inverse of the prior's curvature at z; a vector, if that is diagonal.

    Where a prior is flat or convex, as in the tail of a Cauchy, its own spread stands in.
    """
    spread = Scales(joint, {}).prior_spread(z)
    with torch.inference_mode(False), torch.enable_grad():
        step = torch.zeros(len(z), dtype=z.dtype, requires_grad=True)
        cost = -_log_prior(joint, z.clone() + spread.clone() * step)
        if not cost.requires_grad:
            return spread
        (gradient,) = torch.autograd.grad(cost, step, create_graph=True)
        if not gradient.requires_grad:
            return spread

        def curvature_times(vector: Tensor) -> Tensor:
            return torch.autograd.grad(
                gradient, step, vector, retain_graph=True, materialize_grads=True
            )[0]

        probe = torch.randn(len(z), dtype=z.dtype, generator=torch.Generator().manual_seed(0))
        diagonal = curvature_times(torch.ones_like(probe))
        if torch.allclose(curvature_times(probe), diagonal * probe, rtol=1e-9, atol=1e-9):
            return spread * torch.where(diagonal > _FLAT, diagonal, 1).rsqrt()
        hessian = torch.stack([curvature_times(row) for row in torch.eye(len(z), dtype=z.dtype)])
    values, vectors = torch.linalg.eigh(hessian)
    return spread[:, None] * vectors * torch.where(values > _FLAT, values, 1).rsqrt()


def _spectrum(found: Information) -> tuple[Tensor, Tensor]:
    """The eigenvalues of JᵀJ that are not lost in rounding, and their eigenvectors as rows."""
    J = None if found.is_square else torch.cat(found.parts)
    square = torch.stack(found.parts).sum(0) if J is None else J @ J.T
    if not square.isfinite().all():
        raise ValueError(
            "The head's gradient at the mode is not finite for some row, so there is no Laplace "
            "approximation. Use method='committee'."
        )
    values, vectors = torch.linalg.eigh(square)
    kept = values > (1e-15 * values[-1]).clamp(min=1e-10)
    values, rows = values[kept], vectors.T[kept]
    return values, (rows if J is None else rows @ J / values.sqrt()[:, None]).contiguous()
