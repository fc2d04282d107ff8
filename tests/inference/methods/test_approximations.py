"""Where the MAP fit and the Gaussian approximations are hard, and what they say when they fail."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import targets
import torch
from sklearn.linear_model import Lasso
from targets import assert_moments, sample

import ppmodels as pp
from ppmodels.inference.methods.gaussian import GaussianFit
from ppmodels.inference.methods.variational import fit_gaussian, is_rising


def doubtful(model, *args, match, **options):
    with pytest.warns(pp.ConvergenceWarning) as caught:
        posterior = pp.sample(model, *args, progress=False, **options)
    assert any(match in str(warning.message) for warning in caught)
    assert not posterior.diagnostics["converged"]
    return posterior


def prior_only(prior):
    pyro.sample("theta", prior)


def regression(x, y, prior):
    theta = pyro.sample("theta", prior.expand([x.shape[1]]).to_event(1))
    pyro.sample("y", dist.Normal(x @ theta, 1.0).to_event(1), obs=y)


def hierarchy(y, noise):
    level = pyro.sample("level", dist.Normal(0.0, 5.0))
    spread = pyro.sample("spread", dist.HalfCauchy(5.0))
    with pyro.plate("groups", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(level, spread)), noise), obs=y)


def schools():
    effects = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
    hierarchy(effects, torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18]))


def never_seen():
    chance = pyro.sample("chance", dist.Beta(1.0, 1.0))
    pyro.sample("y", dist.Binomial(10, chance), obs=torch.tensor(0.0))


def only_a_sum():
    theta = pyro.sample("theta", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    pyro.sample("y", dist.Normal(theta.sum(), 1.0), obs=torch.tensor(3.0))


@pytest.mark.long
@pytest.mark.parametrize("method", ["map", "laplace", "variational", "pathfinder"])
def test_collinear_columns_in_twelve_orders_of_magnitude(method, seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(60, 20)) + 100 * generator.normal(size=(60, 1))
    x, y = x * np.logspace(-6, 6, 20), generator.normal(size=60)
    q, r = np.linalg.qr(np.vstack([x, np.eye(20) / 1e7]))
    posterior = sample(regression, *map(torch.tensor, (x, y)), dist.Normal(0.0, 1e7), method=method)
    white = posterior.samples["theta"].numpy() @ r.T - q[:60].T @ y
    if method == "map":
        assert np.abs(white).max() < 1e-3
    else:
        assert_moments(white, 0.0, 1.0)


def test_the_map_fit_under_a_laplace_prior_is_the_lasso():
    x, y = targets.linear_data(6, 40)
    theta = pp.sample(regression, x, y, dist.Laplace(0.0, 0.05), method="map").samples["theta"]
    lasso = Lasso(20 / 40, fit_intercept=False, tol=1e-12).fit(x, y).coef_
    assert (lasso == 0).any()
    np.testing.assert_allclose(theta[0, 0], lasso, atol=0.01)


def test_restarts_that_disagree_give_the_higher_mode_and_say_so():
    posterior = doubtful(targets.bimodal().model, method="map", match="restarts disagree")
    assert float(posterior.samples["theta"]) == pytest.approx(2, abs=0.01)
    high, low = posterior.diagnostics["mode_log_densities"]
    assert high - low == pytest.approx(1, abs=0.01)  # the prior's, at ±2


@pytest.mark.parametrize("method", ["laplace", "variational"])
def test_one_gaussian_for_two_modes_is_doubted(method):
    doubtful(targets.bimodal().model, method=method, match="found 2 modes")


@pytest.mark.parametrize("make", [targets.bimodal, targets.truncated])
def test_pathfinder_weighs_modes_and_walls(make):
    target = make()
    theta = sample(target.model, method="pathfinder").samples["theta"]
    assert_moments(theta, target.mean, target.sd, bias=0.03)


def test_a_start_at_a_saddle_is_left():
    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(theta**2, 1.0), obs=torch.tensor(4.5))

    theta = sample(model, method="map", init_values={"theta": 0.0}).samples["theta"]
    assert abs(float(theta)) == pytest.approx(2, abs=1e-5)


@pytest.mark.parametrize("model", [targets.funnel, schools, only_a_sum])
@pytest.mark.long
def test_a_degenerate_mode_is_called_so(model, seed):
    doubtful(model, method="map", match="degenerate", seed=seed)


def test_a_mode_on_a_boundary_is_given_and_its_site_named():
    posterior = doubtful(never_seen, method="map", match="degenerate in the sites ['chance']")
    assert float(posterior.samples["chance"]) < 1e-6


@pytest.mark.long
def test_a_true_mode_is_preferred_to_the_neck_of_a_funnel():
    y = torch.tensor(np.random.default_rng(0).normal(2, 3, 100))
    posterior = doubtful(hierarchy, y, 1.0, method="map", num_warmup=100, match="local mode")
    assert 2 < float(posterior.samples["spread"]) < 3


def test_a_search_that_is_cut_short_says_so():
    doubtful(targets.poisson_rates().model, method="map", num_warmup=0, match="not reached")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (schools, "positive definite.*funnel"),
        (only_a_sum, "positive definite.*'theta'"),
        (partial(targets.gaussian, 3001), "limit is 3,000"),
    ],
    ids=["funnel", "ridge", "large"],
)
def test_laplaces_method_refuses_what_has_no_such_gaussian(model, message):
    with pytest.raises(ValueError, match=message):
        sample(model, method="laplace")


def test_laplaces_method_uses_the_true_curvature_of_a_robust_likelihood():
    y = torch.tensor([0.0] * 30 + [-50.0, 50.0])  # the squared gradients are almost 0

    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 10.0))
        pyro.sample("y", dist.StudentT(4.0, theta, 1.0).expand([32]).to_event(1), obs=y)

    curvature = 0.01 + float((5 * (4 - y**2) / (4 + y**2) ** 2).sum())
    assert_moments(sample(model, method="laplace").samples["theta"], 0.0, curvature**-0.5)


@pytest.mark.parametrize("method", ["laplace", "variational", "pathfinder"])
@pytest.mark.long
def test_heavy_tails_give_a_bad_pareto_k(method, seed):
    prior = dist.Cauchy(torch.zeros(5), 1.0).to_event(1)
    posterior = doubtful(prior_only, prior, method=method, seed=seed, match="Pareto k")
    assert posterior.diagnostics["pareto_k"] > 0.7


def test_a_gaussian_that_is_far_too_wide_is_doubted_though_k_is_good():
    def model():
        pyro.factor("walls", -(pyro.sample("theta", dist.Normal(0.0, 2.0)) ** 4))

    posterior = doubtful(model, method="laplace", match="standard deviation by a factor")
    assert posterior.diagnostics["pareto_k"] < 0.7


@pytest.mark.long
def test_no_draw_lies_beyond_a_wall():
    posterior = doubtful(targets.truncated().model, method="variational", match="is zero on")
    assert posterior.samples["theta"].min() >= 2


@pytest.mark.filterwarnings("ignore:The approximation is unreliable")
@pytest.mark.long
def test_the_variational_fit_leaves_the_mode_for_the_best_gaussian(seed):
    posterior = pp.sample(prior_only, dist.Gamma(3.0, 1e-4), method="variational", seed=seed)
    # The ELBO is 3m − b exp(m + s² / 2) + log s, which is greatest at s² = 1 / 3.
    assert_moments(posterior.samples["theta"].log(), math.log(3e4) - 1 / 6, 3**-0.5, bias=0.02)


@pytest.mark.slow
def test_a_large_model_gets_a_low_rank_fit(seed):
    y = torch.tensor(np.random.default_rng(seed).normal(2, 3, 1001))

    def model():
        level = pyro.sample("level", dist.Normal(0.0, 1e3))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("own", dist.Normal(level, 1.0)), 3.0), obs=y)

    posterior = sample(model, method="variational", num_samples=200, seed=seed)
    assert posterior.diagnostics["covariance"] == "low_rank"
    assert_moments(posterior.samples["level"], float(y.mean()), (10 / len(y)) ** 0.5, bias=0.05)


@pytest.mark.long
@pytest.mark.parametrize("covariance", ["diagonal", "low_rank", "full"])
def test_each_covariance_is_fitted_from_noisy_gradients(covariance, seed):
    generator = np.random.default_rng(seed)
    exact = 0.2 * torch.eye(4).double() + 0.3
    target = dist.MultivariateNormal(torch.arange(4.0).double() / 2, exact)

    def estimate(z):
        gradients = (target.mean - z) @ target.precision_matrix
        return target.log_prob(z), gradients + torch.tensor(generator.normal(0, 0.3, z.shape))

    start = GaussianFit.diagonal(torch.zeros(4), torch.ones(4))
    fit, elbos = fit_gaussian(estimate, start, covariance, 1200, 8, generator, spread=0.02)
    root = fit.at(torch.eye(4).double()) - fit.mean
    if covariance == "diagonal":
        exact = target.precision_matrix.diagonal().reciprocal().diag()
    torch.testing.assert_close(root.T @ root, exact, atol=0.04, rtol=0)
    torch.testing.assert_close(fit.mean, target.mean, atol=0.05, rtol=0)
    z = fit.draw(3, generator)
    own = dist.MultivariateNormal(fit.mean, root.T @ root)
    torch.testing.assert_close(fit.log_prob(z), own.log_prob(z))
    best = -torch.distributions.kl_divergence(dist.MultivariateNormal(target.mean, exact), target)
    assert elbos[-200:].mean() == pytest.approx(float(best), abs=0.1)
    assert is_rising(elbos + 0.01 * torch.arange(1200), 0.1)
    assert not is_rising(elbos, 0.1)


@pytest.mark.long
@pytest.mark.parametrize("method", ["map", "variational"])
@pytest.mark.parametrize(
    "options", [{"dtype": torch.float32}, {"backend": "torch", "num_warmup": 30}], ids=str
)
def test_in_single_precision_and_in_torch(method, options):
    target = targets.regression()
    theta = sample(target.model, method=method, **options).samples["theta"]
    if method == "map":
        assert np.abs((theta.numpy() - target.mean) / target.sd).max() < 0.02
    else:
        assert_moments(theta, target.mean, target.sd, bias=0.01)


def test_an_angle_has_one_mode_however_many_turns_the_restarts_took():
    def model():
        angle = pyro.sample("angle", dist.VonMises(0.0, 0.5))
        pyro.sample("y", dist.VonMises(angle, 5.0), obs=torch.tensor(2.9))

    angle = sample(model, method="map", num_chains=32).samples["angle"]
    assert float(angle) == pytest.approx(np.angle(0.5 + 5 * np.exp(2.9j)), abs=1e-5)
