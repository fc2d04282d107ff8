"""Nine posteriordb models in plain Pyro, sampled and held against their reference draws.

Fails unless each runs natively, and every mean and standard deviation is within four combined
Monte Carlo standard errors.
"""

import sys

import harness
import numpy as np
import posteriordb
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import ppmodels as pp


def arK(y, K):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([K]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = torch.stack([y[K - k : -k] for k in range(1, K + 1)], dim=-1)
    with pyro.plate("time", len(y) - K):
        pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[K:])


def eight_schools(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def garch11(y, sigma1):
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = pyro.sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    alpha1 = pyro.sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1))
    pyro.factor("flat_on_triangle", torch.log1p(-alpha1))

    def step(variance, previous):
        variance = alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * variance
        return variance, variance

    first = y.new_tensor(sigma1**2)
    _, later = pp.scan(step, first, y[:-1])
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(mu, torch.cat([first[None], later]).sqrt()), obs=y)


def squared_exponential(x, diagonal):
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    covariance = alpha**2 * torch.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    return covariance + diagonal * torch.eye(len(x), dtype=x.dtype)


def gp_pois_regr(x, k):
    factor = torch.linalg.cholesky(squared_exponential(x, 1e-10))
    z = pyro.sample("z", dist.Normal(torch.zeros_like(x), 1.0).to_event(1))
    f = pyro.deterministic("f", factor @ z)
    with pyro.plate("points", len(x)):
        pyro.sample("k", dist.Poisson(f.exp()), obs=k)


def gp_regr(x, y):
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    covariance = squared_exponential(x, sigma)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros_like(x), covariance), obs=y)


def hmm_example(y):
    theta1 = pyro.sample("theta1", dist.Dirichlet(torch.ones(2)))
    theta2 = pyro.sample("theta2", dist.Dirichlet(torch.ones(2)))
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,)))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum())
    transitions = torch.stack([theta1, theta2]).log()
    emissions = dist.Normal(mu, 1.0).log_prob(y[:, None])

    def step(forward, emission):
        return torch.logsumexp(forward[:, None] + transitions, dim=0) + emission, None

    forward, _ = pp.scan(step, emissions[0], emissions[1:])
    pyro.factor("y", torch.logsumexp(forward, dim=0))


def kidiq(mom_iq, kid_score):
    beta = pyro.sample("beta", dist.ImproperUniform(constraints.real_vector, (), (2,)))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("children", len(mom_iq)):
        pyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def low_dim_gauss_mix(y):
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(torch.stack([theta, 1 - theta]))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def sblrc(X, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([X.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def network(x, y):
    """Not from posteriordb: eight tanh units, with N(0, 1) on every weight and bias."""
    unit = dist.Normal(0.0, 1.0)
    w1 = pyro.sample("w1", unit.expand([x.shape[1], 8]).to_event(2))
    b1 = pyro.sample("b1", unit.expand([8]).to_event(1))
    w2 = pyro.sample("w2", unit.expand([8]).to_event(1))
    b2 = pyro.sample("b2", unit)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=torch.tanh(x @ w1 + b1) @ w2 + b2), obs=y)


def main():
    parser = harness.parser(__doc__, cases=posteriordb.CASES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(f"{'case':19}{'back end':10}{'least ESS':>9}  worst error, in standard errors")
    failed = []
    for case in options.case:
        arguments, reference = posteriordb.load(options.data, case, torch.as_tensor)
        post = pp.sample(
            globals()[case], *arguments, num_chains=8, seed=options.seed, progress=False
        )
        quantities = posteriordb.scalars(post.samples, reference)
        errors = posteriordb.discrepancies(quantities, reference)
        worst = list(errors)[np.argmax(list(errors.values()))]
        print(
            f"{case:19}{post.backend:10}{posteriordb.least_ess(quantities):9.0f}"
            f"  {errors[worst]:.1f} ({worst})",
            flush=True,
        )
        if post.backend != "native" or not errors[worst] <= 4:
            failed.append(case)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
