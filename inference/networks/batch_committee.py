"""A committee's chains on a long table: trained by minibatches, and ready to draw."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..optimisers.batch_adam import BatchAdam
from ..parallel.progress import progress_bar
from ..results.runs import check_size
from ..samplers.anchored import AnchoredMclmc
from ..samplers.driver import Chains
from ..samplers.metric import DiagonalMetric
from .batch_plan import BatchPlan
from .batches import Batches, Descent
from .evidence import hyperparameters
from .row_model import CHAINS_IN_A_VECTOR
from .rows import RowJoint, row_count
from .training import train, whitened, without_stragglers

_SCALES_PACE = 0.3
_FAR_BEHIND = 0.05  # nats a row
_MORE_FOR_CHEAP_ROWS = 16  # times the passes
_BATCHES_A_KICK, _LEAST_KICKS, _MOST_KICKS = 8, 4, 64
_USUAL_GRADIENTS, _USUAL_DRAWS = 1536, 192  # in a first round that nothing cuts short


class Started(NamedTuple):
    joint: RowJoint
    chains: Chains
    length: int  # of the first round, in draws, warm-up included
    most: int  # times as long, that a round may be
    found: dict[str, int]


def start_chains(plan: BatchPlan, count: int | None, progress: bool) -> Started | None:
    """None if this model needs every row, or an exact sampler, after all."""
    count = count or CHAINS_IN_A_VECTOR * (1 if plan.is_network else 2)
    sample = plan.sample
    scales = sample.scales_of(sample.joint())
    joint, few = plan.model.joint(scales.weights), sample.joint(scales.weights)
    check_size(joint, count, 8)
    late = {*scales.of_weights, *(sample.noise_weights & joint.latents.keys())}
    if sample.is_standardised:
        engine, z = sample.engine(few), plan.small_points(scales, few, count, late)
    else:
        trained = train(sample, few, scales, count, progress)
        late |= hyperparameters(few, trained.engine.points[0])
        few, (engine, _, z) = whitened(few, trained)
        joint = joint.in_basis(*few.basis)
    batches = plan.compile(engine)
    if batches is None or joint.size == 1 or batches.density.may_jump:
        return None

    epochs = plan.epochs
    pace = torch.where(scales.mask(scales.of_weights), _SCALES_PACE, 1)
    ends = _trained(plan, batches, z, scales.mask(late), pace, progress)
    if ends is None:
        return None
    kicks = batches.count // _BATCHES_A_KICK
    sampler = AnchoredMclmc(batches.count, min(kicks, _MOST_KICKS) * (kicks >= _LEAST_KICKS))
    chains, sums = batches.chains(sampler, ends), batches.sums(ends)
    root = batches.units(ends, sums)
    chains.set(log_density=sums.log_density, gradient=sums.gradient, metric=DiagonalMetric(root))

    passes = plan.passes * (1 if plan.is_network else _MORE_FOR_CHEAP_ROWS) - epochs
    affordable = passes * batches.count / sampler.steps_per_draw
    length = int(min(affordable, max(_USUAL_GRADIENTS / (1 + sampler.kicks), _USUAL_DRAWS)))
    most = 2 ** int(math.log2((affordable / length + 1) / 2))
    return Started(joint, chains, length, most, {"batch_size": batches.size, "epochs": epochs})


def _trained(
    plan: BatchPlan,
    batches: Batches,
    z: Tensor,
    is_late: Tensor,
    pace: Tensor,
    progress: bool,
) -> Tensor | None:
    """None if no chain ends where every row is possible.

    Some coordinates wait for the second half. A scale that was free from the start would switch off
    an input that matters only through an interaction, and a varying noise would excuse the rows
    that are hardest to fit.
    """
    rows = len(plan.model.rows[0])
    margin = _FAR_BEHIND * row_count(plan.model.joint()) + z.shape[1]
    unit = batches.prior_scales(z).clamp(max=1)
    with progress_bar("training", 1, progress) as bar:
        descent = Descent(batches, BatchAdam(temperature=1), z, bar)
        descent.begin(z, plan.epochs, worth=1)
        z = descent.go_on(0.5, unit * ~is_late)
        if not plan.model.is_standardised:  # the rows that set the units may lack a rare category
            wide = (rows / len(plan.sample.rows[0]) / batches.sums(z).information).sqrt()
            unit = unit.minimum(wide.nan_to_num(1))
        z = descent.go_on(0.5, unit * pace)
    values = batches.sums(z).log_density
    return without_stragglers(z, values, margin) if values.isfinite().any() else None
