"""A committee's chains on a long table: trained by minibatches, and ready to draw."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..parallel.progress import progress_bar
from ..results.runs import check_size
from ..samplers.anchored import AnchoredMclmc
from ..samplers.driver import Chains
from .batch_plan import BatchPlan
from .batches import Batches
from .descent import Descent
from .evidence import hyperparameters
from .row_model import CHAINS_IN_A_VECTOR
from .rows import RowJoint, row_count
from .training import train, whitened, without_stragglers

_SCALES_PACE = 2.0
_FAR_BEHIND = 0.05  # nats a row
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
    held, noise = {*scales.of_weights}, sample.noise_weights & joint.latents.keys()
    if sample.is_standardised:
        engine, z = sample.engine(few), plan.small_points(scales, few, count, held | noise)
    else:
        trained = train(sample, few, scales, count, progress)
        held |= hyperparameters(few, trained.engine.points[0])
        few, (engine, _, z) = whitened(few, trained)
        joint = joint.in_basis(*few.basis)
    batches = plan.compile(engine, chains=count)
    if batches is None or joint.size == 1 or batches.density.may_jump:
        return None

    pace = torch.where(scales.mask(scales.of_weights), _SCALES_PACE, 1)
    paces = [pace * ~scales.mask(names) for names in (held | noise, noise, (), ())]
    if not (ends := _trained(plan, batches, z, paces, progress)):
        return None
    # A network's batches differ so much in their curvature that its kicks would gain nothing.
    (z, axes), kicks = ends, min(batches.count // _BATCHES_A_KICK, _MOST_KICKS)
    kicks = 0 if plan.is_network or kicks < _LEAST_KICKS else kicks
    sampler = AnchoredMclmc(batches.rotation, batches.count, kicks)
    chains, (value, gradient, information) = batches.chains(sampler, z), batches.sums(z, axes=axes)
    root = batches.units(z, information, axes)
    chains.set(log_density=value, gradient=gradient, axes=axes, root=root)

    passes = plan.passes - plan.epochs
    affordable = passes * batches.count / sampler.steps_per_draw
    length = int(min(affordable, max(_USUAL_GRADIENTS / (1 + sampler.kicks), _USUAL_DRAWS)))
    most = 2 ** int(math.log2((affordable / length + 1) / 2))
    return Started(joint, chains, length, most, {"batch_size": batches.size, "epochs": plan.epochs})


def _trained(
    plan: BatchPlan, batches: Batches, z: Tensor, paces: list[Tensor], progress: bool
) -> tuple[Tensor, Tensor] | None:
    """The networks and their axes. None if no chain ends where every row is possible.

    Each stage has a pace for each coordinate, and some must wait. A scale that was free from the
    start would switch off an input that matters only through an interaction, and a varying noise
    would excuse the rows that are hardest to fit.
    """
    unit, times = (
        batches.prior_scales(z).clamp(max=1),
        len(plan.model.rows[0]) / len(plan.sample.rows[0]),
    )
    with progress_bar("training", 1, progress) as bar:
        descent = Descent(batches, z, bar, temperature=1)
        descent.begin(z, plan.epochs, worth=1)
        for stage, pace in enumerate(paces):
            # The rows that set the units may have lacked a rare category.
            if 2 * stage == len(paces) and not plan.model.is_standardised:
                unit = unit.minimum((times / batches.sums(z).information).sqrt().nan_to_num(1))
            z = descent.go_on(1 / len(paces), unit * pace)
    values = batches.sums(z).log_density
    if not values.isfinite().any():
        return None
    margin = _FAR_BEHIND * row_count(plan.model.joint()) + z.shape[1]
    return without_stragglers(z, values, margin), without_stragglers(descent.axes, values, margin)
