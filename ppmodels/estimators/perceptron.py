"""A Perceptron's fits, which use the geometry of its version space and no gradients."""

from typing import Any

from torch import Tensor

from ppmodels.estimators.settings import Settings
from ppmodels.inference.results.posterior import Posterior
from ppmodels.process.sizes import Sizes
from ppmodels.processes.perceptron import is_a_cone


def fit_exactly(
    process: Any, x: Tensor, c: Tensor, sizes: Sizes, settings: Settings
) -> Posterior | None:
    """None leaves the process to the usual methods."""
    if not is_a_cone(process):
        return None
    from ppmodels.inference.version_space.perceptrons import fit  # numba is slow to import

    if settings.device != "cpu":
        raise ValueError("A Perceptron is fitted on the CPU: leave device at 'cpu'.")
    counts = settings.num_chains, settings.num_warmup, settings.num_samples
    data = x.numpy(), c.numpy(), process.fit_intercept, process.noise
    return fit(*data, settings.method, *counts, settings.seed, settings.progress)
