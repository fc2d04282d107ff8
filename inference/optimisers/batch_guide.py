"""Adam on the ELBO of a diagonal Gaussian, by minibatches.

A step takes two opposite draws on one batch, so the batch's noise cancels in the scales' gradient.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import ChainDensity, Noise
from ..samplers.base import Sampler
from ..samplers.batches import Cycle, on_batch


class GuideState(NamedTuple):
    position: Tensor  # the Gaussian's mean
    log_scale: Tensor
    mean: Tensor  # these two have a row for each of those
    mean_square: Tensor
    unit: Tensor  # in which the position moves
    rate: Tensor
    steps: Tensor
    cycle: Cycle


@dataclass(frozen=True)
class BatchGuide(Sampler):
    temperature: float = 1.0

    def noise(self, size: int) -> tuple[int, int]:
        return size - 1, 0

    def init(self, density: ChainDensity, position: Tensor) -> GuideState:
        position = position[:-1]
        zeros, zero = torch.zeros_like(position), position.new_zeros(())
        both = torch.stack([zeros, zeros])
        return GuideState(position, zeros, both, both, zeros, zero, zero, Cycle.of(1, zero))

    def step(self, density: ChainDensity, state: GuideState, noise: Noise) -> GuideState:
        offset, batch = state.log_scale.exp() * noise.normal, state.cycle.batch
        value, ahead = on_batch(density, state.position + offset, batch)
        other, behind = on_batch(density, state.position - offset, batch)
        slopes = torch.stack([state.unit * (ahead + behind), offset * (ahead - behind)])
        entropy = torch.stack([torch.zeros_like(offset), noise.normal.square()])
        slopes = slopes / (2 * self.temperature) + entropy
        is_good = (value + other + slopes.square().sum()).isfinite()
        slopes, steps = torch.where(is_good, slopes, 0), state.steps + 1
        mean = state.mean + 0.1 * (slopes - state.mean)
        share = (1 / steps).clamp(min=0.002)
        mean_square = state.mean_square + share * (slopes.square() - state.mean_square)
        moves = state.rate * mean / (mean_square.sqrt() + 0.03)
        return state._replace(
            position=state.position + state.unit * moves[0],
            log_scale=state.log_scale + moves[1],
            mean=mean,
            mean_square=mean_square,
            steps=steps,
            cycle=state.cycle.following(),
        )
