"""Standardised inputs, reshaped where they vary on a scale too fine for a prior of unit size."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

_ROWS_USED, _CLASSES_USED = 4096, 32
_ROUNDING, _NARROW = 1e-6, 0.1  # standard deviations of a direction
_FALSE_ALARMS = 0.002  # the chance that a table has a direction widened for nothing
_LONG_TAIL = 2.5  # a column's standard deviation, over the one that its quartiles suggest
_FEWEST_VALUES = 10


@dataclass(frozen=True)
class Widening:
    """Stretches to unit variance each difference between collinear inputs that tells of the target.

    The others stay narrow, for they are often rounding errors.
    """

    directions: Tensor  # (inputs, directions), orthonormal
    spreads: Tensor
    reach: float  # in spreads. A row further out has lost the collinearity, and is left as it is.

    @classmethod
    def of(cls, x: Tensor, target: Tensor, reach: float) -> "Widening | None":
        """`target` holds classes, or else is (rows, targets)."""
        is_known = x.isfinite().all(1) & torch.column_stack([target]).isfinite().all(1)
        rows = is_known.nonzero().flatten()
        rows = rows[:: len(rows) // _ROWS_USED + 1]
        if not 1 < x.shape[1] < len(rows) - 1:
            return None
        x, target = x[rows], target[rows]
        if not target.is_floating_point():
            classes, counts = target.unique(return_counts=True)
            commonest = classes[counts.argsort(descending=True, stable=True)[:_CLASSES_USED]]
            target = (target[:, None] == commonest).double()
        x, target = x - x.mean(0), target - target.mean(0)
        variances, directions = torch.linalg.eigh(x.T @ x / len(x))
        is_real = variances > _ROUNDING**2
        spreads, directions = variances[is_real].sqrt(), directions[:, is_real]
        scores = x @ directions / spreads
        slopes = scores.T @ target / len(x)
        residual, freedom = target - scores @ slopes, len(x) - len(spreads) - 1
        narrow = (spreads < _NARROW).nonzero().flatten().tolist()
        least = stats.norm.isf(_FALSE_ALARMS / (4 * max(len(narrow), 1) * target.shape[1]))
        telling = [
            k
            for k in narrow
            if _dependence(scores[:, k], residual + scores[:, k].outer(slopes[k]))
            > least / math.sqrt(freedom)
        ]
        return cls(directions[:, telling], spreads[telling], reach) if telling else None

    def added_to(self, x: Tensor, is_replaced: Tensor | None) -> Tensor:
        """Nothing along a direction in which a wild cell was replaced."""
        scores = x @ self.directions / self.spreads
        if is_replaced is not None:
            scores.masked_fill_(is_replaced.double() @ self.directions.abs() > self.spreads, 0)
        scores = torch.where(scores.abs() < self.reach, scores, 0)
        return (scores * (1 - self.spreads)) @ self.directions.T

    def matrix(self) -> Tensor:
        stretch = self.directions * (1 / self.spreads - 1) @ self.directions.T
        return torch.eye(len(stretch), dtype=stretch.dtype) + stretch


@dataclass(frozen=True)
class Warp:
    """x → (asinh((x − centre) / width) − mean) / scale, for the `inputs` with long tails.

    This is Johnson's family. With the centre at the least value, a small width gives a logarithm.
    """

    inputs: Tensor
    centre: Tensor
    width: Tensor
    mean: Tensor
    scale: Tensor

    @classmethod
    def of(cls, x: Tensor, target: Tensor | None) -> "Warp | None":
        """An input is left alone if the numeric `target`, (rows, targets), is linear in it."""
        found = {}
        for i, column in enumerate(x.numpy().T):
            is_known = ~np.isnan(column)
            if not _has_long_tail(values := column[is_known]):
                continue
            centre, width = _most_normal(values)
            warped = np.arcsinh((values - centre) / width)
            if target is None or not _is_linear(target.numpy()[is_known], values, warped):
                found[i] = centre, width, warped.mean(), warped.std()
        if not found:
            return None
        return cls(torch.tensor(list(found)), *torch.tensor(np.transpose(list(found.values()))))

    def __call__(self, x: Tensor) -> Tensor:
        warped = ((x[..., self.inputs] - self.centre) / self.width).asinh()
        return x.index_copy(-1, self.inputs, (warped - self.mean) / self.scale)


def _dependence(score: Tensor, target: Tensor) -> float:
    """The greatest rank correlation of a target with the score, or with its size."""
    ranks = (stats.rankdata(each, axis=0) for each in (np.c_[score, score.abs()], target.numpy()))
    first, second = (each - each.mean(0) for each in ranks)
    lengths = np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0))
    return float(np.max(np.abs(first.T @ second) / lengths.clip(min=1)))


def _has_long_tail(values: NDArray[np.float64]) -> bool:
    """The quartiles of the distinct values count too, since most rows may hold a zero."""
    if len(distinct := np.unique(values)) < _FEWEST_VALUES:
        return False
    spread = max(np.ptp(np.quantile(each, [0.25, 0.75])) for each in (values, distinct)) / 1.35
    return bool(values.std() > _LONG_TAIL * spread)


def _most_normal(values: NDArray[np.float64]) -> tuple[float, float]:
    """The centre and the width with the straightest normal probability plot."""
    distinct = np.unique(values)
    kept = np.unique(np.linspace(0, len(distinct) - 1, 256).round().astype(int))
    points, normal = distinct[kept], stats.norm.ppf((kept + 0.5) / len(distinct))
    low, median, high = np.quantile(distinct, [0.25, 0.5, 0.75])
    widths = (high - low) * 2.0 ** np.arange(1, -20, -1)

    def straightness(choice: tuple[float, float]) -> float:
        return np.corrcoef(np.arcsinh((points - choice[0]) / choice[1]), normal)[0, 1]

    centres = median, distinct[0], distinct[-1]
    return max(((centre, width) for centre in centres for width in widths), key=straightness)


def _is_linear(target: NDArray, values: NDArray, warped: NDArray) -> bool:
    """Whether a straight line in the values fits better than a cubic in the warped ones."""

    is_known = np.isfinite(target).all(1)
    target, values, warped = target[is_known], values[is_known], warped[is_known]

    def misfit(x: NDArray, degree: int) -> float:
        powers = np.vander(stats.zscore(x), degree + 1)
        return np.square(powers @ np.linalg.lstsq(powers, target, rcond=None)[0] - target).sum()

    return misfit(values, 1) < misfit(warped, 3)
