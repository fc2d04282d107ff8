"""Milliseconds for one gradient of a CNN, a GRU and an attention block: ours, and tuned JAX's.

Both sides take 16 chains a call, in float32. JAX's arrangements are each tried under `vmap` and
under `lax.map`, and the best of each again with each setting of XLA's kernel library.

Pin it to one core, as in `taskset -c 0 python benchmarks/layer_gradients.py`.
"""

import time
from itertools import product
from statistics import median

import harness
import numpy as np
import torch
from gradients import check_same_density, flatten
from layer_models import Case
from layer_models_jax import ARRANGEMENTS, compiled
from networks import CHAINS
from networks_jax import LIBRARY_OPTIONS

import ppmodels as pp

CASES = {
    "cnn": Case("cnn", (600, 1, 8, 8), (8, 16)),
    "gru": Case("gru", (600, 16, 4), (16,)),
    "attention": Case("attention", (600, 16, 4), (16, 2)),
}
RETRIED = {"vmap": 1, "lax.map": 2}  # how many arrangements are tried with each library


def milliseconds(run):
    start = time.process_time()
    run()
    return 1000 * (time.process_time() - start) / CHAINS


def measure(case, repeats):
    model, x, c = case.model_and_data()
    z, sites = case.points(CHAINS)
    density = pp.log_density(model, x, c, backend="native")
    values, gradients = density(z)
    arrays = {name: value.numpy() for name, value in sites.items()}
    peers, trial = {}, {}

    def attempt(*tuning):
        run = peers[tuning] = compiled(case, arrays, x.numpy(), c.numpy(), *tuning)
        found, slopes = run()
        slope = flatten({name: value[0] for name, value in slopes.items()}, sites)
        check_same_density(values[0].item(), gradients[0].numpy(), found[0], slope)
        trial[tuning] = milliseconds(run)
        if trial[tuning] < 1.3 * trial[ranked(tuning[1])[0]]:
            trial[tuning] = min(trial[tuning], milliseconds(run), milliseconds(run))

    def ranked(over_chains):
        return sorted((tuning for tuning in trial if tuning[1] == over_chains), key=trial.get)

    for tuning in product(ARRANGEMENTS[case.kind], RETRIED):
        attempt(*tuning, "default")
    for over_chains, count in RETRIED.items():
        for tuning, library in product(ranked(over_chains)[:count], list(LIBRARY_OPTIONS)[1:]):
            attempt(*tuning[:2], library)
    best = [ranked(over_chains)[0] for over_chains in RETRIED]
    runs = [lambda: density(z), *map(peers.get, best)]
    # Taking turns spreads the machine's slow spells over all sides.
    ours, *theirs = np.transpose([list(map(milliseconds, runs)) for _ in range(repeats)])
    return ours, dict(zip(best, theirs, strict=True)), trial


def main():
    parser = harness.parser(__doc__, data=False, cases=CASES)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--all", action="store_true", help="list every arrangement's time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    harness.describe_machine("jax")
    print(f"{'case':17}{'ours':>8}{'tuned JAX':>11}{'JAX / ours':>12}")
    for name in options.case:
        ours, peers, trial = measure(CASES[name], options.repeats)
        for tuning, theirs in peers.items():
            times = f"{median(ours):8.2f}{median(theirs):11.2f}{median(theirs / ours):12.2f}"
            print(f"{name:17}{times}  {'; '.join(tuning)}", flush=True)
        for each in sorted(trial, key=trial.get) if options.all else ():
            print(f"{trial[each]:36.2f}{'':14}{'; '.join(each)}")


if __name__ == "__main__":
    main()
