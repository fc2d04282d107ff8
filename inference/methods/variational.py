"""Variational inference: the Gaussian over z with the greatest evidence lower bound (ELBO).

It starts at Pathfinder's best Gaussian, and each round of Adam works in the coordinates that the
fit so far whitens, so units and correlations do not slow it.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..optimisers.curvature import evaluate
from ..options import check_choice
from ..parallel.progress import progress_bar
from ..results.runs import Run
from .base import Method, Options
from .engine import Engine
from .gaussian import GaussianFit, standard_normal
from .importance import elbo, first_draws, weighted_draws
from .modes import describe, jump_advice, other_modes_advice, restarts
from .pathfinder import Paths

COVARIANCES = ("diagonal", "low_rank", "full")
_FULL_UP_TO = 300  # dimensions
_ROUND, _PARTICLES, _JUDGED_ON = 300, 32, 256  # steps, draws a step, and draws between rounds
_STEPS_PER_DRAW = 3  # of num_warmup
_FIRST_RATE, _LAST_RATE = 0.03, 0.001


class Variational(Method):
    def run(self, engine: Engine, options: Options) -> Run:
        density, starts = engine.prepare(restarts(engine, options.num_chains))
        paths, generator = Paths(density, engine.seed), np.random.default_rng(engine.seed)
        modes = paths.follow(engine.joint, starts, options)
        fit = paths.promising()[0]
        covariance = "full" if density.size <= _FULL_UP_TO else "low_rank"
        noise = standard_normal(_JUDGED_ON, density.size, generator)
        most, steps, gain = _STEPS_PER_DRAW * options.num_warmup, 0, math.inf
        bound, level = elbo(density, fit, noise), 0.05 + 1e-3 * density.size
        refine = partial(fit_gaussian, partial(evaluate, density))
        with progress_bar("variational", max(most, 1), options.progress) as bar:
            while gain > level and (count := min(_ROUND, most - steps)):
                better, _ = refine(fit, covariance, count, _PARTICLES, generator, bar=bar)
                steps, gain = steps + count, elbo(density, better, noise) - bound
                if gain > -level:
                    fit, bound = better, bound + gain
        draws = weighted_draws(density, [fit], options, generator)
        advice = draws.unweighted_advice() + other_modes_advice(modes) + jump_advice(density)
        if gain > level:
            advice.append(f"The ELBO was still rising after {steps} steps. Raise num_warmup.")
        bound = float((draws.log_density - draws.log_approximation).mean())
        found = {"elbo": bound + math.log1p(-draws.outside), "covariance": covariance}
        found |= {"steps": steps, **describe(modes)}
        return draws.run(engine.joint, density, first_draws(options), found, advice=advice)


def fit_gaussian(
    density: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: GaussianFit,
    covariance: str,
    steps: int,
    particles: int,
    generator: np.random.Generator,
    spread: float = 1.0,
    bar: tqdm | None = None,
) -> tuple[GaussianFit, Tensor]:
    """The fit, and each step's ELBO, which is NaN if no draw had a finite density.

    It fits a Gaussian with that `covariance` to the noise ε of `start`, from N(0, spread²).
    `density` gives values and gradients at (particles, size) points, and may be an unbiased
    estimate from a minibatch. The gradient leaves out the score term (Roeder, Wu and Duvenaud
    2017), so it has no noise once the fit is exact.
    """
    check_choice("covariance", covariance, COVARIANCES)
    size, is_full = len(start.mean), covariance == "full"
    rank = {"diagonal": 0, "low_rank": min(math.isqrt(size), 32), "full": size}[covariance]
    mean, left = torch.zeros_like(start.mean), start.mean.new_zeros((size, rank))
    log_scale = mean + math.log(spread)
    right = torch.eye(size).to(left) if is_full else standard_normal(size, rank, generator)
    right /= right.norm(dim=0)
    moved = [mean, log_scale, left] + [right] * (not is_full)
    moments = [(torch.zeros_like(x), torch.zeros_like(x)) for x in moved]
    kind, elbos = _Triangular if is_full else GaussianFit, start.mean.new_empty(steps)
    for step in range(steps):
        inner = kind(mean, log_scale.exp(), left, right)
        noise = standard_normal(math.ceil(particles / 2), size, generator)
        noise = torch.cat([noise, -noise])[:particles]
        point = inner.at(noise)
        values, gradients = density(start.at(point))
        is_good = (values + gradients.square().sum(1)).isfinite()
        elbos[step] = (values - inner.log_prob_at(noise))[is_good].mean() + start.log_volume
        pull = start.whitened(gradients.double()) - inner.score(noise)
        pull = torch.where(is_good[:, None], pull, 0) / particles
        scaled = pull * inner.scale
        slopes = [pull.sum(0), (pull * (point - mean)).sum(0), scaled.T @ (noise @ right)]
        slopes += [] if is_full else [noise.T @ (scaled @ left)]
        if is_full:
            slopes[2].tril_(-1)
        rate = _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (step / steps)
        for x, slope, (average, square) in zip(moved, slopes, moments, strict=True):
            # A factor has `size` entries to a direction, so each must move less.
            x += _adam(slope, average, square, step + 1) * rate / size ** (0.5 * (x.ndim - 1))
        if bar is not None:
            bar.update()
    fit = start.after(GaussianFit(mean, log_scale.exp(), left, right))
    return fit, elbos - size * math.log(2 * math.pi) / 2


def _adam(slope: Tensor, average: Tensor, square: Tensor, steps: int) -> Tensor:
    """Update the running moments. With the large floor, a fit that is exact stays so."""
    average.lerp_(slope, 0.1), square.lerp_(slope.square(), 0.01)
    return average / (1 - 0.9**steps) / ((square / (1 - 0.99**steps)).sqrt() + 0.03)


class _Triangular(GaussianFit):
    """`right` is I and `left` is strictly lower triangular, so nothing costs size³."""

    def score(self, noise: Tensor) -> Tensor:
        solve = partial(torch.linalg.solve_triangular, upper=False, left=False, unitriangular=True)
        return -solve(self.left, noise) / self.scale

    @cached_property
    def log_volume(self) -> Tensor:
        return GaussianFit.diagonal(self.mean, self.scale).log_volume


def is_rising(elbos: Tensor, tolerance: float) -> bool:
    """Whether the last tenth of a run beats the one before, by more than noise and `tolerance`."""
    tenth = max(len(elbos) // 10, 1)
    before, last = (x[x.isfinite()] for x in (elbos[-2 * tenth : -tenth], elbos[-tenth:]))
    if min(len(before), len(last)) < 10:
        return True
    error = (before.var() / len(before) + last.var() / len(last)).sqrt()
    return bool(last.mean() - before.mean() > tolerance + 3 * error)
