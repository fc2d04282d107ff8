"""Multi-path Pathfinder (Zhang, Carpenter, Gelman and Vehtari 2022).

On its way up, L-BFGS estimates the inverse Hessian H, and so a Gaussian N(z + H ∇log p, H). Each
path keeps the one with the best ELBO, and their mixture is corrected by importance resampling.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..compiler.contract import Density
from ..model.joint import LogJoint
from ..optimisers.lbfgs import LbfgsState
from ..results.runs import Run
from .base import Method, Options
from .engine import Engine
from .gaussian import GaussianFit, standard_normal
from .importance import elbo, weighted_draws
from .modes import Mode, describe, find_modes, jump_advice, restarts

_ELBO_DRAWS = 64
_HOPELESS = 20.0  # nats of ELBO below the best path's
_LEAST_EFFECTIVE = 100  # draws


class Pathfinder(Method):
    def run(self, engine: Engine, options: Options) -> Run:
        density, starts = engine.prepare(restarts(engine, options.num_chains))
        paths, generator = Paths(density, engine.seed), np.random.default_rng(engine.seed)
        modes = paths.follow(engine.joint, starts, options)
        draws = weighted_draws(density, paths.promising(), options, generator)
        count = options.num_chains * options.num_samples
        marks = (generator.permutation(count) + generator.random()) / count  # systematic
        chosen = torch.searchsorted(draws.weights.cumsum(0)[:-1], torch.from_numpy(marks))
        advice = draws.advice()
        if not advice and draws.effective_size < _LEAST_EFFECTIVE:
            advice.append(
                f"The importance weights leave only {draws.effective_size:.0f} effective draws. "
                "Raise num_samples, or use method='nuts'."
            )
        return draws.run(
            engine.joint,
            density,
            chosen.view(options.num_chains, -1),
            describe(modes),
            advice=advice + jump_advice(density),
        )


class Paths:
    """The Gaussian with the best ELBO on each path."""

    def __init__(self, density: Density, seed: int) -> None:
        half = standard_normal(_ELBO_DRAWS // 2, density.size, np.random.default_rng([seed, 1]))
        self._density, self._noise = density, torch.cat([half, -half])
        self._heights: dict[int, float] = {}
        self.best: dict[int, tuple[float, GaussianFit]] = {}  # each path's ELBO and Gaussian

    def follow(self, joint: LogJoint, starts: Tensor, options: Options) -> list[Mode]:
        """Climb to the modes, where the Gaussians of the true curvature compete too."""
        modes = find_modes(joint, self._density, starts, options, watch=self.watch)
        for mode in modes:
            if mode.laplace:
                # The others are each the best of many noisy estimates, so a near tie goes to it.
                self._offer(mode.restarts, mode.laplace, bonus=0.1)
        return modes

    def watch(self, states: LbfgsState) -> None:
        for path, fields in enumerate(zip(*states, strict=True)):
            state = LbfgsState(*fields)
            if state.log_density > self._heights.get(path, -math.inf) + 1e-3:
                self._heights[path], here = float(state.log_density), _gaussian(state)
                ahead = replace(here, mean=here.at(here.whitened(state.gradient)))
                if self._offer([path], ahead) == -math.inf:  # beyond a wall
                    self._offer([path], here)

    def promising(self) -> list[GaussianFit]:
        """The distinct Gaussians that could have any weight, the best first."""
        ranked = sorted(self.best.values(), key=lambda pair: -pair[0])
        if ranked[0][0] == -math.inf:
            raise ValueError(
                "No Gaussian near the model's modes has a finite density. Put any hard limit into "
                "a site's support, or use method='nuts'."
            )
        return list(dict.fromkeys(q for value, q in ranked if value > ranked[0][0] - _HOPELESS))

    def _offer(self, paths: list[int], gaussian: GaussianFit, bonus: float = 0.0) -> float:
        value = elbo(self._density, gaussian, self._noise) + bonus
        for path in paths:
            if path not in self.best or value > self.best[path][0]:
                self.best[path] = value, gaussian
        return value


def _gaussian(state: LbfgsState) -> GaussianFit:
    """BFGS's updates, made within the span of the remembered moves and changes of gradient."""
    scale, is_used = state.variance.sqrt(), state.inverse_curvatures > 0
    moves, changes = state.moves[is_used] / scale, state.changes[is_used] * scale
    basis = torch.linalg.qr(torch.cat([moves, changes]).T).Q
    inverse = identity = torch.eye(basis.shape[1], dtype=basis.dtype)
    for move, change in zip((moves @ basis).flip(0), (changes @ basis).flip(0), strict=True):
        projection = identity - move.outer(change) / (move @ change)
        inverse = projection @ inverse @ projection.T + move.outer(move) / (move @ change)
    variances, axes = torch.linalg.eigh(inverse.nan_to_num(0, 0, 0))
    stretch = torch.where(variances > 0, variances, 1).sqrt()
    return GaussianFit(state.position, scale, basis @ axes * (stretch - 1), basis @ axes)
