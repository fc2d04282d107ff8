"""A Gaussian over z, with a covariance that is diagonal, of low rank or full."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class GaussianFit:
    """z = mean + diag(scale) (I + left rightᵀ) ε, for standard normal ε. In float64, on the CPU."""

    mean: Tensor
    scale: Tensor
    left: Tensor  # (size, rank)
    right: Tensor

    @classmethod
    def diagonal(cls, mean: Tensor, scale: Tensor) -> "GaussianFit":
        mean, none = mean.cpu().double(), torch.zeros(len(mean), 0, dtype=torch.float64)
        return cls(mean, scale.cpu().double(), none, none)

    @classmethod
    def full(cls, mean: Tensor, root: Tensor) -> "GaussianFit":
        """With the covariance root rootᵀ."""
        scale, identity = root.norm(dim=1), torch.eye(len(mean), dtype=root.dtype)
        return cls(mean, scale, root / scale[:, None] - identity, identity)

    def at(self, noise: Tensor) -> Tensor:
        return self.mean + self.scale * (noise + noise @ self.right @ self.left.T)

    def draw(self, count: int, generator: np.random.Generator) -> Tensor:
        return self.at(standard_normal(count, len(self.mean), generator))

    def whitened(self, gradient: Tensor) -> Tensor:
        """From a gradient in z to the one in ε."""
        scaled = gradient * self.scale
        return scaled + scaled @ self.left @ self.right.T

    def score(self, noise: Tensor) -> Tensor:
        """The gradient of `log_prob` at `at(noise)`."""
        return (noise @ self.left @ self._inverse - noise) / self.scale

    def log_prob(self, z: Tensor) -> Tensor:
        scaled = (z - self.mean) / self.scale
        return self.log_prob_at(scaled - scaled @ self._inverse.T @ self.left.T)

    def log_prob_at(self, noise: Tensor) -> Tensor:
        return -0.5 * noise.square().sum(-1) - self.log_volume

    def after(self, inner: "GaussianFit") -> "GaussianFit":
        """The distribution of z if ε follows `inner`."""
        left = inner.scale[:, None] * inner.left
        left = torch.cat([self.left, left + self.left @ (self.right.T @ left)], 1)
        left = left / inner.scale[:, None]
        right = torch.cat([inner.scale[:, None] * self.right, inner.right], 1)
        if left.shape[1] > len(left):
            left, right = left @ right.T, torch.eye(len(left), dtype=left.dtype)
        return GaussianFit(self.at(inner.mean), self.scale * inner.scale, left, right)

    @cached_property
    def log_volume(self) -> Tensor:
        """Minus the log density at the mean."""
        log_determinant = self.scale.log().sum() + torch.linalg.slogdet(self._core)[1]
        return log_determinant + len(self.mean) * math.log(2 * math.pi) / 2

    @cached_property
    def _core(self) -> Tensor:
        return torch.eye(self.left.shape[1], dtype=self.left.dtype) + self.right.T @ self.left

    @cached_property
    def _inverse(self) -> Tensor:
        """Woodbury's identity: the inverse of I + left rightᵀ is I − left · this."""
        return torch.linalg.solve_ex(self._core, self.right.T)[0]


def standard_normal(count: int, size: int, generator: np.random.Generator) -> Tensor:
    return torch.from_numpy(generator.standard_normal((count, size)))
