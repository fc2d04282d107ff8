"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

This file holds its settings and its tuning, and `trees.py` its step.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Stages
from ..options import check_count
from . import trees
from .adaptation import judge_step_size
from .base import Running, Sampler
from .learning import ALWAYS_DENSE_UP_TO, Kind
from .metric import DenseMetric, DiagonalMetric
from .trees import NutsState
from .warmup import Lesson, learn_metric, step_cost

_KINDS: dict[bool | str | None, Kind] = {
    None: "auto",
    False: "diagonal",
    True: "dense",
    "low_rank": "low_rank",
}
_TRIALS = 3
_POOLED = 8  # chains; a committee goes to its workers in multiples of this
_FIRST_DEPTH = 4
_LEAVES = 12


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
    judges_each_step: bool = False  # see `_tune`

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
        return size, 3 * self.max_tree_depth

    def init(self, density: ChainDensity, position: Tensor) -> NutsState:
        value, gradient = density(position)
        zero = torch.zeros_like(value)
        step_size = zero + (self.step_size or (1 + gradient.norm().double()) ** -0.5)
        is_small = self._kind == "auto" and 1 < len(position) <= ALWAYS_DENSE_UP_TO
        metric = (DenseMetric if is_small else DiagonalMetric).identity(position)
        draw = trees.Draw(position, value, gradient, zero)
        return trees.first_state(draw, step_size, metric, self.max_tree_depth)

    @property
    def step(self) -> Stages:  # type: ignore[override]
        return trees.stages(self.judges_each_step)

    def warm_up(self, chains: Running, draws: int) -> None:
        trial = draws // 25 if self._tries_shorter_steps else 0
        last = draws if draws < 30 else max(draws // 8, 15)
        self._tune(chains, max(draws - last - _TRIALS * trial, 0), last, settles=False)
        self._finish(chains, trial, is_fixed=True)

    def settle(self, chains: Running, most: int) -> None:
        self._tune(chains, most * 2 // 3, 20, settles=True)
        self._finish(chains, self._affordable_trial(chains), is_fixed=False)

    def retune(self, chains: Running, draws: int | None) -> None:
        """Given a length, it tunes only the step size. Otherwise it also tries a new metric."""
        if draws is None:
            self._tune(chains, 600, 20, settles=True, is_warm=True)
        else:
            self._tune(chains, 0, draws, settles=False)
        self._finish(chains, self._affordable_trial(chains) if draws is None else 0, is_fixed=False)

    @property
    def _tries_shorter_steps(self) -> bool:
        return self.target_accept_prob is None and self.adapt_step_size

    def _affordable_trial(self, chains: Running) -> int:
        cost = step_cost(chains) * float(chains.state.statistics.n_steps.mean())
        return min(max(int(2e7 / cost), 20), 100) if self._tries_shorter_steps else 0

    def _tune(
        self, chains: Running, learning: int, last: int, *, settles: bool, is_warm: bool = False
    ) -> None:
        """Learn the metric in so many draws, and then the step size alone in the `last`.

        A trajectory that crosses a jump is often refused, however short its steps, so the usual
        acceptance rate would drive the step size to 0. There each step is judged alone.
        """
        if not learning + last:
            return
        if chains.density.may_jump:
            chains.switch(replace(self, judges_each_step=True))
        groups = [[k] for k in range(len(chains.state.position))]

        def after(lesson: Lesson) -> None:
            groups[:] = lesson.groups
            step_size = _agreed(lesson.statistics["step_size"], groups) * lesson.step_ratio
            if lesson.number < 3:  # it may still be tiny, though the metric has made it needless
                step_size = where(lesson.step_ratio == 1, step_size, step_size.clamp(min=0.1))
            step_size = step_size.clamp(max=1)
            depth = self.max_tree_depth if is_warm else _FIRST_DEPTH + max(lesson.number - 1, 0)
            self._restart(chains, step_size, 2 if lesson.number < 3 else 1)
            self._set_pace(chains, 0.4 / _pooled(step_size, groups), depth)

        self._restart(chains, chains.state.adaptation.step_size, 2)
        if self.adapt_mass_matrix and learning:
            if not is_warm:
                self._set_pace(chains, torch.ones(1), _FIRST_DEPTH)
            learn_metric(
                chains,
                learning,
                after,
                kind=self._kind,
                settles=settles,
                pools=self.pools,
                is_warm=is_warm,
            )
        else:
            last += min(learning, 100) if settles else learning
        self._set_pace(chains, chains.state.pace.stride, self.max_tree_depth)
        seen = chains.run(last, fields=("step_size", "n_steps"))
        step_size = _agreed(seen["step_size"].cpu(), groups)
        self._restart(chains, step_size, 0)
        lengths = (seen["n_steps"] * seen["step_size"]).mean(1).cpu()
        self._set_pace(chains, _pooled(lengths / step_size, groups) / _LEAVES, self.max_tree_depth)
        if chains.density.may_jump:
            chains.switch(self)

    def _restart(self, chains: Running, step_size: Tensor, gain: float) -> None:
        if self.adapt_step_size:
            gain *= max(0.2 / (1 - self._target), 1) ** 0.75  # the rate flattens out near 1
            chains.set_in(
                "adaptation", step_size=step_size, target=self._target, gain=gain, draws=0
            )

    def _set_pace(self, chains: Running, stride: Tensor, depth: int) -> None:
        """Leaves at most `stride` steps apart, in trees no deeper than this."""
        depth = min(depth, self.max_tree_depth)
        most = 0 if chains.density.may_jump else max(depth - 3, 0)
        doublings = stride.nan_to_num(1).log2().floor().clamp(0, most)
        chains.set_in("pace", stride=2**doublings, first_depth=doublings, last_depth=depth)

    def _finish(self, chains: Running, trial: int, *, is_fixed: bool) -> None:
        if trial:
            _shorten_while_diverging(chains, trial, is_fixed)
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


def _pooled(values: Tensor, groups: list[list[int]]) -> Tensor:
    """For each chain, the geometric mean over its group."""
    means = torch.empty_like(values)
    for group in groups:
        means[group] = values[group].log().mean().exp()
    return means


def _agreed(step_sizes: Tensor, groups: list[list[int]]) -> Tensor:
    """Each group's step size late in a window. A chain in a tight spot keeps nearer to its own."""
    own = step_sizes[:, step_sizes.shape[1] // 2 :].log().mean(1).exp()
    return torch.minimum(_pooled(own, groups), 2 * own)


def _shorten_while_diverging(chains: Running, draws: int, is_fixed: bool) -> None:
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
        if not is_fixed and not (counts[-1] > allowed).any():
            break
    is_at_wall = counts[-1] > (counts[0] / 2).clamp(min=10)
    step_size = where(is_at_wall, adapted, chains.state.adaptation.step_size)
    chains.set_in("adaptation", step_size=step_size)
