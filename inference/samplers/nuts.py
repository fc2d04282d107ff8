"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

This file holds its settings and its tuning, and `trees.py` its step.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Stages
from ..options import check_count
from . import trees
from .adaptation import agreed_step_size, group_means, judge_step_size
from .base import Running, Sampler
from .learning import ALWAYS_DENSE_UP_TO, Groups, Kind
from .metric import DenseMetric, DiagonalMetric
from .trees import NutsState
from .warmup import ALONE, Lesson, learn_metric, step_cost

_KINDS: dict[bool | str | None, Kind] = {
    None: "auto",
    False: "diagonal",
    True: "dense",
    "low_rank": "low_rank",
}
_TRIALS = 3
_POOLED = 8  # chains; a committee goes to its workers in multiples of this
_TRIAL_WORK = 3e7  # additions and products: a few hundredths of a second
_STRAIN, _SHORTER = 1.2, 0.7  # a trial's steps are longer, so that it can be short
_FIRST_DEPTH, _LAST_WINDOW, _EARLY_GAIN = 4, 20, 2
_LEAVES = 6  # the fewest that a typical tree should have
_LEAF_COST = 70  # a leaf's bookkeeping for each dimension, in additions and products


@dataclass(frozen=True)
class Nuts(Sampler):
    """The No-U-Turn sampler, which is exact.

    Args:
        target_accept_prob: By default 0.8, and shorter steps if draws then diverge.
        max_tree_depth: A draw takes fewer than 2^depth gradients.
        full_mass: True for a dense metric, False for a diagonal one, or "low_rank". By default the
            warm-up chooses.
        step_size: The first step size; without `adapt_step_size`, the only one.
        adapt_step_size, adapt_mass_matrix: Whether the warm-up tunes these at all.
        pools: Whether the chains learn together. If not, each learns a diagonal metric by default.

    Example:
        posterior = pp.sample(model, x, y, method=Nuts(target_accept_prob=0.95))
    """

    target_accept_prob: float | None = None
    max_tree_depth: int = 10
    full_mass: bool | Literal["low_rank"] | None = None
    step_size: float | None = None
    adapt_step_size: bool = True
    adapt_mass_matrix: bool = True
    pools: bool = True
    is_lenient: bool = False  # for callers who cannot tune it: speak only of many divergences
    judges_each_step: bool = False  # see `_tuning`

    statistics = (
        "log_density",
        "energy",
        "diverging",
        "tree_depth",
        "n_steps",
        "acceptance_rate",
        "step_size",
    )
    adapted = ("adaptation", "pace", "metric")
    scratch = ("tip", "tail", "trajectory", "half", "candidate", "openings", "due")

    def __post_init__(self) -> None:
        check_count("max_tree_depth", self.max_tree_depth, 1)
        if self.max_tree_depth > 20:
            raise ValueError(f"max_tree_depth can be at most 20, not {self.max_tree_depth}.")
        if self.target_accept_prob is not None and not 0 < self.target_accept_prob < 1:
            raise ValueError(
                f"target_accept_prob must be in (0, 1), not {self.target_accept_prob}."
            )
        if self.full_mass not in list(_KINDS):
            raise ValueError(f"full_mass must be one of {list(_KINDS)}, not {self.full_mass!r}.")
        if self.step_size is not None and not 0 < self.step_size < math.inf:
            raise ValueError(f"step_size must be positive, not {self.step_size}.")

    @property
    def learns_coordinates(self) -> bool:  # type: ignore[override]
        return self.adapt_mass_matrix

    @property
    def _target(self) -> float:
        return self.target_accept_prob or 0.8

    @property
    def _kind(self) -> Kind:
        return _KINDS[False if self.full_mass is None and not self.pools else self.full_mass]

    def noise(self, size: int) -> tuple[int, int]:
        return size, 1 + 3 * self.max_tree_depth

    def init(self, density: ChainDensity, position: Tensor) -> NutsState:
        value, gradient = density(position)
        zero = torch.zeros_like(value)
        step_size = zero + (self.step_size or (1 + gradient.norm().double()) ** -0.5)
        is_small = self._kind == "auto" and 1 < len(position) <= ALWAYS_DENSE_UP_TO
        metric = (DenseMetric if is_small and self.adapt_mass_matrix else DiagonalMetric).identity(
            position
        )
        draw = trees.Draw(position, value, gradient, zero)
        return trees.first_state(draw, step_size, metric, self.max_tree_depth)

    @property
    def step(self) -> Stages:  # type: ignore[override]
        return trees.stages(self.judges_each_step)

    def warm_up(self, chains: Running, draws: int) -> None:
        trial = draws // 25 if self._tries_shorter_steps else 0
        draws -= _TRIALS * trial
        last = draws if draws < 30 else max(draws // 8, 15)
        with self._tuning(chains):
            self._tune_step(chains, last, self._learn(chains, draws - last, settles=False))
        self._try_out(chains, trial)

    def settle(self, chains: Running, most: int) -> None:
        end = chains.draws + most
        with self._tuning(chains):
            self._tune_step(chains, _LAST_WINDOW, self._learn(chains, most * 9 // 10, settles=True))
        self._try_out(chains, (end - chains.draws) // _TRIALS, settles=True)

    def retune(self, chains: Running, draws: int | None) -> None:
        """Given a length, it tunes only the step size. Otherwise it also tries a new metric."""
        self._set_pace(chains, chains.state.pace.stride, self.max_tree_depth)
        if self.step_size and not self.adapt_step_size:
            chains.set_in("adaptation", step_size=self.step_size)
        with self._tuning(chains):
            groups = self._learn(chains, 600 if draws is None else 0, settles=True, is_warm=True)
            self._tune_step(chains, _LAST_WINDOW if draws is None else draws, groups)
        self._try_out(chains, 100 if draws is None else 0, settles=True)

    @contextmanager
    def _tuning(self, chains: Running) -> Iterator[None]:
        """A trajectory that crosses a jump is often refused, however short its steps, so the usual
        acceptance rate would drive the step size to 0. There each step is judged alone.
        """
        if chains.density.may_jump:
            chains.switch(replace(self, judges_each_step=True))
        self._restart(chains, chains.state.adaptation.step_size, _EARLY_GAIN)
        yield
        self._restart(chains, chains.state.adaptation.step_size, 0)
        if chains.density.may_jump:
            chains.switch(self)

    def _learn(
        self, chains: Running, draws: int, *, settles: bool, is_warm: bool = False
    ) -> Groups:
        """Trees are kept shallow at first: short ones soon give a metric that shortens the rest."""
        groups = [[k] for k in range(len(chains.state.position))]
        first_depth = self.max_tree_depth if is_warm else _FIRST_DEPTH

        def after(lesson: Lesson) -> None:
            groups[:], is_early = lesson.groups, lesson.number < ALONE
            step_size = agreed_step_size(lesson.statistics["step_size"], groups) * lesson.step_ratio
            if is_early:  # it may still be tiny, though the new metric has made that needless
                step_size = where(lesson.step_ratio == 1, step_size, step_size.clamp(min=0.1))
            step_size = step_size.clamp(max=1)
            self._restart(chains, step_size, _EARLY_GAIN if is_early else 1)
            stride = _stride(math.pi / step_size, lesson.statistics["diverging"], groups)
            self._set_pace(chains, stride, first_depth + max(lesson.number - 1, 0))

        if not self.adapt_mass_matrix:
            chains.run(min(draws, 100) if settles else draws)
        elif draws:
            self._set_pace(chains, torch.ones(1), first_depth)
            learn_metric(
                chains,
                draws,
                after,
                kind=self._kind,
                settles=settles,
                pools=self.pools,
                is_warm=is_warm,
            )
            self._set_pace(chains, chains.state.pace.stride, self.max_tree_depth)
        return groups

    def _tune_step(self, chains: Running, draws: int, groups: Groups) -> None:
        if not draws:
            return
        seen = chains.run(draws, fields=("step_size", "n_steps", "diverging"))
        sizes, counts, diverging = (x.cpu() for x in seen.values())
        step_size = agreed_step_size(sizes, groups)
        stride = _stride((counts * sizes).mean(1) / step_size, diverging, groups)
        self._restart(chains, step_size, 1)
        self._set_pace(chains, stride, self.max_tree_depth)

    def _restart(self, chains: Running, step_size: Tensor, gain: float) -> None:
        if self.adapt_step_size:
            gain *= max(0.2 / (1 - self._target), 1) ** 0.75  # the rate flattens out near 1
            chains.set_in(
                "adaptation", step_size=step_size, target=self._target, gain=gain, draws=0
            )

    def _set_pace(self, chains: Running, stride: Tensor, depth: int) -> None:
        """Leaves at most `stride` steps apart, and no further than makes their cost slight."""
        depth = min(depth, self.max_tree_depth)
        leaf_cost = _LEAF_COST * (chains.density.size + 10)
        most = min(math.ceil(math.log2(8 * leaf_cost / step_cost(chains))), depth - 3)
        may_stride = self.adapt_step_size and not chains.density.may_jump
        doublings = stride.nan_to_num(1).log2().floor().clamp(0, max(most, 0) * may_stride)
        chains.set_in("pace", stride=2**doublings, first_depth=doublings, last_depth=depth)

    @property
    def _tries_shorter_steps(self) -> bool:
        return self.target_accept_prob is None and self.adapt_step_size

    def _try_out(self, chains: Running, draws: int, *, settles: bool = False) -> None:
        """Shorten the steps while trial runs diverge. At a wall that is no help, and is undone.

        If it `settles`, trials are shorter where draws are costly, and end with a clean one.
        """
        count = len(chains.state.position)
        if settles:
            cost = step_cost(chains) * float(chains.state.statistics.n_steps.mean())
            draws = min(max(int(_TRIAL_WORK / cost), 20), 100, draws) * self._tries_shorter_steps

        def pooled(values: Tensor) -> Tensor:
            sets = values.split(count if self.pools else _POOLED)
            return torch.cat([part.sum().expand(len(part)) for part in sets])

        step_size = adapted = chains.state.adaptation.step_size
        allowed = (0.004 * draws * pooled(torch.ones_like(adapted))).clamp(min=1) * self.is_lenient
        counts: list[Tensor] = []
        for _ in range(_TRIALS if draws else 0):
            chains.set_in("adaptation", step_size=_STRAIN * step_size)
            chains.set_in("statistics", divergences=0)
            chains.run(draws)
            counts.append(pooled(chains.state.statistics.divergences))
            step_size = where(counts[-1] > allowed, _SHORTER * step_size, step_size)
            if settles and not (counts[-1] > allowed).any():
                break
        if counts:
            is_at_wall = counts[-1] > (counts[0] / 2).clamp(min=10)
            chains.set_in("adaptation", step_size=where(is_at_wall, adapted, step_size))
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
        return found | {"bad_steps": diverged, "divergences": diverged}, advice


def _stride(steps: Tensor, diverging: Tensor, groups: Groups) -> Tensor:
    """For trees of so many steps. Where many are cut short, as by a wall, every step is a leaf."""
    is_cut = group_means(diverging.double().mean(1), groups) > 0.05
    return where(is_cut, 1, group_means(steps.log(), groups).exp() / _LEAVES)
