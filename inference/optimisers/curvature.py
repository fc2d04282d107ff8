"""The curvature of a log density, from differences of its gradient, on any back end."""

import math

import torch
from torch import Tensor

from ..compiler.contract import Density
from ..model.chunks import at_once

_PROBES, _MOST_PASSES = 12, 12


def evaluate(density: Density, z: Tensor) -> tuple[Tensor, Tensor]:
    """Values and gradients at any number of points (..., size), in float64 on the CPU.

    The value is −∞ wherever it or its gradient is not finite.
    """
    rows = z.reshape(-1, density.size).to(density.device, density.dtype)
    density.gradients += len(rows)
    # The torch back end holds a model's intermediate values for all the points at once.
    each = density.size if density.backend == "native" else density.work or density.size
    parts = zip(*map(density, rows.split(max(at_once(each), 8))), strict=True)
    values, gradients = (torch.cat(part).cpu().double() for part in parts)
    values = torch.where((values + gradients.sum(-1)).isfinite(), values, -torch.inf)
    return values.view(z.shape[:-1]), gradients.view(z.shape)


def curvature_times(density: Density, z: Tensor, directions: Tensor) -> Tensor:
    """−Hessian · direction, for each row. A direction should be about a standard deviation long."""
    reach = directions.norm(dim=0)
    rounding = torch.finfo(density.dtype).eps * (10 + (z.abs() / reach)[reach > 0].max())
    step = min(float(rounding) ** (1 / 3), 0.3)  # balances rounding against the third derivative
    behind, ahead = (evaluate(density, z + side * directions)[1] for side in (-step, step))
    return (behind - ahead) / (2 * step)


def coordinate_scales(density: Density, z: Tensor, scale: Tensor) -> Tensor:
    """How far each coordinate of each point can move before the density bends by about a nat.

    It improves the guess `scale`, of which zeros stay zero. For a Gaussian the result is near the
    conditional standard deviation. The probes are a whole scale long, so that a kink, a straight
    slope or a plateau has a scale too.
    """
    random = torch.rand(2, _PROBES, 1, density.size, generator=torch.Generator().manual_seed(0))
    probes = (random[0] - 0.5).sign() * (0.75 + 0.5 * random[1])
    gradient, is_free = evaluate(density, z)[1], scale > 0
    longest, change = torch.full_like(scale, math.log(30)), torch.zeros_like(scale)
    for _ in range(_MOST_PASSES):
        values, gradients = evaluate(density, z + scale * probes)
        bends = torch.where(values.isfinite()[..., None], scale * (gradients - gradient), torch.nan)
        wanted = -0.25 * bends.square().nanmean(0).log().nan_to_num(math.inf) * is_free
        longest = torch.where(wanted * change < 0, longest / 2, longest)  # as in a bisection
        change = wanted.clamp(-longest, longest)
        scale = (scale * change.exp()).clamp(1e-100, 1e100) * is_free
        if change.abs().max() < 0.3:
            break
    return scale
