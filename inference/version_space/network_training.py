"""Opper and Haussler's committee of networks: independent starts, each stopped at zero errors."""

import numpy as np
from torch import Tensor

from ..parallel.progress import progress_bar
from .networks import Networks
from .workers import Floats

_ATTEMPTS, _STEPS = 20, 1500


def train_networks(
    networks: Networks, x: Tensor, c: Tensor, count: int, seed: int, progress: bool
) -> Floats:
    """(count, size) coordinates. A network that is stuck starts again from the prior."""
    generator = np.random.default_rng([seed, 3])
    trained, waiting = np.empty((count, networks.size)), np.arange(count)
    errors, loss = networks.error_counter(x, c), networks.loss(x, c)
    with progress_bar("training", count, progress) as bar:
        for _ in range(_ATTEMPTS):
            z = generator.standard_normal((len(waiting), networks.size))
            mean, square = np.zeros((2, *z.shape))
            for step in range(1, _STEPS + 1):
                errs = errors(z, len(x), 0.0) > 0
                trained[waiting[~errs]] = z[~errs]
                bar.update(int((~errs).sum()))
                if not errs.any():
                    return trained
                waiting, z, mean, square = waiting[errs], z[errs], mean[errs], square[errs]
                before, gradient = loss(z)
                if (is_flat := gradient == 0).any():
                    # Threshold units have no gradient: jog them, and keep what does little harm.
                    jogs = is_flat & (generator.random(z.shape) * is_flat.sum(1)[:, None] < 3)
                    tried = z + jogs * generator.standard_normal(z.shape)
                    helps = loss(tried)[0] <= before + 0.2 * generator.exponential(size=len(z))
                    z[helps] = tried[helps]
                mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
                spread = np.sqrt(square / (1 - 0.99**step)) + 1e-12
                z -= 0.05 * mean / (1 - 0.9**step) / spread  # Adam
    raise ValueError(
        f"{len(waiting)} of {count} networks still made errors after {_ATTEMPTS} starts each. "
        "Use more hidden units, or standardise the columns."
    )
