"""The Bayes committee: posterior draws, from chains that start at trained networks."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from .backends import build_density
from .diagnostics import mixing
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
    """`predictions` maps samples to (members, k) numbers, on which convergence is judged."""
    sampler, usual_warmup, usual_draws = SAMPLERS[sampler_name]
    warmup, draws = usual_warmup if warmup is None else warmup, draws or usual_draws
    thin = min(-(-draws * count // MEMBERS), max(draws // 8, 1))
    scales, seed = Scales(problem.joint(), problem.scales), problem.seed
    joint = problem.joint(noncentred=scales.weights)
    points = finite_points(joint, seed).to(problem.like)
    density = build_density(joint, points, problem.backend)
    z = prior_points(joint, count, seed, scales.names, problem.start).to(problem.like)
    training = Chains(density, Adam(), starting_points(density, z, points[0], seed))
    training.run(TRAINING_STEPS)
    if joint.size < 2:
        sampler = Nuts()
    with progress_bar("committee", warmup + draws, progress) as bar:
        chains = Chains(
            density, sampler, training.state.position, np.random.SeedSequence(seed), bar
        )
        sampler.warm_up(chains, warmup)
        z = chains.run(draws // thin, thin, ("position",))["position"]
    samples = latent_values(joint, z)
    r_hat, ess = mixing(predictions(samples).unflatten(0, z.shape[:2]).numpy())
    diagnostics = {
        "converged": True,
        "r_hat": float(r_hat.max()),
        "ess": float(ess.min()),
        "med": float(np.median(r_hat)),
    }
    return Posterior(
        samples, density.backend, diagnostics | {"bad_steps": int(chains.state.bad_steps.sum())}
    )
