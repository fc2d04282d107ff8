"""The learnt summary of a series, of exchangeable rows, or of any long effect.

Banks of features are regressed on the causes. The networks get the predictions, and in training
each row's is made without that row, so they see them as unreliable as they will be in use.
"""

import math
from itertools import product
from typing import NamedTuple

import torch
from scipy.stats import chi2
from torch import Tensor

from ppmodels.inference.model.chunks import at_once
from ppmodels.inversion import features
from ppmodels.inversion.filters import levels, waves
from ppmodels.inversion.warps import Warp, fit_warp

SHORT = 40  # values, up to which an ordered effect is also passed on as it is
SHORTEST_SERIES = 8  # steps
_FEW_ROWS = 16  # values, up to which rows are also passed on, sorted
_UNITS = 128
_USEFUL, _AHEAD = 0.95, 0.8  # shares of a squared error
_PENALTIES = torch.logspace(-10, 2, 25, dtype=torch.float64)  # for each row
_FALSE_ALARMS = 0.01


class Bank(NamedTuple):
    warp: Warp
    weights: Tensor  # (features, outputs)


class Pooling(NamedTuple):
    """Takes (simulations, steps, channels)."""

    is_ordered: bool
    warp: Warp  # of the channels
    units: Tensor
    banks: dict[str, Bank]
    has_statistics: bool

    def __call__(self, raw: Tensor) -> Tensor:
        found = self.features(raw)
        learnt = [bank.warp.inputs(found[name]) @ bank.weights for name, bank in self.banks.items()]
        return self.joined(raw, found, learnt)

    def features(self, raw: Tensor) -> dict[str, Tensor]:
        parts = [self._features(part) for part in raw.split(at_once(_UNITS * raw[0].numel()))]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def joined(self, raw: Tensor, found: dict[str, Tensor], learnt: list[Tensor]) -> Tensor:
        direct = [found["statistics"]] if self.has_statistics else []
        if self.is_ordered and raw[0].numel() <= SHORT:
            direct.append(raw.flatten(1))
        elif not self.is_ordered and raw[0].numel() <= _FEW_ROWS:
            direct.append(_sorted(raw).flatten(1))
        return torch.cat([*direct, *learnt], 1)

    def _features(self, raw: Tensor) -> dict[str, Tensor]:
        warped = self.warp.inputs(raw)
        statistics = features.statistics(raw, warped, self.is_ordered)
        pooled = torch.cat([statistics, features.pooled(warped, self.units)], 1)
        found = {"statistics": statistics, "pooled": pooled}
        if self.is_ordered:
            windows = features.pooled(warped, self.units, features.LAGS)
            found["order"] = torch.cat([statistics, windows, features.rhythm(warped)], 1)
            found["positions"] = features.positions(raw, warped)
        return found


def fit_pooling(raw: Tensor, causes: Tensor, is_ordered: bool) -> tuple[Pooling, Tensor]:
    """The summary, and its values for these simulations. `causes` are standardised."""
    channels, generator = raw.shape[2], torch.Generator().manual_seed(0)
    values = raw.flatten(0, 1)
    warp = fit_warp(values[torch.randint(len(values), (20_000,), generator=generator)])
    shape = 1 + channels * len(features.LAGS), _UNITS
    units = 1.5 * torch.randn(shape, generator=generator, dtype=torch.float64)
    pooling = Pooling(is_ordered, warp, units, {}, True)
    found = pooling.features(raw)
    # A cause whose sign is hidden shows in its square.
    targets = torch.cat([causes, causes.square()], 1)
    targets = ((targets - targets.mean(0)) / targets.std(0)).nan_to_num(0, 0, 0)
    fits = {name: _regress(x, targets) for name, x in found.items() if name != "statistics"}
    is_short = is_ordered and raw[0].numel() <= SHORT
    bar = torch.tensor(_USEFUL)
    if is_short:  # the networks see every value, and need help only where no line leads the way
        linear = fits.pop("positions").errors
        bar = _AHEAD * linear * (linear[: causes.shape[1]] > 0.5).repeat(2)
    banks, learnt = {}, []
    for name, fit in fits.items():
        is_kept, count = fit.errors < bar, causes.shape[1]
        is_kept[count:] &= fit.errors[:count] > 0.5
        weights, left_out = fit.weights[:, is_kept], fit.left_out[:, is_kept]
        if name == "positions":  # the leading principal components too, which need no linear link
            leading = fit.directions[:, : max(8, count + 2)]
            weights = torch.cat([weights, leading], 1)
            left_out = torch.cat([left_out, fit.warp.inputs(found[name]) @ leading], 1)
        if weights.numel():
            banks[name] = Bank(fit.warp, weights)
            learnt.append(left_out)
    pooling = pooling._replace(banks=banks, has_statistics=not is_short)
    return pooling, pooling.joined(raw, found, learnt)


def is_exchangeable(raw: Tensor, causes: Tensor) -> bool:
    """Whether no function of the steps' order can be told from what a shuffle makes of it.

    The functions are each value, its square, and the autocorrelations of both. They are tested in
    their mean, and in their covariance with the causes, with their squares, and with waves of them.
    """
    raw, causes = raw[:2000], causes[:2000]
    values = torch.stack([levels(x.flatten()).view_as(x) for x in raw.unbind(2)], 2) - 0.5
    order = torch.rand(raw.shape[:2], generator=torch.Generator().manual_seed(0)).argsort(1)
    changes = []
    for x in (values, values.square(), features.standardised(raw)):
        centred, shuffled = x - x.mean(1, keepdim=True), x.take_along_dim(order[..., None], 1)
        lagged = features.autocorrelations(x) - features.autocorrelations(shuffled)
        changes += [features.positions(centred, centred), lagged.flatten(1)]
    # Each cause less what the earlier ones tell of it, or their common part would hide the rest.
    one = torch.ones_like(causes[:, :1])
    basis, count = torch.linalg.qr(torch.cat([one, causes, causes.square()], 1)).Q, causes.shape[1]
    partners = [*basis.tensor_split([1, 1 + count], 1), *(waves(levels(c), 12) for c in causes.T)]
    p_values = []
    for change, partner in product(changes, [each for each in partners if each.numel()]):
        squares = (change.T @ partner).square() / (change.square().T @ partner.square() + 1e-20)
        p_values += [chi2.sf(float(squares.max()), 1) * squares.numel()]
        # The changes are correlated, so their sum is given twice the room.
        p_values += [chi2.sf((squares.numel() + float(squares.sum())) / 2, squares.numel())]
    return min(p_values) * len(p_values) > _FALSE_ALARMS


class _Regression(NamedTuple):
    warp: Warp
    weights: Tensor
    left_out: Tensor  # each row's prediction from the others
    errors: Tensor  # the mean square of those, for each target
    directions: Tensor  # principal


def _regress(found: Tensor, targets: Tensor) -> _Regression:
    """Ridge regression, with the penalty for each target that predicts left-out rows best."""
    warp = fit_warp(found[:2000])
    basis, sizes, directions = torch.linalg.svd(warp.inputs(found), full_matrices=False)
    along, leverage = basis.T @ targets, basis.square()
    errors = torch.full_like(targets[0], math.inf)
    weights, left_out = targets.new_zeros(found.shape[1], len(errors)), torch.zeros_like(targets)
    for penalty in len(found) * _PENALTIES:
        gain = sizes / (sizes.square() + penalty)
        fitted = basis @ ((gain * sizes)[:, None] * along)
        misses = (targets - fitted) / (1 - leverage @ (gain * sizes) - 1 / len(found))[:, None]
        is_better = (error := misses.square().mean(0)) < errors
        errors = error.where(is_better, errors)
        weights = (directions.T @ (gain[:, None] * along)).where(is_better, weights)
        left_out = (targets - misses).where(is_better, left_out)
    return _Regression(warp, weights, left_out, errors, directions.T)


def _sorted(raw: Tensor) -> Tensor:
    for channel in reversed(range(raw.shape[2])):
        raw = raw.take_along_dim(raw[..., channel, None].argsort(dim=1, stable=True), 1)
    return raw
