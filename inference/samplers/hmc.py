"""Hamiltonian Monte Carlo with a metric that all chains share: the moves of SMC."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Noise
from .base import Sampler
from .metric import times


class HmcState(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    tip: Tensor  # rows: position, gradient, momentum
    first_energy: Tensor
    steps: Tensor
    acceptance_rate: Tensor
    finished: Tensor
    step_size: Tensor
    length: Tensor  # of a trajectory, in steps


@dataclass(frozen=True)
class Hmc(Sampler):
    """Set the state's `step_size` and `length` before a run."""

    scale: Tensor

    def noise(self, size: int) -> tuple[int, int]:
        return size, 2

    def init(self, density: ChainDensity, position: Tensor) -> HmcState:
        value, gradient = density(position)
        zero = torch.zeros_like(value)
        tip = position.expand(3, -1)
        return HmcState(position, value, gradient, tip, zero, zero, zero, zero == 0, zero, zero)

    def step(self, density: ChainDensity, state: HmcState, noise: Noise) -> HmcState:
        def energy(value: Tensor, momentum: Tensor) -> Tensor:
            return 0.5 * momentum.square().sum(dtype=torch.float64) - value

        fresh = torch.stack([state.position, state.gradient, noise.normal])
        position, gradient, momentum = where(state.finished, fresh, state.tip)
        first = where(state.finished, energy(state.log_density, noise.normal), state.first_energy)
        size = (state.step_size * (0.5 + noise.uniform[0])).to(position.dtype)  # no orbit repeats
        momentum = momentum + 0.5 * size * times(self.scale, gradient, transposed=True)
        position = position + size * times(self.scale, momentum)
        value, gradient = density(position)
        momentum = momentum + 0.5 * size * times(self.scale, gradient, transposed=True)

        steps = where(state.finished, 0, state.steps) + 1
        gain = first - energy(value, momentum)
        acceptance = where(gain.isfinite(), gain.clamp(max=0).exp(), 0)
        finished = (steps >= state.length) | ~gain.isfinite()
        moves = finished & (noise.uniform[1] < acceptance)
        return HmcState(
            where(moves, position, state.position),
            where(moves, value, state.log_density),
            where(moves, gradient, state.gradient),
            torch.stack([position, gradient, momentum]),
            first,
            steps,
            acceptance,
            finished,
            state.step_size,
            state.length,
        )
