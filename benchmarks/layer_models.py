"""Small networks of torch's own layers, as plain Pyro models, with data of the right shape."""

from functools import partial
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import nn

CLASSES, PRIOR_SCALE = 10, 0.3


class Recurrent(nn.Module):
    def __init__(self, inputs, width, kind=nn.GRU):
        super().__init__()
        self.loop, self.out = kind(inputs, width, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, x):
        return self.out(self.loop(x)[0][:, -1])


class Attending(nn.Module):
    def __init__(self, inputs, width, heads):
        super().__init__()
        self.into, self.out = nn.Linear(inputs, width), nn.Linear(width, CLASSES)
        self.block = nn.TransformerEncoderLayer(width, heads, 2 * width, batch_first=True)

    def forward(self, x):
        return self.out(self.block(self.into(x)).mean(1))


def convolutional(channels, side, first, second):
    return nn.Sequential(
        *(nn.Conv2d(channels, first, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(second * (side // 4) ** 2, CLASSES)),
    )


def dense(inputs, width):
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, CLASSES),
    )


def separable(channels, width):
    return nn.Sequential(
        *(nn.Conv2d(channels, width, 3, 2), nn.ReLU(), nn.Conv2d(width, width, 3, groups=width)),
        *(nn.GroupNorm(4, width), nn.Conv2d(width, width, 1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)),
    )


def signal(channels, width):
    return nn.Sequential(
        *(nn.Conv1d(channels, width, 7, 2), nn.GELU(), nn.Conv1d(width, width, 5, dilation=2)),
        *(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(width, CLASSES)),
    )


class Case(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # of X: rows, then channels and any sides, or steps and inputs
    sizes: tuple[int, ...]  # the channels of each layer; the units; or the width and the heads

    def network(self):
        if self.kind == "cnn":
            return convolutional(*self.shape[1:3], *self.sizes)
        by_channels = {"dense": dense, "separable": separable, "signal": signal}
        if self.kind in by_channels:
            return by_channels[self.kind](self.shape[1], *self.sizes)
        lstm = partial(Recurrent, kind=nn.LSTM)
        by_steps = {"gru": Recurrent, "lstm": lstm, "attention": Attending}
        return by_steps[self.kind](self.shape[2], *self.sizes)

    def model_and_data(self):
        torch.manual_seed(0)
        network = self.network().eval()

        def model(x, c):
            weights = {
                name: pyro.sample(name, dist.Normal(0.0, PRIOR_SCALE).expand(p.shape).to_event())
                for name, p in network.named_parameters()
            }
            logits = torch.func.functional_call(network, weights, (x,))
            with pyro.plate("rows", len(x)):
                pyro.sample("c", dist.Categorical(logits=logits), obs=c)

        return model, torch.randn(self.shape), torch.randint(CLASSES, self.shape[:1])

    def points(self, chains):
        """Weights as torch would start them, as a row for each chain and by name."""
        named = [dict(self.network().named_parameters()) for _ in range(chains)]
        sites = {name: torch.stack([each[name].detach() for each in named]) for name in named[0]}
        return torch.cat([x.flatten(1) for x in sites.values()], 1), sites
