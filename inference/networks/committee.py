"""The Bayes committee: posterior draws, from chains that start at trained networks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..density.backends import build_density
from ..errors import ConvergenceWarning, warn
from ..model.joint import LogJoint
from ..model.starts import finite_points, prior_points, starting_points
from ..parallel.progress import progress_bar
from ..results.convergence import judge_movement
from ..results.diagnostics import mixing
from ..results.posterior import Posterior
from ..samplers.base import Sampler
from ..samplers.mclmc import Mclmc
from ..samplers.nuts import Nuts
from .chain_groups import ChainGroups, Recipe
from .evidence import Scales
from .problem import Problem, latent_values

MEMBERS = 1024
R_HAT_BELOW, ESS_ABOVE = 1.1, 100
_LONGEST = 4  # times the usual number of draws
_MOST_WORK = 8e9  # draws × a density's arithmetic, past which a run does not grow unasked
_WORTH_SETTLING = 0.02  # nats a row


class Defaults(NamedTuple):
    sampler: Sampler
    warmup: int
    draws: int
    gradients_per_draw: int  # as a rule


SAMPLERS = {
    "mclmc": Defaults(Mclmc(keeps_adapting=True, ridge_reach=5), 400, 768, 8),
    "nuts": Defaults(Nuts(), 300, 256, 100),
}


def draw_committee(
    problem: Problem,
    predictions: Callable[[dict[str, Tensor]], Tensor],
    sampler_name: str,
    count: int,
    warmup: int | None,
    draws: int | None,
    progress: bool,
    n_jobs: int | None = None,
) -> Posterior:
    """`predictions` maps samples to (members, rows) numbers, on which convergence is judged.

    Lengths that are left at None grow for as long as that pays, up to a limit.
    """
    scales, seed = Scales(problem.joint(), problem.scales), problem.seed
    joint = problem.joint(noncentred=scales.weights)
    sampler_name = sampler_name if joint.size > 1 else "nuts"  # MCLMC needs two dimensions
    usual = SAMPLERS[sampler_name]
    points = finite_points(joint, seed).to(problem.like)
    density = build_density(joint, points, problem.backend)
    z = prior_points(joint, count, seed, scales.names, problem.start).to(problem.like)
    z = starting_points(density, z, points[0], seed)
    is_trained = _all_but_prior_scales(problem, joint)
    recipe = Recipe(
        problem, scales.weights, points, is_trained, usual.sampler, usual.gradients_per_draw
    )

    may_settle, most = warmup is None and draws is None, draws or _most_draws(usual, density.work)
    warmup, draws = usual.warmup if warmup is None else warmup, draws or usual.draws
    thin = min(-(-draws * count // MEMBERS), max(draws // 8, 1))
    with progress_bar("committee", recipe.training_cost + warmup + draws, progress) as bar:
        chains, kept = ChainGroups(recipe, density, z, n_jobs, bar), draws // thin
        run = chains.run(warmup, kept, thin)
        while may_settle and 2 * draws <= most and _is_settling(run, len(problem.rows[0])):
            # All the draws so far become warm-up, and the metric is learnt again where they ended.
            bar.total += 3 * draws
            run = chains.run(draws, kept, 2 * thin)
            warmup, draws, thin = warmup + 2 * draws, 2 * draws, 2 * thin
        z = run["position"]
        while True:
            samples = latent_values(joint, z)
            values = predictions(samples).unflatten(0, z.shape[:2])
            mixed, further = _judge_predictions(values, warmup, draws)
            if not further or not _could_converge(mixed["r_hat"], most // draws):
                break
            bar.total += draws
            more = chains.run(0, kept, thin)["position"]
            z, draws, thin = torch.cat([z, more], 1)[:, 1::2], 2 * draws, 2 * thin

    (found, advice), (seen, doubts) = judge_movement(z), usual.sampler.diagnose(chains.state, draws)
    found, advice = found | seen, advice + doubts
    advice = further + advice
    for message in advice:
        warn(message, ConvergenceWarning)
    diagnostics = {
        "converged": not advice,
        "sampler": sampler_name,
        "warmup": warmup,
        "draws": draws,
        **mixed,
        **found,
    }
    return Posterior(samples, density.backend, diagnostics | {"advice": advice})


def _most_draws(usual: Defaults, work: float | None) -> int:
    """Counted in arithmetic and not in seconds, so that a seed gives one result."""
    most = usual.draws
    while most < _LONGEST * usual.draws and 2 * most * (work or 0) <= _MOST_WORK:
        most *= 2
    return most


def _all_but_prior_scales(problem: Problem, joint: LogJoint) -> Tensor:
    """Training would swell a non-centred prior scale, which frees all its weights at no cost."""
    is_trained = torch.ones(joint.size)
    for scale, scaled in problem.scales.items():
        if set(scaled) <= set(joint.latents):
            is_trained[joint.latents[scale].span] = 0
    return is_trained


def _is_settling(run: dict[str, Tensor], rows: int) -> bool:
    """Whether most of the chains still fit the data better and better."""
    early, late = (half.mean(1) for half in run["log_density"].chunk(2, dim=1))
    gains = late - early
    return bool(gains.quantile(0.25) > 0 and gains.median() > _WORTH_SETTLING * rows)


def _could_converge(r_hat: float, times_longer: int) -> bool:
    """R-hat² − 1 falls as 1 / draws at best. Chains in separate modes would not gain at all."""
    return times_longer > 1 and r_hat**2 - 1 < times_longer * (R_HAT_BELOW**2 - 1)


def _judge_predictions(values: Tensor, warmup: int, draws: int) -> tuple[dict[str, Any], list[str]]:
    """Hidden units can swap, so the chains are asked to agree on predictions, not on weights."""
    r_hats, sizes = mixing(values.numpy())
    # Nine rows in ten: the very worst of many noisy estimates would raise false alarms.
    r_hat = float(np.quantile(r_hats, 0.9, method="higher"))
    ess = float(np.quantile(sizes, 0.1, method="lower"))
    if r_hat < R_HAT_BELOW and ess >= ESS_ABOVE:
        return {"r_hat": r_hat, "ess": ess}, []
    fault = "move too slowly" if r_hat < R_HAT_BELOW else "disagree on their predictions"
    return {"r_hat": r_hat, "ess": ess}, [
        f"The committee has not converged: its chains {fault} (R-hat {r_hat:.2f}, effective sample "
        f"size {ess:.0f}; wanted: under {R_HAT_BELOW} and over {ESS_ABOVE}). It can be used, but "
        f"it is not yet the posterior. Raise num_warmup (now {warmup}) and num_samples (now "
        f"{draws}); if R-hat stays high, the chains are in separate modes, and more num_chains "
        "will help."
    ]
