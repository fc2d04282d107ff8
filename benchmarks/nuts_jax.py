"""NUTS from NumPyro and BlackJAX, each as a function of a seed that compiles only once.

A second `MCMC.run` compiles again, so the whole run goes under one `jit`.
"""

import blackjax
import jax
import numpy as np
from blackjax.adaptation.base import get_filter_adapt_info_fn
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model


def numpyro_nuts(model, arguments, chain_method, chains, warmup, draws, dense=False):
    def sample(key, **layout):
        kernel = NUTS(model, dense_mass=dense)
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False, **layout)
        mcmc.run(key, *arguments)
        return mcmc.get_samples(group_by_chain=bool(layout))

    if chain_method != "vectorized":
        return _chain_by_chain(sample, chains, parallel=chain_method == "parallel")
    together = jax.jit(lambda key: sample(key, num_chains=chains, chain_method="vectorized"))
    return lambda seed: jax.device_get(together(jax.random.key(seed)))


def blackjax_nuts(model, arguments, chains, warmup, draws, dense=False):
    def sample(key):
        start_key, warmup_key, draw_key = jax.random.split(key, 3)
        start, potential, constrain, _ = initialize_model(start_key, model, model_args=arguments)

        def log_density(position):
            return -potential(position)

        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            log_density,
            is_mass_matrix_diagonal=not dense,
            adaptation_info_fn=get_filter_adapt_info_fn(),
        )
        (state, settings), _ = adaptation.run(warmup_key, start.z, warmup)
        kernel = blackjax.nuts(log_density, **settings)

        def step(state, key):
            state, _ = kernel.step(key, state)
            return state, state.position

        _, positions = jax.lax.scan(step, state, jax.random.split(draw_key, draws))
        return jax.vmap(constrain)(positions)

    return _chain_by_chain(sample, chains, parallel=False)


def count_compilations():
    """Return a list that grows whenever JAX traces, lowers or compiles."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event) if "/compile/" in event else None
    )
    return events


def _chain_by_chain(sample, chains, parallel):
    """In parallel, JAX must have been given a device for each chain."""
    compiled = jax.pmap(sample) if parallel else jax.jit(sample)

    def run(seed):
        keys = jax.random.split(jax.random.key(seed), chains)
        if parallel:
            return jax.device_get(compiled(keys))
        return jax.tree.map(lambda *each: np.stack(each), *map(compiled, keys))

    return run
