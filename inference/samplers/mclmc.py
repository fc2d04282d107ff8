"""Microcanonical Langevin Monte Carlo (Robnik and Seljak 2023).

    dz = u dt,    du = (I − u uᵀ) ∇log p(z) / (d − 1) dt + noise,    |u| = 1

There is no accept step, so the draws are slightly biased: the step size is set so that the
energy error of a step has a small variance for each dimension. It needs d ≥ 2.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import ChainDensity, Noise
from .adaptation import adapt_scale, judge_step_size, windows
from .base import Running, Sampler

_OUTER_KICK = 0.1931833275037836  # the two-stage splitting of least error (McLachlan 1995)
_UNDO_ABOVE = 1e4  # squared energy error, in units of its target


class MclmcState(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    velocity: Tensor
    scale: Tensor  # of each coordinate; the dynamics run in z / scale
    memory: Tensor  # the distance over which the velocity is forgotten
    step_size: Tensor
    adapting: Tensor
    adapted_steps: Tensor
    steps: Tensor  # in this draw
    bad_steps: Tensor  # undone so far
    energy_error: Tensor
    finished: Tensor


def _kick(velocity: Tensor, gradient: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the velocity towards a constant gradient, exactly; also the kinetic energy gained."""
    freedom = len(velocity) - 1
    norm = gradient.norm().clamp(min=1e-30)
    along = ((velocity * gradient).sum() / norm).clamp(-1, 1)
    angle = time * norm / freedom
    turn = -torch.expm1(-angle)
    turned = gradient * (turn * (2 - turn + along * turn) / norm) + 2 * (1 - turn) * velocity
    kinetic = freedom * (angle + torch.log1p(-0.5 * (1 - along) * turn * (2 - turn)))
    return turned / turned.norm(), kinetic


def _memory(z: Tensor, reach: float) -> Tensor:
    """The radius of each chain's scaled draws: √d for a round posterior, and more for a ridge.

    A chain that forgot its velocity sooner would cross the ridge by a random walk. A window sees
    only part of a ridge, so the excess over √d counts `reach` times.
    """
    least = math.sqrt(z.shape[-1])
    radius = z.double().var(1).sum(-1).sqrt().nan_to_num(0, 0)
    return least + reach * (radius - least).clamp(min=0)


@dataclass(frozen=True)
class Mclmc(Sampler):
    """With `keeps_adapting` the step size follows a chain that drifts into a sharper region after
    warm-up, but over hundreds of steps, so that it does not depend on where the chain is now."""

    energy_variance: float = 5e-4
    keeps_adapting: bool = False
    ridge_reach: float = 0.0  # more crosses a ridge much sooner, with somewhat more bias

    statistics = ("log_density", "step_size", "energy_error")
    is_exact = False
    steps_per_draw = _steps_per_draw = 4

    def noise(self, size: int) -> tuple[int, int]:
        return size, 0

    def init(self, density: ChainDensity, position: Tensor) -> MclmcState:
        if len(position) < 2:
            raise ValueError("MCLMC needs at least two latent dimensions. Use NUTS instead.")
        value, gradient = density(position)
        zero, ones = position.new_zeros(()), torch.ones_like(position)
        return MclmcState(
            position,
            value,
            gradient,
            velocity=torch.zeros_like(position),
            scale=ones,
            memory=zero + math.sqrt(len(position)),
            step_size=zero + 0.1,
            adapting=zero > 0,
            adapted_steps=zero,
            steps=zero,
            bad_steps=zero,
            energy_error=zero,
            finished=zero == 0,
        )

    def step(self, density: ChainDensity, state: MclmcState, noise: Noise) -> MclmcState:
        size, step_size, scale = len(state.position), state.step_size, state.scale
        fading = 2 * self.steps_per_draw * step_size / state.memory
        jolt = torch.where(state.finished, (torch.expm1(fading.clamp(max=20)) / size).sqrt(), 0)
        start = state.velocity + jolt * noise.normal
        start = start / start.norm()

        velocity, kinetic = _kick(start, scale * state.gradient, _OUTER_KICK * step_size)
        position = state.position
        for share in (1 - 2 * _OUTER_KICK, _OUTER_KICK):
            position = position + 0.5 * step_size * scale * velocity
            value, gradient = density(position)
            velocity, gained = _kick(velocity, scale * gradient, share * step_size)
            kinetic = kinetic + gained
        error = kinetic - (value - state.log_density).to(kinetic.dtype)

        # A step that is undone and reversed leaves the target unchanged, as a rejection does.
        excess = error.square() / (size * self.energy_variance)
        is_good = excess < _UNDO_ABOVE
        rate = torch.where(state.adapting, 0.3 * (10 + state.adapted_steps) ** -0.6, 0)
        surprise = torch.where(excess.isfinite(), excess.clamp(max=30), 10)
        steps = torch.where(state.finished, 0, state.steps) + 1
        return MclmcState(
            torch.where(is_good, position, state.position),
            torch.where(is_good, value, state.log_density),
            torch.where(is_good, gradient, state.gradient),
            torch.where(is_good, velocity, -start),
            scale,
            state.memory,
            step_size * (rate * (1 - surprise)).clamp(min=-0.5).exp(),
            state.adapting,
            state.adapted_steps + 1,
            steps,
            state.bad_steps + ~is_good,
            torch.where(is_good, error, 0),
            steps >= self.steps_per_draw,
        )

    def warm_up(self, chains: Running, draws: int) -> None:
        chains.set(adapting=True)
        for length, learns_scale in windows(draws, last=draws // 5):
            chains.set(adapted_steps=0)
            if learns_scale:
                before = chains.state.scale
                z = adapt_scale(chains, length)
                shrinkage = (before / chains.state.scale).log().mean(-1).exp()
                memory = _memory(z / chains.state.scale[:, None], self.ridge_reach)
                chains.set(step_size=chains.state.step_size * shrinkage, memory=memory)
            else:
                chains.run(length)
        chains.set(adapting=self.keeps_adapting, adapted_steps=1e5, bad_steps=0)

    def diagnose(self, state: MclmcState, draws: int) -> tuple[dict[str, Any], list[str]]:
        found, advice = judge_step_size(state.step_size)
        undone, steps = int(state.bad_steps.sum()), draws * self.steps_per_draw
        if state.bad_steps.max() > 0.05 * steps:
            advice.append(
                f"{undone} of {steps * len(state.position)} steps met a NaN or a large energy "
                "error and were undone. Raise num_warmup, put any hard limit into a site's "
                "support, or use NUTS."
            )
        return found | {"bad_steps": undone}, advice
