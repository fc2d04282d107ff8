"""A rotation of each matrix of weights, from both sides, to the axes of its gradient's scatter.

A layer's curvature is close to a Kronecker product, so it is almost diagonal in those axes (George
et al. 2018; Vyas et al. 2024). A step that is scaled there can be far longer.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_MOST_MATRICES = 8


@dataclass(frozen=True)
class Rotation:
    """The layout alone. Each chain has its own `axes`: square matrices, flattened and joined."""

    matrices: tuple[tuple[int, int, int], ...] = ()  # where each starts in z, its rows and columns
    longest: int = 0  # a longer side is left as it is

    @classmethod
    def of(cls, sites: Iterable[tuple[int, torch.Size]], longest: int) -> Self:
        """For the largest of the sites, each given by its start and its shape."""
        found = [(at, shape[0], math.prod(shape[1:])) for at, shape in sites if len(shape) > 1]
        found = [each for each in found if any(1 < side <= longest for side in each[1:])]
        found.sort(key=lambda each: -each[1] * each[2])
        return cls(tuple(sorted(found[:_MOST_MATRICES])), longest)

    def identity(self, like: Tensor) -> Tensor:
        """The first number stands for nothing, and only keeps the tensor from being empty."""
        eyes = (torch.eye(side).flatten() for side in self._sides())
        return torch.cat([torch.zeros(1), *eyes]).to(like)

    def onto(self, axes: Tensor, x: Tensor) -> Tensor:
        """The components of x along the axes."""
        return self._turned([square.mT for square in self._squares(axes)], x)

    def back(self, axes: Tensor, x: Tensor) -> Tensor:
        return self._turned(self._squares(axes), x)

    def carried(self, old: Tensor, new: Tensor, variances: Tensor) -> Tensor:
        """Variances along the new axes, of what is uncorrelated along the old."""
        pairs = zip(self._squares(old), self._squares(new), strict=True)
        return self._turned([(after.mT @ before).square() for before, after in pairs], variances)

    def scatter(self, gradients: Tensor) -> Tensor:
        """From (chains, draws, size) gradients: each side's sums of squares, laid out like axes."""
        found = [gradients.new_zeros(len(gradients), 1)]
        for at, rows, columns in self.matrices:
            each = gradients[..., at : at + rows * columns].unflatten(-1, (rows, columns))
            sides = (x for x in (each, each.mT) if self._turns(x.shape[-2]))
            found += [torch.einsum("cdik,cdjk->cij", x, x).flatten(1) for x in sides]
        return torch.cat(found, 1)

    def axes(self, scatter: Tensor) -> Tensor:
        vectors = (torch.linalg.eigh(x)[1].flatten(1) for x in self._squares(scatter))
        return torch.cat([scatter[:, :1], *vectors], 1)

    def _sides(self) -> Iterator[int]:
        return (side for _, *sides in self.matrices for side in sides if self._turns(side))

    def _squares(self, axes: Tensor) -> list[Tensor]:
        sides = list(self._sides())
        parts = axes.split([1, *(side**2 for side in sides)], -1)[1:]
        return [part.unflatten(-1, (side, side)) for part, side in zip(parts, sides, strict=True)]

    def _turned(self, squares: list[Tensor], x: Tensor) -> Tensor:
        parts, end, waiting = [], 0, iter(squares)
        for at, rows, columns in self.matrices:
            matrix = x[..., at : at + rows * columns].unflatten(-1, (rows, columns))
            matrix = next(waiting) @ matrix if self._turns(rows) else matrix
            matrix = matrix @ next(waiting).mT if self._turns(columns) else matrix
            parts += [x[..., end:at], matrix.flatten(-2)]
            end = at + rows * columns
        return torch.cat([*parts, x[..., end:]], -1) if parts else x

    def _turns(self, side: int) -> bool:
        return 1 < side <= self.longest
