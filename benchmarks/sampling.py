"""Least bulk ESS a second of NUTS in float64: ours, NumPyro, BlackJAX and, on request, Pyro.

Each sampler gets a fresh process. "Cold" is its first run after the imports, compilation included.
"Warm" is a second run: for a peer, one that is checked to compile nothing; for ours, its sampling
time. Both include the warm-up. The ratios are to the better of NumPyro's sequential and vectorised
chains, and to the best peer of all. "Error" is the worst distance from the reference, in standard
errors.
"""

import time
from pathlib import Path
from statistics import geometric_mean

import harness
import numpy as np
import posteriordb

CHAINS, WARMUP, DRAWS = 8, 1000, 1000
SHORT_RUN = {"chains": 2, "warmup": 200, "draws": 200}
BASELINES = ["numpyro-sequential", "numpyro-vectorized"]
SAMPLERS = ["ours", *BASELINES, "numpyro-parallel", "blackjax", "pyro"]


def load(data, case):
    """Return the model's arguments, a map from its draws to what is judged, and the reference."""
    if case != "network":
        arguments, reference = posteriordb.load(data, case, np.asarray)
        return arguments, lambda samples: posteriordb.scalars(samples, reference), reference
    x, y, x_test, _ = harness.read_standardised_ripley(data)

    def test_logits(samples):
        w1, b1, w2, b2 = (np.asarray(samples[name]) for name in ["w1", "b1", "w2", "b2"])
        return dict(enumerate((np.tanh(row @ w1 + b1) * w2).sum(-1) + b2 for row in x_test[::20]))

    return [x, y.astype(float)], test_logits, None


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def run_ours(case, arrays, seed):
    import posteriors
    import torch

    from ppmodels import sample

    torch.set_num_threads(len(harness.CORES))
    model, arguments = getattr(posteriors, case), arrays(torch.as_tensor)
    settings = {"num_chains": CHAINS, "num_warmup": WARMUP, "num_samples": DRAWS, "seed": seed}

    def run():
        return sample(model, *arguments, **settings, progress=False)

    post, cold = timed(run)
    if post.backend != "native":
        raise RuntimeError(f"{case} ran on the {post.backend} back end")
    return post.samples, cold, run().seconds["sample"]


def run_jax(case, arrays, seed, sampler, dense):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", CHAINS if sampler == "numpyro-parallel" else 1)
    import nuts_jax
    import posteriors_numpyro

    problem = getattr(posteriors_numpyro, case), tuple(arrays(jax.numpy.asarray))
    if sampler == "blackjax":
        run = nuts_jax.blackjax_nuts(*problem, CHAINS, WARMUP, DRAWS, dense)
    else:
        run = nuts_jax.numpyro_nuts(
            *problem, sampler.partition("-")[2], CHAINS, WARMUP, DRAWS, dense
        )
    compilations = nuts_jax.count_compilations()
    samples, cold = timed(run, seed)
    in_first_run = len(compilations)
    _, warm = timed(run, seed)
    if not in_first_run or len(compilations) != in_first_run:
        raise RuntimeError(f"{sampler} must compile in its first run, and only then")
    return samples, cold, warm


def run_pyro(case, arrays, seed, dense):
    """Two short chains, one after the other: full runs would take hours."""
    import posteriors
    import pyro
    import torch
    from pyro.infer import MCMC, NUTS, Predictive

    torch.set_default_dtype(torch.float64)
    pyro.enable_validation(False)
    pyro.set_rng_seed(seed)
    model, arguments = getattr(posteriors, case), arrays(torch.as_tensor)

    def start(site):
        # Pyro's own strategies draw from the prior, which an improper one cannot do.
        transform = torch.distributions.biject_to(site["fn"].support)
        return transform(4 * torch.rand(transform.inverse_shape(site["fn"].shape())) - 2)

    def chain():
        kernel = NUTS(model, init_strategy=start, full_mass=dense, max_plate_nesting=1)
        mcmc = MCMC(kernel, SHORT_RUN["draws"], SHORT_RUN["warmup"], disable_progbar=True)
        mcmc.run(*arguments)
        return mcmc.get_samples()

    chains, seconds = timed(lambda: [chain() for _ in range(SHORT_RUN["chains"])])
    if derived := {"eight_schools": "theta", "gp_pois_regr": "f"}.get(case):
        for draws in chains:
            values = Predictive(model, draws, return_sites=[derived])(*arguments)[derived]
            draws[derived] = values.squeeze()
    return {name: torch.stack([c[name] for c in chains]) for name in chains[0]}, seconds, seconds


def measure(data, case, sampler, seed, dense):
    arguments, select, reference = load(Path(data), case)

    def arrays(convert):
        return [convert(value) if isinstance(value, np.ndarray) else value for value in arguments]

    if sampler == "ours":
        samples, cold, warm = run_ours(case, arrays, seed)
    elif sampler == "pyro":
        samples, cold, warm = run_pyro(case, arrays, seed, dense)
    else:
        samples, cold, warm = run_jax(case, arrays, seed, sampler, dense)
    quantities = select(samples)
    errors = posteriordb.discrepancies(quantities, reference).values() if reference else [np.nan]
    ess = posteriordb.least_ess(quantities)
    return {"ess": ess, "cold": cold, "warm": warm, "error": float(np.max(list(errors)))}


def ratios_to(peers, results):
    """Our ESS a second over the best of the peers', cold and warm."""
    return [
        (results["ours"]["ess"] / results["ours"][clock])
        / max(results[peer]["ess"] / results[peer][clock] for peer in peers)
        for clock in ["cold", "warm"]
    ]


def main():
    parser = harness.parser(__doc__, cases=[*posteriordb.CASES, "network"])
    usual = ["ours", *BASELINES, "blackjax"] + ["numpyro-parallel"] * (len(harness.CORES) > 1)
    parser.add_argument("--sampler", nargs="+", choices=SAMPLERS, default=usual)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dense", action="store_true", help="give the peers a dense metric")
    options = parser.parse_args()
    harness.describe_machine("jax", "numpyro", "blackjax", "pyro-ppl")
    groups = {}
    if "ours" in options.sampler and set(BASELINES) <= set(options.sampler):
        groups = {"NumPyro": BASELINES, "best peer": [s for s in options.sampler if s != "ours"]}
    ratios = {group: {} for group in groups}
    print(f"{'case':19}{'sampler':20}    ESS  error  cold s  warm s  cold ESS/s  warm ESS/s")
    for case in options.case:
        results = {}
        for sampler in options.sampler:
            r = results[sampler] = harness.in_fresh_process(
                "sampling",
                "measure",
                data=str(options.data.resolve()),
                case=case,
                sampler=sampler,
                seed=options.seed,
                dense=options.dense,
            )
            print(
                f"{case:19}{sampler:20}{r['ess']:7.0f}{r['error']:7.1f}{r['cold']:8.2f}"
                f"{r['warm']:8.2f}{r['ess'] / r['cold']:12,.1f}{r['ess'] / r['warm']:12,.1f}",
                flush=True,
            )
        for group, peers in groups.items():
            cold, warm = ratios[group][case] = ratios_to(peers, results)
            print(f"{case:19}{'ours / ' + group:50}{cold:12.2f}{warm:12.2f}", flush=True)
    for group, by_case in ratios.items():
        by_case.pop("network", None)
        if by_case:
            cold, warm = map(geometric_mean, zip(*by_case.values(), strict=True))
            label = f"ours / {group}, geometric mean of {len(by_case)} from posteriordb"
            print(f"{label:69}{cold:12.2f}{warm:12.2f}")


if __name__ == "__main__":
    main()
