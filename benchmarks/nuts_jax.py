"""NumPyro's NUTS as a function of a seed. The whole run is under one `jit`, which is fastest."""

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS


def numpyro_nuts(model, arguments, chain_method, chains, warmup, draws):
    def sample(key, **layout):
        mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=draws, progress_bar=False, **layout)
        mcmc.run(key, *arguments)
        return mcmc.get_samples(group_by_chain=bool(layout))

    if chain_method != "vectorized":
        return _chain_by_chain(sample, chains, parallel=chain_method == "parallel")
    together = jax.jit(lambda key: sample(key, num_chains=chains, chain_method="vectorized"))
    return lambda seed: jax.device_get(together(jax.random.key(seed)))


def _chain_by_chain(sample, chains, parallel):
    """In parallel, JAX must have been given a device for each chain."""
    compiled = jax.pmap(sample) if parallel else jax.jit(sample)

    def run(seed):
        keys = jax.random.split(jax.random.key(seed), chains)
        if parallel:
            return jax.device_get(compiled(keys))
        return jax.tree.map(lambda *each: np.stack(each), *map(compiled, keys))

    return run
