"""Limited-memory BFGS (Nocedal 1980), climbing the log density, one evaluation a step.

A trial point that does not rise enough is dropped, and the next step tries a shorter move.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import ChainDensity, Noise
from ..samplers.base import Sampler


class LbfgsState(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    variance: Tensor  # the preconditioner; a coordinate with 0 stays where it is
    moves: Tensor  # s, newest first
    changes: Tensor  # y, the fall in the gradient over each move
    inverse_curvatures: Tensor  # 1 / s·y, and 0 in an unused slot
    gain: Tensor  # s·y / y·y of the newest move
    length: Tensor


@dataclass(frozen=True)
class Lbfgs(Sampler):
    memory: int = 8

    def noise(self, size: int) -> tuple[int, int]:
        return 0, 0

    def init(self, density: ChainDensity, position: Tensor) -> LbfgsState:
        value, gradient = density(position)
        history, one = position.new_zeros((self.memory, len(position))), position.new_ones(())
        gain = 1 / (1 + gradient.norm())
        variance = torch.ones_like(position)
        return LbfgsState(
            position, value, gradient, variance, history, history, history[:, 0], gain, one
        )

    def step(self, density: ChainDensity, state: LbfgsState, noise: Noise) -> LbfgsState:
        move = state.length * self._direction(state)
        position = state.position + move
        value, gradient = density(position)
        change = torch.where(state.variance > 0, state.gradient - gradient, 0)
        curvature = (move * change).sum()
        promised = (move * state.gradient).sum().clamp(min=0)
        rises = (value >= state.log_density + 1e-4 * promised) & (value + curvature).isfinite()
        learns = rises & (curvature > 1e-6 * promised + 1e-20)
        is_stuck = ~rises & (state.length < 1e-4)  # forget the history, and climb the gradient

        def pushed(history: Tensor, newest: Tensor) -> Tensor:
            return torch.where(learns, torch.cat([newest[None], history[:-1]]), history)

        gain = torch.where(learns, curvature / (state.variance * change * change).sum(), state.gain)
        length = torch.where(learns, 1, torch.where(rises, 2 * state.length, 0.25 * state.length))
        return LbfgsState(
            torch.where(rises, position, state.position),
            torch.where(rises, value, state.log_density),
            torch.where(rises, gradient, state.gradient),
            state.variance,
            pushed(state.moves, move),
            pushed(state.changes, change),
            torch.where(is_stuck, 0, pushed(state.inverse_curvatures, 1 / curvature)),
            torch.where(is_stuck, 0.01 * gain, gain),
            torch.where(is_stuck, 1, length.clamp(max=1e4)),
        )

    def _direction(self, state: LbfgsState) -> Tensor:
        direction, shares = state.gradient, []
        history = list(zip(state.moves, state.changes, state.inverse_curvatures, strict=True))
        for move, change, weight in history:
            shares.append(weight * (move * direction).sum())
            direction = direction - shares[-1] * change
        direction = state.gain * state.variance * direction
        for move, change, weight in reversed(history):
            direction = direction + (shares.pop() - weight * (change * direction).sum()) * move
        return direction
