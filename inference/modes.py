"""Modes of a posterior over weights, from many starts at once, at scales set by the evidence.

The joint mode over weights and their scales is degenerate, so the scales are never climbed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from .backends import build_density
from .evidence import Assessment, Scales, hyperparameters
from .problem import Problem, latent_values
from .samplers.driver import Chains
from .samplers.lbfgs import Lbfgs
from .starts import finite_points, prior_points, starting_points

_STEPS_PER_ROUND = 60
_ROUNDS_PER_UPDATE, _UPDATES, _LAST_ROUNDS = 4, 8, 32
MOST_STEPS = _STEPS_PER_ROUND * (3 * _UPDATES * _ROUNDS_PER_UPDATE + _LAST_ROUNDS)  # as a rule


@dataclass(frozen=True)
class Modes:
    samples: dict[str, Tensor]  # (starts, 1, ...), the best first
    log_density: Tensor
    backend: str
    last_gain: float  # in the best log density, over the last round
    well_determined: float | None  # the number of such weights, where scales were set
    scales_by_evidence: list[str]
    scales_held: list[str]


class ModeSearch:
    def __init__(self, problem: Problem, starts: int, bar: tqdm) -> None:
        joint, scales, seed, like = problem.joint(), problem.scales, problem.seed, problem.like
        self.problem, self.joint, self.scales = problem, joint, Scales(joint, scales)
        points = finite_points(joint, seed)
        self.held = sorted(hyperparameters(joint, points[0]) - set(scales))
        self.is_fixed = self.scales.mask([*scales, *self.held])

        def log_posterior(z: Tensor) -> Tensor:
            return joint.total(joint.scored(z), jacobian=lambda site: False)

        density = build_density(log_posterior, points.to(like), problem.backend)
        z = prior_points(joint, starts, seed, [*scales, *self.held], problem.start)
        z = starting_points(density, z.to(like), points[0].to(like), seed)
        self.chains = Chains(density, Lbfgs(), z, bar=bar)
        self._fixed = z[0].cpu().double()[self.is_fixed]
        self._well_determined: float | None = None
        self._move_to(self._positions())

    def best_mode(self) -> Modes:
        """Set the scales, let fresh starts compete with the best so far, and set them again."""
        if self.scales.names:
            self._set_scales()
            self._move_to(torch.cat([self._positions()[self._best()][None], self._fresh()[1:]]))
            self._climb(_LAST_ROUNDS // 4)
            self._set_scales()
        return self._finish()

    def independent_modes(self) -> Modes:
        """Set the scales, then train every network from a start of its own."""
        if self.scales.names:
            self._set_scales()
            self._move_to(self._fresh())
        return self._finish()

    def mode_with_every_scale_free(self) -> Modes | None:
        """Go on from `best_mode` to relevance determination; None if it has already done that."""
        if not self.scales.names:
            return None
        further = self.scales.directions(every=True)[len(self.scales.directions()) :]
        if not further:
            return None
        self._set_scales(further[-1:])
        return self._finish(_ROUNDS_PER_UPDATE)

    def _positions(self) -> Tensor:
        return self.chains.state.position.cpu().double().clone()

    def _best(self) -> int:
        return int(self.chains.state.log_density.argmax())

    def _fresh(self) -> Tensor:
        count = len(self.chains.state.position)
        held = [*self.scales.names, *self.held]
        return prior_points(self.joint, count, self.problem.seed + 1, held, self.problem.start)

    def _move_to(self, z: Tensor) -> None:
        z[:, self.is_fixed] = self._fixed
        self.chains.restart(z)
        spread = self.scales.prior_spread(z[0]).masked_fill(self.is_fixed, 0)
        self.chains.set(variance=spread.square())

    def _assess(self) -> Assessment:
        self._climb(_ROUNDS_PER_UPDATE, everyone=False)
        best = self._best()
        return self.scales.assess(
            self._positions()[best], float(self.chains.state.log_density[best])
        )

    def _set_scales(self, ways: list[Tensor] | None = None) -> None:
        """Take MacKay's updates only while the evidence really rises.

        They ignore how the curvature moves with the weights. Left alone, they shrink one layer
        and swell the next without end, though the network and its evidence stay the same.
        """
        now = self._assess()
        for directions in ways or self.scales.directions():
            boldness = 1.0
            for _ in range(_UPDATES):
                change = boldness * self.scales.change(now, directions)
                if change.abs().max() < 0.01 or boldness < 0.4:
                    break
                before, fixed = self._positions(), self._fixed
                self._fixed = (now.z + change)[self.is_fixed]
                self._move_to(before.clone())
                trial = self._assess()
                if trial.log_evidence > now.log_evidence:
                    now = trial
                else:
                    self._fixed, boldness = fixed, boldness / 2
                    self._move_to(before)
        self._well_determined = now.well_determined

    def _climb(self, rounds: int, *, everyone: bool = True) -> float:
        """Climb until no start, or else the best, gains any more. Returns the best's last gain."""
        for _ in range(rounds):
            before = self.chains.state.log_density
            self.chains.run(_STEPS_PER_ROUND)
            gains = (self.chains.state.log_density - before).nan_to_num(0)
            if (gains.max() < 1e-3) if everyone else (gains[self._best()] < 0.05):
                break
        return float(gains[self._best()])

    def _finish(self, rounds: int = _LAST_ROUNDS) -> Modes:
        gain = self._climb(rounds)
        values, order = self.chains.state.log_density.cpu().sort(descending=True, stable=True)
        samples = latent_values(self.joint, self._positions()[order, None])
        return Modes(
            samples,
            values,
            self.chains.density.backend,
            gain,
            self._well_determined,
            self.scales.names,
            self.held,
        )
