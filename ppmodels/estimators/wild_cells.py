"""Cells so far from the rest of their column that standardising would flatten it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ppmodels.estimators.scaling import Scaling
from ppmodels.tables.notes import Tally

_MOST_WILD = 0.02  # of a column's cells by weight, at each end
_FEWEST_ROWS = 10
_FEW_VALUES = 20  # with fewer distinct ones, wide gaps are ordinary
_FURTHEST = 100  # ranges beyond those of training, to which a model may extrapolate
_MARGIN = 0.25  # of the range, so that a rare event can still be told from an ordinary extreme
_ROWS_FITTED = 4096


@dataclass(frozen=True)
class WildCells:
    """A cell beyond a fence is replaced. Each field is (2, inputs): for below, and for above."""

    fences: Tensor
    replacements: Tensor

    @classmethod
    def of(
        cls, x: Tensor, gap: float, target: Tensor | None, weights: NDArray[np.float64] | None
    ) -> "WildCells":
        """A few cells are wild if `gap` times the range of the others lies between them.

        They move to just beyond the others. A numeric `target`, of shape (rows, targets), may show
        that they are real and must stay, or that they mean nothing and are better at the median.
        """
        columns, weights = x.numpy().T, np.ones(len(x)) if weights is None else weights
        ends = np.transpose([_ordinary_range(column, weights, gap) for column in columns])
        found = cls._around(columns, ends)
        is_suspect = found.finds(x).any(1)
        if target is None or not is_suspect.any() or (~is_suspect).sum() < _FEWEST_ROWS:
            return found
        misfit = _linear_misfit(found(x)[~is_suspect], target[~is_suspect])
        x, target = x[is_suspect], target[is_suspect]
        medians = torch.tensor([np.median(_known(column)) for column in columns])
        at_ends = misfit(found(x), target)
        at_medians = misfit(torch.where(found.finds(x), medians, x), target)
        ends = np.vstack([ends, x[misfit(x, target) < torch.minimum(at_ends, at_medians)]])
        found = cls._around(columns, np.stack([np.nanmin(ends, 0), np.nanmax(ends, 0)]))
        sides = torch.stack([x < found.fences[0], x > found.fences[1]]).double()
        is_meaningless = 2 * at_medians @ sides < at_ends @ sides
        return cls(found.fences, torch.where(is_meaningless, medians, found.replacements))

    def __call__(self, x: Tensor) -> Tensor:
        if not self.finds(x).any():
            return x
        (low, high), (below, above) = self.fences, self.replacements.to(x.dtype)
        return torch.where(x < low, below, torch.where(x > high, above, x))

    def finds(self, x: Tensor) -> Tensor:
        return (x < self.fences[0]) | (x > self.fences[1])

    def notes(self, x: Tensor, names: Sequence[str]) -> list[str]:
        is_wild = self.finds(x)
        notes: list[str] = []
        for i in is_wild.any(0).nonzero().flatten().tolist():
            cells = x[is_wild[:, i], i]
            used = self.replacements[int(cells[0] > self.fences[1, i]), i]
            wording = partial(_say_wild, names[i], float(cells[0]), float(used))
            notes.append(Tally((names[i], "wild"), len(cells), (), wording))
        return notes

    @classmethod
    def _around(cls, columns: NDArray[np.floating], ends: NDArray) -> "WildCells":
        fences, replacements = np.empty((2, *ends.shape))
        for i, column in enumerate(columns):
            values, (low, high) = _known(column), ends[:, i].tolist()
            for side, (end, sign) in enumerate([(low, -1), (high, 1)]):
                beyond = values[sign * values > sign * end]
                halfway = np.abs(beyond / 2 - end / 2).min(initial=np.inf)
                fences[side, i] = end + sign * min(halfway, _FURTHEST * (high - low) or np.inf)
                margin = _MARGIN * (high - low) if len(beyond) else 0
                replacements[side, i] = end + sign * margin
        return cls(torch.from_numpy(fences), torch.from_numpy(replacements))


def _say_wild(name: str, cell: float, used: float, rows: int, _: object) -> str:
    return (
        f"Column {name!r} is far outside its ordinary range in {rows} of the rows: {cell:.6g} was "
        f"taken as {used:.4g}. If that is a code for a missing value, make it NaN or name it with "
        "--missing."
    )


def _known(column: NDArray[np.floating]) -> NDArray[np.float64]:
    known = column[~np.isnan(column)].astype(float)
    return known if len(known) else np.zeros(1)


def _ordinary_range(
    column: NDArray[np.floating], weights: NDArray[np.float64], gap: float
) -> tuple[float, float]:
    order = np.argsort(values := _known(column))
    values = values[order]
    if len(values) < _FEWEST_ROWS:
        return values[0], values[-1]
    weights = weights[~np.isnan(column)][order]
    # One row of average weight may be wild, however short the table.
    most = _MOST_WILD * weights.sum() + weights.mean() * (1 + 1e-9)
    below, above = (int((each.cumsum() <= most).sum()) for each in (weights, weights[::-1]))
    core = values[below : len(values) - above]
    if core[0] == core[-1]:
        return values[0], values[-1]
    gap = max(gap, _FEW_VALUES / len(np.unique(core)))

    def end(outwards: NDArray[np.float64], other_end: float) -> float:
        with np.errstate(over="ignore"):
            is_gap = np.abs(np.diff(outwards)) > gap * np.abs(outwards[:-1] - other_end)
        return outwards[is_gap.argmax() if is_gap.any() else -1]

    return end(values[below::-1], core[-1]), end(values[-above - 1 :], core[0])


def _linear_misfit(x: Tensor, target: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """From other rows and their targets to their squared errors under a linear fit to these."""
    used = target.isfinite().all(1).nonzero().flatten()[:: len(x) // _ROWS_FITTED + 1]
    x, target = x[used].double(), target[used]
    centre, level = x.nanmean(0).nan_to_num(), target.mean(0)
    scaling = Scaling.of(torch.where(x.isnan(), centre, x))

    def inputs(rows: Tensor) -> Tensor:
        return scaling.standardise(rows).masked_fill(scaling.constant | rows.isnan(), 0)

    slopes = torch.linalg.lstsq(inputs(x), target - level, 1e-6, driver="gelsd").solution
    return lambda rows, c: (level + inputs(rows) @ slopes - c).nan_to_num(0).square().sum(1)
