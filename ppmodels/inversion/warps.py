"""A smooth map of each column to about unit size, which draws in heavy or lopsided tails."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

REACH = 10.0  # standard deviations, past which a network's input is held
_NEAR_NORMAL = 0.04  # one less the squared correlation with normal scores


class Warp(NamedTuple):
    """(asinh((v − centre) / width) − mean) / scale. An infinite width stands for no asinh."""

    centre: Tensor
    width: Tensor
    mean: Tensor
    scale: Tensor

    def forward(self, v: Tensor) -> Tensor:
        bent = ((v - self.centre) / self.width).asinh()
        return (torch.where(self.width.isinf(), v, bent) - self.mean) / self.scale

    def inverse(self, z: Tensor) -> Tensor:
        bent = self.mean + self.scale * z
        return torch.where(self.width.isinf(), bent, self.centre + self.width * bent.sinh())

    def log_slope(self, v: Tensor) -> Tensor:
        stretch = torch.where(self.width.isinf(), 1, (v - self.centre).hypot(self.width))
        return -stretch.log() - self.scale.log()

    def inputs(self, v: Tensor) -> Tensor:
        return self.forward(v).nan_to_num(0).clamp(-REACH, REACH)


def fit_warp(v: Tensor) -> Warp:
    """For (rows, columns): the map that makes a column most nearly normal, if it is far from that.

    One asinh is straight across the middle half. The other is a logarithm wherever there are data.
    """
    v, count = v.where(~v.isnan(), v.nanmedian(0).values.nan_to_num(0)).sort(0).values, len(v)
    scores = torch.special.ndtri((torch.arange(count, dtype=v.dtype)[:, None] + 0.5) / count)
    median, zero = v[count // 2], torch.zeros_like(v[0])

    def misfit(warp: Warp) -> Tensor:
        z = warp.forward(v)
        return 1 - ((z * scores).mean(0).square() / z.square().mean(0)).nan_to_num(0, 0, 0)

    best = _standardising(v, zero, zero + math.inf)
    least = misfit(best)
    least = torch.where(least > _NEAR_NORMAL, least / 2, 0)
    for centre, share in ((median, 0.5), (zero, 0.005)):
        distances = (v - centre).abs()
        width = distances.where(distances > 0, math.nan).nanquantile(share, 0).nan_to_num(1)
        warp = _standardising(v, centre, 2 * width if share == 0.5 else width)
        is_better = (found := misfit(warp)) < least
        best = Warp(*(new.where(is_better, old) for new, old in zip(warp, best, strict=True)))
        least = found.minimum(least)
    return best


def _standardising(v: Tensor, centre: Tensor, width: Tensor) -> Warp:
    """A column that never varies is 0, and far from that for any other value."""
    bent = Warp(centre, width, torch.zeros(()), torch.ones(())).forward(v)
    mean = bent.mean(0)
    least = 1e-6 * mean.abs().clamp(min=1e-3)
    return Warp(centre, width, mean, bent.std(0).where((bent != bent[0]).any(0), least))
