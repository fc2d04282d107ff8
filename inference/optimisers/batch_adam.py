"""Adam on minibatches, with a rate that dies away, and with Langevin's noise if it is wanted."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import ChainDensity, Noise
from ..samplers.base import Sampler
from ..samplers.batches import Cycle, on_batch
from ..samplers.rotation import Rotation

_MEMORY, _LONG_MEMORY = 0.9, 0.998


class BatchAdamState(NamedTuple):
    position: Tensor
    before: Tensor  # the last position at which the density was finite
    gradient: Tensor  # in those units
    axes: Tensor
    mean: Tensor  # these two are along the axes
    mean_square: Tensor
    unit: Tensor  # of each coordinate; one with 0 stays where it is
    rate: Tensor
    fall: Tensor  # of the rate, at each step
    steps: Tensor
    cycle: Cycle
    finished: Tensor


@dataclass(frozen=True)
class BatchAdam(Sampler):
    """At a `temperature` of 1, and as its rate falls, it comes to draw from the posterior.

    It does so first in the directions that the data say least about. The batches' noise keeps the
    others too hot.
    """

    rotation: Rotation
    temperature: float = 0.0

    steps_per_draw = 16  # which share one draw of the noise, since that is costly to make

    def noise(self, size: int) -> tuple[int, int]:
        return size - 1 if self.temperature else 0, 0

    def init(self, density: ChainDensity, position: Tensor) -> BatchAdamState:
        position = position[:-1]
        zeros, zero = torch.zeros_like(position), position.new_zeros(())
        cycle, axes = Cycle.of(1, position), self.rotation.identity(position)
        return BatchAdamState(
            position,
            position,
            zeros,
            axes,
            zeros,
            zeros,
            zeros + 1,
            zero,
            zero,
            zero,
            cycle,
            zero == 0,
        )

    def step(self, density: ChainDensity, state: BatchAdamState, noise: Noise) -> BatchAdamState:
        value, gradient = on_batch(density, state.position, state.cycle.batch)
        gradient = gradient * state.unit
        is_good = (value + gradient.square().sum()).isfinite()
        gradient, steps = torch.where(is_good, gradient, 0), state.steps + 1
        along = self.rotation.onto(state.axes, gradient)
        mean = state.mean + (1 - _MEMORY) * (along - state.mean)
        share = (1 / steps).clamp(min=1 - _LONG_MEMORY)
        mean_square = state.mean_square + share * (along.square() - state.mean_square)
        gain = state.rate / (mean_square + 1).sqrt()
        move = gain * mean
        if self.temperature:
            # One draw is spread over the steps, so each takes a share of its standard deviation.
            move = (
                move + (gain * (2 * self.temperature / self.steps_per_draw)).sqrt() * noise.normal
            )
        before = torch.where(is_good, state.position, state.before)
        return state._replace(
            position=before
            + torch.where(is_good, state.unit * self.rotation.back(state.axes, move), 0),
            gradient=gradient,
            before=before,
            mean=torch.where(is_good, mean, 0),
            mean_square=mean_square,
            rate=(state.rate - state.fall).clamp(min=0),
            steps=steps,
            cycle=state.cycle.following(),
            finished=steps % self.steps_per_draw == 0,
        )
