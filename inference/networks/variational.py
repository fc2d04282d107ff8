"""The engine's variational fit, from a trained network, and by minibatches on a long table."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..compiler.contract import Density
from ..methods.gaussian import GaussianFit
from ..methods.modes import jump_advice
from ..methods.variational import fit_gaussian, is_rising
from ..optimisers.curvature import evaluate
from ..parallel.progress import progress_bar
from ..results.posterior import Posterior
from ..results.runs import check_size
from .batch_plan import plan_batches
from .batch_variational import FittedGuide, by_batches, first_widths
from .modes import BY_FOLDS, MOST_STEPS, find_modes
from .row_model import CHAINS_IN_A_VECTOR, RowModel
from .rows import row_count
from .training import units

STEPS, MEMBERS = 1500, 255
_LEAST_EPOCHS = 20  # of a fit by minibatches
_ROWS_TO_START = 8192  # of one without
_MOST_PINNED = 0.25  # weights a row. The guide's own variance is about that share of the noise's.


def fit_guide(
    model: RowModel, covariance: str, steps: int | None, members: int | None, progress: bool
) -> Posterior:
    """It starts at the MAP network. Declared weights are non-centred.

    A Gaussian fits a network's posterior so poorly that the ELBO would rather call all the data
    noise. So scales that cross-validation has set on all the rows stay as they are, and where the
    weights are many for the rows the posterior is tempered.
    """
    rows, members, plan = len(model.rows[0]), members or MEMBERS, plan_batches(model)
    check_size(model.joint(), 1, members)
    generator, first = np.random.default_rng(model.seed), model
    if not plan:
        used = torch.tensor(generator.permutation(rows)[:_ROWS_TO_START]).sort().values
        first = replace(model, rows=tuple(x[used] for x in model.rows), batch_size=rows)
    with progress_bar("map", MOST_STEPS, progress) as bar:
        modes = find_modes(first, CHAINS_IN_A_VECTOR, bar)
    mode = modes.scales.joint.latent_values(modes.z[0])
    is_held = modes.found["priors"] == BY_FOLDS and len(first.rows[0]) == rows
    if is_held:
        model = replace(model, fixed={**model.fixed, **{name: mode[name] for name in modes.held}})
    joint = model.joint(modes.scales.weights)
    best = joint.unconstrain(lambda site: mode[site["name"]])
    batches = None
    if plan:
        sample = replace(plan.sample, fixed=model.fixed)
        batches = plan.compile(sample.engine(sample.joint(modes.scales.weights)))
    density = batches.density if batches else model.engine(joint).compile()
    unit = first_widths(batches, best, generator) if batches else units(density, best[None])
    start = GaussianFit.diagonal(best, unit)
    pinned = float((1 - start.scale.square()).clamp(min=0).sum())  # Σγ, as a diagonal guide sees it
    temperature = min(1, _MOST_PINNED * row_count(joint) / (pinned + 1e-9)) if is_held else 1

    steps = steps or max(STEPS, _LEAST_EPOCHS * batches.count if batches else 0)
    level = 1 + 0.005 * rows
    with progress_bar("variational", steps, progress) as bar:
        settings = start, covariance, steps, temperature, level, generator, bar
        fitted = by_batches(batches, *settings) if batches else _by_all_rows(density, *settings)
    advice = jump_advice(density)
    if fitted.failures > 0.5:
        advice.append(
            "Most draws from the guide had no finite density. Put any hard limit into a site's "
            "support, or use method='committee'."
        )
    elif fitted.is_rising:
        advice.append(f"The ELBO may still have been rising after {steps} steps. Raise num_warmup.")
    found = {
        "autoguide": covariance,
        "steps": steps,
        "batch_size": batches.size if batches else rows,
    }
    found |= {"elbo": fitted.elbo, "temperature": temperature}
    found["priors"] = BY_FOLDS if is_held else "fitted"
    draws = fitted.guide.draw(members, generator)[None]
    return model.posterior(joint, draws, density.backend, found, advice)


def _by_all_rows(
    density: Density,
    start: GaussianFit,
    covariance: str,
    steps: int,
    temperature: float,
    level: float,
    generator: np.random.Generator,
    bar: tqdm,
) -> FittedGuide:
    def tempered(z: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = evaluate(density, z)
        return values / temperature, gradients / temperature

    guide, elbos = fit_gaussian(
        tempered, start, covariance, steps, CHAINS_IN_A_VECTOR, generator, temperature**0.5, bar
    )
    elbos = temperature * elbos + (1 - temperature) * (guide.log_volume + density.size / 2)
    last = elbos[-max(steps // 10, 1) :]
    elbo = float(last.nanmean().nan_to_num(-math.inf, neginf=-math.inf))
    return FittedGuide(guide, elbo, is_rising(elbos, level), float(last.isnan().double().mean()))
