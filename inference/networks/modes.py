"""Modes of a posterior over weights, from many starts at once, at scales set by the evidence.

The joint mode over weights and their scales is degenerate, so the scales are never climbed.
A long table is searched on a sample of its rows, and the modes found are then trained on all.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..methods.modes import jump_advice
from ..optimisers.climb import climb
from ..optimisers.curvature import coordinate_scales
from ..optimisers.lbfgs import Lbfgs
from ..parallel.progress import progress_bar
from ..results.posterior import Posterior
from ..results.runs import check_size
from ..samplers.driver import Chains
from .curvature import sampled_rows
from .evidence import Assessment, hyperparameters
from .row_model import CHAINS_IN_A_VECTOR, RowModel

_STEPS_PER_ROUND = 60
_ROUNDS_PER_UPDATE, _UPDATES, _LAST_ROUNDS = 4, 8, 32
_MOST_STEPS = _STEPS_PER_ROUND * (4 * _UPDATES * _ROUNDS_PER_UPDATE + _LAST_ROUNDS)  # as a rule
_WIDER = 1.0  # in the log of each weight scale
_CLEAR_GAIN = 1.0  # nats; a wider start can gain less by fitting noise
_LONG_TABLE = 20_000  # rows


@dataclass(frozen=True)
class Modes:
    z: Tensor  # (starts, size), the best first
    log_density: Tensor
    last_gain: float  # in the best log density, over the last round
    well_determined: float | None  # the number of such weights, where scales were set
    scales_held: list[str]


class ModeSearch:
    def __init__(self, model: RowModel, starts: int, bar: tqdm) -> None:
        self.model, self._whole = model, model.joint()
        check_size(self._whole, starts, 1)
        joint = sampled_rows(self._whole) if len(model.rows[0]) > _LONG_TABLE else self._whole
        self.joint, self.scales, engine = joint, model.scales_of(joint), model.engine(joint)
        self._undeclared = sorted(hyperparameters(joint, engine.points[0]) - set(model.scales))
        self.held = self._undeclared + self.scales.noise_weights(engine.points[0])
        self.is_fixed = self.scales.mask([*model.scales, *self.held])
        z = model.prior_points(joint, starts, [*model.scales, *self.held])
        density, z = engine.prepare(z, engine.without_jacobian)
        z = model.tamed(joint, density, z)
        self.chains = Chains(density, Lbfgs(), z, bar=bar)
        self._fixed = self.scales.all_noise(z[0].cpu().double())[self.is_fixed]
        self._well_determined: float | None = None
        self._least_gain = -math.inf  # by the best start in a round, for the climb to go on
        self._move_to(self._positions())

    def best_mode(self) -> Modes:
        """Set the scales as one, then more freely, and keep the mode with the greater evidence.

        Freed scales can raise it while they are being set, only to overfit once training ends.
        Weights that shape the noise are freed last, on the same terms: with them a network can
        shrink the noise around every row that it fits.
        """
        if not self.scales.names:
            return self._on_all_rows(self._finish(), CHAINS_IN_A_VECTOR)
        first, *freer = self.scales.directions()
        self._try_wider()
        start = self._positions()
        modes = self._search(first)
        if freer:
            self._set_scales(freer)
            further = self._finish()
            # From the start as well: a network that has fitted idle inputs no longer sheds them.
            self._resume(start, self.held)
            modes = max(modes, further, self._search(freer[-1]), key=self._log_evidence)
        if self.held != self._undeclared:
            self._resume(modes.z, self._undeclared)
            self._set_scales([first])
            modes = max(modes, self._finish(), key=self._log_evidence)
        self._resume(modes.z, modes.scales_held)
        return self._on_all_rows(modes, CHAINS_IN_A_VECTOR)

    def independent_modes(self) -> Modes:
        """Set the scales, then train every network from a start of its own."""
        if self.scales.names:
            self._set_scales(self.scales.directions())
            self._move_to(self._fresh())
        modes = self._finish()
        return self._on_all_rows(modes, len(modes.z))

    def mode_with_every_scale_free(self) -> Modes | None:
        """Go on from `best_mode` to relevance determination; None if no scale can be freed."""
        if not self.scales.names or len(ways := self.scales.directions(every=True)) == 1:
            return None
        self._set_scales(ways[-1:])
        return self._finish(_ROUNDS_PER_UPDATE)

    def widened(self, modes: Modes) -> tuple[Tensor, float]:
        """The modes with their noise widened to the errors expected on new rows, and the factor."""
        factor, move = self.model.scales_of(self._whole).widening(modes.z[0], modes.scales_held)
        return modes.z + move, factor

    def posterior(self, modes: Modes, z: Tensor, widening: float = 1.0, *doubts: str) -> Posterior:
        """The points z, which stand for the best of these modes, each as a chain of one draw."""
        advice = [*doubts, *jump_advice(self.chains.density)]
        if not modes.last_gain < 0.5 + 1e-3 * len(self.model.rows[0]):
            advice.append(
                f"The network was still improving when training stopped (by {modes.last_gain:.2g} "
                "nats in its last round). Try a smaller network, or method='committee'."
            )
        scales = {*self.scales.names, *modes.scales_held}
        found: dict[str, Any] = {
            "log_density": float(modes.log_density[0]),
            "restarts": len(self.chains.state.position),
            "priors": "set by the evidence" if self.scales.names else "fixed",
            "held_at_prior_median": modes.scales_held,
            "fitted_sites": [name for name in self.joint.latents if name not in scales],
            "well_determined": modes.well_determined,
            "noise_widened_by": widening,
        }
        backend = self.chains.density.backend
        return self.model.posterior(self._whole, z[:, None], backend, found, advice)

    def _search(self, directions: Tensor) -> Modes:
        """Set the scales, let fresh starts compete with the best so far, and set them again."""
        self._set_scales([directions])
        self._move_to(torch.cat([self._positions()[self._best()][None], self._fresh()[1:]]))
        self._climb(_LAST_ROUNDS // 4)
        self._set_scales([directions])
        return self._finish()

    def _log_evidence(self, modes: Modes) -> float:
        return self.scales.assess(
            modes.z[0], float(modes.log_density[0]), modes.scales_held
        ).log_evidence

    def _on_all_rows(self, modes: Modes, count: int) -> Modes:
        """Train the best few on the whole of a long table, with one more update of the scales."""
        if self.joint is self._whole:
            return modes
        whole = copy.copy(self)  # this search stays on its sample
        whole.joint, whole.scales = self._whole, self.model.scales_of(self._whole)
        z, engine = modes.z[:count], self.model.engine(self._whole)
        density = engine.compile(engine.without_jacobian)
        whole.chains = Chains(density, Lbfgs(), z, bar=self.chains.bar)
        whole._least_gain = 1e-4 * len(self._whole.args[0])
        whole._move_to(z.clone())
        if whole.scales.names:
            now = whole._assess()
            change = whole.scales.change(now, whole.scales.directions()[0])
            whole._fixed = (now.z + change)[self.is_fixed]
            whole._well_determined = now.well_determined
            whole._move_to(whole._positions())
        return whole._finish(_ROUNDS_PER_UPDATE)

    def _positions(self) -> Tensor:
        return self.chains.state.position.cpu().double().clone()

    def _best(self) -> int:
        return int(self.chains.state.log_density.argmax())

    def _fresh(self) -> Tensor:
        count = len(self.chains.state.position)
        held = [*self.scales.names, *self.held]
        z = self.model.prior_points(self.joint, count, held, turn=1)
        return self.model.tamed(self.joint, self.chains.density, z)

    def _resume(self, z: Tensor, held: list[str]) -> None:
        self.held, self.is_fixed = held, self.scales.mask([*self.scales.names, *held])
        self._fixed = z[0, self.is_fixed]
        self._move_to(z.clone())

    def _move_to(self, z: Tensor) -> None:
        z[:, self.is_fixed] = self._fixed
        spread = self.scales.prior_spread(z[0]).masked_fill(self.is_fixed, 0)
        if not self.model.is_standardised:  # the prior may then be far from the posterior's shape
            z = climb(self.chains.density, z, _STEPS_PER_ROUND, ~self.is_fixed).position
            spread = coordinate_scales(self.chains.density, z, spread.expand_as(z))
        self.chains.restart(z)
        self.chains.set(variance=spread.square())

    def _assess(self) -> Assessment:
        self._climb(_ROUNDS_PER_UPDATE, everyone=False)
        best = self._best()
        return self.scales.assess(
            self._positions()[best], float(self.chains.state.log_density[best]), self.held
        )

    def _try_wider(self) -> None:
        """Let fresh starts under a wider prior compete for where the search begins.

        Under a tight one a small network is a straight line, whose evidence asks for tighter still.
        """
        if not self.scales.single:
            return
        now, before, fixed = self._assess(), self._positions(), self._fixed
        self._fixed = (now.z + _WIDER * self.scales.mask(self.scales.single))[self.is_fixed]
        self._move_to(self._fresh())
        if not self._assess().log_evidence > now.log_evidence + _CLEAR_GAIN:
            self._fixed = fixed
            self._move_to(before)

    def _set_scales(self, ways: list[Tensor]) -> None:
        """Take MacKay's updates only while the evidence really rises.

        They ignore how the curvature moves with the weights. Left alone, they shrink one layer
        and swell the next without end, though the network and its evidence stay the same.
        """
        now = self._assess()
        for directions in ways:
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
            is_level = gains.max() < 1e-3 if everyone else gains[self._best()] < 0.05
            if is_level or gains[self._best()] < self._least_gain:
                break
        return float(gains[self._best()])

    def _finish(self, rounds: int = _LAST_ROUNDS) -> Modes:
        gain = self._climb(rounds)
        values, order = self.chains.state.log_density.cpu().sort(descending=True, stable=True)
        return Modes(self._positions()[order], values, gain, self._well_determined, self.held)


@contextmanager
def searching(model: RowModel, starts: int, title: str, progress: bool) -> Iterator[ModeSearch]:
    """A search, under a progress bar."""
    with progress_bar(title, _MOST_STEPS, progress) as bar:
        yield ModeSearch(model, starts, bar)
