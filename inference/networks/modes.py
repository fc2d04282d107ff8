"""Modes of a posterior over weights, from many starts at once.

The joint mode over weights and their scales is degenerate, so the scales are never climbed. The
exact evidence sets those of a linear Gaussian model, and cross-validation those of any other.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..compiler.contract import Density
from ..methods.engine import Engine, Objective
from ..methods.modes import jump_advice
from ..model.joint import LogJoint
from ..optimisers.curvature import coordinate_scales, evaluate
from ..optimisers.lbfgs import Lbfgs
from ..results.posterior import Posterior
from ..results.runs import check_size
from ..samplers.driver import Chains
from .batch_modes import modes_by_batches
from .batch_plan import plan_batches
from .curvature import well_determined
from .evidence import Scales, hyperparameters, prior_spread
from .folds import FOLD_WEIGHTS, ValidationFolds
from .row_model import RowModel
from .rows import row_count
from .scale_moves import ScaleMoves

MOST_STEPS = 3000  # as a rule
_FEW_ROWS, _FEW_WEIGHTS = 400, 1000  # up to which there are eight folds, and not four
_FIRST_ROUNDS, _MOVE_ROUNDS, _ROUND = (15, 35, 60), (80,), 60  # steps
_MOST_MOVES, _MOST_ROUNDS = 8, 32
_CLEAR_GAIN = 1.0  # nats, over all the held-out rows
_LARGEST_EXACT = 300  # weights; each value of the evidence takes three gradients for each
_SHRUNK = 0.3  # of a draw from the prior, which would saturate many units

BY_EVIDENCE, BY_FOLDS = "set by the evidence", "set by cross-validation"


@dataclass(frozen=True)
class Modes:
    model: RowModel
    scales: Scales
    z: Tensor  # (starts, size), the best first
    log_density: Tensor
    held: list[str]  # the sites that were not climbed
    backend: str
    found: dict[str, Any]
    advice: list[str]

    def posterior(
        self, z: Tensor, found: dict[str, Any] | None = None, doubts: Sequence[str] = ()
    ) -> Posterior:
        """The points z, which stand for the best of these modes, each as a chain of one draw."""
        joint = self.scales.joint
        found = self.found | (found or {})
        found |= {
            "held_at_prior_median": [name for name in self.held if name not in self.scales.names],
            "fitted_sites": [name for name in joint.latents if name not in self.held],
        }
        return self.model.posterior(joint, z[:, None], self.backend, found, [*doubts, *self.advice])

    def for_prediction(self) -> tuple[Tensor, dict[str, Any], list[str]]:
        """The modes with a noise that allows for the weights' errors, diagnostics, and doubts.

        Cross-validation has allowed for them already. The evidence sets the noise alone.
        """
        scales, best, c = self.scales, self.z[0], self.model.rows[1]
        found: dict[str, Any] = {"well_determined": None, "noise_widened_by": 1.0}
        if not (scales.names and c.is_floating_point()):
            return self.z, found, []
        spread = prior_spread(scales.joint, best).masked_fill(scales.mask(self.held), 0)
        used = well_determined(scales.joint, self.model.fisher, best, spread)
        found["well_determined"] = used
        if not scales.of_noise and used > c.numel() / 2:
            doubt = (
                f"The network has fitted {used:.0f} weights to {c.numel()} target values. Its "
                "spread is the noise alone, which will be too narrow on new rows. Use "
                "method='laplace'."
            )
            return self.z, found, [doubt]
        if scales.of_noise and self.found["priors"] == BY_EVIDENCE:
            variance = scales.left_out_variance(best, self.held)
            if 2 < variance < math.inf:
                found["noise_widened_by"] = factor = math.sqrt(variance)
                return self.z + scales.widened(best, factor) - best, found, []
        return self.z, found, []


def small_starts(
    model: RowModel,
    engine: Engine,
    scales: Scales,
    count: int,
    held: Collection[str],
    objective: Objective,
) -> tuple[Density, Tensor]:
    """The objective, and starts with small weights. All share the values of the `held` sites."""
    z = model.prior_points(engine.joint, count, {*held, *scales.names})
    proposed = model.start(model.seed) if model.start else {}
    z = torch.where(scales.mask({*scales.weights} - {*proposed}), _SHRUNK * z, z)
    density, starts = engine.prepare(z, objective)
    starts = model.tamed(engine.joint, density, starts).cpu().double()
    return density, torch.where(scales.mask(held), z[0], starts)


class _Climber:
    """L-BFGS on all but the `held` sites. The scales keep their Jacobian, for a density of logs."""

    def __init__(self, model: RowModel, count: int, bar: tqdm) -> None:
        self.model, self.joint, self._bar = model, model.joint(), bar
        self.scales, engine = model.scales_of(self.joint), model.engine(self.joint)
        joint, names = self.joint, self.scales.names
        self.held = hyperparameters(joint, engine.points[0]) | {*names, FOLD_WEIGHTS}
        self.held &= set(joint.latents)
        self.is_held = self.scales.mask(self.held)

        def objective(z: Tensor) -> Tensor:
            return joint.total(joint.scored(z), jacobian=lambda site: site["name"] in names)

        self.density, self.starts = small_starts(
            model, engine, self.scales, count, self.held, objective
        )
        self._chains: Chains | None = None

    def begin(self, z: Tensor) -> None:
        """From points (groups, chains, size). The chains of a group have similar scales."""
        spread = torch.stack([prior_spread(self.joint, group[0]) for group in z])
        self._spread = spread.masked_fill(self.is_held, 0)[:, None].expand(z.shape).flatten(0, 1)
        self._shape, self._steps = z.shape, 0
        self.resume(z)

    def resume(self, z: Tensor) -> None:
        """The same groups, with another noise."""
        z = z.flatten(0, 1)
        chains = self._chains = self._chains or Chains(self.density, Lbfgs(), z, bar=self._bar)
        chains.restart(z)
        slope = (chains.state.gradient.cpu() * self._spread).norm(dim=1)
        chains.set(variance=self._spread.square(), gain=1 / (1 + slope))

    def climb(self, steps: int) -> tuple[Tensor, Tensor]:
        """Where the points are after so many more steps, and their log densities."""
        chains, end = self._chains, self._steps + steps
        assert chains is not None
        while (length := end - self._steps) > 0:
            if not self.model.is_standardised:  # the prior may be far from the posterior's shape
                length = min(length, 1 + self._steps)
                here = chains.state.position.cpu().double()
                self._spread = coordinate_scales(self.density, here, self._spread)
                chains.set(variance=self._spread.square(), gain=1)
            chains.run(length)
            self._steps += length
        z, values = (x.cpu().double() for x in (chains.state.position, chains.state.log_density))
        return z.view(self._shape), values.view(self._shape[:2])


class _Ends(NamedTuple):
    climber: _Climber
    z: Tensor  # (starts, size)
    last_gain: float  # in nats, over the last round
    found: dict[str, Any]


def find_modes(model: RowModel, count: int, bar: tqdm, *, afresh: bool = False) -> Modes:
    """`afresh` gives each network a start of its own, and none from the search for the scales."""
    joint = model.joint()
    check_size(joint, count, 1)
    scales = model.scales_of(joint)
    plan = plan_batches(model)
    ends = _by_evidence(model, plan.sample if plan else model, count, bar) if scales.names else None
    if plan and not ends and (trained := modes_by_batches(plan, count, bar, afresh)):
        density, z, values, held, gain, found = trained
        found["priors"] = BY_FOLDS if scales.names else "fixed"
        z, values = _best_first(z, values)
    else:
        if scales.names and not ends:
            ends = _by_folds(model, joint, count, bar, afresh)
        climber, z, gain, found = ends or _converged(_Climber(model, count, bar))
        density, held = climber.density, climber.held
        z, values = _best_first(z[:, -joint.size :], evaluate(density, z)[0])
        values += joint.total(joint.scored(z[0]), jacobian=lambda _: False).detach() - values[0]
    advice = jump_advice(density)
    if not gain < 0.5 + 1e-3 * row_count(joint):
        advice.append(
            f"The network was still improving when training stopped (by {gain:.2g} nats in its "
            "last round). Try a smaller network, or method='committee'."
        )
    found |= {"restarts": len(z), "log_density": float(values[0])}
    in_order = [name for name in joint.latents if name in held]
    return Modes(model, scales, z, values, in_order, density.backend, found, advice)


def _best_first(z: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    order = values.argsort(descending=True, stable=True)[: max(int(values.isfinite().sum()), 1)]
    return z[order], values[order]


def _converged(climber: _Climber) -> _Ends:
    """Climb until no start gains any more."""
    climber.begin(climber.starts[None])
    z, values = climber.climb(_ROUND)
    for _ in range(_MOST_ROUNDS):
        before, (z, values) = values, climber.climb(_ROUND)
        if (gains := (values - before)[0].nan_to_num(0)).max() < 1e-3:
            break
    priors = "at their medians" if climber.scales.names else "fixed"
    return _Ends(climber, z[0], float(gains[values.argmax()]), {"priors": priors})


def _by_evidence(model: RowModel, sample: RowModel, count: int, bar: tqdm) -> _Ends | None:
    """None unless the evidence is exact, which a `sample` of the rows tells. There is one mode."""
    scales = sample.scales_of(sample.joint())
    if scales.joint.size > _LARGEST_EXACT:
        return None
    points = sample.engine(scales.joint).points
    held = {*scales.names, *hyperparameters(scales.joint, points[0])}
    if not scales.is_gaussian(points, held):
        return None
    climber = _Climber(replace(model, needs_float64=True), 1, bar)
    z = climber.scales.most_evident(climber.density, climber.starts[0], held)
    return _Ends(climber, z.repeat(count, 1), 0.0, {"priors": BY_EVIDENCE})


def _by_folds(
    model: RowModel, joint: LogJoint, count: int, bar: tqdm, afresh: bool
) -> _Ends | None:
    """None if no row can be held out."""
    parts = 8 if row_count(joint) <= _FEW_ROWS and joint.size <= _FEW_WEIGHTS else 4
    folds = ValidationFolds(model, joint, 1 / parts, parts)
    if not (judged := float(folds.rows.sum())):
        return None
    climber = _Climber(folds.model, max(count, parts), bar)
    search = _ScaleSearch(climber, folds)
    best, moves = search.best()
    starts = climber.starts if afresh else torch.cat([best[: (count + 1) // 2], climber.starts])
    whole = folds.whole(torch.where(climber.is_held, best.mean(0), starts[:count]))
    z, score, gain = _trained_on(
        search, torch.cat([best, whole]), 4 if afresh else 2, len(moves) - 1
    )
    found = {"priors": BY_FOLDS, "folds": parts, "scale_moves": moves}
    found["validation_log_loss"] = -score / judged
    return _Ends(climber, z, gain / 4, found)


def _trained_on(
    search: "_ScaleSearch", z: Tensor, least: int, moves: int
) -> tuple[Tensor, float, float]:
    """The networks after at least so many rounds, the folds' score, and any gain that was cut off.

    z has the folds' networks first. They train on beside the others, to tell when to stop and how
    wide the noise then is. Data with little noise improve for long and unevenly, so the wait for a
    gain grows with the `moves` and the rounds that have paid so far.
    """
    climber, folds, is_noise = search.climber, search.folds, search.is_noise
    climber.begin(z[None])
    score, best, best_round = -math.inf, -math.inf, 0
    for done in range(1, _MOST_ROUNDS + 1):
        z = climber.climb(_ROUND)[0][0]
        honest = folds.with_honest_noise(climber.density, z[: folds.count], is_noise)
        before, score = score, float(folds.log_likelihoods(climber.density, honest).sum())
        if score > best + _CLEAR_GAIN:
            best, best_round = score, done
        if done <= least or score > best - _CLEAR_GAIN:
            kept = torch.where(is_noise, honest[0], z[folds.count :]), score
        if done >= least and done - best_round > (moves + best_round) // 2:
            return *kept, 0.0
    return *kept, score - before if best_round == done else 0.0


class _ScaleSearch:
    """A candidate is a network for each fold, and is scored by their log likelihoods of those."""

    def __init__(self, climber: _Climber, folds: ValidationFolds) -> None:
        self.climber, self.folds, scales = climber, folds, climber.scales
        self._moves, self.is_noise = ScaleMoves(scales), scales.mask(scales.of_noise)

    def best(self) -> tuple[Tensor, list[str]]:
        """The best rung of a ladder, and then the best move from there for as long as one pays."""
        climber, folds = self.climber, self.folds
        start = folds.starts(climber.joint, climber.starts[: folds.count], climber.held)
        rungs, is_layer = self._moves.rungs, self._moves.is_layer
        z, scores = self._trained(start + rungs[:, None, None] * is_layer, _FIRST_ROUNDS)
        k = int((scores.sum(1) - _CLEAR_GAIN * (rungs != 0)).argmax())
        if not (scores[k] - scores[0]).sum() > _error(scores[k] - scores[0]):
            k = 0  # the tightest prior, under which a network is all but a constant
        best, score, taken = z[k], scores[k], [f"× {math.exp(rungs[k]):.2g}"]
        for _ in range(_MOST_MOVES):
            moves = self._moves.from_networks(best)  # in which the held-out rows have no say
            z, scores = self._trained(best + torch.stack(list(moves.values())), _MOVE_ROUNDS)
            is_wider = torch.tensor([name == "wider" for name in moves])
            prices = torch.where(is_wider, self._price_of_widening(score, scores), _CLEAR_GAIN)
            gain, index = ((scores - score).sum(1) - prices).nan_to_num(-math.inf).max(0)
            if not gain > 0:
                break
            best, score = z[index], scores[index]
            taken.append(list(moves)[index])
        return best, taken

    def _price_of_widening(self, before: Tensor, after: Tensor) -> Tensor:
        """Too wide a prior does more harm than one too tight, so the gain has to be sure.

        Classes that are nearly separable have few nats to gain. A tenth of their loss is enough.
        """
        price = 3 * _error(after - before)
        has_classes = not self.folds.model.rows[1].is_floating_point()
        return 0.1 + (price.minimum(-before.sum() / 10) if has_classes else price)

    def _trained(self, z: Tensor, rounds: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The candidates and their scores. After each round the noise follows the errors."""
        climber, folds = self.climber, self.folds
        climber.begin(z := folds.with_honest_noise(climber.density, z, self.is_noise))
        for done, steps in enumerate(rounds):
            if done and self.is_noise.any():
                climber.resume(z)
            z = folds.with_honest_noise(climber.density, climber.climb(steps)[0], self.is_noise)
        return z, folds.log_likelihoods(climber.density, z)


def _error(gains: Tensor) -> Tensor:
    """The standard error of a sum over the folds."""
    return (gains.var(-1, correction=1) * gains.shape[-1]).sqrt()
