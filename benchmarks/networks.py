"""The networks whose gradients are timed, as Pyro models on simulated data."""

from itertools import pairwise
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch

import ppmodels as pp

CHAINS = 16


class Shape(NamedTuple):
    rows: int
    inputs: int
    hidden: tuple[int, ...]
    classes: int | None = None


SHAPES = {
    "small": Shape(250, 2, (8,)),
    "deep": Shape(1000, 5, (16, 16)),
    "wide": Shape(200, 60, (12,)),
    "classes": Shape(300, 7, (16,), classes=3),
}


def plain_network(x, c, hidden, classes):
    layers = [*map(str, range(len(hidden))), "out"]
    widths = [x.shape[1], *hidden, classes or 1]
    for layer, (fan_in, width) in zip(layers, pairwise(widths), strict=True):
        unit = dist.Normal(0.0, 1.0)
        weight = pyro.sample(f"weight_{layer}", unit.expand([fan_in, width]).to_event(2))
        x = x @ weight + pyro.sample(f"bias_{layer}", unit.expand([width]).to_event(1))
        x = x if layer == "out" else torch.tanh(x)
    with pyro.plate("rows", len(c)):
        head = dist.Categorical(logits=x) if classes else dist.Normal(x.squeeze(-1), 0.5)
        pyro.sample("c", head, obs=c)


def model_and_data(shape, kind):
    """`kind` is "Network", with its hierarchical prior, or "plain", with N(0, 1) throughout."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape.rows, shape.inputs, generator=generator)
    if shape.classes:
        c = torch.randint(shape.classes, (shape.rows,), generator=generator)
    else:
        c = torch.randn(shape.rows, generator=generator)
    if kind == "Network":
        return pp.Network(shape.hidden).conditional, x, c
    return lambda x, c: plain_network(x, c, shape.hidden, shape.classes), x, c


def points(size, chains=CHAINS):
    return 0.3 * torch.randn(chains, size, generator=torch.Generator().manual_seed(1))
