"""Hamiltonian Monte Carlo with a metric that all chains share: the moves of SMC."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Noise
from .base import Sampler, select
from .integrators import Phase, leapfrog
from .metric import Metric


class HmcState(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    tip: Phase
    first_energy: Tensor
    steps: Tensor
    acceptance_rate: Tensor
    finished: Tensor
    step_size: Tensor
    length: Tensor  # of a trajectory, in steps


@dataclass(frozen=True)
class Hmc(Sampler):
    """Set the state's `step_size` and `length` before a run."""

    metric: Metric

    def noise(self, size: int) -> tuple[int, int]:
        return size, 2

    def init(self, density: ChainDensity, position: Tensor) -> HmcState:
        tip = Phase(position, *density(position), position)
        zero = torch.zeros_like(tip.log_density)
        return HmcState(*tip[:3], tip, zero, zero, zero, zero == 0, zero, zero)

    def step(self, density: ChainDensity, state: HmcState, noise: Noise) -> HmcState:
        start = Phase(*state[:3], noise.normal)
        first_energy = where(state.finished, start.hamiltonian(), state.first_energy)
        size = state.step_size * (0.5 + noise.uniform[0])  # so that no orbit repeats
        tip = leapfrog(density, self.metric, select(state.finished, start, state.tip), size)

        steps = where(state.finished, 0, state.steps) + 1
        gain = first_energy - tip.hamiltonian()
        acceptance = where(gain.isfinite(), gain.clamp(max=0).exp(), 0)
        finished = (steps >= state.length) | ~gain.isfinite()
        draw = select(finished & (noise.uniform[1] < acceptance), tip[:3], state[:3])
        return HmcState(
            *draw, tip, first_energy, steps, acceptance, finished, state.step_size, state.length
        )
