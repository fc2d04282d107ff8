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
from .adaptation import EnergyControl, adapt_metric, judge_step_size, windows
from .base import Running, Sampler, select
from .integrators import Phase, isokinetic_step, unit
from .metric import DiagonalMetric

JUDGE_ABOVE, UNDO_ABOVE = 9, 1e4  # squared energy errors, in units of their target


class MclmcStatistics(NamedTuple):
    step_size: Tensor
    energy_error: Tensor
    undone_steps: Tensor  # since the warm-up


class MclmcState(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    momentum: Tensor
    metric: DiagonalMetric
    decoherence_length: Tensor  # the distance over which the momentum is forgotten
    adaptation: EnergyControl
    steps: Tensor  # in this draw
    finished: Tensor
    statistics: MclmcStatistics


def _decoherence_length(z: Tensor, reach: float) -> Tensor:
    """The radius of each chain's whitened draws: √d for a round posterior, and more for a ridge.

    A chain that forgot its momentum sooner would cross the ridge by a random walk. A window sees
    only part of a ridge, so the excess over √d counts `reach` times.
    """
    least = math.sqrt(z.shape[-1])
    radius = z.double().var(1).sum(-1).sqrt().nan_to_num(0, 0)
    return least + reach * (radius - least).clamp(min=0)


@dataclass(frozen=True)
class Mclmc(Sampler):
    """Microcanonical Langevin Monte Carlo, which is slightly biased.

    Args:
        energy_variance: Of one step's energy error, for each dimension. Less gives less bias.
        keeps_adapting: Whether the step size follows a chain that drifts into a sharper region
            after warm-up. It does so over hundreds of steps, so as not to depend on the position.

    Example:
        posterior = pp.sample(model, x, y, method=pp.samplers.Mclmc(energy_variance=1e-4))
    """

    energy_variance: float = 5e-4
    keeps_adapting: bool = False
    ridge_reach: float = 0.0  # more crosses a ridge much sooner, with somewhat more bias
    # An unusually large error gets an accept step, or a cliff narrower than a step would go unseen.
    judges_large_errors: bool = True

    statistics = ("log_density", "step_size", "energy_error")
    adapted = ("metric", "decoherence_length", "adaptation")
    is_exact = False
    steps_per_draw = 4

    def __post_init__(self) -> None:
        if not 0 < self.energy_variance < math.inf:
            raise ValueError(f"energy_variance must be positive, not {self.energy_variance}.")

    def noise(self, size: int) -> tuple[int, int]:
        return size, self.steps_per_draw * self.judges_large_errors

    def init(self, density: ChainDensity, position: Tensor) -> MclmcState:
        if len(position) < 2:
            raise ValueError("MCLMC needs at least two latent dimensions. Use NUTS instead.")
        zero = position.new_zeros(())
        return MclmcState(
            position,
            *density(position),
            momentum=torch.zeros_like(position),
            metric=DiagonalMetric.identity(position),
            decoherence_length=zero + math.sqrt(len(position)),
            adaptation=EnergyControl(step_size=zero + 0.1, is_on=zero > 0, steps=zero),
            steps=zero,
            finished=zero == 0,
            statistics=MclmcStatistics(zero, zero, zero),
        )

    def step(self, density: ChainDensity, state: MclmcState, noise: Noise) -> MclmcState:
        size, step_size = len(state.position), state.adaptation.step_size
        fading = 2 * self.steps_per_draw * step_size / state.decoherence_length
        jolt = torch.where(state.finished, (torch.expm1(fading.clamp(max=20)) / size).sqrt(), 0)
        start = Phase(*state[:3], unit(state.momentum + jolt * noise.normal))
        end, error = isokinetic_step(density, state.metric, start, step_size)

        # A step that is undone and reversed leaves the target unchanged, as a rejection does.
        excess = error.square() / (size * self.energy_variance)
        is_good = excess < UNDO_ABOVE
        steps = torch.where(state.finished, 0, state.steps) + 1
        undone = state.statistics.undone_steps + ~is_good
        if self.judges_large_errors:
            order = torch.arange(1, self.steps_per_draw + 1, device=steps.device)
            toss = torch.where(order == steps, noise.uniform, 0).sum()
            is_good = is_good & ((excess < JUDGE_ABOVE) | (toss < (-error).exp()))
        return state._replace(
            **select(is_good, end, start.reversed())._asdict(),
            adaptation=state.adaptation.updated(excess),
            steps=steps,
            finished=steps >= self.steps_per_draw,
            statistics=MclmcStatistics(step_size, torch.where(is_good, error, 0), undone),
        )

    def warm_up(self, chains: Running, draws: int) -> None:
        for length, learns_metric in windows(draws, last=draws // 5):
            chains.set_in("adaptation", is_on=True, steps=0)
            if not learns_metric:
                chains.run(length)
                continue
            before = chains.state.metric.root
            z = adapt_metric(chains, length)
            root, step_size = chains.state.metric.root, chains.state.adaptation.step_size
            chains.set_in("adaptation", step_size=step_size * (before / root).log().mean(-1).exp())
            chains.set(decoherence_length=_decoherence_length(z / root[:, None], self.ridge_reach))
        chains.set_in("adaptation", is_on=self.keeps_adapting, steps=1e5)
        chains.set_in("statistics", undone_steps=0)

    def retune(self, chains: Running, draws: int | None) -> None:
        chains.set_in("adaptation", is_on=True, steps=0)
        chains.run(200 if draws is None else draws)
        chains.set_in("adaptation", is_on=self.keeps_adapting, steps=1e5)
        chains.set_in("statistics", undone_steps=0)

    def diagnose(self, state: MclmcState, draws: int) -> tuple[dict[str, Any], list[str]]:
        found, advice = judge_step_size(state.adaptation.step_size)
        undone, steps = int(state.statistics.undone_steps.sum()), draws * self.steps_per_draw
        if state.statistics.undone_steps.max() > 0.05 * steps:
            advice.append(
                f"{undone} of {steps * len(state.position)} steps met a NaN or a large energy "
                "error and were undone. Raise num_warmup, put any hard limit into a site's "
                "support, or use NUTS."
            )
        return found | {"bad_steps": undone}, advice
