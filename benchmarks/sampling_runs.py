"""One timed run of a sampler on a posterior, in a process of its own.

Each run gives the draws as (chain, draw, ...), the gradients taken with the warm-up, and the CPU
and wall seconds to compile and to sample. A peer also gives its log density at each draw.
"""

import time
from functools import cache
from pathlib import Path

import harness
import numpy as np
import posteriordb

MOST_CHAINS, DRAWS = 8, 1000


def clocks():
    return np.array([time.process_time(), time.perf_counter()])


def ours(data, case, seed, seconds):
    """The default call, whatever it takes."""
    import posteriors
    import torch

    from ppmodels import sample

    torch.set_num_threads(len(harness.CORES))
    arguments, _ = posteriordb.load(data, case, torch.as_tensor)
    start = clocks()
    posterior = sample(getattr(posteriors, case), *arguments, seed=seed, progress=False)
    whole = clocks() - start
    if posterior.backend != "native":
        raise RuntimeError(f"{case} ran on the {posterior.backend} back end")
    compiling = whole * posterior.seconds["compile"] / whole[1]
    figures = {
        "compile": compiling,
        "sample": whole - compiling,
        "gradients": posterior.diagnostics.get("gradients", np.nan),
        "divergences": posterior.diagnostics.get("divergences", 0),
    }
    return posterior.samples, None, figures


@cache
def compiled_for_nutpie(data, case):
    import nutpie
    import posteriors_pymc
    import pymc as pm

    arguments, _ = posteriordb.load(data, case, np.asarray)
    start = clocks()
    with pm.Model() as model:
        getattr(posteriors_pymc, case)(*arguments)
    return nutpie.compile_pymc_model(model, freeze_model=True), clocks() - start


def nutpie(data, case, seed, seconds, low_rank=False):
    import nutpie
    from nutpie.sample import _arrow_to_arviz

    compiled, compiling = compiled_for_nutpie(data, case)

    def chains(count, seed):
        start = clocks()
        raw = nutpie.sample(
            compiled,
            draws=DRAWS,
            chains=count,
            cores=count,
            seed=seed,
            low_rank_modified_mass_matrix=low_rank,
            progress_bar=False,
            return_raw_trace=True,  # so that the conversion to ArviZ is not timed
        )
        spent = clocks() - start
        skipped = ["gradient", "unconstrained_draw"]
        trace = _arrow_to_arviz(*raw.get_arrow_trace(), skip_vars=skipped, save_warmup=True)
        stats = trace.sample_stats
        steps = int(stats["n_steps"].sum() + trace.warmup_sample_stats["n_steps"].sum())
        samples = {name: x.values for name, x in trace.posterior.items() if "__" not in name}
        return samples, stats["logp"].values, spent, steps, int(stats["diverging"].sum())

    return in_rounds(chains, compiling, seed, seconds)


def nutpie_low_rank(data, case, seed, seconds):
    return nutpie(data, case, seed, seconds, low_rank=True)


def numpyro(data, case, seed, seconds, warmup=1000):
    """The whole of a chain is under one `jit`, which is faster than `MCMC.run`."""
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", len(harness.CORES))
    import posteriors_numpyro
    from numpyro.infer import NUTS

    arguments, _ = posteriordb.load(data, case, jax.numpy.asarray)
    kernel, arguments = NUTS(getattr(posteriors_numpyro, case)), tuple(arguments)

    def step(state, _):
        state = kernel.sample(state, arguments, {})
        return state, (state.z, state.potential_energy, state.diverging, state.num_steps)

    def chain(key):
        first = kernel.init(key, warmup, model_args=arguments, model_kwargs={})
        _, (*records, steps) = jax.lax.scan(step, first, length=warmup + DRAWS)
        z, energy, diverging = jax.tree.map(lambda x: x[warmup:], records)
        return jax.lax.map(kernel.postprocess_fn(arguments, {}), z), -energy, steps, diverging

    def keys(count, seed):
        return jax.random.split(jax.random.key(seed), count)

    start = clocks()
    compiled = jax.pmap(chain).lower(keys(len(harness.CORES), seed)).compile()
    compiling = clocks() - start

    def chains(count, seed):
        start = clocks()
        samples, log_density, steps, diverging = jax.device_get(compiled(keys(count, seed)))
        return samples, log_density, clocks() - start, int(steps.sum()), int(diverging.sum())

    return in_rounds(chains, compiling, seed, seconds)


def in_rounds(chains, compiling, seed, seconds):
    """A chain on each core, again and again while another round fits in so many CPU seconds."""
    cores, rounds = len(harness.CORES), []
    while len(rounds) * cores < MOST_CHAINS:
        rounds.append(chains(cores, MOST_CHAINS * seed + len(rounds)))
        samples, log_density, spent, steps, divergences = zip(*rounds, strict=True)
        if sum(spent)[0] * (1 + 1 / len(rounds)) > seconds:
            break
    joined = {name: np.concatenate([each[name] for each in samples]) for name in samples[0]}
    figures = {
        "compile": compiling,
        "sample": sum(spent),
        "gradients": sum(steps),
        "divergences": sum(divergences),
    }
    return joined, np.concatenate(log_density), figures


def run(samplers, data, case, seed, seconds, folder):
    """Leave each sampler's draws in the folder, and return its figures."""
    results = {}
    for sampler in samplers:
        samples, log_density, figures = globals()[sampler](Path(data), case, seed, seconds)
        further = {} if log_density is None else {"log density": log_density}
        np.savez(f"{folder}/{sampler}.npz", **samples, **further)
        results[sampler] = {name: np.asarray(x).tolist() for name, x in figures.items()}
    return results
