"""A table dealt into minibatches, and its density as a function of z and a batch's number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.contract import Density
from ..compiler.trace import rows_at
from ..methods.engine import Engine
from ..model.joint import LogJoint
from ..optimisers.curvature import coordinate_scales, evaluate
from ..samplers.base import Sampler
from ..samplers.batches import Tally
from ..samplers.driver import Chains
from ..samplers.rotation import Rotation

_LONGEST_SIDE = 256


class Deal(NamedTuple):
    """A batch's rows, weighted by their shares, stand for all the rows."""

    rows: Tensor  # (batches, size), as floats, which is how the native code holds integers
    shares: Tensor
    parts: list[range]  # the batches of each group of rows


def dealt(groups: Sequence[Tensor], weights: Tensor | None, size: int, seed: int) -> Deal:
    """Each group's rows in a random order, in batches over which they count in full.

    A heavy row is split among several batches, so that none stands out. So are a few others, to
    fill the last batch.
    """
    generator = np.random.default_rng(seed)
    counts = np.ones(sum(map(len, groups))) if weights is None else weights.numpy()
    places = (counts / counts.mean()).round().astype(np.int64).clip(min=1)
    orders, parts = [], [range(0)]
    for rows in (group.numpy() for group in groups):
        np.add.at(places, generator.choice(rows, -places[rows].sum() % size), 1)
        generator.shuffle(order := np.repeat(rows, places[rows]))
        orders.append(order.reshape(-1, size))
        parts.append(range(parts[-1].stop, parts[-1].stop + len(orders[-1])))
    order = np.concatenate(orders)
    order.sort()  # memory is read faster in one direction
    shares = (len(order) * counts / places)[order]
    return Deal(torch.from_numpy(order).double(), torch.from_numpy(shares), parts[1:])


@dataclass
class BatchJoint:
    """`joint` takes x, c and weights. A last batch, of no weight, gives the prior alone."""

    joint: LogJoint
    objective: Callable[[LogJoint, Tensor], Tensor]
    x: Tensor
    c: Tensor
    deal: Deal
    _on_device: dict[torch.device, list[Tensor]] = field(default_factory=dict)

    def __call__(self, z: Tensor) -> Tensor:
        if z.device not in self._on_device:
            tables = self.x, self.c, self.deal.rows.flatten(), self.deal.shares.flatten()
            self._on_device[z.device] = [table.to(z.device) for table in tables]
        x, c, order, shares = self._on_device[z.device]
        (count, size), batch = self.deal.rows.shape, (z[-1].detach() + 0.5).long()
        places = batch.clamp(0, count - 1) * size + torch.arange(size, device=z.device)
        rows, weights = rows_at(order, places).long(), rows_at(shares, places) * (batch < count)
        arguments = rows_at(x, rows), rows_at(c, rows), weights
        return self.objective(self.joint.with_arguments(arguments, self.joint.kwargs), z[:-1])


class Sums(NamedTuple):
    """Over some batches, at each of some points."""

    log_density: Tensor
    gradient: Tensor
    information: Tensor  # the diagonal of the Fisher information, as the batches' scatter shows it


@dataclass(frozen=True)
class Batches:
    """The compiled density of a `BatchJoint`, and what can be done with it."""

    engine: Engine
    density: Density
    deal: Deal

    @property
    def count(self) -> int:
        return len(self.deal.rows)

    @property
    def size(self) -> int:
        return self.deal.rows.shape[1]

    @cached_property
    def rotation(self) -> Rotation:
        """A side as long as a batch costs about as much to turn as its gradient does to find."""
        latents = self.engine.joint.latents.values()
        return Rotation.of(
            ((x.span.start, x.shape) for x in latents), min(self.size, _LONGEST_SIDE)
        )

    def chains(self, sampler: Sampler, z: Tensor) -> Chains:
        return self.engine.chains(self.density, sampler, self.at(z, 0))

    def at(self, z: Tensor, batch: int) -> Tensor:
        """The density's argument for these points."""
        return torch.nn.functional.pad(z, (0, 1), value=batch)

    def sums(self, z: Tensor, batches: range | None = None, axes: Tensor | None = None) -> Sums:
        """From one pass, in float64 on the CPU. The information is along any `axes` given."""
        batches, chains = batches or range(self.count), self._tally
        chains.restart(self.at(z, 0))
        chains.set_in("cycle", batch=batches.start, first=batches.start, end=batches.stop)
        axes = chains.state.axes if axes is None else axes
        chains.set(axes=axes)
        chains.run(len(batches))
        value, gradient, square = (x.cpu() / len(batches) for x in chains.state[2:5])
        value = torch.where((value + gradient.sum(1)).isfinite(), value, -torch.inf)
        scatter = square - self.rotation.onto(axes.cpu().double(), gradient).square()
        return Sums(value, gradient, scatter.clamp(min=0) / self._noise)

    def log_likelihood(self, z: Tensor, batches: range | None = None) -> Tensor:
        """Of the rows in those batches."""
        log_prior = evaluate(self.density, self.at(z, self.count))[0]
        share = len(batches) / self.count if batches else 1
        found = share * (self.sums(z, batches).log_density - log_prior)
        return found.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def units(self, z: Tensor, information: Tensor, axes: Tensor | None = None) -> Tensor:
        """At each point, about each coordinate's posterior standard deviation given the others."""
        prior = self.prior_scales(z).expand_as(information) ** -2
        if axes is not None:
            prior = self.rotation.carried(self.rotation.identity(prior), axes, prior)
        return (information + prior).rsqrt()

    def prior_scales(self, z: Tensor) -> Tensor:
        """How far each coordinate can move under the prior alone, near the points z."""
        z = z.cpu().double()
        scales = coordinate_scales(
            self.density, self.at(z, self.count), self.at(torch.ones_like(z), 0)
        )
        return scales[:, :-1].median(0).values

    @cached_property
    def _tally(self) -> Chains:
        return Chains(self.density, Tally(self.rotation), self.density.source[1])

    @cached_property
    def _noise(self) -> float:
        """The variance of a batch's gradient, in units of the table's information."""
        shares = self.deal.shares.flatten()
        return float(shares @ shares / shares.sum())
