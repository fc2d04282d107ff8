"""Sample the posterior of any Pyro model."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .density.backends import check_backend
from .errors import advise
from .methods.base import Method, Options
from .methods.engine import Engine
from .methods.laplace import Laplace
from .methods.map import Map
from .methods.mcmc import MclmcMethod, Mcmc, NutsMethod
from .methods.pathfinder import Pathfinder
from .methods.smc import Smc
from .methods.variational import Variational
from .model.joint import LogJoint
from .options import check_count
from .parallel.threads import single_threaded
from .results.posterior import Posterior, from_run
from .results.runs import check_size
from .samplers.base import Sampler

METHODS: dict[str, Method] = {
    "nuts": NutsMethod(),
    "mclmc": MclmcMethod(),
    "smc": Smc(),
    "map": Map(),
    "laplace": Laplace(),
    "variational": Variational(),
    "pathfinder": Pathfinder(),
}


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
            (also gives the evidence), or a `Sampler` of your own. "pathfinder", "variational" and
            "laplace" are fast approximations, and "map" gives one draw: the mode.
        num_chains, num_samples: The shape of the draws. For SMC, the number of independent
            populations and the particles in each; it has no warm-up. For the approximations and
            "map", `num_chains` is also the number of restarts, and `num_warmup` limits the search.
        thin: Keep every `thin`-th of `num_samples × thin` draws.
        seed: The same seed gives the same draws, whatever the number of threads.
        init_values: Constrained starting values for some or all of the latent sites.
        target_accept_prob, max_tree_depth, full_mass: NUTS only. By default 0.8, 10, and a dense
            metric for up to 25 dimensions.
        backend: "auto", "native" or "torch".
        dtype: What the model computes in, whatever the tensors that it holds.

    Returns:
        A `Posterior`, whose `samples` hold each latent site's draws as (chain, draw, ...).

    Example:
        posterior = pp.sample(model, x, y)
        posterior.summary()
    """
    if not isinstance(method, Sampler) and method not in list(METHODS):
        raise ValueError(f"method must be one of {list(METHODS)} or a Sampler, not {method!r}.")
    chosen = Mcmc(method) if isinstance(method, Sampler) else METHODS[method]
    counts = num_chains, num_warmup, num_samples, thin
    options = Options(*counts, init_values, target_accept_prob, max_tree_depth, full_mass, progress)
    options = chosen.checked(options)
    check_count("seed", seed, 0)
    if seed >= 2**63:
        raise ValueError(f"seed must be below 2**63, not {seed}.")
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float64 or torch.float32, not {dtype!r}.")
    like = torch.empty(0, dtype=dtype, device=check_backend(backend, device))

    started = time.perf_counter()
    joint = LogJoint(model, args, model_kwargs)
    check_size(joint, num_chains, options.num_samples, thin, num_warmup)
    engine = Engine(joint, like, backend, int(seed), init_values)
    with single_threaded():  # a factorisation rounds differently with each count of threads
        run = chosen.run(engine, options)
    posterior = from_run(run)
    compiling = engine.compile_seconds
    posterior.seconds = {"compile": compiling, "sample": time.perf_counter() - started - compiling}
    advise(posterior.diagnostics["advice"])
    return posterior
