"""The No-U-Turn sampler (Hoffman and Gelman 2014), with multinomial sampling (Betancourt 2017).

It is a state machine that takes one leapfrog step a call, so no chain waits for another's tree.
The trajectory doubles at its `tip`; to grow the other way, the two ends swap. Each end's momentum
points outwards. The dynamics run in coordinates whitened by `scale`, so the mass is the identity.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, where

from ..compiler.contract import ChainDensity, Noise
from ..options import check_count
from .adaptation import Averaging, adapt_scale, judge_step_size, windows
from .base import Running, Sampler
from .metric import times

_DIVERGES_ABOVE = 1000.0
_TRIALS = 3


class NutsState(NamedTuple):
    position: Tensor  # the draw so far, with its log density, gradient and energy
    log_density: Tensor
    gradient: Tensor
    energy: Tensor
    tip: Tensor  # rows: position, gradient, momentum
    tail: Tensor
    momentum_sum: Tensor
    first_energy: Tensor
    log_weight: Tensor
    candidate: Tensor  # the new half's draw so far; rows: position, gradient
    candidate_log_density: Tensor
    candidate_energy: Tensor
    half_log_weight: Tensor
    half_steps: Tensor
    half_length: Tensor
    choice: Tensor  # a uniform number, stretched back to (0, 1) after each use
    opening_momenta: Tensor  # for each size of subtree, at the first leaf of the open one
    opening_sums: Tensor
    tree_depth: Tensor
    n_steps: Tensor
    acceptance_rate: Tensor
    diverging: Tensor
    bad_steps: Tensor  # divergences so far, whether or not their draws were kept
    full_trees: Tensor
    finished: Tensor
    scale: Tensor
    step_size: Tensor
    next_step_size: Tensor
    adapting: Tensor
    averaging: Tensor


def _turns(span: Tensor, first: Tensor, last: Tensor) -> Tensor:
    return ((span * first).sum(-1) <= 0) | ((span * last).sum(-1) <= 0)


@dataclass(frozen=True)
class Nuts(Sampler):
    target_accept_prob: float | None = None  # None: 0.8, and shorter steps if draws then diverge
    max_tree_depth: int = 10
    full_mass: bool = False
    is_lenient: bool = False  # for callers who cannot tune it: speak only of many divergences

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
        value, gradient = density(position)
        zero, ones = torch.zeros_like(value), torch.ones_like(position)
        levels = max(self.max_tree_depth - 1, 1)
        fields = dict.fromkeys(NutsState._fields, zero) | {
            "position": position,
            "log_density": value,
            "gradient": gradient,
            "momentum_sum": ones,
            **dict.fromkeys(("tip", "tail"), ones.expand(3, -1)),
            "candidate": ones.expand(2, -1),
            **dict.fromkeys(("opening_momenta", "opening_sums"), ones.expand(levels, -1)),
            **dict.fromkeys(("diverging", "adapting"), zero > 0),
            "finished": zero == 0,
            "scale": torch.diag_embed(ones) if self.full_mass else ones,
            "next_step_size": (1 + gradient.norm().double()) ** -0.5,
            "averaging": zero.expand(len(Averaging._fields)),
        }
        return NutsState(**fields)

    def step(self, density: ChainDensity, state: NutsState, noise: Noise) -> NutsState:
        state = self._begin_draw(state, noise.normal)
        depths = torch.arange(self.max_tree_depth, device=state.position.device)
        uniforms = where(depths == state.tree_depth, noise.uniform.view(3, -1), 0).sum(-1)
        state = self._begin_half(state, uniforms[0] < 0.5, uniforms[1])
        state, is_broken = self._add_leaf(density, state)
        return self._adapt(self._end_half(state, is_broken, uniforms[2]))

    def _begin_draw(self, s: NutsState, momentum: Tensor) -> NutsState:
        energy = 0.5 * momentum.square().sum(dtype=torch.float64) - s.log_density
        fresh: dict[str, Any] = {
            "tip": torch.stack([s.position, s.gradient, momentum]),
            "tail": torch.stack([s.position, s.gradient, -momentum]),
            "momentum_sum": momentum,
            "step_size": s.next_step_size,
            "half_length": 1,
            **dict.fromkeys(("energy", "first_energy"), energy),
            **dict.fromkeys(("log_weight", "half_steps", "tree_depth", "n_steps"), 0),
        }
        return s._replace(**{k: where(s.finished, x, getattr(s, k)) for k, x in fresh.items()})

    def _begin_half(self, s: NutsState, goes_back: Tensor, choice: Tensor) -> NutsState:
        begins = s.half_steps == 0
        swaps = begins & goes_back
        return s._replace(
            tip=where(swaps, s.tail, s.tip),
            tail=where(swaps, s.tip, s.tail),
            momentum_sum=where(swaps, -s.momentum_sum, s.momentum_sum),
            half_log_weight=where(begins, -torch.inf, s.half_log_weight),
            choice=where(begins, choice, s.choice),
        )

    def _add_leaf(self, density: ChainDensity, s: NutsState) -> tuple[NutsState, Tensor]:
        """One leapfrog step; also whether it diverged or closed a subtree that turns back."""
        (position, gradient, momentum), size = s.tip, s.step_size.to(s.tip.dtype)
        momentum = momentum + 0.5 * size * times(s.scale, gradient, transposed=True)
        position = position + size * times(s.scale, momentum)
        value, gradient = density(position)
        momentum = momentum + 0.5 * size * times(s.scale, gradient, transposed=True)

        energy = 0.5 * momentum.square().sum(dtype=torch.float64) - value
        diverging = ~(energy.isfinite() & (energy - s.first_energy < _DIVERGES_ABOVE))
        log_weight = where(diverging, -torch.inf, s.first_energy - energy)
        half_log_weight = torch.logaddexp(s.half_log_weight, log_weight)
        share = (log_weight - half_log_weight).exp()
        is_chosen = s.choice < share

        # Subtrees of 2, 4, 8, … leaves open and close as the count passes their multiples.
        levels = torch.arange(1, len(s.opening_sums) + 1, device=position.device)
        passed, reached = (n * 0.5**levels for n in (s.half_steps, s.half_steps + 1))
        opens, closes = (passed == passed.floor())[:, None], reached == reached.floor()
        middle = s.momentum_sum + 0.5 * momentum
        opening_momenta = where(opens, momentum, s.opening_momenta)
        opening_sums = where(opens, middle, s.opening_sums)
        turns = (closes & _turns(middle - opening_sums, opening_momenta, momentum)).any()

        acceptance = log_weight.clamp(max=0).exp()
        return s._replace(
            tip=torch.stack([position, gradient, momentum]),
            momentum_sum=s.momentum_sum + momentum,
            candidate=where(is_chosen, torch.stack([position, gradient]), s.candidate),
            candidate_log_density=where(is_chosen, value, s.candidate_log_density),
            candidate_energy=where(is_chosen, energy, s.candidate_energy),
            half_log_weight=half_log_weight,
            half_steps=s.half_steps + 1,
            choice=where(is_chosen, s.choice, s.choice - share)
            / where(is_chosen, share, 1 - share),
            opening_momenta=opening_momenta,
            opening_sums=opening_sums,
            n_steps=s.n_steps + 1,
            acceptance_rate=(s.acceptance_rate * s.n_steps + acceptance) / (s.n_steps + 1),
            diverging=diverging,
            bad_steps=s.bad_steps + diverging,
        ), diverging | turns

    def _end_half(self, s: NutsState, is_broken: Tensor, uniform: Tensor) -> NutsState:
        joins = (s.half_steps == s.half_length) & ~is_broken
        moves = joins & (uniform < (s.half_log_weight - s.log_weight).exp())
        first, last = -s.tail[2], s.tip[2]
        turns = _turns(s.momentum_sum - 0.5 * (first + last), first, last)
        tree_depth = s.tree_depth + (joins | is_broken)
        return s._replace(
            position=where(moves, s.candidate[0], s.position),
            gradient=where(moves, s.candidate[1], s.gradient),
            log_density=where(moves, s.candidate_log_density, s.log_density),
            energy=where(moves, s.candidate_energy, s.energy),
            log_weight=where(joins, torch.logaddexp(s.log_weight, s.half_log_weight), s.log_weight),
            half_steps=where(joins, 0, s.half_steps),
            half_length=where(joins, 2 * s.half_length, s.half_length),
            tree_depth=tree_depth,
            full_trees=s.full_trees + (joins & (tree_depth >= self.max_tree_depth)),
            finished=is_broken | (joins & (turns | (tree_depth >= self.max_tree_depth))),
        )

    def _adapt(self, s: NutsState) -> NutsState:
        averaging, size = Averaging(*s.averaging).updated(
            (self.target_accept_prob or 0.8) - s.acceptance_rate
        )
        learns = s.adapting & s.finished
        return s._replace(
            averaging=where(learns, torch.stack(averaging), s.averaging),
            next_step_size=where(learns, size, s.next_step_size),
        )

    def warm_up(self, chains: Running, draws: int) -> None:
        def restart_averaging(step_size: Tensor) -> None:
            zero, centre = torch.zeros_like(step_size), step_size.log()
            averaging = torch.stack(Averaging(zero, zero, centre + 1, centre), -1)
            chains.set(next_step_size=step_size, averaging=averaging)

        def averaged() -> Tensor:
            return Averaging(*chains.state.averaging.T).average.exp()

        trial = draws // 25 if self.target_accept_prob is None else 0
        chains.set(adapting=True)
        restart_averaging(chains.state.next_step_size)
        for length, learns_scale in windows(draws - _TRIALS * trial, last=max(draws // 8, 15)):
            if learns_scale:
                adapt_scale(chains, length)
                restart_averaging(averaged().clamp(min=0.1))
            else:
                chains.run(length)
        chains.set(adapting=False, next_step_size=averaged())
        _shorten_while_diverging(chains, trial)
        chains.set(bad_steps=0, full_trees=0)

    def diagnose(self, state: NutsState, draws: int) -> tuple[dict[str, Any], list[str]]:
        found, advice = judge_step_size(state.step_size)
        diverged, made = int(state.bad_steps.sum()), draws * len(state.position)
        if state.bad_steps.max() > (0.05 * draws if self.is_lenient else 0):
            remedy = "num_warmup" if self.is_lenient else "target_accept_prob towards 1"
            advice.append(
                f"{diverged} of {made} draws diverged, so part of the posterior may be missed. "
                f"Raise {remedy}, non-centre hierarchical priors, and put any hard limit into a "
                "site's support."
            )
        if not self.is_lenient and (full := int(state.full_trees.sum())) > 0.25 * made:
            advice.append(
                f"{full / made:.0%} of the trees stopped at max_tree_depth, which is slow but not "
                "wrong. Standardise the inputs, or try full_mass=True or a greater depth."
            )
        return found | {"bad_steps": diverged}, advice


def _shorten_while_diverging(chains: Running, draws: int) -> None:
    """Halve the step size while trial runs diverge. At a wall that is no help, and is undone."""
    adapted, counts = chains.state.next_step_size, []
    for _ in range(_TRIALS):
        chains.set(bad_steps=0)
        chains.run(draws)
        counts.append(int(chains.state.bad_steps.sum()))
        if counts[-1] > max(1, 0.004 * draws * len(adapted)):
            chains.set(next_step_size=chains.state.next_step_size / 2)
    if counts[-1] > max(10, counts[0] / 2):
        chains.set(next_step_size=adapted)
