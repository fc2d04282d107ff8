"""One harness for every method in the table, against closed forms."""

import math
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import targets
import torch
from scipy import stats
from targets import Target, assert_moments, sample

import ppmodels as pp
from ppmodels.inference.sample import METHODS

APPROXIMATIONS = ["laplace", "variational", "pathfinder"]
ROWS = torch.tensor([0.3, -1.2, 2.5, 0.9, 1.4, -0.1], dtype=torch.float64)


def conjugate(model, prior_sd, design, noise, y):
    """theta ~ N(0, prior_sd²) and y ~ N(design theta, noise), solved in units of the prior."""
    white = np.asarray(design) * prior_sd
    covariance = np.linalg.inv(np.eye(white.shape[1]) + white.T @ np.linalg.solve(noise, white))
    mean = covariance @ white.T @ np.linalg.solve(noise, y)
    evidence = stats.multivariate_normal(cov=white @ white.T + noise).logpdf(y)
    return Target(model, prior_sd * mean, prior_sd * np.sqrt(covariance.diagonal()), evidence)


def no_rows():
    mean, covariance = torch.tensor([1.0, -2.0]), torch.tensor([[4.0, 1.8], [1.8, 1.0]])

    def model():
        pyro.sample("theta", dist.MultivariateNormal(mean, covariance))

    return Target(model, mean.numpy(), np.array([2.0, 1.0]), 0.0)


def two_observed_sites():
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
        pyro.sample("total", dist.Normal(theta.sum(), 0.5), obs=ROWS[0])
        with pyro.plate("rows", 5):
            pyro.sample("y", dist.Normal(theta[0], 1.0), obs=ROWS[1:])

    return conjugate(model, 2.0, [[1, 1]] + [[1, 0]] * 5, np.diag([0.25] + [1] * 5), ROWS.numpy())


def a_latent_for_each_row():
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 2.0))
        with pyro.plate("rows", 6):
            effect = pyro.sample("effect", dist.Normal(theta, 1.0))
            pyro.sample("y", dist.Normal(effect, 0.5), obs=ROWS)

    return conjugate(model, 2.0, np.ones((6, 1)), 1.25 * np.eye(6), ROWS.numpy())


def units_far_from_one():
    prior_sd = np.array([1e7, 1e-6])
    x = torch.stack([torch.ones(6), 1e13 + 1e12 * torch.arange(6.0)], 1).double()
    y = 2e7 + 1e6 * ROWS

    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, torch.tensor(prior_sd)).to_event(1))
        with pyro.plate("rows", 6):
            pyro.sample("y", dist.Normal(x @ theta, 1e6), obs=y)

    return conjugate(model, prior_sd, x, 1e12 * np.eye(6), y.numpy())


GAUSSIAN = [no_rows, two_observed_sites, a_latent_for_each_row, units_far_from_one]


@cache
def fitted(make, method):
    return sample(make().model, method=method, num_samples=200 if method == "smc" else 1000)


@pytest.mark.long
@pytest.mark.parametrize("make", GAUSSIAN)
@pytest.mark.parametrize("method", METHODS)
def test_a_gaussian_posterior_is_found_with_no_warning(method, make):
    target, posterior = make(), fitted(make, method)
    theta = posterior.samples["theta"]
    assert posterior.backend == "native"
    assert posterior.diagnostics["converged"]
    if method == "map":
        assert theta.shape[:2] == (1, 1)
        assert np.abs((theta.numpy() - target.mean) / target.sd).max() < 1e-4
        return
    assert theta.shape[:2] == (8, 200 if method == "smc" else 1000)
    assert_moments(theta, target.mean, target.sd, bias=0.03 * (method == "mclmc"))
    if method in APPROXIMATIONS:
        assert posterior.diagnostics["pareto_k"] < 0.5
    if method in ("laplace", "smc"):
        allowed = 1e-5 + 6 * (posterior.log_evidence_error or 0)
        assert posterior.log_evidence == pytest.approx(target.log_evidence, abs=allowed)
    if method == "variational":
        assert posterior.diagnostics["elbo"] == pytest.approx(target.log_evidence, abs=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_the_posterior_summarises_shows_predicts_and_exports(method):
    posterior = fitted(two_observed_sites, method)
    theta = posterior.samples["theta"]
    np.testing.assert_allclose(posterior.summary()["mean"], theta.mean((0, 1)))
    assert "theta[1]" in repr(posterior)
    assert "theta[1]" in posterior._repr_html_()
    assert "inf" not in repr(posterior)
    assert ("Pareto k" in repr(posterior)) == (method in APPROXIMATIONS)
    noise = posterior.predictive()["y"] - theta[..., :1]
    assert noise.shape == (*theta.shape[:2], 5)
    assert abs(noise.square().mean() - 1) < 4.5 * math.sqrt(2 / noise.numel())
    exact = dist.Normal(theta[..., :1], 1.0).log_prob(ROWS[1:])
    np.testing.assert_allclose(posterior.to_arviz().log_likelihood["y"], exact)


def constrained():
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    shares = pyro.sample("shares", dist.Dirichlet(torch.tensor([2.0, 3.0, 4.0])))
    pyro.sample("count", dist.Poisson(4 * rate), obs=torch.tensor(58.0))
    pyro.sample("votes", dist.Multinomial(150, shares), obs=torch.tensor([30.0, 50.0, 70.0]))


@pytest.mark.long
def test_the_map_fit_has_no_jacobian_term_and_laplaces_method_has_one():
    mode = sample(constrained, method="map").samples
    assert float(mode["rate"]) == pytest.approx(59 / 5, rel=1e-6)
    np.testing.assert_allclose(mode["shares"][0, 0], np.array([31, 52, 73]) / 156, rtol=1e-5)
    log_rate = sample(constrained, method="laplace", num_samples=8000).samples["rate"].log()
    assert_moments(log_rate, math.log(60 / 5), 60**-0.5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "bias"), [("laplace", 0.1), ("variational", 0.02), ("pathfinder", 0.01)]
)
def test_constrained_supports(method, bias, seed):
    samples = sample(constrained, method=method, seed=seed).samples
    shares = stats.dirichlet([32, 53, 74])
    assert_moments(samples["rate"], 60 / 5, 60**0.5 / 5, bias)
    assert_moments(samples["shares"], shares.mean(), np.sqrt(shares.var()), bias)


@pytest.mark.parametrize("method", ["map", *APPROXIMATIONS])
@pytest.mark.long
def test_enumerated_latents(method, seed):
    target = targets.enumerated()
    theta = sample(target.model, method=method, seed=seed).samples["theta"]
    if method == "map":
        p, y = np.linspace(0.001, 0.999, 10**5)[:, None], targets.MIXED
        rows = p * stats.norm(3).pdf(y) + (1 - p) * stats.norm.pdf(y)
        mode = p[np.argmax(p * (1 - p) * rows.prod(1, keepdims=True)), 0]
        assert float(theta) == pytest.approx(mode, abs=1e-4)
    else:
        assert_moments(theta, target.mean, target.sd, bias=0.06 if method == "laplace" else 0.02)


@pytest.mark.long
@pytest.mark.parametrize("method", ["mclmc", "map", *APPROXIMATIONS])
def test_data_millions_of_standard_deviations_from_the_starts(method, seed):
    y = 1e4 + 0.01 * torch.randn(200, generator=torch.Generator().manual_seed(0)).double()

    def model():
        level = pyro.sample("level", dist.Normal(0.0, 1e5))
        noise = pyro.sample("noise", dist.HalfNormal(1e5))
        pyro.sample("y", dist.Normal(level, noise).expand([200]).to_event(1), obs=y)

    samples = sample(model, method=method, seed=seed).samples
    if method == "map":
        assert float(samples["noise"]) == pytest.approx(float(y.std(correction=0)), rel=1e-5)
    else:  # Student's t, with 198 degrees of freedom
        sd = float(y.std()) * math.sqrt(199 / 196 / 200)
        assert_moments(samples["level"], float(y.mean()), sd, bias=0.03)


def with_a_jump():
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    pyro.factor("step", torch.where(theta[0] > 0.5, 2.0, 0.0))


@pytest.mark.filterwarnings("ignore:.*max_tree_depth")
def test_nuts_takes_the_place_of_a_sampler_that_cannot_see_a_jump(seed):
    with pytest.warns(pp.FallbackWarning, match="jump.*NUTS ran instead"):
        posterior = pp.sample(with_a_jump, method="mclmc", seed=seed, progress=False)
    assert posterior.diagnostics["sampler"] == "nuts"
    above = math.exp(2) * stats.norm.sf(0.5)
    share = above / (above + stats.norm.cdf(0.5))
    assert_moments(posterior.samples["theta"][..., 0] > 0.5, share, math.sqrt(share - share**2))


@pytest.mark.parametrize("method", ["map", *APPROXIMATIONS])
def test_a_method_that_follows_gradients_warns_of_a_jump(method):
    with pytest.warns(pp.ConvergenceWarning) as caught:
        pp.sample(with_a_jump, method=method, progress=False)
    assert any("may jump" in str(warning.message) for warning in caught)
