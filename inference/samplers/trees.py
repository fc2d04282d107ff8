"""NUTS's trees, as the stages of a state machine that takes one leapfrog step a call.

No chain waits for another's tree. The trajectory doubles at its `tip`; to grow the other way, the
two ends swap. Each end's momentum points outwards. Leaves are `stride` steps apart, and between
them only `leap` and `evaluate` run.
"""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Noise, Stage, Stages, select
from .adaptation import AcceptanceControl
from .metric import Metric

_DIVERGES_ABOVE = 1000.0
_LARGEST_LOG_WEIGHT = 600.0  # so that weights can be added as they are
_JITTER = 0.15
_SMALLEST_JUDGED = 4  # leaves; a smaller tree is not asked whether it has turned


class Draw(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    energy: Tensor


class End(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    energy: Tensor
    momentum: Tensor


class Trajectory(NamedTuple):
    span: Tensor  # from the tail to the tip, whitened, in step sizes
    step_size: Tensor
    first_energy: Tensor
    weight: Tensor  # this and the next two leave out the half that is being built
    leaves: Tensor
    depth: Tensor
    new_leaves: Tensor
    acceptance_sum: Tensor


class Half(NamedTuple):
    """The subtree that will double the trajectory."""

    weight: Tensor
    leaves: Tensor
    choice: Tensor  # a uniform number, stretched back to (0, 1) after each use
    has_diverged: Tensor
    is_broken: Tensor


class Openings(NamedTuple):
    """A row for each size of subtree, from the first leaf of the one that is open."""

    momentum: Tensor
    span: Tensor


class Due(NamedTuple):
    """The stages that this step needs."""

    steps_taken: Tensor  # towards the next leaf
    leaf: Tensor
    opening: Tensor  # for each size of subtree
    closing: Tensor
    joining: Tensor


class Pace(NamedTuple):
    stride: Tensor  # leapfrog steps from leaf to leaf
    first_depth: Tensor  # the doublings that a stride stands for
    last_depth: Tensor


class NutsStatistics(NamedTuple):
    diverging: Tensor
    tree_depth: Tensor
    n_steps: Tensor
    acceptance_rate: Tensor
    step_size: Tensor
    divergences: Tensor  # since the warm-up, whether or not their draws were kept
    full_trees: Tensor  # likewise


class NutsState(NamedTuple):
    position: Tensor  # the first four fields are the draw so far
    log_density: Tensor
    gradient: Tensor
    energy: Tensor
    tip: End
    tail: End
    trajectory: Trajectory
    half: Half
    candidate: Draw  # the half's
    openings: Openings
    due: Due
    finished: Tensor
    statistics: NutsStatistics
    adaptation: AcceptanceControl
    pace: Pace
    metric: Metric  # last, so that no other field moves when its shapes change


def first_state(draw: Draw, step_size: Tensor, metric: Metric, depth: int) -> NutsState:
    zero = torch.zeros_like(draw.log_density)
    end, no, levels = End(*draw, draw.position), zero > 0, max(depth - 2, 1)
    rows = draw.position.expand(levels, -1)
    return NutsState(
        *draw,
        tip=end,
        tail=end,
        trajectory=Trajectory(draw.position, draw.position.new_zeros(()), *[zero] * 6),
        half=Half(zero, zero, zero, no, no),
        candidate=draw,
        openings=Openings(rows, rows),
        due=Due(zero, ~no, no.expand(levels), no.expand(levels), no),
        finished=~no,
        statistics=NutsStatistics(no, zero, zero, zero, zero, zero, zero),
        adaptation=AcceptanceControl(step_size, zero, zero, zero),
        pace=Pace(zero + 1, zero, zero + depth),
        metric=metric,
    )


@cache
def stages(judges_each_step: bool) -> Stages:
    return Stages(
        (
            Stage(begin, when="finished"),
            Stage(leap),
            Stage(evaluate),
            Stage(land, when="due.leaf"),
            Stage(partial(add_leaf, judges_each_step=judges_each_step), when="due.leaf"),
            Stage(open_subtrees, when="due.opening", over="openings"),
            Stage(close_subtrees, when="due.closing", over="openings"),
            Stage(join, when="due.joining"),
        )
    )


def _energy(log_density: Tensor, momentum: Tensor) -> Tensor:
    return 0.5 * (momentum * momentum).sum(dtype=torch.float64) - log_density


def begin(density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
    """A tree of one leaf. Its momentum is as likely to point either way, so it grows forwards."""
    energy = _energy(state.log_density, noise.normal)
    tip, zero = End(*state[:3], energy, noise.normal), torch.zeros_like(energy)
    one, span = zero + 1, torch.zeros_like(noise.normal)
    # With a fixed step, a direction whose period divides the stride would never move.
    jitter = where(state.pace.stride > 1, 1 - _JITTER + 2 * _JITTER * noise.uniform[0], 1)
    size = (state.adaptation.step_size * jitter).to(span.dtype)
    return state._replace(
        energy=energy,
        tip=tip,
        tail=tip._replace(momentum=-noise.normal),
        trajectory=Trajectory(span, size, energy, one, one, state.pace.first_depth, zero, zero),
        finished=torch.zeros_like(state.finished),
    )


def leap(density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
    """A kick and a drift. Between leaves, the half kicks of two leapfrog steps are one."""
    tip, due, size = state.tip, state.due, state.trajectory.step_size
    momentum = tip.momentum + where(due.leaf, 0.5 * size, size) * state.metric.force(tip.gradient)
    position = tip.position + size * state.metric.velocity(momentum)
    steps = where(due.leaf, 1, due.steps_taken + 1)
    return state._replace(
        tip=tip._replace(position=position, momentum=momentum),
        trajectory=state.trajectory._replace(span=state.trajectory.span + momentum),
        due=due._replace(steps_taken=steps, leaf=steps >= state.pace.stride),
    )


def evaluate(density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
    value, gradient = density(state.tip.position)
    return state._replace(tip=state.tip._replace(log_density=value, gradient=gradient))


def land(density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
    """The last half kick before a leaf."""
    tip, size = state.tip, state.trajectory.step_size
    momentum = tip.momentum + 0.5 * size * state.metric.force(tip.gradient)
    return state._replace(tip=tip._replace(momentum=momentum))


def add_leaf(
    density: ChainDensity, state: NutsState, noise: Noise, *, judges_each_step: bool
) -> NutsState:
    path, half = state.trajectory, state.half
    tip = state.tip._replace(energy=_energy(state.tip.log_density, state.tip.momentum))
    gain = path.first_energy - tip.energy
    is_sound = (gain > -_DIVERGES_ABOVE) & (gain < torch.inf)
    weight = gain.clamp(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT).exp()
    accepted = (-(tip.energy - state.tip.energy).abs()).exp() if judges_each_step else weight
    total = half.weight + weight
    share = weight / total
    is_chosen = half.choice < share
    choice = where(is_chosen, half.choice, half.choice - share) / where(is_chosen, share, 1 - share)

    # Subtrees of 4, 8, … leaves open and close as the count passes their multiples.
    leaves, has_diverged = half.leaves + 1, ~is_sound
    sizes = _SMALLEST_JUDGED * 2.0 ** torch.arange(len(state.due.opening), device=gain.device)
    passed, reached = half.leaves / sizes, leaves / sizes
    return state._replace(
        tip=tip,
        trajectory=path._replace(
            new_leaves=path.new_leaves + 1,
            acceptance_sum=path.acceptance_sum + where(is_sound, accepted.clamp(max=1), 0),
        ),
        half=Half(total, leaves, choice, has_diverged, has_diverged),
        candidate=select(is_chosen, Draw(*tip[:4]), state.candidate),
        due=state.due._replace(
            opening=(passed == passed.floor()) & (sizes <= path.leaves),
            closing=reached == reached.floor(),
            joining=has_diverged | (leaves >= path.leaves),
        ),
    )


def open_subtrees(density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
    here, opens = Openings(state.tip.momentum, state.trajectory.span), state.due.opening
    return state._replace(
        openings=select(opens[:, None], here, state.openings),
        due=state.due._replace(opening=torch.zeros_like(opens)),
    )


def close_subtrees(density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
    first, due = state.openings, state.due
    span = state.trajectory.span - first.span
    turns = (due.closing & _turns(span, first.momentum, state.tip.momentum, state.pace)).any()
    return state._replace(
        half=state.half._replace(is_broken=state.half.is_broken | turns),
        due=due._replace(closing=torch.zeros_like(due.closing), joining=due.joining | turns),
    )


def join(density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
    """Add the half, unless it broke. Then finish the draw, or choose the next half's side."""
    path, half, tip, tail, pace = state.trajectory, state.half, state.tip, state.tail, state.pace
    uniform = noise.uniform[1:].view(3, -1)
    depths = torch.arange(uniform.shape[1], device=uniform.device)
    toss, side, choice = where(depths == path.depth, uniform, 0).sum(-1)
    joins, swaps = ~half.is_broken, side < 0.5
    moves = joins & (toss * path.weight < half.weight)
    leaves, depth = 2 * path.leaves, path.depth + 1
    is_full = joins & (depth >= pace.last_depth)
    turns = (leaves >= _SMALLEST_JUDGED) & _turns(path.span, -tail.momentum, tip.momentum, pace)
    finished = half.is_broken | is_full | turns

    acceptance, tuning = path.acceptance_sum / path.new_leaves, state.adaptation
    zero, counted = torch.zeros_like(choice), state.statistics
    return state._replace(
        **select(moves, state.candidate, Draw(*state[:4]))._asdict(),
        tip=select(swaps, tail, tip),
        tail=select(swaps, tip, tail),
        trajectory=path._replace(
            span=where(swaps, -path.span, path.span),
            weight=path.weight + half.weight,
            leaves=leaves,
            depth=depth,
        ),
        half=half._replace(weight=zero, leaves=zero, choice=choice),
        due=state.due._replace(joining=torch.zeros_like(finished)),
        finished=finished,
        statistics=NutsStatistics(
            half.has_diverged,
            depth,
            path.new_leaves * pace.stride,
            acceptance,
            tuning.step_size,
            counted.divergences + half.has_diverged,
            counted.full_trees + is_full,
        ),
        adaptation=select(finished, tuning.updated(acceptance), tuning),
    )


def _turns(span: Tensor, first: Tensor, last: Tensor, pace: Pace) -> Tensor:
    """Whether either end has stopped moving away from the other.

    In a round posterior a doubling can leap from under half an orbit to just over a whole one. The
    ends then move apart again, but are too near for momenta that are so alike.
    """
    least = 1.5 * pace.stride * (first * last).sum(-1).clamp(min=0)
    return ((span * first).sum(-1) <= least) | ((span * last).sum(-1) <= least)
