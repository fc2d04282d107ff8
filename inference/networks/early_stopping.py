"""Train from small weights, and keep the network that predicted held-out rows best."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..methods.modes import jump_advice
from ..model.joint import LogJoint
from ..model.sites import is_data
from ..optimisers.adam import Adam
from ..optimisers.curvature import coordinate_scales
from ..optimisers.lbfgs import Lbfgs
from ..parallel.progress import progress_bar
from ..results.posterior import Posterior
from ..results.runs import check_size
from ..samplers.driver import Chains
from .evidence import Scales, hyperparameters
from .row_model import RowModel

MOST_STEPS = 10_000
_RATE = 0.01
_STEPS_PER_CHECK, _CHECKS_PER_ROUND = 5, 20
_PATIENCE = 200  # steps without a gain; more, once a long run has earned it
_GAIN, _GAIN_A_ROW = 1.0, 1e-3  # nats; chasing less would sharpen a separable fit without end
_SHRUNK = 0.3  # of a draw from the prior: stopping early only regularises weights that start small


def validation_rows(strata: Tensor, fraction: float, seed: int) -> Tensor:
    """A mask with that share of each stratum, such as a class. Each keeps a row to train on."""
    rows = len(strata)
    order = torch.tensor(np.random.default_rng(seed).permutation(rows))
    spare = torch.cat([order[strata[order] == k][1:] for k in strata.unique()])
    if not len(spare):
        raise ValueError(
            f"Early stopping needs a row to hold out, but there are only {rows} (n_samples = "
            f"{rows}), and each class must keep one. Use method='map'."
        )
    # Evenly spaced along the strata, so that each gives its share to within a row.
    count = min(max(round(fraction * rows), 1), len(spare))
    places = ((torch.arange(count, dtype=torch.float64) + 0.5) * len(spare) / count).long()
    return torch.zeros(rows, dtype=torch.bool).index_fill(0, spare[places], True)


def stop_early(
    model: RowModel, held_out: tuple[Tensor, ...], starts: int, progress: bool
) -> Posterior:
    """Train from several starts. Stopping takes the place of the priors with declared scales.

    Adam trains on standardised data. In other units no one rate suits every weight, so L-BFGS does.
    """
    joint = model.joint()
    check_size(joint, starts, _CHECKS_PER_ROUND)
    scales, engine = model.scales_of(joint), model.engine(joint)
    held = hyperparameters(joint, engine.points[0])
    checked = joint.with_arguments(held_out, joint.kwargs)
    dropped = {*held, *scales.weights}

    def objective(z: Tensor) -> Tensor:
        trace = joint.scored(z)
        return joint.total(
            trace, lambda site: site["name"] not in dropped, jacobian=lambda _: False
        )

    z = _first_points(model, joint, scales, held, starts)
    is_held = scales.mask(held)

    def pinned(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda point: function(torch.where(is_held.to(point.device), z[0].to(point), point))

    density, start = engine.prepare(z, pinned(objective))
    start = model.tamed(joint, density, start)
    score = engine.compile(pinned(lambda z: checked.total(checked.scored(z), is_data)))
    best, best_score, best_step, step = start[0], -math.inf, 0, 0
    with progress_bar("early stopping", MOST_STEPS, progress) as bar:
        chains = Chains(density, Adam(_RATE) if model.is_standardised else Lbfgs(), start, bar=bar)
        unit = (~is_held).double().expand(start.shape)
        while step < MOST_STEPS and step - best_step < max(_PATIENCE, best_step // 2):
            if not model.is_standardised:
                unit = coordinate_scales(density, chains.state.position.cpu(), unit)
                chains.set(variance=unit.square(), gain=1)
            path = chains.run(_CHECKS_PER_ROUND, _STEPS_PER_CHECK, ("position",))["position"]
            for positions in path.unbind(1):
                step += _STEPS_PER_CHECK
                scores = score(positions.contiguous())[0].nan_to_num(-math.inf) / len(held_out[0])
                value, index = scores.max(0)
                if value > best_score + max(_GAIN / len(held_out[0]), _GAIN_A_ROW):
                    best, best_score, best_step = positions[index], float(value), step
    advice = jump_advice(density)
    if not best_step:
        raise ValueError("No network gave the validation rows a finite score. Try method='map'.")
    if step - best_step < _PATIENCE:
        advice.append(
            f"The validation score was still improving after {step} steps. Try method='map'."
        )
    diagnostics = {
        "restarts": starts,
        "steps": step,
        "best_step": best_step,
        "validation_rows": len(held_out[0]),
        "validation_log_loss": -best_score,
    }
    best = torch.where(is_held, z[0], best.cpu().double())
    return model.posterior(joint, best[None, None], density.backend, diagnostics, advice)


def _first_points(
    model: RowModel, joint: LogJoint, scales: Scales, held: set[str], starts: int
) -> Tensor:
    proposed = model.start(model.seed) if model.start else {}
    z = model.prior_points(joint, starts, {*held, *scales.names})
    small = scales.mask(set(scales.weights) - set(proposed))
    return torch.where(small, _SHRUNK * z, z)
