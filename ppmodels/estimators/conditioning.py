"""What is done to standardised inputs, so that awkward columns cost a process little.

Each step is there only if the process asks for it in `robust_to`. With ordinary columns, none
changes anything.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppmodels.estimators.reshaping import Warp, Widening
from ppmodels.estimators.scaling import Scaling
from ppmodels.estimators.wild_cells import WildCells

# Ranges between a wild cell and the others. Least squares suffers soonest.
_GAP_FOR_NUMBERS, _GAP_FOR_CLASSES, _GAP_BEFORE_A_WARP = 1, 3, 10
_REACH = 30.0


@dataclass(frozen=True)
class Conditioning:
    """Wild cells are replaced before the scaling. The other two start from its result."""

    wild_cells: WildCells | None = None
    widening: Widening | None = None
    warp: Warp | None = None

    def reshaped(self, x: Tensor, is_replaced: Tensor | None) -> Tensor:
        warped = self.warp(x) if self.warp else x
        return warped + self.widening.added_to(x, is_replaced) if self.widening else warped


def learn_conditioning(
    x: Tensor,
    scaling_of: Callable[[Tensor], Scaling],
    robust_to: Collection[str],
    target: Tensor | None = None,
    weights: NDArray[np.float64] | None = None,
) -> tuple[Scaling, Conditioning]:
    """From the (rows, inputs) of training, and their target if that is known.

    It holds classes, or else is (rows, targets) on the scale of the link. NaN is passed over.
    """
    if not robust_to:
        return scaling_of(x), Conditioning()
    if target is not None and len(target) != len(x):
        target = None  # the estimator refuses it
    warps = "long_tails" in robust_to
    numbers = target if target is not None and target.is_floating_point() else None
    wild_cells = widening = None
    is_whole = torch.ones(len(x), dtype=torch.bool)
    if "wild_cells" in robust_to:
        gap = _GAP_FOR_CLASSES if numbers is None else _GAP_FOR_NUMBERS
        wild_cells = WildCells.of(x, _GAP_BEFORE_A_WARP if warps else gap, numbers, weights)
        is_whole, x = ~wild_cells.finds(x).any(1), wild_cells(x)
    scaling = scaling_of(x)
    x = x.to(torch.float64, copy=True).sub_(scaling.mean).div_(scaling.scale)
    x.masked_fill_(scaling.constant, 0)
    if "collinearity" in robust_to and target is not None:
        # A family that is linear in its inputs must stay so, however far it extrapolates.
        widening = Widening.of(x[is_whole], target[is_whole], _REACH if warps else math.inf)
    warp = Warp.of(x, numbers) if warps else None
    return scaling, Conditioning(wild_cells, widening, warp)
