"""The Metropolis-adjusted microcanonical sampler (Robnik, Cohn-Gordon and Seljak 2025).

A draw follows MCLMC's dynamics from a fresh direction, and accepts the end with probability
min(1, exp(−energy error)), so it is exact. All chains take the same trajectory length in each draw,
and so move in step. Times are in NUTS's units: each whitened coordinate has a speed of about 1.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Noise, Stage, Stages, select
from .adaptation import AcceptanceControl, agreed_step_size, judge_step_size
from .base import Running, Sampler
from .integrators import OUTER_KICK, Phase, isokinetic_kick, unit
from .learning import modes
from .metric import DiagonalMetric, Metric
from .nuts import Nuts

# At a constant speed an unstable trajectory cannot run away, so its energy error stays modest.
_DIVERGES_ABOVE, _STRAINED_ABOVE = 20.0, 6.0
_MOST_STEPS = 512  # of two gradients each
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples cover (0, 1) evenly
_ROUNDS, _ROUND_DRAWS = 3, 20
_STUCK_AFTER = 30  # rejections in a row
_TURN = 1.65  # radians, in a draw; further gives better means but much worse variances


class Flight(NamedTuple):
    """How far a trajectory has got."""

    drift: Tensor  # the distance between two gradients
    kick: Tensor  # the next one, as a share of a step of two drifts
    drifts_left: Tensor
    kinetic: Tensor  # the energy gained so far
    has_landed: Tensor
    phase: Tensor  # in (0, 1): the length, from half to one and a half of the mean


class MamsStatistics(NamedTuple):
    diverging: Tensor
    energy_error: Tensor
    n_steps: Tensor
    acceptance_rate: Tensor
    step_size: Tensor
    divergences: Tensor  # since the warm-up, whether or not their draws were kept
    rejections: Tensor  # in a row
    longest_wait: Tensor


class MamsState(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    tip: Phase
    flight: Flight
    finished: Tensor
    statistics: MamsStatistics
    adaptation: AcceptanceControl  # of the time between two gradients
    length: Tensor  # of a trajectory, on average
    metric: Metric


@dataclass(frozen=True)
class Mams(Sampler):
    """The Metropolis-adjusted microcanonical sampler, which is exact.

    NUTS runs most of its warm-up, and learns the metric.

    Args:
        target_accept_prob: By default 0.9, and shorter steps if draws then come near to diverging.
        full_mass: True for a dense metric, False for a diagonal one, or "low_rank". By default the
            warm-up chooses.

    Example:
        posterior = pp.sample(model, x, y, method=Mams(target_accept_prob=0.95))
    """

    target_accept_prob: float | None = None
    full_mass: bool | Literal["low_rank"] | None = None

    statistics = (
        "log_density",
        "energy_error",
        "diverging",
        "n_steps",
        "acceptance_rate",
        "step_size",
    )
    adapted = ("adaptation", "length", "metric")
    scratch = ("tip",)
    learns_coordinates = True

    def __post_init__(self) -> None:
        Nuts(self.target_accept_prob, full_mass=self.full_mass)  # which checks them

    def init(self, density: ChainDensity, position: Tensor) -> MamsState:
        if len(position) < 2:
            raise ValueError("MAMS needs at least two latent dimensions. Use NUTS instead.")
        tip = Phase(position, *density(position), position)
        zero = torch.zeros_like(tip.log_density)
        return MamsState(
            *tip[:3],
            tip=tip,
            flight=Flight(zero, zero, zero, zero, zero > 0, zero),
            finished=zero == 0,
            statistics=MamsStatistics(zero > 0, zero, zero, zero, zero, zero, zero, zero),
            adaptation=AcceptanceControl(zero + 0.1, zero, zero, zero),
            length=zero + 1,
            metric=DiagonalMetric.identity(position),
        )

    @property
    def step(self) -> Stages:  # type: ignore[override]
        return Stages(
            (
                Stage(_take_off, when="finished"),
                Stage(_fly),
                Stage(_evaluate),
                Stage(_land, when="flight.has_landed"),
            )
        )

    def warm_up(self, chains: Running, draws: int) -> None:
        each = _round_draws(draws)
        self._lend(chains).warm_up(chains, draws - 2 * _ROUNDS * each)
        self._take_over(chains, each, settles=False)

    def settle(self, chains: Running, most: int) -> None:
        self._lend(chains).settle(chains, most - 3 * _ROUNDS * _ROUND_DRAWS)
        self._take_over(chains, _ROUND_DRAWS, settles=True)

    def retune(self, chains: Running, draws: int | None) -> None:
        if draws is not None and not _round_draws(draws):
            chains.run(draws)
            return
        each = _ROUND_DRAWS if draws is None else _round_draws(draws)
        learnt, nuts = chains.state, self._lend(chains)
        chains.set(metric=learnt.metric)
        chains.set_in("adaptation", step_size=learnt.adaptation.step_size)
        nuts.retune(chains, draws and draws - 2 * _ROUNDS * each)
        self._take_over(chains, each, settles=draws is None)

    def _lend(self, chains: Running) -> Nuts:
        chains.become(nuts := Nuts(0.8, full_mass=self.full_mass))
        return nuts

    def _take_over(self, chains: Running, draws: int, *, settles: bool) -> None:
        """From NUTS, and tune what is left in rounds of so many draws."""
        learnt = chains.state
        step_size = learnt.adaptation.step_size
        length = (learnt.statistics.n_steps * step_size / 2).clamp(min=1).log().mean().exp()
        chains.become(self)
        chains.set(metric=learnt.metric, length=length)
        chains.set_in("adaptation", step_size=step_size)
        for _ in range(_ROUNDS if draws else 0):
            self._tune(chains, draws, least=step_size.cpu() / 4)
        for _ in range(_ROUNDS if draws else 0):
            trial = chains.run(2 * draws if settles else draws, fields=("energy_error",))
            errors = trial["energy_error"]
            is_strained = (errors.isfinite() & (errors > _STRAINED_ABOVE)).any()
            if is_strained and self.target_accept_prob is None:
                chains.set_in("adaptation", step_size=0.7 * chains.state.adaptation.step_size)
            elif settles:
                break
        chains.set_in("statistics", divergences=0, rejections=0, longest_wait=0)

    def _tune(self, chains: Running, draws: int, least: Tensor) -> None:
        """At a wall or a jump shorter steps are refused just as often, so they have a `least`."""
        target = self.target_accept_prob or 0.9
        chains.set_in("adaptation", target=target, gain=0.3 / (1 - target) ** 0.75, draws=0)
        seen = chains.run(draws, fields=("position", "gradient", "step_size"))
        z, gradient, tried = (x.cpu().double() for x in seen.values())
        groups, length = modes(z, gradient), chains.state.length.cpu().clone()
        for group in groups:
            length[group] = length[group].mean() * _stretch(z[group])
        step_size = agreed_step_size(tried, groups).clamp(least, length)
        chains.set(length=length.minimum(2 * _MOST_STEPS * step_size))
        chains.set_in("adaptation", step_size=step_size, gain=0)

    def diagnose(self, state: MamsState, draws: int) -> tuple[dict[str, Any], list[str]]:
        found, advice = judge_step_size(state.adaptation.step_size)
        remedy = "so part of the posterior may be missed. Raise target_accept_prob, or use NUTS."
        if diverged := int(state.statistics.divergences.sum()):
            advice.append(f"{diverged} of {draws * len(state.position)} draws diverged, {remedy}")
        elif (wait := int(state.statistics.longest_wait.max())) >= _STUCK_AFTER:
            advice.append(f"A chain was stuck for {wait} draws in a row, {remedy}")
        return found | {"bad_steps": diverged, "divergences": diverged}, advice


def _take_off(density: ChainDensity, state: MamsState, noise: Noise) -> MamsState:
    phase = state.flight.phase + _GOLDEN
    phase = phase - phase.floor()
    time, step_size = (0.5 + phase) * state.length, state.adaptation.step_size
    drifts = 2 * (time / (2 * step_size)).ceil().clamp(1, _MOST_STEPS)
    drift = (time / drifts).minimum(step_size) * math.sqrt(len(state.position))
    zero = torch.zeros_like(phase)
    return state._replace(
        tip=Phase(*state[:3], unit(noise.normal)),
        flight=Flight(drift, zero + OUTER_KICK, drifts, zero, zero > 0, phase),
        finished=zero > 0,
        statistics=state.statistics._replace(n_steps=drifts, step_size=step_size),
    )


def _kicked(state: MamsState) -> tuple[Tensor, Tensor]:
    tip, flight = state.tip, state.flight
    time = (2 * flight.drift * flight.kick).to(tip.momentum.dtype)
    return isokinetic_kick(tip.momentum, state.metric.force(tip.gradient), time)


def _fly(density: ChainDensity, state: MamsState, noise: Noise) -> MamsState:
    """A kick and a drift of the two-stage splitting. Between two steps, their kicks are one."""
    tip, flight = state.tip, state.flight
    momentum, gained = _kicked(state)
    position = tip.position + flight.drift.to(momentum.dtype) * state.metric.velocity(momentum)
    left = flight.drifts_left - 1
    kick = where(
        left / 2 == (left / 2).floor(), 2 * OUTER_KICK, torch.full_like(left, 1 - 2 * OUTER_KICK)
    )
    return state._replace(
        tip=tip._replace(position=position, momentum=momentum),
        flight=flight._replace(
            kick=where(left > 0, kick, OUTER_KICK),
            drifts_left=left,
            kinetic=flight.kinetic + gained,
            has_landed=left <= 0,
        ),
    )


def _evaluate(density: ChainDensity, state: MamsState, noise: Noise) -> MamsState:
    value, gradient = density(state.tip.position)
    return state._replace(tip=state.tip._replace(log_density=value, gradient=gradient))


def _land(density: ChainDensity, state: MamsState, noise: Noise) -> MamsState:
    tip, counted = state.tip, state.statistics
    error = state.flight.kinetic + _kicked(state)[1] - (tip.log_density - state.log_density)
    is_sound = error.abs() < torch.inf
    acceptance = where(is_sound, (-error).clamp(max=0).exp(), 0)
    accepts, diverging = noise.uniform[0] < acceptance, ~is_sound | (error > _DIVERGES_ABOVE)
    rejections = where(accepts, 0, counted.rejections + 1)
    position, log_density, gradient = select(accepts, tip[:3], state[:3])
    return state._replace(
        position=position,
        log_density=log_density,
        gradient=gradient,
        finished=torch.ones_like(accepts),
        statistics=counted._replace(
            diverging=diverging,
            energy_error=error,
            acceptance_rate=acceptance,
            divergences=counted.divergences + diverging,
            rejections=rejections,
            longest_wait=counted.longest_wait.maximum(rejections),
        ),
        adaptation=state.adaptation.updated(acceptance),
    )


def _stretch(z: Tensor) -> float:
    """How much longer trajectories should be, for the slowest coordinate to forget its last draw.

    One that turns through an angle θ in each draw has an autocorrelation of cos θ.
    """
    chains, draws, size = z.shape
    jumps = z.diff(dim=1).square().mean((0, 1)) / z.var(1).mean(0)
    luck = math.sqrt(2 * math.log(size) / (chains * draws))  # of the worst among so many
    correlation = 1 - float(jumps.nan_to_num(2).min()) / 2
    correlation -= luck * (1 - correlation**2)
    return min(max(_TURN / math.acos(min(max(correlation, -1), 0.99)), 0.6), 2)


def _round_draws(warm_up: int) -> int:
    return min(warm_up // 16, 2 * _ROUND_DRAWS) if warm_up >= 64 else 0
