"""What steps on minibatches share. Their density takes the number of a batch after the position.

The mean of that density over the batches is the whole table's. The chains of one run must all be at
the same batch, since native code looks its rows up once for all of them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import ChainDensity, Noise
from .base import Sampler
from .rotation import Rotation


def on_batch(density: ChainDensity, position: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    value, gradient = density(position, batch)
    return value, gradient[:-1]


class Cycle(NamedTuple):
    """The batches from `first` up to `end`, again and again."""

    batch: Tensor
    first: Tensor
    end: Tensor

    @classmethod
    def of(cls, count: int, like: Tensor) -> "Cycle":
        zero = like.new_zeros(())
        return cls(zero, zero, zero + count)

    def following(self) -> "Cycle":
        batch = self.batch + 1
        return self._replace(batch=torch.where(batch < self.end, batch, self.first))


class TallyState(NamedTuple):
    position: Tensor
    cycle: Cycle
    log_density: Tensor
    gradient: Tensor
    square: Tensor  # of the gradient along the axes
    axes: Tensor


@dataclass(frozen=True)
class Tally(Sampler):
    """Stands still, and adds up what one batch after another gives."""

    rotation: Rotation

    def noise(self, size: int) -> tuple[int, int]:
        return 0, 0

    def init(self, density: ChainDensity, position: Tensor) -> TallyState:
        position = position[:-1]
        zeros = torch.zeros_like(position, dtype=torch.float64)
        axes = self.rotation.identity(position)
        return TallyState(position, Cycle.of(1, position), zeros[0], zeros, zeros, axes)

    def step(self, density: ChainDensity, state: TallyState, noise: Noise) -> TallyState:
        value, gradient = on_batch(density, state.position, state.cycle.batch)
        return state._replace(
            cycle=state.cycle.following(),
            log_density=state.log_density + value,
            gradient=state.gradient + gradient.double(),
            square=state.square + self.rotation.onto(state.axes, gradient).double().square(),
        )
