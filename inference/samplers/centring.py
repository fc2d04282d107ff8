"""Learn in warm-up how far each number of a hierarchical model should be non-centred.

What the rest of the model does to a number is its gradient less its prior's. One normal observation
would pull on it in a straight line, and that line is fitted to a window's draws. This is exact
after a few draws if the likelihood is normal, even when the chains have not yet entered the funnel.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..density.noncentring import Effects, NoncentredJoint
from ..model.batching import map_rows, pruned
from .base import Running, Window

Map = Callable[[Tensor, Tensor], Any]  # from w and what was learnt

_ALWAYS_UNTIL = 100  # draws; a later change must be worth the delay to the warm-up
_WORTH_A_CHANGE = 0.02  # the share of the old coordinates' variance that is not linear in the new
_WORTH_A_TAPE = 2**18  # numbers; fewer are converted before a leaner tape is recorded
_ROUNDING = 1e-5  # a smaller share of a gradient may be nothing else
_FURTHEST = 3  # standard deviations between the draws and the observation


class Centring:
    """The coordinates in which some chains move, and the way back to the model's own."""

    def __init__(self, joint: NoncentredJoint, example: Tensor) -> None:
        self.joint, self._example = joint, example.cpu().double()

    def to_model(self, records: dict[str, Tensor]) -> dict[str, Tensor]:
        """The chains' records, with the model's own "position" and "log_density"."""
        is_large = records["position"].numel() > _WORTH_A_TAPE
        to_model = self._without_effects if is_large else self._in_full
        z, log_jacobian = self._mapped(to_model, records["position"])[:2]
        position = z.to(records["position"].dtype)
        return records | {
            "position": position,
            "log_density": records["log_density"] - log_jacobian,
        }

    def shares(self, position: Tensor) -> dict[str, float]:
        """How far each site is non-centred there, on average: from 0, as written, to 1."""
        effects = self._mapped(self._in_full, position[None])[2]
        shares = (effects.width(self._learnt()) / effects.scale).square().nan_to_num(0).mean((0, 1))
        return {k: round(float(shares[span].mean()), 2) for k, span in self.joint.spans.items()}

    def after_window(self, chains: Running, window: Window) -> Window:
        """Choose the coordinates afresh, and move the chains and the window into them."""
        z, _, effects = self._mapped(self._in_full, window.position)
        columns, old = self.joint.columns, self._learnt()
        w, gradient = (x.cpu().double()[..., columns] for x in (window.position, window.gradient))
        new = _fitted(z[..., columns], gradient, effects, old)
        moved = torch.where(effects.scale.isnan(), w, effects.w(new))
        if chains.draws > _ALWAYS_UNTIL and not _unexplained(w, moved) > _WORTH_A_CHANGE:
            return window
        position = window.position.clone()
        position[..., columns] = moved.to(position)
        self.joint.learnt.copy_(new)
        found = chains.density(position.flatten(0, 1))
        log_density, gradient = (x.unflatten(0, position.shape[:2]) for x in found)
        if not (log_density.isfinite().all() and gradient.isfinite().all()):
            self.joint.learnt.copy_(old)
            return window
        window = Window(position, gradient, log_density)
        chains.set(**{name: x[:, -1] for name, x in window._asdict().items()})
        return window

    def _learnt(self) -> Tensor:
        return self.joint.learnt.to("cpu", torch.float64, copy=True)

    @cached_property
    def _in_full(self) -> Map:
        return pruned(self.joint.to_model, self._example, self._learnt())

    @cached_property
    def _without_effects(self) -> Map:
        in_full = self._in_full
        return pruned(lambda w, learnt: in_full(w, learnt)[:2], self._example, self._learnt())

    def _mapped(self, to_model: Map, w: Tensor) -> Any:
        """At positions (chain, draw, size)."""
        learnt = self._learnt()
        found = map_rows(lambda row: to_model(row, learnt), w.flatten(0, 1).cpu().double())
        return tree_map(lambda x: x.unflatten(0, w.shape[:2]), found)


def _fitted(z: Tensor, gradient: Tensor, effects: Effects, old: Tensor) -> Tensor:
    """q and y: the median of what each chain finds, so that one which has strayed does no harm."""
    width = effects.width(old)
    pull = gradient / width - effects.slope / effects.scale
    pull = torch.where((pull * width).abs() < _ROUNDING * gradient.abs(), 0, pull)
    weights = width.square() / width.square().sum(1, keepdim=True)  # as the sampler feels an error

    def mean(x: Tensor) -> Tensor:
        return (weights * x).sum(1, keepdim=True)

    centre, tilt = mean(z), mean(pull)
    # Where numbers are correlated, this lies between their marginal and conditional precisions.
    precision = (mean((pull - tilt).square()) / mean((z - centre).square())).sqrt()
    precision, middle = (x.nanmedian(0).values for x in (precision, centre))
    tilt = (tilt + precision * (centre - middle)).nanmedian(0).values
    precision = torch.maximum(precision, (tilt / _FURTHEST).square())
    new = torch.cat([precision, middle + torch.where(precision > 0, tilt / precision, 0)])
    return torch.where(new.isfinite().all(0), new, old)


def _unexplained(old: Tensor, new: Tensor) -> Tensor:
    """One less the squared correlation, on average over the numbers."""
    old, new = (x.flatten(0, 1) - x.mean((0, 1)) for x in (old, new))
    return (1 - torch.cosine_similarity(old, new, 0, eps=1e-300).square()).nanmean()
