"""How a model enters the corpus, and the made-up data that the models share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyro
import pyro.distributions as dist
import torch


@dataclass(frozen=True)
class Case:
    function: Callable
    is_factory: bool = False  # the function builds the model, as one with weights of its own must
    backend: str = "native"
    # Pyro's potential function fixes each site's shape and support at the first trace. Where that
    # is wrong, the reference is Pyro's density of a trace at our values instead.
    has_potential: bool = True
    # Pyro adds log K for each masked site that has K states. We count a masked site as absent.
    masked_states: float = 1
    has_few_states: bool = False  # its discrete latents can be tried in every combination

    def model(self):
        return self.function() if self.is_factory else self.function


CORPUS: dict[str, Case] = {}


def case(function=None, name=None, **facts):
    def enter(function):
        key = name or function.__name__
        assert key not in CORPUS
        CORPUS[key] = Case(function, **facts)
        return function

    return enter(function) if function else enter


def noise(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def labels(count, *shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).integers(count, size=shape))


def T(values):
    return torch.tensor(values, dtype=torch.float64)


def normal(name, *shape, scale=1.0):
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event())


def positive(name, *shape):
    return pyro.sample(name, dist.LogNormal(0.0, 0.5).expand(shape).to_event())


N = 6
X, x, y = noise(N, 3, seed=1), noise(N, seed=2), noise(N, seed=3)
flips, counts = T([1, 0, 0, 1, 1, 0]), T([0, 3, 1, 0, 7, 2])
group = torch.tensor([0, 2, 1, 1, 0, 2])
