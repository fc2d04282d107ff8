"""Gradients a second of `HMM()` in float32, on 16 chains, against JAX's `scan` under `vmap`.

Pin it to the cores to be compared, as in `taskset -c 0 python benchmarks/hmm_gradients.py`.
"""

from statistics import median

import harness
import hmm_jax
import numpy as np
import pyro
import torch

import ppmodels as pp

CHAINS = 16
CASES = {  # rows, sizes
    "speech": (270, pp.Sizes(12, 9, steps=26)),
    "motion": (40, pp.Sizes(6, 4, steps=100)),
    "symbols": (1000, pp.Sizes(1, 3, steps=60, symbols=4)),
    "long": (8, pp.Sizes(2, 2, steps=2000)),
}


def unconstrained_prior(site):
    normal = site["fn"]
    while hasattr(normal, "base_dist"):
        normal = normal.base_dist
    return float(normal.loc.flatten()[0]), float(normal.scale.flatten()[0].log())


def measure(rows, sizes, repeats, seconds):
    process = pp.HMM()
    simulated = process.simulate(rows, sizes)
    x, c = simulated.x if sizes.symbols else simulated.x.float(), simulated.c
    density = pp.log_density(
        process.conditional, x, c, model_kwargs={"sizes": sizes}, backend="native"
    )
    z = 0.1 * torch.randn(CHAINS, density.size, generator=torch.Generator().manual_seed(0))
    values, slopes = density(z)

    trace = pyro.poutine.trace(process.prior).get_trace(sizes)
    nodes = {name: trace.nodes[name] for name in trace.stochastic_nodes}
    priors = {name: unconstrained_prior(site) for name, site in nodes.items()}
    parts = z.split([site["value"].numel() for site in nodes.values()], dim=1)
    sites = {
        name: part.reshape(CHAINS, *site["value"].shape).numpy()
        for (name, site), part in zip(nodes.items(), parts, strict=True)
    }
    steps = x.transpose(0, 1).numpy()
    data = steps[..., :-1], steps[..., -1].astype(np.float32), c.numpy()
    runs = {}
    for tuning in hmm_jax.TUNINGS:
        run = hmm_jax.gradients(sites, data, priors, tuning)
        value, slope = run()[0]
        slope = np.concatenate([np.ravel(slope[name][0]) for name in nodes])
        np.testing.assert_allclose(value[0], values[0], rtol=1e-3)
        np.testing.assert_allclose(slope, slopes[0], rtol=0, atol=1e-2 * np.abs(slope).max())
        runs[tuning] = lambda run=run: run() and CHAINS
    finalists = sorted(runs, key=lambda tuning: harness.rate(runs[tuning], seconds / 3))[-2:]
    runs = {tuning: runs[tuning] for tuning in finalists} | {"ours": lambda: len(density(z)[0])}
    # Taking turns spreads the machine's slow spells over all sides.
    rounds = [{k: harness.rate(run, seconds) for k, run in runs.items()} for _ in range(repeats)]
    rates = {name: [each[name] for each in rounds] for name in runs}
    return rates, max(finalists, key=lambda tuning: median(rates[tuning]))


def main():
    parser = harness.parser(__doc__, data=False, cases=CASES)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of one repeat")
    options = parser.parse_args()
    torch.set_num_threads(len(harness.CORES))
    harness.describe_machine("jax")
    print(f"{'case':9}{'JAX':>9}{'ours':>9}  ours / JAX (range)  JAX's best")
    for case in options.case:
        rates, best = measure(*CASES[case], options.repeats, options.seconds)
        ratios = np.divide(rates["ours"], rates[best])
        print(
            f"{case:9}{median(rates[best]):9,.0f}{median(rates['ours']):9,.0f}  "
            f"{median(ratios):5.2f} ({ratios.min():.2f}-{ratios.max():.2f})   {best}",
            flush=True,
        )


if __name__ == "__main__":
    main()
