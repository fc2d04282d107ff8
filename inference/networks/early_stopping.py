"""Train from small weights, and keep the network that predicted held-out rows best."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..density.backends import build_density
from ..model.joint import LogJoint, is_data
from ..model.starts import finite_points, prior_points, starting_points
from ..optimisers.adam import Adam
from ..parallel.progress import progress_bar
from ..results.posterior import Posterior
from ..samplers.driver import Chains
from .evidence import Scales, hyperparameters
from .problem import Problem, latent_values

MOST_STEPS = 10_000
_RATE = 0.01
_STEPS_PER_CHECK, _CHECKS_PER_ROUND = 5, 20
_PATIENCE = 200  # steps without a gain; more, once a long run has earned it
_GAIN, _GAIN_A_ROW = 1.0, 1e-3  # nats; chasing less would sharpen a separable fit without end
_SHRUNK = 0.3  # of a draw from the prior: stopping early only regularises weights that start small


def stop_early(
    problem: Problem, held_out: tuple[Tensor, ...], starts: int, progress: bool
) -> Posterior:
    """Adam from several starts. Stopping takes the place of the priors with declared scales."""
    joint, seed = problem.joint(), problem.seed
    scales, points = Scales(joint, problem.scales), finite_points(joint, seed)
    held = hyperparameters(joint, points[0])
    checked = joint.with_arguments(held_out, joint.kwargs)
    dropped = {*held, *scales.weights}

    def objective(z: Tensor) -> Tensor:
        trace = joint.scored(z)
        return joint.total(
            trace, lambda site: site["name"] not in dropped, jacobian=lambda _: False
        )

    z = _first_points(problem, joint, scales, held, starts)
    is_held = scales.mask(held)

    def pinned(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda point: function(torch.where(is_held.to(point.device), z[0].to(point), point))

    points = points.to(problem.like)
    density = build_density(pinned(objective), points, problem.backend)
    score = build_density(
        pinned(lambda z: checked.total(checked.scored(z), is_data)), points, problem.backend
    )
    start = starting_points(density, z.to(problem.like), points[0], seed)
    best, best_score, best_step, step = start[0], -math.inf, 0, 0
    with progress_bar("early stopping", MOST_STEPS, progress) as bar:
        chains = Chains(density, Adam(_RATE), start, bar=bar)
        while step < MOST_STEPS and step - best_step < max(_PATIENCE, best_step // 2):
            path = chains.run(_CHECKS_PER_ROUND, _STEPS_PER_CHECK, ("position",))["position"]
            for positions in path.unbind(1):
                step += _STEPS_PER_CHECK
                scores = score(positions.contiguous())[0].nan_to_num(-math.inf) / len(held_out[0])
                value, index = scores.max(0)
                if value > best_score + max(_GAIN / len(held_out[0]), _GAIN_A_ROW):
                    best, best_score, best_step = positions[index], float(value), step
    advice = []
    if not best_step:
        raise ValueError("No network gave the validation rows a finite score. Try method='map'.")
    if step - best_step < _PATIENCE:
        advice.append(
            f"The validation score was still improving after {step} steps. Try method='map'."
        )
    diagnostics = {
        "converged": not advice,
        "advice": advice,
        "restarts": starts,
        "steps": step,
        "best_step": best_step,
        "validation_rows": len(held_out[0]),
        "validation_log_loss": -best_score,
    }
    best = torch.where(is_held, z[0], best.cpu().double())
    return Posterior(latent_values(joint, best[None, None]), density.backend, diagnostics)


def _first_points(
    problem: Problem, joint: LogJoint, scales: Scales, held: set[str], starts: int
) -> Tensor:
    proposed = problem.start(problem.seed) if problem.start else {}
    z = prior_points(joint, starts, problem.seed, {*held, *scales.names}, problem.start)
    small = scales.mask(set(scales.weights) - set(proposed))
    return torch.where(small, _SHRUNK * z, z)
