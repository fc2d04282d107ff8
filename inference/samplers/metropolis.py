"""Metropolis moves of one coordinate at a time, over several orders of magnitude.

They get into the neck of a funnel, where the one metric that SMC's particles share is too coarse.
"""

from typing import NamedTuple

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Noise
from .base import Sampler


class MetropolisState(NamedTuple):
    position: Tensor
    log_density: Tensor
    reach: Tensor  # the longest move of each coordinate


class CoordinateMetropolis(Sampler):
    """Moves the first `coordinates`. Set the state's `reach` before a run."""

    def __init__(self, coordinates: int) -> None:
        self.coordinates = coordinates

    def noise(self, size: int) -> tuple[int, int]:
        return 0, 4

    def init(self, density: ChainDensity, position: Tensor) -> MetropolisState:
        return MetropolisState(position, density(position)[0], torch.zeros_like(position))

    def step(self, density: ChainDensity, state: MetropolisState, noise: Noise) -> MetropolisState:
        which, side, size, chance = noise.uniform
        order = torch.arange(len(state.position), device=state.position.device)
        # A fifth of the moves take the whole reach, and the rest down to a hundredth of it.
        length = where(side < 0.5, -1, 1) * (1.15 - 5.75 * size).clamp(max=0).exp()
        move = where(order == (which * self.coordinates).floor(), length * state.reach, 0)
        position = state.position + move.to(state.position.dtype)
        value, gradient = density(position)
        accepts = (chance.log() < value - state.log_density) & gradient.sum().isfinite()
        return MetropolisState(
            where(accepts, position, state.position),
            where(accepts, value, state.log_density),
            state.reach,
        )
