"""Hamiltonian Monte Carlo with trajectories of a given length, and a warm-up of its own."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Noise
from .adaptation import AcceptanceControl, judge_step_size
from .base import Running, Sampler, select
from .integrators import Phase, leapfrog
from .learning import Kind
from .metric import DiagonalMetric, Metric
from .warmup import Lesson, learn_metric

_DIVERGES_ABOVE = 1000.0
_MOST_STEPS = 1024  # where the step size is tuned, since that may start out tiny
_GAIN = 2.0


class HmcStatistics(NamedTuple):
    diverging: Tensor
    n_steps: Tensor
    acceptance_rate: Tensor
    step_size: Tensor
    divergences: Tensor  # since the warm-up


class TunedHmcState(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    tip: Phase
    first_energy: Tensor
    finished: Tensor
    adaptation: AcceptanceControl
    statistics: HmcStatistics
    metric: Metric


@dataclass(frozen=True)
class TunedHmc(Sampler):
    """Where the step size is tuned, each trajectory is from a half to one and a half times the
    `trajectory_length`. One of exactly 2π would bring a Gaussian's chain back to where it began.
    """

    trajectory_length: float = 2 * math.pi
    step_size: float = 1.0
    adapt_step_size: bool = True
    adapt_mass_matrix: bool = True
    full_mass: bool = False
    target_accept_prob: float = 0.8
    min_stepsize: float = 1e-10
    max_stepsize: float = 1e10

    statistics = ("log_density", "diverging", "n_steps", "acceptance_rate", "step_size")
    adapted = ("adaptation", "metric")
    scratch = ("tip", "first_energy")

    def __post_init__(self) -> None:
        for name in ("trajectory_length", "step_size", "min_stepsize", "max_stepsize"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")
        if self.min_stepsize > self.max_stepsize:
            raise ValueError("min_stepsize must not be above max_stepsize.")
        if not 0 < self.target_accept_prob < 1:
            raise ValueError(
                f"target_accept_prob must be in (0, 1), not {self.target_accept_prob}."
            )

    def noise(self, size: int) -> tuple[int, int]:
        return size, 2

    def init(self, density: ChainDensity, position: Tensor) -> TunedHmcState:
        tip = Phase(position, *density(position), position)
        zero = torch.zeros_like(tip.log_density)
        return TunedHmcState(
            *tip[:3],
            tip=tip,
            first_energy=zero,
            finished=zero == 0,
            adaptation=AcceptanceControl(zero + self.step_size, zero, zero, zero),
            statistics=HmcStatistics(zero > 0, zero, zero, zero, zero),
            metric=DiagonalMetric.identity(position),
        )

    def step(self, density: ChainDensity, state: TunedHmcState, noise: Noise) -> TunedHmcState:
        start, size = Phase(*state[:3], noise.normal), state.adaptation.step_size
        length = self.trajectory_length / size
        if self.adapt_step_size:
            size = size.clamp(self.min_stepsize, self.max_stepsize)
            length = (self.trajectory_length / size).clamp(max=_MOST_STEPS) * (
                0.5 + noise.uniform[0]
            )
        first_energy = where(state.finished, start.hamiltonian(), state.first_energy)
        tip = leapfrog(density, state.metric, select(state.finished, start, state.tip), size)

        steps = where(state.finished, 0, state.statistics.n_steps) + 1
        gain = first_energy - tip.hamiltonian()
        finished = (steps + 1 > length + 1e-9) | ~gain.isfinite()
        acceptance = where(gain.isfinite(), gain.clamp(max=0).exp(), 0)
        diverging = finished & ~(gain.isfinite() & (gain > -_DIVERGES_ABOVE))
        tuned = state.adaptation._replace(step_size=size).updated(acceptance)
        return TunedHmcState(
            *select(finished & (noise.uniform[1] < acceptance), tip[:3], state[:3]),
            tip=tip,
            first_energy=first_energy,
            finished=finished,
            adaptation=select(finished, tuned, state.adaptation),
            statistics=HmcStatistics(
                diverging, steps, acceptance, size, state.statistics.divergences + diverging
            ),
            metric=state.metric,
        )

    def warm_up(self, chains: Running, draws: int) -> None:
        last = min(max(draws // 5, 30), draws) if self.adapt_mass_matrix else draws

        def after(lesson: Lesson) -> None:
            self._tune_from(
                chains, chains.state.adaptation.step_size * lesson.step_ratio.clamp(max=10)
            )

        self._tune_from(chains, chains.state.adaptation.step_size)
        kind: Kind = "dense" if self.full_mass else "diagonal"
        learn_metric(chains, draws - last, after, kind=kind, pools=False)
        self.retune(chains, last)

    def retune(self, chains: Running, draws: int | None) -> None:
        if draws := 100 if draws is None else draws:
            self._tune_from(chains, chains.state.adaptation.step_size)
            sizes = chains.run(draws, fields=("step_size",))["step_size"]
            self._tune_from(chains, sizes[:, draws // 2 :].log().mean(1).exp())
        chains.set_in("adaptation", gain=0)
        chains.set_in("statistics", divergences=0)

    def _tune_from(self, chains: Running, step_size: Tensor) -> None:
        if self.adapt_step_size:
            chains.set_in(
                "adaptation",
                step_size=step_size,
                target=self.target_accept_prob,
                gain=_GAIN,
                draws=0,
            )

    def diagnose(self, state: TunedHmcState, draws: int) -> tuple[dict[str, Any], list[str]]:
        sizes = state.adaptation.step_size
        found, advice = judge_step_size(sizes) if self.adapt_step_size else ({}, [])
        if diverged := int(state.statistics.divergences.sum()):
            remedy = "Raise target_accept_prob" if self.adapt_step_size else "Lower step_size"
            advice.append(
                f"{diverged} of {draws * len(sizes)} draws diverged, so part of the posterior may "
                f"be missed. {remedy}, and non-centre hierarchical priors."
            )
        if self.adapt_step_size and self.trajectory_length > _MOST_STEPS * sizes.min():
            advice.append(
                f"Trajectories were cut to about {_MOST_STEPS} steps, short of trajectory_length. "
                "Standardise the data, or try full_mass=True."
            )
        return found | {"bad_steps": diverged, "divergences": diverged}, advice
