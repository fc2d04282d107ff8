"""Sample the posterior of any Pyro model."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .density.backends import build_density, check_backend
from .errors import FallbackWarning, NotLowerable, advise, warn
from .methods.smc import Tempering, prior_particles, tempered_density
from .model.joint import LogJoint
from .model.starts import finite_points, first_points, starting_points
from .options import check_count
from .parallel.progress import progress_bar
from .results.posterior import Posterior
from .results.runs import Run
from .samplers.base import Sampler
from .samplers.driver import Chains
from .samplers.mclmc import Mclmc
from .samplers.nuts import Nuts

_DENSE_UP_TO = 25
_EVIDENCE_ERROR_BELOW = 0.3


def sample(
    model: Callable[..., Any],
    *args: Any,
    method: str | Sampler = "nuts",
    num_chains: int = 8,
    num_warmup: int = 1000,
    num_samples: int = 1000,
    thin: int = 1,
    seed: int = 0,
    model_kwargs: Mapping[str, Any] | None = None,
    init_values: Mapping[str, Any] | None = None,
    target_accept_prob: float | None = None,
    max_tree_depth: int | None = None,
    full_mass: bool | None = None,
    backend: str = "auto",
    dtype: torch.dtype = torch.float64,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> Posterior:
    """Draw from the posterior of `model(*args, **model_kwargs)`, and warn if that is doubtful.

    Args:
        method: "nuts" (exact), "mclmc" (slightly biased, and faster in many dimensions), "smc"
            (also gives the evidence), or a `Sampler` of your own.
        num_chains, num_samples: The shape of the draws. For SMC, the number of independent
            populations and the particles in each; it has no warm-up.
        thin: Keep every `thin`-th of `num_samples × thin` draws.
        seed: The same seed gives the same draws, whatever the number of threads.
        init_values: Constrained starting values for some or all of the latent sites.
        target_accept_prob, max_tree_depth, full_mass: NUTS only. By default 0.8, 10, and a dense
            metric for up to 25 dimensions.
        backend: "auto", "native" or "torch".
        dtype: What the model computes in, whatever the tensors that it holds.
    """
    for name, value, least in (
        ("num_chains", num_chains, 2 if method == "smc" else 1),
        ("num_warmup", num_warmup, 0),
        ("num_samples", num_samples, 1),
        ("thin", thin, 1),
        ("seed", seed, 0),
    ):
        check_count(name, value, least)
    if seed >= 2**63:
        raise ValueError(f"seed must be below 2**63, not {seed}.")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, not {dtype!r}.")
    if not isinstance(method, Sampler) and method not in ("nuts", "mclmc", "smc"):
        raise ValueError(f"method must be 'nuts', 'mclmc', 'smc' or a Sampler, not {method!r}.")
    tuning: dict[str, Any] = {
        "target_accept_prob": target_accept_prob,
        "max_tree_depth": max_tree_depth,
        "full_mass": full_mass,
    }
    tuning = {name: value for name, value in tuning.items() if value is not None}
    if tuning and method != "nuts":
        raise ValueError(f"{next(iter(tuning))} is a setting of method='nuts' only.")
    if init_values is not None and not isinstance(init_values, Mapping):
        raise ValueError("init_values must be a dict from the names of latent sites to values.")
    if method == "smc" and (init_values or thin > 1):
        raise ValueError("SMC starts from the prior and has no chain: drop init_values and thin.")
    like = torch.empty(0, dtype=dtype, device=check_backend(backend, device))

    started, seed = time.perf_counter(), int(seed)
    joint = LogJoint(model, args, model_kwargs)
    points = finite_points(joint, seed, init_values).to(like)
    if method == "smc":
        posterior = _temper(
            joint, points, num_chains, num_samples, seed, backend, progress, started
        )
        advise(posterior.diagnostics["advice"])
        return posterior
    if isinstance(method, Sampler):
        sampler = method
    elif method == "mclmc":
        sampler = Mclmc()
    else:
        sampler = Nuts(**{"full_mass": 1 < joint.size <= _DENSE_UP_TO} | tuning)
    density = build_density(joint, points, backend)
    z = first_points(joint, num_chains, seed, init_values or {}).to(like)
    given = [joint.latents[name].span for name in init_values or {}]
    z = starting_points(density, z, points[0], seed, given)
    try:
        chains = Chains(density, sampler, z, np.random.SeedSequence(seed))
    except NotLowerable as error:
        reason = f"The sampler's step cannot run on the native back end, because of {error}."
        if backend == "native":
            raise ValueError(f"{reason} Use backend='auto' or 'torch'.") from None
        warn(f"{reason} It runs in torch, which is slower.", FallbackWarning)
        density = build_density(joint, points, "torch")
        chains = Chains(density, sampler, z, np.random.SeedSequence(seed))
    compiled = time.perf_counter()
    with progress_bar("warm-up", num_warmup, progress) as chains.bar:
        sampler.warm_up(chains, num_warmup)
    warm = Run(joint, z[:, :0], {}, chains, thin, 0, progress, time.perf_counter() - compiled)
    posterior = Posterior._of(warm.extended(num_samples), density.backend, compiled - started)
    advise(posterior.diagnostics["advice"])
    return posterior


def _temper(
    joint: LogJoint,
    points: Tensor,
    populations: int,
    particles: int,
    seed: int,
    backend: str,
    progress: bool,
    started: float,
) -> Posterior:
    z = prior_particles(joint, populations * particles, seed)
    density = tempered_density(joint, points, backend)
    tempering, compiled = Tempering(density, z, populations, seed), time.perf_counter()
    with progress_bar("tempering", 1, progress) as bar:
        result = tempering.run(bar)
    advice = []
    if result.log_evidence_error > _EVIDENCE_ERROR_BELOW:
        advice.append(
            f"The log evidence is uncertain (± {result.log_evidence_error:.2g}), and then tends "
            "to be too low. Raise num_samples, the number of particles."
        )
    if result.least_acceptance < 0.2:
        advice.append(
            "At some temperature the particles hardly moved. Compare the draws with NUTS's."
        )
    statistics = {"log_density": result.log_density.cpu()}
    run = Run(joint, result.z.cpu(), statistics, seconds=time.perf_counter() - compiled)
    posterior = Posterior._of(run, density.backend, compiled - started, tuple(advice))
    posterior.log_evidence, posterior.log_evidence_error = (
        result.log_evidence,
        result.log_evidence_error,
    )
    posterior.diagnostics["temperatures"] = result.temperatures
    return posterior
