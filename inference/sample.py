"""Sample the posterior of any Pyro model."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from .density.backends import check_backend
from .methods.base import Method, Options
from .methods.engine import Engine
from .methods.exact import Exact
from .methods.laplace import Laplace
from .methods.map import Map
from .methods.mcmc import MamsMethod, MclmcMethod, NutsMethod, method_of
from .methods.pathfinder import Pathfinder
from .methods.smc import Smc
from .methods.variational import Variational
from .model.arguments import joint_on_copies
from .model.init_values import InitValues, values_by_chain
from .options import check_count
from .parallel.tasks import worker_count
from .parallel.threads import single_threaded
from .results.checkpoint import Checkpoint
from .results.posterior import Posterior, announce, from_run
from .results.runs import check_size
from .samplers.base import Sampler
from .samplers.spread import warn_if_not_spread

METHODS: dict[str, Method] = {
    "nuts": NutsMethod(),
    "mams": MamsMethod(),
    "mclmc": MclmcMethod(),
    "smc": Smc(),
    "map": Map(),
    "laplace": Laplace(),
    "variational": Variational(),
    "pathfinder": Pathfinder(),
}


def method_for(method: str | Sampler) -> Method:
    if not isinstance(method, Sampler) and method not in list(METHODS):
        raise ValueError(f"method must be one of {list(METHODS)} or a Sampler, not {method!r}.")
    return method_of(method) if isinstance(method, Sampler) else METHODS[method]


def sample(
    model: Callable[..., Any],
    *args: Any,
    method: str | Sampler = "nuts",
    num_chains: int = 8,
    num_warmup: int | None = None,
    num_samples: int = 1000,
    thin: int = 1,
    seed: int = 0,
    model_kwargs: Mapping[str, Any] | None = None,
    init_values: InitValues | None = None,
    warm_start: Posterior | None = None,
    target_accept_prob: float | None = None,
    max_tree_depth: int | None = None,
    full_mass: bool | str | None = None,
    noncentre: bool = True,
    backend: str = "auto",
    dtype: torch.dtype = torch.float64,
    device: str | torch.device = "cpu",
    n_jobs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_seconds: float = 60,
    progress: bool = True,
) -> Posterior:
    """Draw from the posterior of `model(*args, **model_kwargs)`, and warn if that is doubtful.

    Args:
        method: "nuts" or "mams" (both exact), "mclmc" (slightly biased, and faster in many
            dimensions), "smc" (also gives the evidence), or a `Sampler` of your own. "pathfinder",
            "variational" and "laplace" are fast approximations, and "map" gives the mode.
        num_chains, num_samples: The shape of the draws. For SMC, the number of independent
            populations and the particles in each; it has no warm-up. For the approximations and
            "map", `num_chains` is also the number of restarts, and `num_warmup` limits the search.
        num_warmup: The draws that are thrown away. By default NUTS and MAMS end their warm-up when
            it has settled, and other methods take 1000.
        thin: Keep every `thin`-th of `num_samples × thin` draws.
        seed: The same seed gives the same draws, whatever the number of threads.
        init_values: Constrained starting values for some or all of the latent sites: a dict, a
            list with a dict for each chain, or one of Pyro's init strategies.
        warm_start: An earlier run of this model, perhaps on other data. The chains start where
            it stopped, with what its warm-up learnt, and need only a short one of their own.
        target_accept_prob, max_tree_depth, full_mass: For NUTS, by default 0.8, 10, and a metric
            that the warm-up chooses. `full_mass` may be True, False or "low_rank". MAMS takes the
            first, by default 0.9, and the last.
        noncentre: Whether NUTS and MAMS may remove the funnels of a hierarchical model, by
            sampling it in other coordinates. The draws are of the model's own sites either way.
        backend: "auto", "native" or "torch".
        dtype: What the model computes in, whatever the tensors that it holds.
        n_jobs: How many of joblib's workers share the chains, or SMC's particles. The draws do
            not depend on it.
        checkpoint: A file to which the chains are saved every `checkpoint_seconds` after the
            warm-up. If it exists, the same call goes on from it.

    Returns:
        A `Posterior`, whose `samples` hold each latent site's draws as (chain, draw, ...).
        Ctrl-C after the warm-up of a chain returns the draws so far, with a warning.

    Example:
        posterior = pp.sample(model, x, y)
        posterior.summary()
    """
    chosen = method_for(method)
    started = time.perf_counter()
    file = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_seconds)
    counts = num_chains, Options.num_warmup if num_warmup is None else num_warmup, num_samples, thin
    tuning = target_accept_prob, max_tree_depth, full_mass
    options = Options(*counts, init_values, *tuning, progress, warm_start, file, num_warmup is None)
    options = chosen.checked(replace(options, noncentre=noncentre))
    worker_count(n_jobs)
    check_count("seed", seed, 0)
    if seed >= 2**63:
        raise ValueError(f"seed must be below 2**63, not {seed}.")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, not {dtype!r}.")
    like = torch.empty(0, dtype=dtype, device=check_backend(backend, device))

    joint = joint_on_copies(model, args, model_kwargs)
    check_size(joint, num_chains, options.num_samples, thin, options.num_warmup)
    values = values_by_chain(joint, init_values, num_chains, int(seed))
    engine = Engine(joint, like, backend, int(seed), values, n_jobs)
    with single_threaded():  # a factorisation rounds differently with each count of threads
        run = (chosen if joint.size else Exact()).run(engine, options)
    posterior = from_run(run)
    compiling = engine.compile_seconds
    posterior.seconds = {"compile": compiling, "sample": time.perf_counter() - started - compiling}
    if file is not None:
        posterior.seconds = {k: x + file.earlier_seconds[k] for k, x in posterior.seconds.items()}
        file.write(posterior)
    warn_if_not_spread(posterior.backend, n_jobs)
    announce(posterior)
    return posterior
