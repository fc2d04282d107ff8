"""A Gaussian guide, fitted by minibatches."""

import math
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..methods.gaussian import GaussianFit, standard_normal
from ..methods.variational import fit_gaussian
from ..optimisers.batch_guide import BatchGuide
from ..optimisers.curvature import evaluate
from .batches import Batches
from .row_model import CHAINS_IN_A_VECTOR

_ROUNDS = 10
_FIRST_RATE, _LAST_RATE = 0.03, 0.001


class FittedGuide(NamedTuple):
    guide: GaussianFit
    elbo: float
    is_rising: bool
    failures: float  # the share of its draws that have no finite density


def first_widths(batches: Batches, mode: Tensor, generator: np.random.Generator) -> Tensor:
    """The batches' scatter misses a weight that fits its few rows exactly. Probes then find it."""
    _, gradient, information = batches.sums(mode[None])
    wide = batches.units(mode[None], information)[0]
    probes = wide * standard_normal(CHAINS_IN_A_VECTOR, len(mode), generator).sign()
    bends = (wide * (batches.sums(mode + probes).gradient - gradient)).square().nanmean(0).sqrt()
    return wide / bends.nan_to_num(1, 1).clamp(min=1).sqrt()


def by_batches(
    batches: Batches,
    start: GaussianFit,
    covariance: str,
    steps: int,
    temperature: float,
    level: float,
    generator: np.random.Generator,
    bar: tqdm,
) -> FittedGuide:
    """A diagonal guide comes first. An ELBO that has lately gained `level` is still rising."""
    guide, earlier = _diagonal(batches, start, steps, temperature, bar)
    noise = standard_normal(CHAINS_IN_A_VECTOR, len(start.mean), generator)
    gains = _elbo_terms(batches, guide, noise) - _elbo_terms(batches, earlier, noise)
    is_rising = steps < _ROUNDS**2 or bool(gains.nanmean() > level)
    if covariance != "diagonal":
        bar.total += steps
        guide = _correlated(batches, guide, covariance, steps, temperature, generator, bar)
    terms = _elbo_terms(batches, guide, noise)
    elbo = float(terms.nanmean().nan_to_num(-math.inf, neginf=-math.inf))
    return FittedGuide(guide, elbo, is_rising, float(terms.isnan().double().mean()))


def _diagonal(
    batches: Batches, start: GaussianFit, steps: int, temperature: float, bar: tqdm
) -> tuple[GaussianFit, GaussianFit]:
    """The fit, and the one of two rounds before.

    A vector of guides climbs side by side, and each round ends with their average.
    """
    chains = batches.chains(BatchGuide(temperature), start.mean.expand(CHAINS_IN_A_VECTOR, -1))
    chains.bar, fits = bar, [GaussianFit.diagonal(start.mean, start.scale * temperature**0.5)]
    chains.set_in("cycle", end=batches.count)
    for done, part in enumerate(np.array_split(range(steps), _ROUNDS)):
        rate = _FIRST_RATE * (_LAST_RATE / _FIRST_RATE) ** (done / (_ROUNDS - 1))
        chains.set(position=fits[-1].mean, log_scale=fits[-1].scale.log())
        chains.set(unit=start.scale, rate=rate)
        chains.run(len(part))
        mean, log_scale = (x.cpu().double().mean(0) for x in chains.state[:2])
        fits.append(GaussianFit.diagonal(mean, log_scale.exp()))
    return fits[-1], fits[-3]


def _correlated(
    batches: Batches,
    start: GaussianFit,
    covariance: str,
    steps: int,
    temperature: float,
    generator: np.random.Generator,
    bar: tqdm,
) -> GaussianFit:
    """The factors are updated in torch. All of a step's draws take one compiled batch."""
    numbers = cycle(range(batches.count))

    def density(z: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = evaluate(batches.density, batches.at(z, next(numbers)))
        return values / temperature, gradients[:, :-1] / temperature

    return fit_gaussian(density, start, covariance, steps, CHAINS_IN_A_VECTOR, generator, 1, bar)[0]


def _elbo_terms(batches: Batches, guide: GaussianFit, noise: Tensor) -> Tensor:
    """From all the rows, at opposite draws. A draw that has no finite density gives NaN."""
    noise = torch.cat([noise, -noise])
    terms = batches.sums(guide.at(noise)).log_density - guide.log_prob_at(noise)
    return torch.where(terms.isfinite(), terms, torch.nan)
