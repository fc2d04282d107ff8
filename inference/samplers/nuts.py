"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

It is a state machine that takes one leapfrog step a call, so no chain waits for another's tree.
The trajectory doubles at its `tip`; to grow the other way, the two ends swap. Each end's momentum
points outwards.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Noise
from ..options import check_count
from .adaptation import DualAveraging, adapt_metric, judge_step_size, windows
from .base import Running, Sampler, select
from .integrators import Phase, leapfrog
from .metric import DenseMetric, DiagonalMetric, Metric

_DIVERGES_ABOVE = 1000.0
_TRIALS = 3
_POOLED = 8  # chains; a committee goes to its workers in multiples of this


class Draw(NamedTuple):
    position: Tensor
    log_density: Tensor
    gradient: Tensor
    energy: Tensor


class Trajectory(NamedTuple):
    tip: Phase
    tail: Phase
    momentum_sum: Tensor
    first_energy: Tensor
    log_weight: Tensor  # without the half that is being built
    depth: Tensor
    steps: Tensor
    half_length: Tensor  # 2 ** depth
    acceptance_sum: Tensor


class Half(NamedTuple):
    """The subtree that will double the trajectory."""

    candidate: Draw
    log_weight: Tensor
    steps: Tensor
    choice: Tensor  # a uniform number, stretched back to (0, 1) after each use
    opening_momenta: Tensor  # for each size of subtree, at the first leaf of the open one
    opening_sums: Tensor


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
    trajectory: Trajectory
    half: Half
    metric: Metric
    adaptation: DualAveraging
    finished: Tensor
    statistics: NutsStatistics


@dataclass(frozen=True)
class Nuts(Sampler):
    target_accept_prob: float | None = None  # None: 0.8, and shorter steps if draws then diverge
    max_tree_depth: int = 10
    full_mass: bool = False
    is_lenient: bool = False  # for callers who cannot tune it: speak only of many divergences
    judges_each_step: bool = False  # see `warm_up`

    statistics = (
        "log_density",
        "energy",
        "diverging",
        "tree_depth",
        "n_steps",
        "acceptance_rate",
        "step_size",
    )

    def __post_init__(self) -> None:
        check_count("max_tree_depth", self.max_tree_depth, 1)
        if self.max_tree_depth > 20:
            raise ValueError(f"max_tree_depth can be at most 20, not {self.max_tree_depth}.")
        if self.target_accept_prob is not None and not 0 < self.target_accept_prob < 1:
            raise ValueError(
                f"target_accept_prob must be in (0, 1), not {self.target_accept_prob}."
            )

    def noise(self, size: int) -> tuple[int, int]:
        return size, 3 * self.max_tree_depth

    def init(self, density: ChainDensity, position: Tensor) -> NutsState:
        start = Phase(position, *density(position), position)
        zero = torch.zeros_like(start.log_density)
        draw = Draw(*start[:3], zero)
        openings = position.expand(max(self.max_tree_depth - 1, 1), -1)
        step_size = (1 + start.gradient.norm().double()) ** -0.5
        return NutsState(
            *draw,
            trajectory=_trajectory_at(start),
            half=Half(draw, zero, zero, zero, openings, openings),
            metric=(DenseMetric if self.full_mass else DiagonalMetric).identity(position),
            adaptation=DualAveraging.starting_at(step_size, is_on=False),
            finished=zero == 0,
            statistics=NutsStatistics(zero > 0, zero, zero, zero, zero, zero, zero),
        )

    def step(self, density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
        fresh = _trajectory_at(Phase(*state[:3], noise.normal))
        path = select(state.finished, fresh, state.trajectory)
        draw = Draw(*state[:3], where(state.finished, fresh.first_energy, state.energy))
        depths = torch.arange(self.max_tree_depth, device=state.position.device)
        direction, choice, toss = where(depths == path.depth, noise.uniform.view(3, -1), 0).sum(-1)

        path, half = _begin_half(path, state.half, direction < 0.5, choice)
        leaf = leapfrog(density, state.metric, path.tip, state.adaptation.step_size)
        before = path
        path, half, diverging, turns = _add_leaf(path, half, leaf)
        if self.judges_each_step:
            error = (leaf.hamiltonian() - before.tip.hamiltonian()).abs()
            accepted = where(diverging, 0, (-error).exp())
            path = path._replace(acceptance_sum=before.acceptance_sum + accepted)

        is_broken = diverging | turns
        joins = (half.steps == path.half_length) & ~is_broken
        moves = joins & (toss < (half.log_weight - path.log_weight).exp())
        log_weight = torch.logaddexp(path.log_weight, half.log_weight)
        path = path._replace(
            log_weight=where(joins, log_weight, path.log_weight),
            depth=path.depth + (joins | is_broken),
            half_length=where(joins, 2 * path.half_length, path.half_length),
        )
        is_full = joins & (path.depth >= self.max_tree_depth)
        finished = is_broken | is_full | (joins & _has_turned(path))

        acceptance, tuning = path.acceptance_sum / path.steps, state.adaptation
        tuned = tuning.updated((self.target_accept_prob or 0.8) - acceptance)
        return state._replace(
            **select(moves, half.candidate, draw)._asdict(),
            trajectory=path,
            half=half._replace(steps=where(joins | is_broken, 0, half.steps)),
            adaptation=select(tuning.is_on & finished, tuned, tuning),
            finished=finished,
            statistics=NutsStatistics(
                diverging,
                path.depth,
                path.steps,
                acceptance,
                tuning.step_size,
                state.statistics.divergences + diverging,
                state.statistics.full_trees + is_full,
            ),
        )

    def warm_up(self, chains: Running, draws: int) -> None:
        """A trajectory that crosses a jump is often refused, however short its steps, so the usual
        acceptance rate would drive the step size to 0. There each step is judged alone.
        """

        def restart(step_size: Tensor, *, is_on: bool) -> None:
            chains.set(adaptation=DualAveraging.starting_at(step_size, is_on=is_on))

        if chains.density.may_jump:
            chains.switch(replace(self, judges_each_step=True))
        trial = draws // 25 if self.target_accept_prob is None else 0
        restart(chains.state.adaptation.step_size, is_on=True)
        for length, learns_metric in windows(draws - _TRIALS * trial, last=max(draws // 8, 15)):
            if learns_metric:
                adapt_metric(chains, length)
                restart(chains.state.adaptation.average.exp().clamp(min=0.1), is_on=True)
            else:
                chains.run(length)
        restart(chains.state.adaptation.average.exp(), is_on=False)
        if chains.density.may_jump:
            chains.switch(self)
        _shorten_while_diverging(chains, trial)
        chains.set_in("statistics", divergences=0, full_trees=0)

    def diagnose(self, state: NutsState, draws: int) -> tuple[dict[str, Any], list[str]]:
        found, advice = judge_step_size(state.adaptation.step_size)
        diverged, made = int(state.statistics.divergences.sum()), draws * len(state.position)
        if state.statistics.divergences.max() > (0.05 * draws if self.is_lenient else 0):
            remedy = "num_warmup" if self.is_lenient else "target_accept_prob towards 1"
            advice.append(
                f"{diverged} of {made} draws diverged, so part of the posterior may be missed. "
                f"Raise {remedy}, non-centre hierarchical priors, and put any hard limit into a "
                "site's support."
            )
        if not self.is_lenient and (full := int(state.statistics.full_trees.sum())) > 0.25 * made:
            advice.append(
                f"{full / made:.0%} of the trees stopped at max_tree_depth, which is slow but not "
                "wrong. Standardise the inputs, or try full_mass=True or a greater depth."
            )
        return found | {"bad_steps": diverged}, advice


def _trajectory_at(start: Phase) -> Trajectory:
    energy, zero = start.hamiltonian(), torch.zeros_like(start.log_density)
    return Trajectory(
        start, start.reversed(), start.momentum, energy, zero, zero, zero, zero + 1, zero
    )


def _begin_half(
    path: Trajectory, half: Half, goes_back: Tensor, choice: Tensor
) -> tuple[Trajectory, Half]:
    begins = half.steps == 0
    swaps = begins & goes_back
    path = path._replace(
        tip=select(swaps, path.tail, path.tip),
        tail=select(swaps, path.tip, path.tail),
        momentum_sum=where(swaps, -path.momentum_sum, path.momentum_sum),
    )
    log_weight = where(begins, -torch.inf, half.log_weight)
    return path, half._replace(log_weight=log_weight, choice=where(begins, choice, half.choice))


def _add_leaf(path: Trajectory, half: Half, leaf: Phase) -> tuple[Trajectory, Half, Tensor, Tensor]:
    """Also whether the leaf diverged, and whether it closed a subtree that turns back."""
    energy, momentum = leaf.hamiltonian(), leaf.momentum
    diverging = ~(energy.isfinite() & (energy - path.first_energy < _DIVERGES_ABOVE))
    log_weight = where(diverging, -torch.inf, path.first_energy - energy)
    half_log_weight = torch.logaddexp(half.log_weight, log_weight)
    share = (log_weight - half_log_weight).exp()
    is_chosen = half.choice < share

    # Subtrees of 2, 4, 8, … leaves open and close as the count passes their multiples.
    levels = torch.arange(1, len(half.opening_sums) + 1, device=momentum.device)
    passed, reached = (n * 0.5**levels for n in (half.steps, half.steps + 1))
    opens, closes = (passed == passed.floor())[:, None], reached == reached.floor()
    middle = path.momentum_sum + 0.5 * momentum
    half = Half(
        select(is_chosen, Draw(*leaf[:3], energy), half.candidate),
        half_log_weight,
        half.steps + 1,
        where(is_chosen, half.choice, half.choice - share) / where(is_chosen, share, 1 - share),
        where(opens, momentum, half.opening_momenta),
        where(opens, middle, half.opening_sums),
    )
    turns = (closes & _turns(middle - half.opening_sums, half.opening_momenta, momentum)).any()
    path = path._replace(
        tip=leaf,
        momentum_sum=path.momentum_sum + momentum,
        steps=path.steps + 1,
        acceptance_sum=path.acceptance_sum + log_weight.clamp(max=0).exp(),
    )
    return path, half, diverging, turns


def _has_turned(path: Trajectory) -> Tensor:
    first, last = -path.tail.momentum, path.tip.momentum
    return _turns(path.momentum_sum - 0.5 * (first + last), first, last)


def _turns(span: Tensor, first: Tensor, last: Tensor) -> Tensor:
    return ((span * first).sum(-1) <= 0) | ((span * last).sum(-1) <= 0)


def _shorten_while_diverging(chains: Running, draws: int) -> None:
    """Halve the step size while trial runs diverge. At a wall that is no help, and is undone.

    Chains pool their counts in fixed sets, so it does not matter how the sets are shared out.
    """

    def pooled(values: Tensor) -> Tensor:
        return torch.cat([part.sum().expand(len(part)) for part in values.split(_POOLED)])

    adapted, counts = chains.state.adaptation.step_size, []
    allowed = (0.004 * draws * pooled(torch.ones_like(adapted))).clamp(min=1)
    for _ in range(_TRIALS):
        chains.set_in("statistics", divergences=0)
        chains.run(draws)
        counts.append(pooled(chains.state.statistics.divergences))
        step_size = chains.state.adaptation.step_size
        chains.set_in("adaptation", step_size=where(counts[-1] > allowed, step_size / 2, step_size))
    is_at_wall = counts[-1] > (counts[0] / 2).clamp(min=10)
    step_size = where(is_at_wall, adapted, chains.state.adaptation.step_size)
    chains.set_in("adaptation", step_size=step_size)
