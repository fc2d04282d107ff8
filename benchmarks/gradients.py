"""Gradients a second in float32: the native back end, tuned JAX and eager Pyro.

Ours is timed in a compiled loop, as JAX is, and also with one Python call for each gradient.

Pin it to the cores to be compared, as in `taskset -c 0 python benchmarks/gradients.py`.
"""

from statistics import median
from typing import NamedTuple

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
from ppmodels.inference.samplers.driver import Chains


class CreepState(NamedTuple):
    position: torch.Tensor
    total: torch.Tensor


class Creep(pp.Sampler):
    """The loop that JAX runs: each step depends on the last, and the values are kept."""

    def noise(self, size):
        return 0, 0

    def init(self, density, position):
        return CreepState(position, density(position)[0])

    def step(self, density, state, noise):
        value, gradient = density(state.position)
        return CreepState(state.position + 1e-12 * gradient, state.total + value)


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
        points = z.repeat(len(harness.CORES), 1)  # JAX, too, has 16 chains on each core
        count, chains = len(points), Chains(density._latest, Creep(), points)
        steps = max(2, 400_000_000 // (shape.rows * z.shape[1] * len(z)))

        def in_a_loop():
            chains.run(steps)
            return steps * count

        def from_python():
            density(points)
            return count

        runs |= {"loop": in_a_loop, "call": from_python}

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
    print(
        f"{'case':17}{'Pyro':>7}{'tuned JAX':>11}{'ours, loop / JAX':>24}{'ours, call / JAX':>24}"
    )
    for case in options.case:
        for kind in options.model:
            rates, best = measure(
                networks.SHAPES[case], kind, options.repeats, options.seconds, options.peers_only
            )
            line = f"{case:9}{kind:8}{median(rates['Pyro']):7,.0f}{median(rates[best]):11,.0f}"
            for ours in (rates[name] for name in ("loop", "call") if name in rates):
                line += f"{median(ours):18,.0f}{median(np.divide(ours, rates[best])):6.2f}"
            print(f"{line}  {best}", flush=True)


if __name__ == "__main__":
    main()
