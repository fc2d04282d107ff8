"""A Gaussian at a mode θ* of k weights, and the evidence that follows (MacKay 1992).

    log evidence ≈ log p(data|θ*) + log p(θ*) + (k/2) log 2π − ½ log det H

The last three terms are the log Occam factor. H is the prior's curvature plus the likelihood's:
Gauss-Newton where its Fisher information is known, and otherwise the true one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.contract import Density
from ..methods.engine import Engine
from ..methods.gaussian import standard_normal
from ..model.joint import LogJoint
from ..model.sites import is_data, sample_sites
from ..optimisers.curvature import coordinate_scales, curvature_times, evaluate
from .curvature import cholesky_with_prior, information
from .evidence import prior_spread
from .row_model import RowModel

LARGEST_DENSE = 3000
MEMBERS = 255  # the mode and pairs of opposite draws; an odd number, so that votes cannot tie
_FLAT = 1e-3  # a prior's curvature, times its variance, below which the variance is used instead
_LEAST_CURVATURE = 0.1  # of the posterior, in units of the prior's, at a mode that is a clear peak


@dataclass(frozen=True)
class ModeGaussian:
    """z = mode + R (I + Vᵀ diag(λ) V)^−½ ε, for standard normal ε.

    Either R is the prior's root, and V and λ are the likelihood's few well-determined directions;
    or R is a root of the whole covariance, and V has no rows.
    """

    sites: tuple[str, ...]  # the latent sites that make up z
    mode: Tensor
    root: Tensor  # R, or its diagonal
    directions: Tensor  # V, whose rows are orthonormal
    curvatures: Tensor  # λ

    def response(self, jacobian: Tensor) -> Tensor:
        """From a function's derivatives by z, on the last axis, to those by ε."""
        return self._shrunk(_times(jacobian, self.root))

    def member_noise(self) -> Tensor:
        """Each member's ε, the same in every call. The first member is the mode."""
        half = standard_normal(MEMBERS // 2, len(self.mode), np.random.default_rng(0))
        return torch.cat([torch.zeros_like(half[:1]), half, -half])

    def offsets(self, noise: Tensor) -> Tensor:
        """z − mode, for each row of ε."""
        return _times(self._shrunk(noise), self.root.t())

    def _shrunk(self, white: Tensor) -> Tensor:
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


class Approximation:
    """The `gaussian` at a mode of a model whose latents are all weights, and its `evidence`."""

    def __init__(self, model: RowModel, mode: Mapping[str, Tensor]) -> None:
        self.model, self.joint = model, model.joint()
        z = self._z = self.joint.unconstrain(lambda site: mode[site["name"]])
        first_row = self.joint.on_rows(slice(1))
        self.first_head = next(filter(is_data, sample_sites(first_row.scored(z)).values()))["fn"]
        root = _prior_root(first_row, z)
        hessian = self._hessian(root) if model.fisher(self.first_head) is None else None
        square, J, is_sketched = hessian or self._gauss_newton(root)
        if not square.isfinite().all():
            raise ValueError(
                "The head's gradient at the mode is not finite for some row, so there is no "
                "Laplace approximation. Use method='committee'."
            )
        log_volume = root.log().sum() if root.ndim == 1 else torch.linalg.slogdet(root)[1]
        if J is None:  # unlike eigenvalues, a Cholesky factor loses no digits to the weights' units
            factor, identity = cholesky_with_prior(square), torch.eye(len(z), dtype=z.dtype)
            inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
            root, directions, curvatures = _times(inverse, root.t()).T, identity[:0], z[:0]
            log_volume -= factor.diagonal().log().sum()
            well_determined = len(z) - inverse.square().sum()
        else:
            curvatures, directions = _spectrum(square, J)
            log_volume -= curvatures.log1p().sum() / 2
            well_determined = (curvatures / (1 + curvatures)).sum()
        log_occam = float(_log_prior(first_row, z) + log_volume) + len(z) * math.log(math.tau) / 2
        log_likelihood = float(self._log_likelihood(z))
        sites = tuple(self.joint.latents)
        self.gaussian = ModeGaussian(sites, z, root.contiguous(), directions, curvatures)
        self.evidence = Evidence(
            log_evidence=log_likelihood + log_occam,
            log_likelihood=log_likelihood,
            log_occam_factor=log_occam,
            weights=len(z),
            well_determined=float(well_determined),
            log_equivalent_modes=None,
            curvature="sketched" if is_sketched else "exact",
        )

    def members(self) -> tuple[Tensor, float]:
        """Draws of z to run through the model itself, and the factor by which they were narrowed.

        If the likelihood is as quadratic as was assumed, a draw loses Σγ / 2 nats of it. A network
        bends far more, and draws at the full width would predict nonsense.
        """
        offsets, narrowing = self.gaussian.offsets(self.gaussian.member_noise()), 1.0
        least = self.evidence.log_likelihood - abs(self.evidence.well_determined) - 2
        while narrowing > 1e-3:
            if evaluate(self._likelihood, self._z + narrowing * offsets)[0].median() > least:
                break
            narrowing *= 0.8
        return self._z + narrowing * offsets, narrowing

    def _log_likelihood(self, z: Tensor) -> Tensor:
        return self.joint.total(self.joint.scored(z), is_data)

    @cached_property
    def _likelihood(self) -> Density:
        engine = Engine(self.joint, self._z, self.model.backend, self.model.seed)
        return engine.compile(self._log_likelihood)

    def _gauss_newton(self, root: Tensor) -> "_Curvature":
        parts, is_square, is_sketched = information(
            self.joint, self.model.fisher, self._z, lambda J: _times(J, root), LARGEST_DENSE
        )
        J = None if is_square else torch.cat(parts)
        return _Curvature(torch.stack(parts).sum(0) if J is None else J @ J.T, J, is_sketched)

    def _hessian(self, root: Tensor) -> "_Curvature | None":
        """None at a kink. At a mode that is no clear peak, what curves upwards counts as flat."""
        z, spread = self._z, root if root.ndim == 1 else root.norm(dim=1)
        unit = coordinate_scales(self._likelihood, z[None], spread[None])[0].minimum(spread)
        if _is_at_a_kink(self._likelihood, z, unit):
            return None

        def times(directions: Tensor) -> Tensor:
            steps = _times(directions, root.t())
            lengths = (steps / unit).norm(dim=1, keepdim=True)
            return _times(lengths * curvature_times(self._likelihood, z, steps / lengths), root)

        if is_sketched := len(z) > LARGEST_DENSE:  # in the directions that it stretches most
            probes = standard_normal(LARGEST_DENSE, len(z), np.random.default_rng(0))
            basis = torch.linalg.qr(times(probes).T).Q.T
        else:
            basis = torch.eye(len(z), dtype=z.dtype)
        square = times(basis) @ basis.T
        square = (square + square.T) / 2
        if not square.isfinite().all():
            return _Curvature(square, None, is_sketched)
        shifted = square + (1 - _LEAST_CURVATURE) * torch.eye(len(square), dtype=z.dtype)
        if not is_sketched and not torch.linalg.cholesky_ex(shifted).info:
            return _Curvature(square, None, False)
        values, vectors = torch.linalg.eigh(square)
        J = values.clamp(min=0).sqrt()[:, None] * vectors.T @ basis
        return _Curvature(J @ J.T, J, is_sketched)


class _Curvature(NamedTuple):
    """The likelihood's, in units of the prior: `square` itself, or else JᵀJ, with J Jᵀ given."""

    square: Tensor
    J: Tensor | None
    is_sketched: bool


def _is_at_a_kink(density: Density, z: Tensor, unit: Tensor) -> bool:
    """As with absolute errors, whose curvature is 0 or infinite, unlike that over a whole `unit`.

    The squared gradients of the rows then measure the information, and the Hessian does not.
    """
    chosen = torch.arange(0, len(z), math.ceil(len(z) / 64))
    steps = torch.zeros(len(chosen), len(z), dtype=z.dtype)
    steps[range(len(chosen)), chosen] = unit[chosen]
    near = (curvature_times(density, z, steps) * steps).sum(1)
    far = ((evaluate(density, z - steps)[1] - evaluate(density, z + steps)[1]) * steps).sum(1) / 2
    is_unlike = (near.abs() < far / 100) | (near > 100 * far)
    return bool((is_unlike & (far > 0.1)).sum() * 2 >= (far > 0.1).sum() > 0)


def _times(jacobian: Tensor, root: Tensor) -> Tensor:
    return jacobian * root if root.ndim == 1 else jacobian @ root


def _log_prior(joint: LogJoint, z: Tensor) -> Tensor:
    return joint.total(joint.scored(z), lambda site: not is_data(site))


def _prior_root(joint: LogJoint, z: Tensor) -> Tensor:
    """A root of the inverse of the prior's curvature at z; a vector, if that is diagonal.

    Where a prior is flat or convex, as in the tail of a Cauchy, its own spread stands in.
    """
    spread = prior_spread(joint, z)
    with torch.inference_mode(False), torch.enable_grad():
        step = torch.zeros(len(z), dtype=z.dtype, requires_grad=True)
        cost = -_log_prior(joint, z.clone() + spread.clone() * step)
        if not cost.requires_grad:
            return spread
        (gradient,) = torch.autograd.grad(cost, step, create_graph=True)
        if not gradient.requires_grad:
            return spread

        def times(vector: Tensor) -> Tensor:
            return torch.autograd.grad(
                gradient, step, vector, retain_graph=True, materialize_grads=True
            )[0]

        probe = torch.randn(len(z), dtype=z.dtype, generator=torch.Generator().manual_seed(0))
        diagonal = times(torch.ones_like(probe))
        if torch.allclose(times(probe), diagonal * probe, rtol=1e-9, atol=1e-9):
            return spread * torch.where(diagonal > _FLAT, diagonal, 1).rsqrt()
        hessian = torch.stack([times(row) for row in torch.eye(len(z), dtype=z.dtype)])
    values, vectors = torch.linalg.eigh(hessian)
    return spread[:, None] * vectors * torch.where(values > _FLAT, values, 1).rsqrt()


def _spectrum(square: Tensor, J: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of JᵀJ that are not lost in rounding, and their eigenvectors as rows."""
    values, vectors = torch.linalg.eigh(square)
    kept = values > (1e-15 * values[-1]).clamp(min=1e-10)
    return values[kept], (vectors.T[kept] @ J / values[kept].sqrt()[:, None]).contiguous()
