"""Whether a classifier's committee predicts better from a cold posterior.

With more weights than rows, and classes that are cleanly apart, the posterior's vote is accurate
but too timid (Wenzel et al. 2020). In the cold posterior each row counts a thousand times. The
prior's scales are held at 1, since they would otherwise grow to undo that.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import held_warnings
from ..model.chunks import at_once
from ..model.joint import LogJoint
from ..model.starts import Start
from ..parallel.progress import progress_bar
from .batch_plan import BatchPlan, plan_batches
from .batches import Deal
from .descent import Descent
from .evidence import Scales
from .row_model import CHAINS_IN_A_VECTOR, RowModel, RowRun
from .rows import Weighted, row_weights

TEMPERATURE = 0.001
_FOLDS, _ENOUGH_ROWS = 4, 1000  # no more folds are tried once so many rows have been held out
_FEWEST_ROWS, _BATCHES, _LARGEST_BATCH = 64, 16, 128
_EPOCHS, _WORK = (30, 300), 5e8  # of a short run; more than the least only within that work
_RATE = 6  # times the usual one, at which so short a run would leave the cold networks untrained
_NEIGHBOURS, _MOST_CENTRES = 8, 512  # rows that are held out together, on average
_SURE = 2  # standard errors; cooling can lose much more than it can gain
_DRAWS, _GAP = 4, 0.1  # from each chain, and the share of a run between them

LogDensities = Callable[[dict[str, Tensor], Tensor], Tensor]  # samples, rows -> (members, rows)


def cooled(
    model: RowModel, log_densities: LogDensities, progress: bool
) -> tuple[RowModel, dict[str, Any]]:
    """The cold model if, in short runs on folds, its gain is beyond doubt."""
    joint, (x, c, *_) = model.joint(), model.rows
    is_candidate = model.is_standardised and model.scales and _FEWEST_ROWS <= len(x) < joint.size
    size = min(max(len(x) // _BATCHES, _BATCHES), _LARGEST_BATCH)
    plan = plan_batches(replace(model, batch_size=size)) if is_candidate else None
    if not (trial := plan and _trial(plan, log_densities, progress)):
        return model, {"temperature": 1.0}
    (warm, cold), rows = trial
    weights = row_weights(joint)
    shares = weights[rows] / weights[rows].sum()
    gain = (cold - warm) @ shares
    found = {"validation_log_loss": -float(warm @ shares), "gain_from_cooling": float(gain)}
    # The rows may by luck hold no surprise, and one would cost the cold vote about log 1/T.
    doubt = _SURE * ((cold - warm - gain) * shares).norm() - math.log(TEMPERATURE) / len(rows)
    if not gain > doubt:
        return model, {"temperature": 1.0, **found}
    held = {name: torch.ones(joint.latents[name].shape).double() for name in model.scales}
    model = replace(
        model,
        model=model.model if len(model.rows) == 3 else Weighted(model.model),
        rows=(x, c, weights / TEMPERATURE),
        fixed={**model.fixed, **held},
        scales={},
        start=model.start and partial(_without, model.start, held),
    )
    return model, {"temperature": TEMPERATURE, **found}


def _without(start: Start, names: Collection[str], seed: int) -> dict[str, Tensor]:
    return {name: value for name, value in start(seed).items() if name not in names}


def _trial(
    plan: BatchPlan, log_densities: LogDensities, progress: bool
) -> tuple[Tensor, Tensor] | None:
    """The log of each committee's vote for each held-out row's class, (2, rows); and those rows."""
    model, (x, c, *_) = plan.sample, plan.model.rows
    scales = model.scales_of(model.joint())
    fold = _folds_of_neighbours(x, c, model.seed)
    groups = [(fold == k).nonzero()[:, 0] for k in range(_FOLDS)]
    if not all(map(len, groups)):
        return None
    deal, joint = plan.deal(*groups), model.joint(scales.weights)
    # With the batches laid out twice, those outside any one fold follow each other.
    twice = Deal(deal.rows.repeat(2, 1), deal.shares.repeat(2, 1), deal.parts)
    with held_warnings():  # the fit itself will give them
        batches = plan.compile(model.engine(joint), twice)
    if batches is None or batches.density.backend == "eager":
        return None

    z = plan.small_points(scales, joint, CHAINS_IN_A_VECTOR, {*scales.names})
    unit, is_scale = batches.prior_scales(z).clamp(max=1), scales.mask(scales.names)
    # Dividing the whole density by T is the same, if the scales are 1/√T.
    shrinking = torch.where(scales.mask(scales.weights), math.sqrt(TEMPERATURE), 1.0)
    cold_z = _with_scales(joint, z, scales, 1 / math.sqrt(TEMPERATURE))
    least, most = _EPOCHS
    epochs = min(max(_WORK / (len(x) * plan.row_work), least), most)
    groups, votes = groups[: math.ceil(_ENOUGH_ROWS / len(groups[0]))], []
    with progress_bar("temperature", 2 * len(groups), progress) as bar:
        runs = (
            (Descent(batches, z, bar, temperature=1), z, unit),
            (Descent(batches, z, bar, TEMPERATURE), cold_z, unit * shrinking * ~is_scale),
        )
        for rows, part in zip(groups, deal.parts, strict=False):
            among = range(part.stop, part.start + len(deal.rows))
            draws = torch.stack([_draws(*run, among, epochs) for run in runs])
            samples = RowRun(joint, draws, "", {}, {}, [], fixed=model.fixed).samples()
            log_q = log_densities(samples, rows).unflatten(0, draws.shape[:2])
            votes.append(log_q.logsumexp(1) - math.log(draws.shape[1]))
    return torch.cat(votes, 1), torch.cat(groups)


def _folds_of_neighbours(x: Tensor, c: Tensor, seed: int) -> Tensor:
    """Each row joins the fold of the nearest of some random rows, so near copies keep together.

    A network that has learnt a row by heart would otherwise score well on its copies.
    """
    count = min(len(x) // _NEIGHBOURS, _MOST_CENTRES)
    chosen = torch.from_numpy(np.random.default_rng(seed).choice(len(x), count, replace=False))
    centres = x[chosen[c[chosen].argsort(stable=True)]].flatten(1).double()  # to spread each class
    origin, parts = centres.mean(0), x.split(at_once(count + centres.shape[1]))
    nearest = (torch.cdist(part.flatten(1) - origin, centres - origin).argmin(1) for part in parts)
    return torch.cat(list(nearest)) % _FOLDS


def _with_scales(joint: LogJoint, z: Tensor, scales: Scales, scale: float) -> Tensor:
    """The same networks, in the coordinates that they have under other scales."""

    def moved(point: Tensor) -> Tensor:
        values = joint.latent_values(point)
        values |= {name: torch.full_like(values[name], scale) for name in scales.names}
        return joint.unconstrain(lambda site: values[site["name"]], 0)

    return torch.stack([moved(point) for point in z])


def _draws(descent: Descent, z: Tensor, unit: Tensor, among: range, epochs: float) -> Tensor:
    """By Langevin dynamics on those batches. The last draw comes before the chains stand still."""
    descent.begin(z, epochs, 1, _RATE, among)
    descent.go_on(1 - _GAP * (_DRAWS + 1), unit)
    return torch.cat([descent.go_on(_GAP, unit) for _ in range(_DRAWS)])
