"""Cross-validation inside one compiled density, so that every fold can be trained side by side.

Each fold's rows are weighted by one more coordinate of z. A chain with a weight of 0 there does not
train on that fold, and the gradient by that weight is the fold's log likelihood.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..compiler.contract import Density
from ..model.joint import LogJoint
from ..model.starts import Start, prior_points
from ..optimisers.curvature import evaluate
from .row_model import RowModel
from .rows import Weighted, row_weights

FOLD_WEIGHTS = "_fold_weights"
_BEYOND_CHANCE = 50  # times as often as independent columns would give a row
_FEWEST_MEASURED = 10  # distinct rows; an input with fewer values may be a category
_MOST_UPDATES = 8  # of the noise at a time
_MOST_PIECES = 64  # into which a row that recurs by chance is split


def fold_shares(
    x: Tensor, c: Tensor, weights: Tensor, fraction: float, folds: int, seed: int
) -> Tensor:
    """Each row's share in each fold, and lastly in no fold. A fold has that fraction of each class.

    Copies of a row stay together. Rows that recur by chance, as in a table of a few categories, are
    dealt out singly, since new rows will recur too. A class always keeps a row to train on.
    """
    cells = np.column_stack([x.reshape(len(x), -1), c.reshape(len(x), -1)]) + 0  # no −0.0
    as_bytes = np.ascontiguousarray(cells).view(f"V{cells[0].nbytes}").ravel()
    _, first, which = np.unique(as_bytes, return_index=True, return_inverse=True)
    order = first.argsort()  # as in the table, so that the folds do not depend on its units
    first, which = first[order], order.argsort()[which]
    counts = np.bincount(which, weights.numpy())
    pieces = np.minimum(_times_by_chance(cells, first, counts), _MOST_PIECES) * (counts > 0)
    units = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(first)), pieces))
    strata = c.numpy()[first][units] if c.ndim == 1 and not c.is_floating_point() else 0 * units
    order = np.argsort(strata, kind="stable")
    # Each unit is a step of `fraction` round a circle, on which a fold is an arc of that length.
    fold = np.minimum(((np.arange(len(units)) + 1e-4) * fraction % 1 / fraction).astype(int), folds)
    _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    for start, size in zip(starts, sizes, strict=True):
        if (fold[start : start + size] == fold[start]).all():
            fold[start] = folds
    shares = np.zeros((len(first), folds + 1))
    np.add.at(shares, (units[order], fold), 1 / pieces[units[order]])
    return torch.tensor(shares[which])


def _times_by_chance(cells: np.ndarray, first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How often each distinct row occurs, or 1 if that is too often to be chance."""
    times = np.maximum(counts.round(), 1).astype(int)
    if times.max() == 1:
        return times
    # An input that tells all the rows apart is a measurement, which does not recur by chance.
    if any(len(np.unique(x[first])) == len(first) >= _FEWEST_MEASURED for x in cells.T[:-1]):
        return np.ones_like(times)
    expected = np.full(len(first), counts.sum())
    for value in _variables(cells[first]):
        expected *= np.bincount(value, counts)[value] / counts.sum()
    return np.where(counts < _BEYOND_CHANCE * expected, times, 1)


def _variables(cells: np.ndarray) -> list[np.ndarray]:
    """Each column's values, numbered. A run of indicators that exclude each other is one column."""
    found: list[np.ndarray] = []
    follows_indicator = False
    for column in cells.T:
        value = np.unique(column, return_inverse=True)[1]
        is_indicator = value.max() == 1
        if is_indicator and follows_indicator and not found[-1][value > 0].any():
            found[-1] += value * (found[-1].max() + 1)
        else:
            found.append(value)
        follows_indicator = is_indicator
    return found


class ValidationFolds:
    """`model` has the folds' weights as its first site. Points are (..., folds, size)."""

    def __init__(self, model: RowModel, joint: LogJoint, fraction: float, count: int) -> None:
        (x, c, *_), weights = joint.args, row_weights(joint)
        self._shares = fold_shares(x, c, weights, fraction, count, model.seed)
        weights = weights[:, None] * self._shares
        self.count, self.rows = count, weights.sum(0)[:count]
        self._values = float(self.rows.sum()) * c[0].numel()
        self._own = torch.eye(count, count + 1, dtype=torch.float64)

        by_folds = partial(_by_folds, model.model, count)
        start = partial(_with_fold_weights, model.start)
        self.model = replace(model, model=by_folds, rows=(x, c, weights), start=start)

    def starts(self, joint: LogJoint, z: Tensor, held: Collection[str]) -> Tensor:
        """`training(z)`, with what the model proposes taken from each fold's training rows alone.

        A start that was fitted to all the rows would flatter the score on the held-out ones.
        """
        model, z = self.model, self.training(z)
        if model.start is None or model.start_on is None:
            return z
        proposed = model.start(model.seed).keys() - {FOLD_WEIGHTS, *held}
        for fold, points in enumerate(z.unbind(-2) if proposed else ()):
            start = partial(_with_fold_weights, model.start_on(self._shares[:, fold] < 0.999))
            own = prior_points(joint, points[..., 0].numel(), model.seed + fold, held, start)
            for span in (joint.latents[name].span for name in proposed):
                points[..., span] = own.view_as(points)[..., span]
        return z

    def training(self, z: Tensor) -> Tensor:
        """The points, each without its own fold."""
        return self._with_weights(z, 1 - self._own)

    def whole(self, z: Tensor) -> Tensor:
        return self._with_weights(z, z.new_ones(self.count + 1))

    def plain(self, z: Tensor) -> Tensor:
        """As points of the model without folds."""
        return z[..., self.count + 1 :]

    def log_likelihoods(self, density: Density, z: Tensor) -> Tensor:
        """Of each point's own fold. The weight is then 1, where its own prior has no slope."""
        found = evaluate(density, self._with_weights(z, self._own))[1][..., : self.count]
        return found.diagonal(0, -2, -1).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def with_honest_noise(self, density: Density, z: Tensor, is_noise: Tensor) -> Tensor:
        """The points, with the noise that suits the errors on all their held-out folds together.

        For normal errors the slope by log σ is Σ (error² / σ² − 1), so that one update would do.
        Two of the errors are not counted, as in the variance of Student's t.
        """
        boldness, last = torch.ones(()), torch.tensor(torch.inf)
        uncounted = min(2, self._values / 2)
        for _ in range(_MOST_UPDATES if is_noise.any() else 0):
            # The prior counts once in the mean, and so does each fold.
            slopes = evaluate(density, self._with_weights(z, self.count * self._own))[1].mean(-2)
            excess = (slopes.nan_to_num(0) + uncounted) / (self._values + 1 - uncounted)
            change = excess.clamp(-0.9, 1e6).log1p() / 2 * is_noise
            boldness = boldness / (1 - change / last).nan_to_num(1).clamp(1 / 3, 4)  # a secant
            step = (boldness * change).clamp(change.clamp(max=-1.5), change.clamp(min=1.5))
            z, last = z + step[..., None, :], change
            if step.abs().max() < 0.02:
                break
        return z

    def _with_weights(self, z: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([weights.to(z).expand(*z.shape[:-1], -1), self.plain(z)], -1)


def _with_fold_weights(start: Start | None, seed: int) -> dict[str, Tensor]:
    return {**(start(seed) if start else {}), FOLD_WEIGHTS: torch.ones(())}


def _by_folds(
    model: Callable[..., Any], count: int, x: Tensor, c: Tensor, weights: Any = None, **options: Any
) -> Any:
    """`weights` has a column for each fold. Rows that only serve to find starts have no folds."""
    of_folds = pyro.sample(FOLD_WEIGHTS, dist.Normal(1.0, 1.0).expand([count + 1]).to_event(1))
    if weights is not None and weights.ndim == 2:
        weights = (weights * of_folds).sum(-1)
    return Weighted(model)(x, c, weights, **options)
