"""Modes by minibatches, at the prior scales that predict an eighth of the rows best."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor
from tqdm import tqdm

from ..compiler.contract import Density
from ..model.joint import LogJoint
from .batch_plan import BatchPlan
from .held_out import HeldOutFit
from .scale_moves import ScaleMoves
from .training import whitening

_HELD_OUT = 1 / 8
_LADDER_SHARE, _MOVE_SHARE, _LAST_SHARE = 0.3, 0.15, 0.55  # of the plan's epochs
_MOST_MOVES, _MOVE_RATE = 3, 0.5
_CLEAR_GAIN = 1.0  # nats, over all the held-out rows
_MOST_PASSES = 100  # of L-BFGS


class BatchEnds(NamedTuple):
    density: Density
    z: Tensor  # (starts, size)
    log_density: Tensor  # with no Jacobian
    held: set[str]
    last_gain: float
    found: dict[str, Any]


def modes_by_batches(plan: BatchPlan, count: int, bar: tqdm, afresh: bool) -> BatchEnds | None:
    """None if the model needs every row after all."""

    def objective(joint: LogJoint, z: Tensor) -> Tensor:
        return joint.total(joint.scored(z), jacobian=lambda site: False)

    engine = plan.sample.engine(plan.sample.joint())
    fit = HeldOutFit.of(plan, engine, objective, _HELD_OUT, count, bar)
    if fit is None:
        return None
    batches, starts = fit.batches, fit.starts
    found: dict[str, Any] = {"batch_size": batches.size}
    if fit.scales.names:
        best, found["scale_moves"] = _best_scales(fit)
        honest = fit.with_honest_noise(best)
        starts = torch.where(fit.scales.mask(fit.held), best, starts)
        starts = starts if afresh else torch.cat([best, starts[1:]])
    z = fit.trained(starts, _LAST_SHARE, on_all=True)
    values, gain = batches.sums(z).log_density, 0.0
    if not values.isfinite().any():
        return None
    if not plan.is_network:
        z[values.argmax()], gain = _polished(fit, z[values.argmax()])
    if fit.scales.names:
        z = z + honest - best
        found |= {"folds": 1, "validation_log_loss": -float(fit.scores(honest)) / fit.rows}
    held = {*fit.held, *fit.scales.names}
    return BatchEnds(batches.density, z, batches.sums(z).log_density, held, gain, found)


def _best_scales(fit: HeldOutFit) -> tuple[Tensor, list[str]]:
    """The network at the best rung of a ladder, after each move from there that paid."""
    search = ScaleMoves(fit.scales)
    z = fit.trained(fit.starts[0] + search.rungs[:, None] * search.is_layer, _LADDER_SHARE)
    index = int(fit.scores(z).argmax())
    best, taken = z[index, None], [f"× {math.exp(search.rungs[index]):.2g}"]
    for _ in range(_MOST_MOVES):
        moves = search.from_networks(best)
        z = fit.trained(
            torch.cat([best, *(best + x for x in moves.values())]), _MOVE_SHARE, _MOVE_RATE
        )
        scores = fit.scores(z)
        scores[0] += _CLEAR_GAIN
        best = z[index := int(scores.argmax()), None]
        if not index:
            break
        taken.append(list(moves)[index - 1])
    return best, taken


def _polished(fit: HeldOutFit, z: Tensor) -> tuple[Tensor, float]:
    """The mode itself, by L-BFGS on all the rows, and any gain that was cut off."""
    batches = fit.batches
    if fit.plan.sample.is_standardised:
        root = (batches.sums(z[None]).information[0] + fit.unit**-2).rsqrt()
    else:
        root = whitening(fit.sample_density, z[None], fit.unit)[0]
        root = root * math.sqrt(len(fit.plan.sample.rows[0]) / len(fit.plan.model.rows[0]))
    seen: list[tuple[float, Tensor]] = []

    def cost(u: np.ndarray) -> tuple[float, np.ndarray]:
        point = z + (root * torch.tensor(u) if root.ndim == 1 else root @ torch.tensor(u))
        value, gradient, _ = (x[0] for x in batches.sums(point[None]))
        seen.append((float(value), point))
        if not value.isfinite():
            return 1e3, np.zeros_like(u)
        slope = root * gradient if root.ndim == 1 else gradient @ root
        return seen[0][0] - float(value), -slope.numpy()

    options = {"maxfun": _MOST_PASSES, "maxcor": 30, "gtol": 1e-3, "ftol": 0}
    optimize.minimize(cost, np.zeros(len(z)), jac=True, method="L-BFGS-B", options=options)
    value, point = max(seen, key=lambda pair: pair[0])
    return point, value - max(before for before, _ in seen[: _MOST_PASSES * 4 // 5])
