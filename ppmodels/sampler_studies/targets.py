"""Twelve standard targets, each hard in its own way, and each with its exact answer.

Every function returns a `Target`. All are plain Pyro models with proper priors.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import stats
from torch import Tensor

from ppmodels.inference.options import check_count
from ppmodels.sampler_studies.target import Target

__all__ = [
    "banana",
    "collinear",
    "eight_schools",
    "funnel",
    "heavy_tails",
    "ill_conditioned",
    "normal",
    "ring",
    "simplex",
    "skewed",
    "standard",
    "time_series",
    "two_modes",
]


def standard() -> list[Target]:
    """All twelve targets, at their default sizes.

    Example:
        pp.studies.samplers(pp.targets.standard(), ["nuts", "mclmc"])
    """
    gaussian = [normal(), ill_conditioned(), collinear(), time_series()]
    curved = [banana(), ring(), funnel(), eight_schools()]
    return [*gaussian, *curved, heavy_tails(), skewed(), simplex(), two_modes()]


def normal(size: int = 50) -> Target:
    """Independent standard normals: the easiest case."""
    check_count("size", size, 1)

    def normal() -> None:
        _normals("x", size)

    return Target(normal, mean={"x": 0}, sd={"x": 1})


def ill_conditioned(size: int = 30, condition: float = 1e4) -> Target:
    """A rotated Gaussian, whose greatest variance is `condition` times its least."""
    check_count("size", size, 2)
    if not 1 <= condition <= 1e12:
        raise ValueError(f"condition must be from 1 to 1e12, not {condition!r}.")
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    covariance = rotation * np.geomspace(1, 1 / condition, size) @ rotation.T

    def ill_conditioned(root: Tensor) -> None:
        pyro.sample("x", dist.MultivariateNormal(root.new_zeros(size), scale_tril=root))

    root = torch.tensor(np.linalg.cholesky(covariance))
    return Target(ill_conditioned, root, mean={"x": 0}, sd={"x": covariance.diagonal() ** 0.5})


def collinear(size: int = 20) -> Target:
    """A linear regression on 100 rows, whose inputs have correlations of 0.99."""
    check_count("size", size, 1)
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, 1)) + 0.1 * rng.normal(size=(100, size))
    y = design @ rng.normal(size=size) + rng.normal(size=100)

    def collinear(design: Tensor, y: Tensor) -> None:
        pyro.sample("y", dist.Normal(design @ _normals("x", size), 1.0).to_event(1), obs=y)

    return Target(collinear, torch.tensor(design), torch.tensor(y), **_regression(design, y))


def time_series(size: int = 50) -> Target:
    """The steps of a random walk, which is seen through noise."""
    check_count("size", size, 1)
    rng = np.random.default_rng(0)
    y = rng.normal(size=size).cumsum() + rng.normal(size=size)

    def time_series(y: Tensor) -> None:
        pyro.sample("y", dist.Normal(_normals("x", size).cumsum(0), 1.0).to_event(1), obs=y)

    return Target(time_series, torch.tensor(y), **_regression(np.tri(size), y))


def banana() -> Target:
    """A curved ridge: two standard normals, of which a + b² is measured as 1 ± 0.2."""

    def banana(y: Tensor) -> None:
        a, b = _normals("a"), _normals("b")
        pyro.sample("y", dist.Normal(a + b**2, 0.2), obs=y)

    b = np.linspace(-6, 6, 2001)
    weights = stats.norm.pdf(b) * stats.norm(b**2, math.sqrt(1.04)).pdf(1)
    given_b = {"a": ((1 - b**2) / 1.04, 0.04 / 1.04), "b": (b, 0)}
    return Target(banana, torch.tensor(1.0), **_mixed(weights, given_b))


def ring() -> Target:
    """A thin circle: a standard normal point, whose radius is measured as 2 ± 0.1."""

    def ring(y: Tensor) -> None:
        radius = pyro.deterministic("radius", _normals("x", 2).square().sum().sqrt())
        pyro.sample("y", dist.Normal(radius, 0.1), obs=y)

    radius = np.linspace(0, 4, 2001)
    weights = stats.rayleigh.pdf(radius) * stats.norm(radius, 0.1).pdf(2)
    given_radius = {"x": (0 * radius, radius**2 / 2), "radius": (radius, 0)}
    return Target(ring, torch.tensor(2.0), **_mixed(weights, given_radius))


def funnel(size: int = 10) -> Target:
    """Neal's funnel: v is N(0, 3²), and the other coordinates are N(0, exp v).

    Their own moments hang on rare draws, so they are judged after dividing by their scale.
    """
    check_count("size", size, 2)

    def funnel() -> None:
        scale = (pyro.sample("v", dist.Normal(0.0, 3.0)) / 2).exp()
        with pyro.plate("coordinates", size - 1):
            pyro.deterministic("scaled", pyro.sample("x", dist.Normal(0.0, scale)) / scale)

    return Target(funnel, mean={"v": 0, "scaled": 0}, sd={"v": 3, "scaled": 1})


def eight_schools() -> Target:
    """Rubin's eight schools, in the centred form, which has a funnel."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def eight_schools(sigma: Tensor, y: Tensor) -> None:
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        pyro.deterministic("log_tau", tau.log())
        with pyro.plate("schools", len(y)):
            theta = pyro.sample("theta", dist.Normal(mu, tau))
            pyro.sample("y", dist.Normal(theta, sigma), obs=y)

    # Given τ, everything else is Gaussian.
    log_tau = np.linspace(-25, 8, 4001)
    tau, spread = np.exp(log_tau), np.exp(2 * log_tau[:, None]) + sigma**2
    variance = 1 / (1 / 25 + (1 / spread).sum(1))
    mu = variance * (y / spread).sum(1)
    fit = np.exp((mu**2 / variance - (y**2 / spread).sum(1)) / 2)
    weights = tau * stats.halfcauchy(scale=5).pdf(tau) * np.sqrt(variance / spread.prod(1)) * fit
    pull = sigma**2 / spread
    theta = y + pull * (mu[:, None] - y), sigma**2 * (1 - pull) + pull**2 * variance[:, None]
    given_tau = {"mu": (mu, variance), "tau": (tau, 0), "log_tau": (log_tau, 0), "theta": theta}
    return Target(eight_schools, torch.tensor(sigma), torch.tensor(y), **_mixed(weights, given_tau))


def heavy_tails(size: int = 10) -> Target:
    """Independent Cauchy variables. They have no mean, so their arctangents are judged."""
    check_count("size", size, 1)

    def heavy_tails() -> None:
        x = pyro.sample("x", dist.Cauchy(0.0, 1.0).expand([size]).to_event(1))
        pyro.deterministic("angle", x.atan())

    return Target(heavy_tails, mean={"angle": 0}, sd={"angle": math.pi / math.sqrt(12)})


def skewed(size: int = 10) -> Target:
    """Poisson rates from counts of 0, 1 and 2. Their logarithms have a long and a steep side."""
    check_count("size", size, 1)
    counts = np.arange(size) % 3.0

    def skewed(counts: Tensor) -> None:
        with pyro.plate("groups", size):
            rate = pyro.sample("rate", dist.Gamma(0.5, 1.0))
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    exact = stats.gamma(0.5 + counts, scale=0.5)
    return Target(
        skewed, torch.tensor(counts), mean={"rate": exact.mean()}, sd={"rate": exact.std()}
    )


def simplex(size: int = 10) -> Target:
    """The shares of so many categories, from counts of 0, 1, 4, 9, …."""
    check_count("size", size, 2)
    counts = np.arange(float(size)) ** 2

    def simplex(counts: Tensor) -> None:
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones_like(counts)))
        pyro.sample("counts", dist.Multinomial(int(counts.sum()), shares), obs=counts)

    exact = stats.dirichlet(1 + counts)
    mean, sd = {"shares": exact.mean()}, {"shares": exact.var() ** 0.5}
    return Target(simplex, torch.tensor(counts), mean=mean, sd=sd)


def two_modes(size: int = 5) -> Target:
    """Two distant Gaussian modes, with 30% and 70% of the mass: x is measured up to its sign."""
    check_count("size", size, 1)
    y, signs, shares = 5 / math.sqrt(size), np.array([-1.0, 1.0]), np.array([0.3, 0.7])

    def two_modes(y: Tensor) -> None:
        x = pyro.sample("x", dist.Normal(0.0, 3.0).expand([size]).to_event(1))
        either = dist.Normal(torch.stack([-x, x]), 1.0).to_event(1)
        pyro.sample(
            "y", dist.MixtureSameFamily(dist.Categorical(x.new_tensor(shares)), either), obs=y
        )

    data = torch.full([size], y, dtype=torch.float64)
    return Target(two_modes, data, **_mixed(shares, {"x": (0.9 * y * signs, 0.9)}))


def __dir__() -> list[str]:
    return __all__


def _normals(name: str, *shape: int) -> Tensor:
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event())


def _regression(design: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """The moments of weights x, where the prior and the noise are standard normal."""
    covariance = np.linalg.inv(design.T @ design + np.eye(design.shape[1]))
    return {"mean": {"x": covariance @ design.T @ y}, "sd": {"x": covariance.diagonal() ** 0.5}}


def _mixed(weights: np.ndarray, parts: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
    """The moments of a mixture, from each site's mean and variance in each component."""
    weights = weights / weights.sum()
    mean = {name: weights @ means for name, (means, _) in parts.items()}
    sd = {k: np.sqrt(weights @ (v + (means - mean[k]) ** 2)) for k, (means, v) in parts.items()}
    return {"mean": mean, "sd": sd}
