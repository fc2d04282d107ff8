"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra 2006).

Particles go from the prior to the posterior through p(z) L(z)^β. Each rise in β reweights them,
and the product of the mean weights is the evidence. Several populations share the temperatures
but never a particle, so their spread gives the standard error.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity
from tqdm import tqdm

from ..compiler.contract import Density, Streams
from ..model.joint import LogJoint
from ..model.starts import ImproperPrior, prior_draws
from ..options import check_count
from ..parallel.progress import progress_bar
from ..results.runs import Judgement, Run
from ..samplers.driver import Chains
from ..samplers.hmc import Hmc
from ..samplers.metric import DenseMetric, DiagonalMetric
from ..samplers.metropolis import CoordinateMetropolis
from ..samplers.spread import spread
from .base import Method, Options
from .engine import Engine

_SURVIVING = 0.6  # the effective share of the particles after each reweighting
_DENSE_UP_TO = 50
_MOST_LEAPFROGS, _MOST_MOVES, _MOST_TEMPERATURES = 32, 12, 1000
_FIRST_WALK = 8  # Metropolis steps; each further walk at one temperature is twice as long
_STALE_ABOVE = 1.4  # how far a metric may be out of shape before a new step is built for it
_COLDEST = 1e-30  # not 0, since 0 · log 0 is NaN
_EVIDENCE_ERROR_BELOW = 0.3


class Smc(Method):
    takes = ("num_chains", "num_warmup", "num_samples")

    def checked(self, options: Options) -> Options:
        check_count("num_chains", options.num_chains, 2)
        return super().checked(options)

    def run(self, engine: Engine, options: Options) -> Run:
        joint, populations = engine.joint, options.num_chains
        try:
            z = prior_draws(joint, populations * options.num_samples, engine.seed)
        except ImproperPrior as error:
            raise ValueError(
                f"{error} SMC starts from the prior: give the site a proper one, or use NUTS."
            ) from None
        density = engine.compile(partial(_tempered, joint), appended=0.5)
        tempering = Tempering(density, z, populations, engine.seed, engine.n_jobs)
        with progress_bar("tempering", 1, options.progress) as bar:
            return tempering.run(joint, bar)


@dataclass(frozen=True)
class ParticleRun(Run):
    def judge(self, samples: dict[str, Tensor]) -> Judgement:
        return self.judge_mixing(samples, "Raise num_samples, the number of particles.")

    def extended(self, draws: int) -> Self:
        raise ValueError("SMC has no chains that could go on. Run it with more num_samples.")


def _tempered(joint: LogJoint, point: Tensor) -> Tensor:
    """log p(z) + β log L(z), of z with β appended. Its slope in β is the log likelihood."""
    trace = joint.scored(point[:-1])
    prior = joint.total(trace, lambda site: not site["is_observed"])
    if joint.enumerates:
        return prior + point[-1] * (joint.total(trace) - prior)
    return prior + point[-1] * joint.total(trace, lambda site: site["is_observed"])


def _next_rise(log_likelihood: Tensor, most: float) -> float:
    """The largest rise in β that leaves the wanted effective share of the living particles."""
    living = log_likelihood[log_likelihood.isfinite()]
    living = living - living.max()

    def survives(rise: float) -> bool:
        weights = (rise * living).exp()
        return bool(weights.sum() ** 2 >= _SURVIVING * len(living) * weights.square().sum())

    if survives(most):
        return most
    low, high = math.log(_COLDEST), math.log(most)
    for _ in range(25):
        middle = (low + high) / 2
        low, high = (middle, high) if survives(math.exp(middle)) else (low, middle)
    return math.exp(low)


def _resample(log_weights: Tensor, generator: np.random.Generator) -> Tensor:
    """Systematic resampling within each population; indices into all the particles."""
    populations, size = log_weights.shape
    marks = torch.from_numpy((generator.random((populations, 1)) + np.arange(size)) / size)
    edges = log_weights.softmax(1).cumsum(1)
    chosen = torch.searchsorted(edges / edges[:, -1:], marks, right=True).clamp(max=size - 1)
    return (chosen + size * torch.arange(populations)[:, None]).flatten()


class Tempering:
    def __init__(
        self, density: Density, particles: Tensor, populations: int, seed: int, n_jobs: int | None
    ) -> None:
        self.populations, self.generator = populations, np.random.default_rng([seed, 1])
        self.dtype = density.dtype
        ones = torch.ones(density.size - 1, dtype=torch.float64, device=density.device)
        kind = DenseMetric if density.size <= _DENSE_UP_TO else DiagonalMetric
        self.metric = kind.identity(ones)
        self.step_size = 0.7 * density.size**-0.25
        self.correlation = 0.0  # the most that the moves left, at any temperature
        points = torch.cat([particles, torch.full_like(particles[:, :1], _COLDEST)], 1)
        streams = Streams(np.random.SeedSequence(seed), len(points))
        self.chains = spread(Chains(density, self._hmc(), points, streams), n_jobs)
        walk = CoordinateMetropolis(density.size - 1)
        self.walkers = spread(Chains(density, walk, points, streams), n_jobs)

    def run(self, joint: LogJoint, bar: tqdm) -> Run:
        temperatures, log_evidences = [0.0], torch.zeros(self.populations, dtype=torch.float64)
        while temperatures[-1] < 1:
            log_likelihood = self._log_likelihood().view(self.populations, -1)
            if not log_likelihood.isfinite().any(1).all() or len(temperatures) > _MOST_TEMPERATURES:
                raise ValueError(
                    "SMC cannot get from this prior to the data: almost no prior draw explains "
                    "them. Use more particles (num_samples), a prior nearer the data, or NUTS."
                )
            left = 1 - temperatures[-1]
            rise = _next_rise(log_likelihood, left)
            temperatures.append(1.0 if rise == left else temperatures[-1] + rise)
            log_weights = rise * log_likelihood
            log_evidences += log_weights.logsumexp(1) - math.log(log_weights.shape[1])
            points = self.chains.state.position[_resample(log_weights, self.generator)]
            points[:, -1] = temperatures[-1]
            self.chains.restart(points)
            self._move()
            # β grows about geometrically, so its logarithm measures the way that is left.
            bar.update(1 - math.log(temperatures[-1]) / math.log(min(temperatures[1], 0.5)) - bar.n)

        log_evidence = log_evidences.logsumexp(0) - math.log(self.populations)
        scatter = max((log_evidences - log_evidence).exp().std(), log_evidences.std())
        error, state, advice = float(scatter) / math.sqrt(self.populations), self.chains.state, []
        if error > _EVIDENCE_ERROR_BELOW:
            advice.append(
                f"The log evidence is uncertain (± {error:.2g}), and then tends to be too low. "
                "Raise num_samples, the number of particles."
            )
        if self.correlation > 0.5:
            advice.append(
                "At some temperature the particles hardly moved, so the log evidence may be too "
                "low by more than its error. Non-centre hierarchical priors, and compare the draws "
                "with NUTS's."
            )
        return ParticleRun(
            joint,
            state.position[:, :-1].unflatten(0, (self.populations, -1)).cpu(),
            self.chains.density.backend,
            {"log_density": state.log_density.view(self.populations, -1).cpu()},
            {
                "temperatures": temperatures,
                "move_correlation": self.correlation,
                "gradients": self.chains.density.gradients,
            },
            advice,
            float(log_evidence),
            error,
        )

    def _log_likelihood(self) -> Tensor:
        state = self.chains.state
        is_alive = state.log_density.isfinite() & state.gradient[:, -1].isfinite()
        return torch.where(is_alive, state.gradient[:, -1].double(), -torch.inf).cpu()

    def _hmc(self) -> Hmc:
        root = self.metric.root
        root = torch.nn.functional.pad(root, (0, 1) * root.ndim)  # β does not move
        return Hmc(self.metric._replace(root=root.to(self.dtype)))

    def _fit_metric(self) -> float:
        """Bring the metric's shape up to date, and return the factor that its size is out by."""
        state = self.chains.state
        metric = self.metric.fitted(state.position[:, :-1], state.gradient[:, :-1])
        ratios = self.metric.stretches_to(metric.root)
        if ratios.max() < _STALE_ABOVE * ratios.min():
            return float(ratios.mean())
        self.metric = metric
        self.chains.switch(self._hmc())
        return 1.0

    def _move(self) -> None:
        """Move the particles until their ranks have forgotten the resampling."""
        before, stretch = self._ranks(), self._fit_metric()
        for attempt in range(_MOST_MOVES // 2):
            self._walk(_FIRST_WALK * 2**attempt)
            length = min(math.ceil(1.5 / self.step_size), _MOST_LEAPFROGS)  # a quarter of an orbit
            self.chains.set(step_size=stretch * self.step_size, length=length)
            self.chains.run(2)
            acceptance = float(self.chains.state.acceptance_rate.mean())
            self.step_size = min(self.step_size * math.exp(2 * (acceptance - 0.8)), 1.0)
            correlation = float(cosine_similarity(before, self._ranks()).max())
            if acceptance > 0.5 and correlation < 0.2:
                break
        self.correlation = max(self.correlation, correlation)

    def _ranks(self) -> Tensor:
        """Centred. The likelihood alone would not show a hierarchical prior's scale."""
        values = torch.stack([self._log_likelihood(), self.chains.state.log_density.cpu()])
        shuffled = torch.from_numpy(self.generator.permutation(values.shape[1]))  # to break ties
        return (
            shuffled[values[:, shuffled].argsort(stable=True)].argsort() - (values.shape[1] - 1) / 2
        )

    def _walk(self, steps: int) -> None:
        """Each particle's reach is the difference between two others."""
        points = self.chains.state.position
        one, other = (points[self.generator.permutation(len(points))] for _ in range(2))
        self.walkers.restart(points)
        self.walkers.set(reach=one - other)
        self.walkers.run(steps)
        self.chains.restart(self.walkers.state.position)
