"""Adam (Kingma and Ba 2015), climbing the log density. It gives chains their starts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import ChainDensity, Noise
from ..samplers.base import Sampler


class AdamState(NamedTuple):
    position: Tensor
    gradient: Tensor
    mean: Tensor
    mean_square: Tensor
    steps: Tensor
    rate: Tensor  # of each coordinate


@dataclass(frozen=True)
class Adam(Sampler):
    rate: float = 0.02

    def noise(self, size: int) -> tuple[int, int]:
        return 0, 0

    def init(self, density: ChainDensity, position: Tensor) -> AdamState:
        zeros, zero = torch.zeros_like(position), position.new_zeros(())
        return AdamState(position, density(position)[1], zeros, zeros, zero, zeros + self.rate)

    def step(self, density: ChainDensity, state: AdamState, noise: Noise) -> AdamState:
        steps = state.steps + 1
        mean = 0.9 * state.mean + 0.1 * state.gradient
        mean_square = 0.99 * state.mean_square + 0.01 * state.gradient.square()
        rate = state.rate * (1 - 0.99**steps).sqrt() / (1 - 0.9**steps)
        position = state.position + rate * mean / (mean_square.sqrt() + 1e-8)
        value, gradient = density(position)
        is_good = (value + gradient.square().sum()).isfinite()
        return AdamState(
            torch.where(is_good, position, state.position),
            torch.where(is_good, gradient, state.gradient),
            mean,
            mean_square,
            steps,
            torch.where(is_good, state.rate, 0.5 * state.rate),
        )
