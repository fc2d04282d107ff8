"""Maps from real space onto a support: torch's, and two for matrices that it lacks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.distributions.transforms import AffineTransform, ComposeTransform, IndependentTransform


class _Triangular(Transform):
    """The rows of a lower triangle L, its diagonal as logarithms, onto L or onto L Lᵀ."""

    domain = constraints.real_vector
    bijective = True

    def __init__(self, codomain: constraints.Constraint) -> None:
        super().__init__()
        self.codomain, self.squares = codomain, codomain is constraints.positive_definite

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        size = math.isqrt(2 * shape[-1])
        return (*shape[:-1], size, size)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        order = torch.arange(self.forward_shape(x.shape)[-1])
        first = order * (order + 1) // 2
        return x[..., first[:, None] + order].tril(-1), x[..., first + order]

    def _call(self, x: Tensor) -> Tensor:
        below, log_diagonal = self._parts(x)
        factor = below + log_diagonal.exp().diag_embed()
        return factor @ factor.mT if self.squares else factor

    def _inverse(self, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(y) if self.squares else y
        rows, columns = torch.tril_indices(*y.shape[-2:])
        return (factor.tril(-1) + factor.diagonal(0, -2, -1).log().diag_embed())[..., rows, columns]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        log_diagonal, size = self._parts(x)[1], y.shape[-1]
        if not self.squares:
            return log_diagonal.sum(-1)
        return (log_diagonal * (size + 1 - torch.arange(size))).sum(-1) + size * math.log(2)


def onto(support: constraints.Constraint) -> Transform:
    """Raises NotImplementedError where there is no such map."""
    if isinstance(support, constraints.independent):
        base = onto(support.base_constraint)
        return IndependentTransform(base, support.reinterpreted_batch_ndims)
    if support is constraints.lower_cholesky or support is constraints.positive_definite:
        return _Triangular(support)
    return biject_to(support)


def free_shape(transform: Transform, shape: Sequence[int]) -> torch.Size:
    """`transform.inverse_shape`, which for an affine map would spend half a second on an import."""
    if isinstance(transform, IndependentTransform):
        return free_shape(transform.base_transform, shape)
    if isinstance(transform, ComposeTransform):
        for part in reversed(transform.parts):
            shape = free_shape(part, shape)
    elif not isinstance(transform, AffineTransform):
        shape = transform.inverse_shape(torch.Size(shape))
    return torch.Size(shape)
