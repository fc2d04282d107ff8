"""Gradients a second in float32: the native back end, tuned JAX and eager Pyro.

Pin it to the cores to be compared, as in `taskset -c 0 python benchmarks/gradients.py`.
"""

from statistics import median

import harness
import jax
import networks
import networks_jax
import numpy as np
import pyro
import torch
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad

import ppmodels as pp


def check_same_density(value, gradient, expected_value, expected_gradient):
    np.testing.assert_allclose(value, expected_value, rtol=1e-4)
    tolerance = 1e-3 * np.abs(expected_gradient).max()
    np.testing.assert_allclose(gradient, expected_gradient, rtol=0, atol=tolerance)


def flatten(sites, names):
    return np.concatenate([np.ravel(sites[name]) for name in names])


def measure(shape, kind, repeats, seconds, peers_only):
    model, x, c = networks.model_and_data(shape, kind)
    start, potential, *_ = initialize_model(model, (x, c))
    order = [name for name in pyro.poutine.trace(model).get_trace(x, c).nodes if name in start]
    sizes = [start[name].numel() for name in order]
    z = networks.points(sum(sizes))
    sites = {
        name: part.reshape(-1, *start[name].shape)
        for name, part in zip(order, z.split(sizes, dim=1), strict=True)
    }
    first = {name: value[0].clone() for name, value in sites.items()}
    slopes, energy = potential_grad(potential, first)
    expected = -energy.item(), -flatten(slopes, order)

    def run_pyro():
        potential_grad(potential, first)
        return 1

    arrays, data = jax.tree.map(np.asarray, sites), (x.numpy(), c.numpy(), shape.classes)
    loops = {}
    for tuning in networks_jax.TUNINGS:
        steps = max(2, 40_000_000 // (shape.rows * z.shape[1] * tuning.chains))
        loops[tuning] = networks_jax.compiled_loop(arrays, *data, tuning, steps)
    trial = {
        tuning: max(harness.rate(loop, 0.03) for _ in range(2)) for tuning, loop in loops.items()
    }
    finalists = sorted(trial, key=trial.get)[-3:]
    for tuning in finalists:
        value, slopes = jax.jit(jax.value_and_grad(networks_jax.log_density), static_argnums=3)(
            jax.tree.map(np.asarray, first), *networks_jax.arrange(*data, tuning), tuning
        )
        check_same_density(value, flatten(slopes, order), *expected)

    runs = {"Pyro": run_pyro} | {tuning: loops[tuning] for tuning in finalists}
    if not peers_only:
        density = pp.log_density(model, x, c, backend="native")
        values, gradients = density(z)
        check_same_density(values[0].item(), gradients[0].numpy(), *expected)
        runs["ours"] = lambda: len(density(z)[0])

    # Taking turns spreads the machine's slow spells over all sides.
    rounds = [
        {name: harness.rate(run, seconds) for name, run in runs.items()} for _ in range(repeats)
    ]
    rates = {name: [each[name] for each in rounds] for name in runs}
    return rates, max(finalists, key=lambda tuning: median(rates[tuning]))


def main():
    parser = harness.parser(__doc__, data=False, cases=networks.SHAPES)
    kinds = ["Network", "plain"]
    parser.add_argument("--model", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of one repeat")
    parser.add_argument("--peers-only", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(len(harness.CORES))
    pyro.enable_validation(False)
    harness.describe_machine("jax", "pyro-ppl")
    print(f"{'case':17}{'Pyro':>7}{'tuned JAX':>11}{'ours':>11}  ours / JAX (range)  JAX's best")
    for case in options.case:
        for kind in options.model:
            rates, best = measure(
                networks.SHAPES[case], kind, options.repeats, options.seconds, options.peers_only
            )
            ours = rates.get("ours", [np.nan])
            ratios = np.divide(ours, rates[best])
            print(
                f"{case:9}{kind:8}{median(rates['Pyro']):7,.0f}{median(rates[best]):11,.0f}"
                f"{median(ours):11,.0f}  {median(ratios):5.2f} "
                f"({ratios.min():.2f}-{ratios.max():.2f})   {best}",
                flush=True,
            )


if __name__ == "__main__":
    main()
