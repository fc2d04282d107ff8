"""Models with vague or sparse priors, each with its exact log evidence."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy import integrate, special, stats


def log_beta(concentration):
    return special.gammaln(concentration).sum() - special.gammaln(np.sum(concentration))


def precisions(groups, a=0.001):
    y = np.random.default_rng(0).normal(size=(20, groups)) * np.logspace(0.3, -1, groups)

    def model():
        with pyro.plate("groups", groups):
            precision = pyro.sample("precision", dist.Gamma(a, a))
            with pyro.plate("rows", 20):
                pyro.sample("y", dist.Normal(0.0, precision.rsqrt()), obs=torch.tensor(y))

    return model, _log_marginal((y**2).sum(0), a).sum()


def chance(successes, a=0.001):
    def model():
        p = pyro.sample("p", dist.Beta(a, a))
        pyro.sample("y", dist.Binomial(10, p), obs=torch.tensor(float(successes)))

    return model, stats.betabinom(10, a, a).logpmf(successes)


def shares(counts, a=0.01):
    prior = np.full(len(counts), a)

    def model():
        p = pyro.sample("p", dist.Dirichlet(torch.tensor(prior)))
        pyro.sample("y", dist.Multinomial(sum(counts), p), obs=torch.tensor(counts).double())

    return model, stats.dirichlet_multinomial(prior, sum(counts)).logpmf(counts)


def correlation(size, eta):
    """Only the last two variables are seen, and their correlation has a Beta prior."""
    pair = stats.multivariate_normal(cov=[[1, 0.7], [0.7, 1]]).rvs(20, random_state=0)

    def model():
        factor = pyro.sample("factor", dist.LKJCholesky(size, eta))
        r, (x, y) = factor[-1] @ factor[-2], torch.tensor(pair.T)
        pyro.sample("y", dist.Normal(r * x, (1 - r**2).sqrt()).to_event(1), obs=y)

    def joint(r):
        rows = stats.norm(r * pair[:, 0], math.sqrt(1 - r**2)).pdf(pair[:, 1])
        return stats.beta(*[eta - 1 + size / 2] * 2, -1, 2).pdf(r) * rows.prod()

    return model, math.log(integrate.quad(joint, -1, 1, epsabs=0)[0])


def wide_normals(size, sd):
    y = np.random.default_rng(0).normal(size=size)

    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, sd).expand([size]).to_event(1))
        pyro.sample("y", dist.Normal(theta, 0.1).to_event(1), obs=torch.tensor(y))

    return model, stats.norm(0, math.hypot(sd, 0.1)).logpdf(y).sum()


def means_and_precisions(groups, a=0.001):
    """On the way from this prior, each mean and its precision pass through a funnel."""
    y = np.random.default_rng(1).normal(5, 2, (20, groups))

    def model():
        with pyro.plate("groups", groups):
            mean = pyro.sample("mean", dist.Normal(0.0, 1000.0))
            precision = pyro.sample("precision", dist.Gamma(a, a))
            with pyro.plate("rows", 20):
                pyro.sample("y", dist.Normal(mean, precision.rsqrt()), obs=torch.tensor(y))

    means = np.linspace(-15, 25, 4001)[:, None]
    squares = ((y - means[:, None]) ** 2).sum(1)
    joint = _log_marginal(squares, a) + stats.norm(0, 1000).logpdf(means)
    return model, (special.logsumexp(joint, 0) + math.log(0.01)).sum()


def _log_marginal(squares, a):
    """Of 20 normal errors with this sum of squares, under a Gamma(a, a) precision."""
    constant = a * math.log(a) - math.lgamma(a) + math.lgamma(a + 10) - 10 * math.log(2 * math.pi)
    return constant - (a + 10) * np.log(a + squares / 2)
