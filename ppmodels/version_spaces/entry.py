"""The short way from a table to its version space."""

from typing import Any

import torch
from sklearn.base import clone

from ppmodels.frames import as_pandas
from ppmodels.inference.options import check_count
from ppmodels.process.contract import Process, check_task, in_float64
from ppmodels.process.sizes import Sizes
from ppmodels.processes.module import Module
from ppmodels.processes.perceptron import Perceptron, is_a_cone
from ppmodels.tables.targets import encode_labels
from ppmodels.version_spaces.committees import Family, as_x
from ppmodels.version_spaces.spaces import Effort, NetworkSpace, PerceptronSpace


def version_space(
    X: Any,
    y: Any,
    num_samples: int = 1001,
    fit_intercept: bool = False,
    seed: int = 0,
    *,
    noise: float = 0.0,
    process: Process | None = None,
    classes: Any = None,
    num_particles: int | None = None,
    progress: bool = True,
) -> Any:
    """Draw from the weights that classify every row of X. The inputs are used as they are.

    Args:
        num_samples: The number of members.
        fit_intercept, noise: Those of the `Perceptron`, which is the default process.
        process: Another process, such as `Network(hidden=(4,), activation="sign")` or a
            `Module`, whose prior and head are then used under a 0/1 likelihood.
        classes: All the labels, if y lacks some.
        num_particles: For the volume. None chooses enough for a standard error of 0.05 nats, within
            a budget, for a perceptron; and 1,000 or `num_samples` for a network.

    Returns:
        A `PerceptronSpace`, or with `process` a `NetworkSpace`. Both vote on new rows, and
        measure their own volume.

    Example:
        space = pp.version_space([[1, 0], [0, -1]], [1, 0])
        space.predict([[2, 1]]), space.log_volume()  # [1], and about log ¼
    """
    check_count("num_samples", num_samples, 1)
    check_count("seed", seed, 0)
    if num_particles is not None:
        check_count("num_particles", num_particles, 128)
    if process is None:
        process = Perceptron(noise=noise, fit_intercept=fit_intercept)
    elif not isinstance(process, Process):
        raise TypeError(f"process must be a Process, such as Network(), not {process!r}.")
    elif noise or fit_intercept:
        raise ValueError("noise and fit_intercept describe the default process: drop them or it.")
    process = clone(process)
    check_task(process, "classify")
    X = as_pandas(X)
    x = as_x(process, X)
    if x.ndim != 2 and not process.takes_arrays:
        raise ValueError(
            f"A version space needs a table, which {type(process).__name__} is not for."
        )
    labels, c = encode_labels(y, len(x), classes)
    shape = tuple(x.shape[1:]) if process.takes_arrays else None
    sizes = Sizes(x[0].numel(), len(labels), shape=shape)
    process.check_inputs(x, sizes)
    process = process.for_inputs(x, sizes)
    x = process.features(x).double()
    if isinstance(process, Module):  # its prior is in the units of standardised inputs
        process = process.for_data(x, torch.tensor(c), sizes, torch.ones(1))
    family = Family(process, sizes, labels, list(X.columns) if hasattr(X, "columns") else None)
    effort = Effort(num_samples, num_particles, seed, progress)
    if is_a_cone(process):
        with in_float64():
            process.prior(sizes)  # checks the settings
        return PerceptronSpace(family, x, torch.tensor(c), effort)
    return NetworkSpace(family, x, torch.tensor(c), effort)
