"""Models whose posterior and evidence are known, and a check sized by Monte Carlo error."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import integrate, special, stats

import ppmodels as pp
from ppmodels.inference.results.diagnostics import arviz


@dataclass
class Target:
    model: Callable
    mean: np.ndarray  # of the site "theta"
    sd: np.ndarray
    log_evidence: float


def sample(model, *args, **options):
    """`pp.sample`, which must not warn."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", pp.ConvergenceWarning)
        warnings.simplefilter("error", pp.FallbackWarning)
        return pp.sample(model, *args, progress=False, **options)


def assert_moments(draws, mean, sd, bias=0.0):
    """Within 4.5 Monte Carlo standard errors, and `bias` standard deviations."""
    scores = ((np.asarray(draws, float) - mean) / sd).reshape(*draws.shape[:2], -1)
    for column in np.moveaxis(scores, -1, 0):
        for residual in (column, (column**2 - 1) / 2):
            error = residual.std() / math.sqrt(arviz().ess(residual, method="mean"))
            assert error < 0.1
            assert abs(residual.mean()) < 4.5 * error + bias


def linear(x, y=None):
    theta = pyro.sample("theta", dist.Normal(0.0, 2.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        mean = pyro.deterministic("mean", x @ theta, event_dim=0)
        pyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def linear_data(size, rows):
    generator = np.random.default_rng(size)
    x = generator.normal(size=(rows, size)) + 1.5 * generator.normal(size=(rows, 1))
    y = x @ generator.normal(size=size) + 0.5 * generator.normal(size=rows)
    return torch.tensor(x), torch.tensor(y)


def regression(size=3, rows=20):
    x, y = (part.numpy() for part in linear_data(size, rows))
    covariance = np.linalg.inv(x.T @ x / 0.25 + np.eye(size) / 4)
    return Target(
        partial(linear, *linear_data(size, rows)),
        covariance @ x.T @ y / 0.25,
        np.sqrt(covariance.diagonal()),
        stats.multivariate_normal(cov=4 * x @ x.T + 0.25 * np.eye(rows)).logpdf(y),
    )


def poisson_rates():
    counts = np.array([0.0, 1.0, 7.0])

    def model():
        with pyro.plate("groups", 3):
            theta = pyro.sample("theta", dist.Gamma(2.0, 0.5))
            pyro.sample("y", dist.Poisson(theta), obs=torch.tensor(counts))

    posterior = stats.gamma(2 + counts, scale=1 / 1.5)
    evidence = stats.nbinom(2, 1 / 3).logpmf(counts).sum()
    return Target(model, posterior.mean(), posterior.std(), evidence)


def simplex():
    prior, labels = np.array([1.0, 2.0, 0.5]), [0] * 9 + [1] * 2

    def model():
        theta = pyro.sample("theta", dist.Dirichlet(torch.tensor(prior)))
        with pyro.plate("rows", len(labels)):
            pyro.sample("y", dist.Categorical(theta), obs=torch.tensor(labels))

    after = prior + np.bincount(labels, minlength=3)
    before, later = (special.gammaln(a).sum() - special.gammaln(a.sum()) for a in (prior, after))
    posterior = stats.dirichlet(after)
    return Target(model, posterior.mean(), np.sqrt(posterior.var()), later - before)


def by_quadrature(model, joint, low, high):
    grid = np.linspace(low, high, 20001)
    density = joint(grid)
    mass, first, second = (integrate.simpson(density * grid**k, x=grid) for k in range(3))
    return Target(model, first / mass, math.sqrt(second / mass - (first / mass) ** 2), np.log(mass))


MIXED = np.array([-0.6, 0.1, 0.4, 2.2, 2.9, 3.1, 3.4, 4.0])


def enumerated():
    def model():
        theta = pyro.sample("theta", dist.Beta(2.0, 2.0))
        with pyro.plate("rows", len(MIXED)):
            side = pyro.sample("side", dist.Bernoulli(theta), infer={"enumerate": "parallel"})
            pyro.sample("y", dist.Normal(3 * side, 1.0), obs=torch.tensor(MIXED))

    def joint(p):
        rows = np.outer(p, stats.norm(3).pdf(MIXED)) + np.outer(1 - p, stats.norm.pdf(MIXED))
        return stats.beta(2, 2).pdf(p) * rows.prod(1)

    return by_quadrature(model, joint, 0, 1)


def truncated():
    """The likelihood is zero on 86% of the prior."""

    def model():
        theta = pyro.sample("theta", dist.Exponential(1.0))
        with pyro.plate("rows", 3):
            pyro.sample("y", dist.Uniform(0.0, theta), obs=torch.tensor([0.3, 2.0, 1.1]))

    return by_quadrature(model, lambda t: np.exp(-t) / t**3, 2, 40)


def bimodal():
    """Two narrow modes, at ±2, with unequal shares."""

    def model():
        theta = pyro.sample("theta", dist.Normal(1.0, 2.0))
        pyro.sample("y", dist.Normal(theta**2, 0.2), obs=torch.tensor(4.0))

    return by_quadrature(
        model, lambda t: stats.norm(1, 2).pdf(t) * stats.norm(t**2, 0.2).pdf(4), -4, 4
    )


def funnel():
    log_scale = pyro.sample("log_scale", dist.Normal(0.0, 3.0))
    pyro.sample("theta", dist.Normal(0.0, (log_scale / 2).exp()).expand([5]).to_event(1))


def gaussian(size=2):
    pyro.sample("theta", dist.Normal(0.0, 1.0).expand([size]).to_event(1))
