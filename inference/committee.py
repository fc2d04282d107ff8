"""The Bayes committee: posterior draws, from chains that start at trained networks."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .backends import build_density
from .convergence import judge_steps
from .diagnostics import mixing
from .errors import ConvergenceWarning
from .evidence import Scales
from .posterior import Posterior
from .problem import Problem, latent_values
from .progress import progress_bar
from .samplers.adam import Adam
from .samplers.driver import Chains
from .samplers.mclmc import Mclmc
from .samplers.nuts import Nuts
from .starts import finite_points, prior_points, starting_points

MEMBERS = 1024
TRAINING_STEPS = 300
R_HAT_BELOW, ESS_ABOVE = 1.1, 100
# A default run that has nearly converged is doubled; one in separate modes would not gain by it.
_LONGEST, _WORTH_DOUBLING = 4, 1.3
# Each sampler, with its default warm-up and draws.
SAMPLERS = {"mclmc": (Mclmc(), 400, 768), "nuts": (Nuts(), 300, 256)}


def draw_committee(
    problem: Problem,
    predictions: Callable[[dict[str, Tensor]], Tensor],
    sampler_name: str,
    count: int,
    warmup: int | None,
    draws: int | None,
    progress: bool,
) -> Posterior:
    """`predictions` maps samples to (members, rows) numbers, on which convergence is judged."""
    scales, seed = Scales(problem.joint(), problem.scales), problem.seed
    joint = problem.joint(noncentred=scales.weights)
    sampler_name = sampler_name if joint.size > 1 else "nuts"  # MCLMC needs two dimensions
    sampler, usual_warmup, usual_draws = SAMPLERS[sampler_name]
    most = draws or _LONGEST * usual_draws
    warmup, draws = usual_warmup if warmup is None else warmup, draws or usual_draws
    thin = min(-(-draws * count // MEMBERS), max(draws // 8, 1))

    points = finite_points(joint, seed).to(problem.like)
    density = build_density(joint, points, problem.backend)
    z = prior_points(joint, count, seed, scales.names, problem.start).to(problem.like)
    z = starting_points(density, z, points[0], seed)
    with progress_bar("training", TRAINING_STEPS, progress) as bar:
        training = Chains(density, Adam(), z, bar=bar)
        training.run(TRAINING_STEPS)
    with progress_bar("committee", warmup + draws, progress) as bar:
        z = training.state.position
        chains = Chains(density, sampler, z, np.random.SeedSequence(seed), bar)
        sampler.warm_up(chains, warmup)
        if isinstance(sampler, Mclmc):
            # A network can drift into a sharper region long after warm-up. The step size follows,
            # but over hundreds of steps, so that it does not depend on where the chain is now.
            chains.set(adapting=True, adapted_steps=1e5)
        z = chains.run(draws // thin, thin, ("position",))["position"]
        while True:
            samples = latent_values(joint, z)
            values = predictions(samples).unflatten(0, z.shape[:2])
            mixed, further = _judge_predictions(values, warmup, draws)
            if not further or mixed["r_hat"] > _WORTH_DOUBLING or 2 * draws > most:
                break
            bar.total += draws
            more = chains.run(draws // thin, thin, ("position",))["position"]
            z, draws, thin = torch.cat([z, more], 1)[:, 1::2], 2 * draws, 2 * thin

    steps = draws * (sampler.steps_per_draw if isinstance(sampler, Mclmc) else 1)
    found, advice = judge_steps(z, chains.state, steps, is_exact=False)
    advice = further + advice
    for message in advice:
        warnings.warn(message, ConvergenceWarning, stacklevel=6)  # the caller of `fit`
    diagnostics = {
        "converged": not advice,
        "sampler": sampler_name,
        "draws": draws,
        **mixed,
        **found,
    }
    return Posterior(samples, density.backend, diagnostics | {"advice": advice})


def _judge_predictions(values: Tensor, warmup: int, draws: int) -> tuple[dict[str, Any], list[str]]:
    """Hidden units can swap, so the chains are asked to agree on predictions, not on weights."""
    r_hats, sizes = mixing(values.numpy())
    # Nine rows in ten: the very worst of many noisy estimates would raise false alarms.
    r_hat = float(np.quantile(r_hats, 0.9, method="higher"))
    ess = float(np.quantile(sizes, 0.1, method="lower"))
    if r_hat < R_HAT_BELOW and ess >= ESS_ABOVE:
        return {"r_hat": r_hat, "ess": ess}, []
    return {"r_hat": r_hat, "ess": ess}, [
        f"The committee has not converged: its chains disagree on their predictions (R-hat "
        f"{r_hat:.2f}, effective sample size {ess:.0f}; wanted: under {R_HAT_BELOW} and over "
        f"{ESS_ABOVE}). It can be used, but it is not yet the posterior. Raise num_warmup (now "
        f"{warmup}) and num_samples (now {draws}); if R-hat stays high, the chains are in separate "
        "modes, and more num_chains will help."
    ]
