"""Opper and Haussler's committee of networks: independent starts, each stopped at zero errors."""

import numpy as np
import torch
from torch import Tensor

from ..progress import progress_bar
from .networks import Networks
from .workers import Floats

_ATTEMPTS, _STEPS = 5, 1000


def train_networks(
    networks: Networks, x: Tensor, c: Tensor, count: int, seed: int, progress: bool
) -> Floats:
    """(count, size) coordinates. A network that is stuck starts again from the prior."""
    generator = np.random.default_rng([seed, 3])
    trained, waiting = np.empty((count, networks.size)), np.arange(count)
    with progress_bar("training", count, progress) as bar:
        for _ in range(_ATTEMPTS):
            z = generator.standard_normal((len(waiting), networks.size))
            mean, square = np.zeros((2, *z.shape))
            for step in range(1, _STEPS + 1):
                margins = networks.margins(z, x, c)
                errs = ~(margins > 0).all(1)
                trained[waiting[~errs]] = z[~errs]
                bar.update(int((~errs).sum()))
                if not errs.any():
                    return trained
                waiting, z, mean, square = waiting[errs], z[errs], mean[errs], square[errs]
                gradient = networks.gradients(z, _loss, x, c)
                if (is_flat := gradient == 0).any():
                    # Threshold units have no gradient: jog their weights, and keep what helps.
                    jogs = is_flat & (generator.random(z.shape) * is_flat.sum(1)[:, None] < 3)
                    tried = z + jogs * generator.standard_normal(z.shape)
                    after = _loss(torch.tensor(networks.margins(tried, x, c)))
                    helps = (after <= _loss(torch.tensor(margins[errs]))).numpy()
                    z[helps] = tried[helps]
                mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
                spread = np.sqrt(square / (1 - 0.99**step)) + 1e-12
                z -= 0.05 * mean / (1 - 0.9**step) / spread  # Adam
    raise ValueError(
        f"{len(waiting)} of {count} networks still made errors after {_ATTEMPTS} starts each. "
        "Use more hidden units, or standardise the columns."
    )


def _loss(margins: Tensor) -> Tensor:
    return torch.nn.functional.softplus(-margins).sum(-1)
