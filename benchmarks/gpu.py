"""The torch back end beside NumPyro on one GPU, in float32: gradients of networks, and NUTS.

It needs builds of torch and JAX for CUDA. `--device cpu --chains 2` tries the script without one.
"""

import os
import time
from functools import partial
from statistics import median

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX shares the card with torch

import harness
import jax
import numpy as np
import numpyro
import pyro
import torch
from gradients import check_same_density, flatten
from layer_gradients import CASES
from layer_models import PRIOR_SCALE
from layer_models_jax import ARRANGEMENTS
from numpyro.diagnostics import effective_sample_size
from numpyro.infer.util import log_density
from nuts_jax import numpyro_nuts

import ppmodels as pp

CALLS, WARMUP, DRAWS = 7, 300, 200
ROWS, INPUTS = 2000, 25  # of the logistic regression


def seconds(run):
    """The first calls compile or record."""
    times = []
    for _ in range(3 + CALLS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times[3:])


def numpyro_gradients(case, arrangement, sites, x, c):
    logits, order = ARRANGEMENTS[case.kind][arrangement]
    normal = numpyro.distributions.Normal(0.0, PRIOR_SCALE)

    def model(x, c):
        weights = {
            name: numpyro.sample(name, normal.expand(value.shape[1:]).to_event())
            for name, value in sites.items()
        }
        head = numpyro.distributions.Categorical(logits=logits(weights, x, case.sizes))
        numpyro.sample("c", head.to_event(1), obs=c)

    one = jax.value_and_grad(lambda weights, *data: log_density(model, data, {}, weights)[0])
    function = jax.jit(jax.vmap(one, (0, None, None)))
    arrays = {name: value.numpy() for name, value in sites.items()}
    arguments = jax.device_put((arrays, x.numpy().transpose(order).copy(), c.numpy()))
    return lambda: jax.block_until_ready(function(*arguments))


def gradients(case, chains, device):
    """Gradients a second: ours, and those of NumPyro's fastest arrangement."""
    model, x, c = case.model_and_data()
    z, sites = case.points(chains)
    density, z = pp.log_density(model, x, c, backend="torch"), z.to(device)
    ours = seconds(lambda: density(z)[0].cpu())  # the copy waits for the card
    value, gradient = (each[0].cpu().numpy() for each in density(z))
    theirs = []
    for arrangement in ARRANGEMENTS[case.kind]:
        run = numpyro_gradients(case, arrangement, sites, x, c)
        found, slopes = run()
        slope = flatten({name: each[0] for name, each in slopes.items()}, sites)
        check_same_density(value, gradient, found[0], slope)
        theirs.append(seconds(run))
    return chains / ours, chains / min(theirs)


def logistic(sample, distributions, x, y):
    weights = sample("weights", distributions.Normal(0.0, 1.0).expand([INPUTS]).to_event(1))
    sample("y", distributions.Bernoulli(logits=x @ weights).to_event(1), obs=y)


def nuts(chains, device):
    """The least ESS a second, with compilation and warm-up."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(ROWS, INPUTS)).astype(np.float32)
    y = (x.sum(1) / 4 > generator.logistic(size=ROWS)).astype(np.float32)

    def ours():
        return (
            pp.sample(
                partial(logistic, pyro.sample, pyro.distributions),
                *map(torch.from_numpy, (x, y)),
                **{"num_chains": chains, "num_warmup": WARMUP, "num_samples": DRAWS},
                **{"backend": "torch", "device": device, "dtype": torch.float32, "progress": False},
            )
            .samples["weights"]
            .cpu()
        )

    def theirs():
        model = partial(logistic, numpyro.sample, numpyro.distributions)
        return numpyro_nuts(model, (x, y), "vectorized", chains, WARMUP, DRAWS)(0)["weights"]

    for run in (ours, theirs):
        start = time.perf_counter()
        draws = np.asarray(run())
        elapsed = time.perf_counter() - start
        yield effective_sample_size(draws).min() / elapsed


def main():
    measures = {name: partial(gradients, case) for name, case in CASES.items()} | {"nuts": nuts}
    parser = harness.parser(__doc__, data=False, cases=measures)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--chains", type=int, nargs="+", default=[16, 256])
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    jax.config.update("jax_default_device", jax.devices(options.device)[0])
    jax.config.update("jax_default_matmul_precision", "float32")  # as ours
    harness.describe_machine("jax", "numpyro")
    print(f"On {jax.devices(options.device)[0].device_kind}: gradients a second, or ESS for NUTS")
    print(f"{'case':11}{'chains':>7}{'ours':>10}{'NumPyro':>10}{'ours / NumPyro':>16}")
    for name in options.case:
        for chains in options.chains:
            ours, theirs = measures[name](chains, options.device)
            print(
                f"{name:11}{chains:7}{ours:10,.0f}{theirs:10,.0f}{ours / theirs:16.2f}", flush=True
            )


if __name__ == "__main__":
    main()
