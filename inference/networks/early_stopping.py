"""Train from small weights, and keep the network that predicted held-out rows best."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..methods.modes import jump_advice
from ..model.joint import LogJoint
from ..optimisers.adam import Adam
from ..optimisers.curvature import coordinate_scales
from ..optimisers.lbfgs import Lbfgs
from ..parallel.progress import progress_bar
from ..results.posterior import Posterior
from ..results.runs import check_size
from ..samplers.driver import Chains
from .batch_plan import BatchPlan, plan_batches
from .evidence import hyperparameters
from .folds import FOLD_WEIGHTS, ValidationFolds
from .held_out import HeldOutFit
from .modes import small_starts
from .row_model import RowModel
from .rows import row_count

MOST_STEPS = 10_000
_RATE, _BATCH_RATE = 0.01, 0.5  # the latter in units of the usual one
_STEPS_PER_CHECK, _CHECKS_PER_ROUND = 5, 20
_PATIENCE = 200  # steps without a gain; more, once a long run has earned it
_GAIN, _GAIN_A_ROW = 1.0, 1e-3  # nats; chasing less would sharpen a separable fit without end
_CHECKS, _CHECKS_WITHOUT_GAIN = 40, 12  # of a run by minibatches
_ENOUGH_ROWS, _MOST_FOLDS = 50, 5


def stop_early(model: RowModel, fraction: float, starts: int, progress: bool) -> Posterior:
    """Train from several starts. Stopping takes the place of the priors with declared scales.

    If that fraction of the rows is too few to judge by, other rows take their turn as well.
    Adam trains on standardised data. In other units no one rate suits every weight, so L-BFGS does.
    """
    plain = model.joint()
    check_size(plain, starts, _CHECKS_PER_ROUND)
    plan = plan_batches(model)
    if plan and (found := _by_batches(plan, fraction, starts, progress)):
        return model.posterior(plain, *found)
    turns = min(
        math.ceil(_ENOUGH_ROWS / (fraction * row_count(plain))), int(1 / fraction), _MOST_FOLDS
    )
    folds = ValidationFolds(model, plain, fraction, turns)
    if not (judged := float(folds.rows.sum())):
        raise ValueError(
            f"Early stopping needs a row to hold out, but there are only {len(model.rows[0])} "
            f"(n_samples = {len(model.rows[0])}), and each class must keep one. Use method='map'."
        )
    joint = folds.model.joint()
    scales, engine = model.scales_of(joint), model.engine(joint)
    held = {FOLD_WEIGHTS, *hyperparameters(joint, engine.points[0])}
    dropped, is_free = {*held, *scales.weights}, ~scales.mask(held)
    objective = partial(_without_priors, dropped, joint)
    density, z = small_starts(folds.model, engine, scales, starts, held, objective)
    z = folds.starts(joint, z[:, None].expand(-1, turns, -1), held)
    best, winner, best_score, best_step, step = z, 0, -math.inf, 0, 0
    with progress_bar("early stopping", MOST_STEPS, progress) as bar:
        optimiser = Adam() if model.is_standardised else Lbfgs()
        chains = Chains(density, optimiser, z.flatten(0, 1), bar=bar)
        unit = is_free.double().expand(starts * turns, -1)
        if model.is_standardised:
            chains.set(rate=_RATE * unit)
        while step < MOST_STEPS and step - best_step < max(_PATIENCE, best_step // 2):
            if not model.is_standardised:
                unit = coordinate_scales(density, chains.state.position.cpu(), unit)
                chains.set(variance=unit.square(), gain=1)
            path = chains.run(_CHECKS_PER_ROUND, _STEPS_PER_CHECK, ("position",))["position"]
            for positions in path.cpu().double().unflatten(0, (starts, turns)).unbind(2):
                step += _STEPS_PER_CHECK
                value, index = folds.log_likelihoods(density, positions).sum(1).max(0)
                if value > best_score + max(_GAIN, _GAIN_A_ROW * judged):
                    best, winner, best_score, best_step = positions, int(index), float(value), step
    advice = jump_advice(density)
    if not best_step:
        raise ValueError("No network gave the validation rows a finite score. Try method='map'.")
    if step - best_step < _PATIENCE:
        advice.append(
            f"The validation score was still improving after {step} steps. Try method='map'."
        )
    is_noise = scales.mask(scales.of_noise)
    best = torch.where(is_noise, best.mean(1, keepdim=True), best)
    best = folds.with_honest_noise(density, best, is_noise)
    # On few rows the winner's errors are small by luck, so its noise is at least the typical one.
    typical = best.median(0).values if turns > 1 else best[winner]
    best = torch.where(is_noise, best[winner].maximum(typical), best[winner])
    diagnostics = {
        "restarts": starts,
        "steps": step,
        "best_step": best_step,
        "validation_rows": round(judged),
        "validation_log_loss": -float(folds.log_likelihoods(density, best).sum()) / judged,
    }
    return model.posterior(plain, folds.plain(best)[None, :1], density.backend, diagnostics, advice)


def _without_priors(dropped: Collection[str], joint: LogJoint, z: Tensor) -> Tensor:
    trace = joint.scored(z)
    return joint.total(trace, lambda site: site["name"] not in dropped, jacobian=lambda _: False)


def _by_batches(
    plan: BatchPlan, fraction: float, starts: int, progress: bool
) -> tuple[Tensor, str, dict[str, Any], list[str]] | None:
    """The network, its back end, diagnostics and advice. None if every row is needed after all."""
    joint = plan.sample.joint()
    scales, engine = plan.sample.scales_of(joint), plan.sample.engine(joint)
    dropped = {*hyperparameters(joint, engine.points[0]), *scales.weights}
    with progress_bar("early stopping", 1, progress) as bar:
        fit = HeldOutFit.of(plan, engine, partial(_without_priors, dropped), fraction, starts, bar)
        if fit is None:
            return None
        fit.descent.begin(fit.starts, plan.epochs / 2, 1, _BATCH_RATE, fit.training)
        best, best_score, best_step, best_check = None, -math.inf, 0, 0
        for check in range(_CHECKS):
            z = fit.descent.go_on(1 / _CHECKS, fit.unit_at(check / _CHECKS))
            score, index = fit.scores(z).max(0)
            if score > best_score + _GAIN:
                best, best_score = z[index, None], float(score)
                best_step, best_check = fit.descent.steps, check
            if check - best_check >= _CHECKS_WITHOUT_GAIN and 2 * check > _CHECKS:
                break
        if best is None:
            return None
        found = {"restarts": starts, "steps": fit.descent.steps, "best_step": best_step}
        best = fit.with_honest_noise(best)
    found |= {"batch_size": plan.size, "validation_rows": round(fit.rows)}
    loss = {"validation_log_loss": -float(fit.scores(best)) / fit.rows}
    density = fit.batches.density
    return best[None], density.backend, found | loss, jump_advice(density)
