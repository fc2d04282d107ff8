"""Numbers with correlated normal noise: q(c|x) = N(outputs, C)."""

import math
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ppmodels.likelihoods.normal import Normal, noise_prior
from ppmodels.process.sites import draw
from ppmodels.process.sizes import Sizes, Theta


class MultivariateNormal(Normal):
    """θ holds C's Cholesky factor as "noise". For a scalar c that is the standard deviation.

    Args:
        root: That factor, if it is known.
    """

    def __init__(self, root: Any = None) -> None:
        self.root = root

    def prior(self, sizes: Sizes, hidden: int) -> Theta:
        if self.root is not None:
            return {"noise": torch.tensor(self.root if sizes.targets else self.root[0, 0])}
        if sizes.targets:
            return {"noise": draw_root("noise", noise_prior(), sizes.targets)}
        return {"noise": draw("noise_scale", noise_prior())}

    def scales(self, sizes: Sizes) -> dict[str, tuple[str, ...]]:
        return super().scales(sizes) if self.root is None and not sizes.targets else {}

    def head(self, outputs: Tensor, theta: Theta, hidden: Tensor) -> Distribution:
        return normal_with_root(outputs, theta["noise"])

    def fisher(self, head: Any) -> list[Tensor]:
        if not head.event_shape:
            return super().fisher(head)
        root = head.scale_tril
        white = torch.linalg.solve_triangular(root.detach(), root, upper=False)
        mean = torch.linalg.solve_triangular(root.detach(), head.mean[..., None], upper=False)
        row, column = torch.tril_indices(*root.shape[-2:])
        return [mean, white[..., row, column] * torch.where(row == column, math.sqrt(2), 1.0)]

    def linearised(self, head: Any) -> list[Tensor] | None:
        if not head.event_shape:
            return super().linearised(head)
        return [head.mean, head.scale_tril.detach()]


def draw_root(name: str, spread: dist.TorchDistribution, size: int) -> Tensor:
    """The Cholesky factor of a covariance: a spread for each entry, and their correlations."""
    scale = draw(f"{name}_scale", spread, size).unsqueeze(-1)
    if size == 1:
        return scale
    return scale * pyro.sample(f"{name}_correlation", dist.LKJCholesky(size, torch.tensor(1.0)))


def normal_with_root(mean: Tensor, root: Tensor) -> Distribution:
    if root.ndim == 0:
        return dist.Normal(mean.squeeze(-1), root)
    return dist.MultivariateNormal(mean, scale_tril=root)
