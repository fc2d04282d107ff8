"""MCLMC on a long table: one gradient from every row for a draw, and minibatches in between.

A draw is a leapfrog trajectory from the last draw, its anchor. The first and last kicks are exact.
The others take the anchor's gradient plus the change in a batch's gradient since the anchor (a
control variate), in which most of the batch's noise cancels. Both ends have the exact density, so
the energy error is known, with all the harm that the noise has done. The step size holds it down.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.contract import ChainDensity, Noise, Stage, Stages
from .adaptation import EnergyControl, judge_step_size, windows
from .base import Running, Sampler, select
from .batches import Cycle, on_batch
from .integrators import Phase, isokinetic_kick, unit
from .mclmc import JUDGE_ABOVE, UNDO_ABOVE, MclmcStatistics
from .metric import DiagonalMetric
from .rotation import Rotation

_DECOHERENCE = 2.0  # the distance over which the momentum is forgotten, in radii √d
_MOST_KEPT = 64  # draws of a window
_SEARCHES = 5  # draws in which the chains look for a step size together


class Course(NamedTuple):
    """Where a draw stands. It takes two evaluations for each kick, and then one for each batch."""

    done: Tensor
    kicks: Tensor
    cycle: Cycle  # of the kicks' batches
    step_size: Tensor
    kinetic: Tensor  # the energy gained so far


class AnchoredState(NamedTuple):
    position: Tensor
    log_density: Tensor  # these two are sums over the batches so far, and exact between draws
    gradient: Tensor
    momentum: Tensor
    anchor: Phase
    axes: Tensor
    root: Tensor  # of the metric, which is diagonal along the axes
    adaptation: EnergyControl
    energy_variance: Tensor
    course: Course
    kicking: Tensor
    finished: Tensor
    statistics: MclmcStatistics


def _kicked(rotation: Rotation, state: AnchoredState, share: float) -> AnchoredState:
    course = state.course
    force, time = state.root * rotation.onto(state.axes, state.gradient), share * course.step_size
    momentum, gained = isokinetic_kick(state.momentum, force, time)
    return state._replace(
        momentum=momentum, course=course._replace(kinetic=course.kinetic + gained)
    )


def _drifted(rotation: Rotation, state: AnchoredState) -> AnchoredState:
    move = state.course.step_size * rotation.back(state.axes, state.root * state.momentum)
    return state._replace(position=state.position + move)


def _begin(
    rotation: Rotation, density: ChainDensity, state: AnchoredState, noise: Noise
) -> AnchoredState:
    # Without the jitter a trajectory could be just long enough to come back, every time.
    step_size = state.adaptation.step_size * (0.8 + 0.4 * noise.uniform[0].to(state.position))
    radius = len(state.position) ** 0.5
    fading = 2 * (1 + state.course.kicks) * step_size / (_DECOHERENCE * radius)
    momentum = unit(state.momentum + fading.clamp(max=20).expm1().sqrt() / radius * noise.normal)
    course = state.course._replace(
        done=torch.zeros_like(step_size),
        step_size=step_size,
        kinetic=torch.zeros_like(state.log_density),
    )
    anchor = Phase(state.position, state.log_density, state.gradient, momentum)
    state = state._replace(momentum=momentum, anchor=anchor, course=course)
    return _drifted(rotation, _kicked(rotation, state, 0.5))


def _evaluate(density: ChainDensity, state: AnchoredState, noise: Noise) -> AnchoredState:
    course, count = state.course, state.course.cycle.end
    summed = course.done - 2 * course.kicks  # batches, if the kicks are over
    is_summing = summed >= 0
    at_anchor = ~is_summing & (course.done % 2 == 0)
    value, gradient = on_batch(
        density,
        torch.where(at_anchor, state.anchor.position, state.position),
        torch.where(is_summing, summed, course.cycle.batch),
    )
    so_far = torch.where(summed == 0, 0, state.gradient)
    so_far = torch.where(at_anchor, state.anchor.gradient, so_far)
    share = torch.where(is_summing, 1 / count, torch.where(at_anchor, -1, 1))
    return state._replace(
        log_density=torch.where(summed > 0, state.log_density, 0) + value / count,
        gradient=so_far + share * gradient,
        course=course._replace(done=course.done + 1),
        kicking=~is_summing & ~at_anchor,
        finished=summed + 1 == count,
    )


def _kick(
    rotation: Rotation, density: ChainDensity, state: AnchoredState, noise: Noise
) -> AnchoredState:
    state = state._replace(course=state.course._replace(cycle=state.course.cycle.following()))
    return _drifted(rotation, _kicked(rotation, state, 1))


def _end(
    rotation: Rotation, density: ChainDensity, state: AnchoredState, noise: Noise
) -> AnchoredState:
    moved, anchor = _kicked(rotation, state, 0.5), state.anchor
    error = (moved.course.kinetic - (state.log_density - anchor.log_density)).to(state.gradient)
    # No step is short enough to cure the rounding of a sum over a million rows.
    rounding = torch.finfo(error.dtype).eps * anchor.log_density.to(error)
    excess = error.square() / (len(state.position) * state.energy_variance + rounding.square())
    is_sane = excess < UNDO_ABOVE
    is_good = is_sane & ((excess < JUDGE_ABOVE) | (noise.uniform[1] < (-error).exp()))
    undone = state.statistics.undone_steps + ~is_sane
    return state._replace(
        **select(is_good, Phase(*moved[:4]), anchor.reversed())._asdict(),
        adaptation=state.adaptation.updated(excess),
        statistics=MclmcStatistics(state.adaptation.step_size, error, undone),
    )


@lru_cache(maxsize=16)
def _stages(rotation: Rotation) -> Stages:
    begin, kick, end = (partial(update, rotation) for update in (_begin, _kick, _end))
    return Stages(
        (Stage(begin, "finished"), Stage(_evaluate), Stage(kick, "kicking"), Stage(end, "finished"))
    )


@dataclass(frozen=True)
class AnchoredMclmc(Sampler):
    """Its chains must be `set` to their exact density and gradient, and to a `root`."""

    rotation: Rotation
    batches: int
    kicks: int  # by minibatches, in a draw
    energy_variance: float = 5e-4

    statistics = ("log_density", "step_size", "energy_error")
    is_exact = False

    @property
    def step(self) -> Stages:  # type: ignore[override]
        return _stages(self.rotation)

    @property
    def steps_per_draw(self) -> int:  # type: ignore[override]
        return self.batches + 2 * self.kicks

    def noise(self, size: int) -> tuple[int, int]:
        return size - 1, 2

    def init(self, density: ChainDensity, position: Tensor) -> AnchoredState:
        position = position[:-1]
        zeros, zero = torch.zeros_like(position), position.new_zeros(())
        start = Phase(position, zero.double(), zeros, zeros)
        first_step = min(1 / (1 + self.kicks), 0.1) * len(position) ** 0.25
        cycle = Cycle.of(self.batches, position)
        return AnchoredState(
            *start,
            anchor=start,
            axes=self.rotation.identity(position),
            root=zeros + 1,
            adaptation=EnergyControl(zero + first_step, is_on=zero > 0, steps=zero),
            energy_variance=zero + self.energy_variance,
            course=Course(zero, zero + self.kicks, cycle, zero, zero.double()),
            kicking=zero > 0,
            finished=zero == 0,
            statistics=MclmcStatistics(zero, zero, zero),
        )

    def warm_up(self, chains: Running, draws: int) -> None:
        """Draws may be few, so the first step size comes from the errors of all the chains."""
        searches = min(_SEARCHES, draws) if not chains.draws else 0
        for _ in range(searches):
            chains.run(1)
            state = chains.state
            errors = state.statistics.energy_error.nan_to_num(torch.inf).abs()
            wanted = 0.6 * (state.position.shape[1] * self.energy_variance) ** 0.5
            factor = (wanted / errors.quantile(0.5, interpolation="higher")) ** (1 / 3)
            chains.set_in("adaptation", step_size=state.adaptation.step_size * factor.clamp(0.2, 3))
        for length, learns_metric in windows(draws - searches, last=draws // 5):
            chains.set_in("adaptation", is_on=True, steps=0)
            if learns_metric:
                self._learn_metric(chains, length)
            else:
                chains.run(length)
        chains.set_in("adaptation", steps=1e3)
        chains.set_in("statistics", undone_steps=0)

    def _learn_metric(self, chains: Running, draws: int) -> None:
        thin = math.ceil(draws / _MOST_KEPT)
        chains.run(draws % thin)
        window, state = chains.run(draws // thin, thin, ("position", "gradient")), chains.state
        along = (self.rotation.onto(state.axes[:, None], x) for x in window.values())
        root = DiagonalMetric(state.root).fitted(*along).root.to(state.root)
        change = (state.root / root).log().mean(-1).exp()
        chains.set(root=root)
        chains.set_in("adaptation", step_size=state.adaptation.step_size * change)

    def diagnose(self, state: AnchoredState, draws: int) -> tuple[dict[str, Any], list[str]]:
        found, advice = judge_step_size(state.adaptation.step_size * (1 + self.kicks))
        undone = int(state.statistics.undone_steps.sum())
        if state.statistics.undone_steps.max() > max(0.1 * draws, 2):
            advice.append(
                f"{undone} of {draws * len(state.position)} draws met a NaN or a large energy "
                "error and were undone. Raise num_warmup or batch_size, or put any hard limit "
                "into a site's support."
            )
        return found | {"bad_steps": undone}, advice
