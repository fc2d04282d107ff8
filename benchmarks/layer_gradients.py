"""Milliseconds for one gradient of a CNN, a GRU and an attention block: ours, and tuned JAX's.

Both sides take 16 chains a call, in float32. JAX's arrangements are each tried under `vmap` and
under `lax.map`, and the best three again with each setting of XLA's kernel library.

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
    "cnn-large": Case("cnn", (100, 3, 28, 28), (16, 32)),
    "gru-large": Case("gru", (100, 48, 8), (64,)),
    "attention-large": Case("attention", (100, 48, 8), (48, 4)),
}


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
        if trial[tuning] < 2 * min(trial.values()):
            trial[tuning] = min(milliseconds(run) for _ in range(3))

    for tuning in product(ARRANGEMENTS[case.kind], ["vmap", "lax.map"]):
        attempt(*tuning, "default")
    for tuning, library in product(sorted(trial, key=trial.get)[:3], list(LIBRARY_OPTIONS)[1:]):
        attempt(*tuning[:2], library)
    runs = {tuning: peers[tuning] for tuning in sorted(trial, key=trial.get)[:2]}
    # Taking turns spreads the machine's slow spells over all sides.
    rounds = [
        [milliseconds(run) for run in (lambda: density(z), *runs.values())] for _ in range(repeats)
    ]
    ours, *theirs = np.transpose(rounds)
    best = min(range(len(theirs)), key=lambda k: median(theirs[k]))
    return ours, theirs[best], list(runs)[best], trial


def main():
    parser = harness.parser(__doc__, data=False, cases=CASES)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--all", action="store_true", help="list every arrangement's time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    harness.describe_machine("jax")
    print(f"{'case':17}{'ours':>8}{'tuned JAX':>11}{'JAX / ours':>12}")
    for name in options.case:
        ours, theirs, tuning, trial = measure(CASES[name], options.repeats)
        line = f"{name:17}{median(ours):8.2f}{median(theirs):11.2f}{median(theirs / ours):12.2f}"
        print(f"{line}  {'; '.join(tuning)}", flush=True)
        for each in sorted(trial, key=trial.get) if options.all else ():
            print(f"{trial[each]:36.2f}{'':14}{'; '.join(each)}")


if __name__ == "__main__":
    main()
