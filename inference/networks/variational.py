"""The engine's variational fit, from a trained network, and by minibatches on a long table."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..methods.gaussian import Gaussian
from ..methods.modes import jump_advice
from ..methods.variational import fit_gaussian, is_rising
from ..model.joint import LogJoint
from ..model.sites import is_data
from ..optimisers.curvature import evaluate
from ..parallel.progress import progress_bar
from ..results.posterior import Posterior
from ..results.runs import check_size
from .row_model import CHAINS_IN_A_VECTOR, RowModel
from .training import train, units

STEPS, MEMBERS = 1500, 255
LARGEST_WHOLE, USUAL_BATCH = 8192, 1024  # rows
_FIRST_SPREAD = 0.02  # for standardised data


def fit_guide(
    model: RowModel,
    covariance: str,
    batch_size: int | None,
    steps: int | None,
    members: int | None,
    progress: bool,
) -> Posterior:
    """The declared weights are non-centred. The start is trained on at most 8,192 rows."""
    scales, rows = model.scales_of(model.joint()), len(model.rows[0])
    joint, steps, members = model.joint(scales.weights), steps or STEPS, members or MEMBERS
    check_size(joint, 1, members)
    batch_size = min(batch_size or (rows if rows <= LARGEST_WHOLE else USUAL_BATCH), rows)
    generator = np.random.default_rng(model.seed)
    some: LogJoint = joint
    if rows > LARGEST_WHOLE:
        some = joint.on_rows(torch.tensor(generator.permutation(rows)[:LARGEST_WHOLE]))
    engine, density, z = train(model, some, scales, CHAINS_IN_A_VECTOR, progress)
    best = z[evaluate(density, z)[0].argmax()]
    start, spread = Gaussian.diagonal(best, torch.ones_like(best)), _FIRST_SPREAD
    if not model.is_standardised:
        start, spread = Gaussian.diagonal(best, units(density, best[None])), 1.0

    if batch_size < rows:
        batches, backend = _batches(rows, batch_size, generator), "eager"
        log_joint, particles = partial(_on_a_batch, joint, engine.like, batches), 1
    else:
        density = density if some is joint else engine.compile(joint)
        log_joint, particles = partial(evaluate, density), CHAINS_IN_A_VECTOR
        backend = density.backend
    with progress_bar("variational", steps, progress) as bar:
        guide, elbos = fit_gaussian(
            log_joint, start, covariance, steps, particles, generator, spread, bar
        )

    last, advice = elbos[-max(steps // 10, 1) :], jump_advice(density)
    if last.isnan().double().mean() > 0.5:
        advice.append(
            "Most draws from the guide had no finite density. Put any hard limit into a site's "
            "support, or use method='committee'."
        )
    elif is_rising(elbos, 1 + 0.005 * rows):
        advice.append(f"The ELBO may still have been rising after {steps} steps. Raise num_warmup.")
    elbo = float(last.nanmean().nan_to_num(-math.inf, neginf=-math.inf))
    found = {"autoguide": covariance, "steps": steps, "batch_size": batch_size, "elbo": elbo}
    return model.posterior(joint, guide.draw(members, generator)[None], backend, found, advice)


def _batches(rows: int, size: int, generator: np.random.Generator) -> Iterator[Tensor]:
    while True:
        order = torch.tensor(generator.permutation(rows))
        yield from order[: rows - rows % size].split(size)


def _on_a_batch(
    joint: LogJoint, like: Tensor, batches: Iterator[Tensor], z: Tensor
) -> tuple[Tensor, Tensor]:
    """Unbiased estimates of the log joint and its gradient at one point, from the next few rows."""
    some = joint.on_rows(batch := next(batches))
    with torch.inference_mode(False), torch.enable_grad():
        point = z[0].to(like, copy=True).requires_grad_()
        trace, weight = some.scored(point), len(joint.args[0]) / len(batch)
        value = some.total(trace) + (weight - 1) * some.total(trace, is_data)
        (gradient,) = torch.autograd.grad(value, point)
    return value.detach().cpu()[None], gradient.cpu().double()[None]
