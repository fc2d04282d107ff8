"""The engine's variational fit, from a trained network, and by minibatches on a long table."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..methods.gaussian import GaussianFit
from ..methods.modes import jump_advice
from ..methods.variational import fit_gaussian, is_rising
from ..model.joint import LogJoint
from ..model.sites import is_data
from ..optimisers.curvature import evaluate
from ..parallel.progress import progress_bar
from ..results.posterior import Posterior
from ..results.runs import check_size
from .modes import BY_FOLDS, MOST_STEPS, find_modes
from .row_model import CHAINS_IN_A_VECTOR, RowModel
from .rows import row_count
from .training import units

STEPS, MEMBERS = 1500, 255
LARGEST_WHOLE, USUAL_BATCH = 8192, 1024  # rows
_MOST_PINNED = 0.25  # weights a row. The guide's own variance is about that share of the noise's.


def fit_guide(
    model: RowModel,
    covariance: str,
    batch_size: int | None,
    steps: int | None,
    members: int | None,
    progress: bool,
) -> Posterior:
    """It starts at the MAP network of at most 8,192 rows. Declared weights are non-centred.

    A Gaussian fits a network's posterior so poorly that the ELBO would rather call all the data
    noise. So scales that cross-validation has set on all the rows stay as they are, and where the
    weights are many for the rows the posterior is tempered.
    """
    rows, steps, members = len(model.rows[0]), steps or STEPS, members or MEMBERS
    check_size(model.joint(), 1, members)
    batch_size = min(batch_size or (rows if rows <= LARGEST_WHOLE else USUAL_BATCH), rows)
    generator = np.random.default_rng(model.seed)
    used = torch.tensor(generator.permutation(rows)[:LARGEST_WHOLE]).sort().values
    with progress_bar("map", MOST_STEPS, progress) as bar:
        modes = find_modes(
            replace(model, rows=tuple(x[used] for x in model.rows)), CHAINS_IN_A_VECTOR, bar
        )
    mode = modes.scales.joint.latent_values(modes.z[0])
    is_held = modes.found["priors"] == BY_FOLDS and len(used) == rows
    if is_held:
        model = replace(model, fixed={**model.fixed, **{name: mode[name] for name in modes.held}})
    joint = model.joint(modes.scales.weights)
    engine = model.engine(some := joint if len(used) == rows else joint.on_rows(used))
    density, best = engine.compile(), joint.unconstrain(lambda site: mode[site["name"]])
    start = GaussianFit.diagonal(best, units(density, best[None]))
    pinned = float((1 - start.scale.square()).clamp(min=0).sum())  # Σγ, as a diagonal guide sees it
    temperature = min(1, _MOST_PINNED * row_count(joint) / (pinned + 1e-9)) if is_held else 1

    if batch_size < rows:
        batches, backend = _batches(rows, batch_size, generator), "eager"
        log_joint, particles = partial(_on_a_batch, joint, engine.like, batches), 1
    else:
        density = density if some is joint else engine.compile(joint)
        log_joint, particles = partial(evaluate, density), CHAINS_IN_A_VECTOR
        backend = density.backend

    def tempered(z: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = log_joint(z)
        return values / temperature, gradients / temperature

    with progress_bar("variational", steps, progress) as bar:
        guide, elbos = fit_gaussian(
            tempered, start, covariance, steps, particles, generator, temperature**0.5, bar
        )
    entropy = guide.log_volume + joint.size / 2
    elbos = temperature * elbos + (1 - temperature) * entropy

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
    found |= {"temperature": temperature, "priors": BY_FOLDS if is_held else "fitted"}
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
