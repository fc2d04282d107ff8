"""Opper and Haussler's committee: perceptrons from independent starts, stopped at zero errors."""

from functools import partial

import numpy as np

from ..parallel.progress import progress_bar
from .cone import Cone
from .workers import DONE, STOP, Floats, Signals, compiled, generators, run_all

_MOST_WORK = 5 * 10**9  # products, for one perceptron: a few seconds


def train_perceptrons(cone: Cone, count: int, seed: int, progress: bool) -> Floats:
    """(count, d) weights. With noise, each pattern has a weight of its own to absorb its error."""
    normals, noise = cone.unit_walls()
    if not cone.noise:
        cone.inner_point()  # on an empty cone the rule would never stop
    p, d = normals.shape
    epochs = max(1000, _MOST_WORK // (p * (d + 16)))
    noise = noise if cone.noise else np.zeros(p)
    loops = []
    for generator in generators(np.random.SeedSequence([seed, 3]), count):
        start = generator.standard_normal(d), generator.standard_normal(p)
        loops.append(partial(_train, normals, noise, *start, generator.permutation(p), epochs))
    trained = []
    with progress_bar("perceptron rule", count, progress) as bar:
        for batch in (loops[:1], loops[1:]):  # if the first fails, the rest need not be waited for
            for w, has_stopped in run_all(batch, bar):
                if not has_stopped:
                    raise ValueError(
                        f"The perceptron rule still made errors after {epochs} passes: the margin "
                        "is too thin. Standardise the columns, or use more noise."
                    )
                trained.append(w)
    return np.array(trained)


@compiled
def _train(
    normals: Floats,
    noise: Floats,
    w: Floats,
    slack: Floats,
    order: Signals,
    epochs: int,
    signals: Signals,
) -> tuple[Floats, bool]:
    for _ in range(epochs):
        errors = 0
        for n in order:
            margin = noise[n] * slack[n]
            for i in range(len(w)):
                margin += normals[n, i] * w[i]
            if margin <= 0:
                errors += 1
                slack[n] += noise[n]
                for i in range(len(w)):
                    w[i] += normals[n, i]
        if errors == 0 or signals[STOP]:
            signals[DONE] += 1
            return w, errors == 0
    return w, False
