"""The methods, other than Laplace, against closed forms."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats

import ppmodels as pp
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.networks import curvature
from ppmodels.inference.networks.folds import fold_shares
from ppmodels.inference.results.diagnostics import arviz
from ppmodels.likelihoods.categorical import Categorical


class Ridge(pp.Process):
    """c ~ N(x·w, noise²) and w ~ N(0, scale²), with each scale fixed or LogNormal(0, 1)."""

    tasks = ("regress",)
    standardise_inputs = False

    def __init__(self, scale=None, noise=None, declares=True):
        self.scale, self.noise, self.declares = scale, noise, declares

    def prior(self, sizes):
        scale = self.scale or pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        w = pyro.sample("w", dist.Normal(0.0, scale).expand([sizes.inputs]).to_event(1))
        noise = self.noise or pyro.sample("noise", dist.LogNormal(0.0, 1.0))
        return {"w": w, "noise": torch.as_tensor(noise)}

    def head(self, x, theta):
        return dist.Normal(x @ theta["w"], theta["noise"])

    def scales(self, sizes):
        return {"scale": ("w",), "noise": ("c",)} if self.declares and not self.scale else {}


@pytest.fixture
def linear(seed):
    generator = np.random.default_rng(seed)
    X = generator.standard_normal((40, 12))
    y = X @ generator.standard_normal(12) + 2 * generator.standard_normal(40)
    return X, (y - y.mean()) / y.std()


def ridge(X, y, scale, noise):
    covariance = np.linalg.inv(X.T @ X / noise**2 + np.eye(X.shape[1]) / scale**2)
    return covariance @ X.T @ y / noise**2, covariance


def fit(process, X, y, seed, **settings):
    return pp.Regressor(process, random_state=seed, progress=False, **settings).fit(X, y).posterior_


def test_map_with_fixed_priors_is_ridge_regression(linear, seed):
    posterior = fit(Ridge(0.3, 0.5), *linear, seed, method="map")
    assert posterior.backend == "native"
    assert posterior.diagnostics["priors"] == "fixed"
    np.testing.assert_allclose(posterior.samples["w"][0, 0], ridge(*linear, 0.3, 0.5)[0], atol=1e-3)


def test_map_sets_its_scales_where_the_exact_evidence_is_greatest(linear, seed):
    X, y = linear

    def cost(logs):
        scale, noise = np.exp(logs)
        covariance = scale**2 * X @ X.T + noise**2 * np.eye(len(y))
        return -stats.multivariate_normal(cov=covariance).logpdf(y) + logs @ logs / 2

    expected = np.exp(optimize.minimize(cost, [0.0, 0.0]).x)
    samples = fit(Ridge(), X, y, seed, method="map").samples
    found = [samples["scale"].item(), samples["noise"].item()]
    np.testing.assert_allclose(found, expected, rtol=0.02)
    np.testing.assert_allclose(samples["w"][0, 0], ridge(X, y, *found)[0], atol=1e-3)


def test_an_undeclared_scale_is_held_and_does_not_collapse(linear, seed):
    posterior = fit(Ridge(noise=3.0, declares=False), *linear, seed, method="map")
    assert posterior.diagnostics["held_at_prior_median"] == ["scale"]
    assert posterior.samples["scale"].item() == pytest.approx(1, rel=0.15)


def test_map_is_the_mode_of_the_constrained_value_with_no_jacobian(linear, seed):
    X, y = linear

    def cost(noise):
        w = ridge(X, y, 0.3, noise)[0]
        likelihood = stats.norm(X @ w, noise).logpdf(y).sum()
        return -likelihood - stats.norm(0, 0.3).logpdf(w).sum() - stats.lognorm(1).logpdf(noise)

    expected = optimize.minimize_scalar(cost, bounds=(0.05, 2)).x
    # With the Jacobian the noise would be over 1% greater.
    found = fit(Ridge(scale=0.3), X, y, seed, method="map").samples["noise"].item()
    assert found == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("sampler", ["mclmc", "nuts"])
@pytest.mark.long
def test_the_committee_is_the_closed_form_posterior(linear, seed, sampler):
    posterior = fit(Ridge(0.3, 0.5), *linear, seed, sampler=sampler)
    assert posterior.diagnostics["converged"]
    mean, covariance = ridge(*linear, 0.3, 0.5)
    whitened = (posterior.samples["w"].numpy() - mean) / np.sqrt(np.diag(covariance))
    for column in np.moveaxis(whitened, -1, 0):
        for values, expected in ((column, 0), (column**2, 1)):
            error = values.std() / np.sqrt(arviz().ess(values, method="mean"))
            assert abs(values.mean() - expected) < 4.5 * error


@pytest.mark.long
def test_the_ensemble_holds_separately_trained_networks(seed):
    generator = np.random.default_rng(seed)
    X = generator.uniform(-2, 2, (80, 1))
    y = np.sin(2 * X[:, 0]) + 0.1 * generator.standard_normal(80)
    model = pp.Regressor(pp.Network(6), "ensemble", random_state=seed, progress=False).fit(X, y)
    votes, weights = model.votes(X), model.posterior_.samples["weight_0"].flatten(1)
    assert len(votes) % 2 == 1
    assert np.median(np.sqrt(((votes - y) ** 2).mean(1))) < 0.15
    assert len(torch.unique(weights.round(decimals=1), dim=0)) > len(votes) / 2


@pytest.mark.long
def test_a_short_committee_warns_and_a_long_one_is_not_blamed_for_swapped_units(seed):
    generator = np.random.default_rng(seed)
    X = generator.standard_normal((40, 1))
    y = np.tanh(2 * X[:, 0]) + 0.3 * generator.standard_normal(40)
    with pytest.warns(pp.ConvergenceWarning, match="Raise num_warmup"):
        short = fit(pp.Network(2), X, y, seed, num_chains=4, num_warmup=5, num_samples=10)
    assert not short.diagnostics["converged"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", pp.ConvergenceWarning)
        long = fit(pp.Network(2), X, y, seed, num_chains=4, num_samples=4000)
    assert long.diagnostics["converged"]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(("largest_dense", "rows"), [(1500, 30), (10, 3)], ids=["dense", "dual"])
def test_well_determined_weights_match_the_exact_hessian(
    seed, classes, largest_dense, rows, monkeypatch
):
    """For softmax regression the Gauss-Newton curvature is the Hessian."""
    monkeypatch.setattr(curvature, "_LARGEST_DENSE", largest_dense)

    def model(x, c):
        w = pyro.sample("w", dist.Normal(0.0, 2.0).expand([6, classes]).to_event(2))
        pyro.sample("c", dist.Categorical(logits=x @ w), obs=c)

    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 6, generator=generator, dtype=torch.float64)
    joint = LogJoint(model, (x, torch.randint(classes, (rows,), generator=generator)))
    z = 0.3 * torch.randn(joint.size, generator=generator, dtype=torch.float64)
    whitened = -4 * torch.autograd.functional.hessian(joint, z)
    found = curvature.well_determined(joint, Categorical().fisher, z, torch.full_like(z, 2.0))
    assert found == pytest.approx(joint.size - float(whitened.inverse().trace()))


@pytest.mark.parametrize("rows", [14, 10], ids=["dense", "dual"])
def test_an_interpolating_map_fit_widens_its_noise_to_the_left_out_variance(linear, seed, rows):
    X, y = linear[0][:rows], stats.zscore(linear[0][:rows].sum(1))
    model = pp.Regressor(Ridge(), "map", random_state=seed, progress=False).fit(X, y)
    samples, factor = model.posterior_.samples, model.posterior_.diagnostics["noise_widened_by"]
    scale, noise = samples["scale"].item(), samples["noise"].item() / factor
    variances = [
        noise**2 + x @ ridge(np.delete(X, k, 0), np.delete(y, k), scale, noise)[1] @ x
        for k, x in enumerate(X)
    ]
    assert factor > 2**0.5
    np.testing.assert_allclose(model.predict(X, return_std=True)[1] ** 2, np.mean(variances))


def test_early_stopping_keeps_the_network_that_scored_best_on_the_held_out_rows(seed):
    generator = np.random.default_rng(seed)
    X = generator.standard_normal((1200, 8))
    y = (2 * X[:, 0] + generator.logistic(size=1200) > 0).astype(int)
    model = pp.Classifier(pp.Network(16), "early_stopping", random_state=seed, progress=False)
    found = model.set_params(validation_fraction=0.3).fit(X[:200], y[:200]).posterior_.diagnostics
    rows = map(torch.tensor, (stats.zscore(X[:200]), y[:200], np.ones(200)))
    held = fold_shares(*rows, 0.3, 1, seed)[:, 0].numpy() > 0
    losses = -model.log_predictive(X, y)
    assert found["validation_rows"] == held.sum() == 60
    assert found["validation_log_loss"] == pytest.approx(losses[:200][held].mean(), abs=1e-4)
    assert found["best_step"] < found["steps"]
    assert losses[200:].mean() < np.log(2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("guide", "batch_size"), [("diagonal", None), ("full", None), ("diagonal", 20)]
)
def test_a_variational_fit_is_the_best_gaussian_of_its_kind(linear, seed, guide, batch_size):
    X, y = linear[0][:, :3] @ np.triu(np.ones((3, 3))), linear[1]
    options = {"autoguide": guide, "batch_size": batch_size, "num_warmup": 700, "num_samples": 4000}
    posterior = fit(Ridge(0.3, 0.5), X, y, seed, method="variational", **options)
    assert posterior.backend == "native"
    mean, covariance = ridge(X, y, 0.3, 0.5)
    if guide == "diagonal":  # the mean-field solution matches the precision's diagonal
        covariance = np.diag(1 / np.diag(np.linalg.inv(covariance)))
    else:
        evidence = stats.multivariate_normal(cov=0.09 * X @ X.T + 0.25 * np.eye(40)).logpdf(y)
        assert posterior.diagnostics["elbo"] == pytest.approx(evidence, abs=0.25)
    white = (posterior.samples["w"][0].numpy() - mean) @ np.linalg.inv(
        np.linalg.cholesky(covariance)
    ).T
    np.testing.assert_allclose(white.mean(0), 0, atol=0.25)
    np.testing.assert_allclose(np.cov(white.T), np.eye(3), atol=0.2)


@pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")
@pytest.mark.slow
def test_variational_fits_share_nothing_with_each_other_or_the_user(linear):
    def draws(seed):
        options = {"num_warmup": 60, "batch_size": 10 if seed else None, "autoguide": "low_rank"}
        return fit(Ridge(), *linear, seed, method="variational", **options).samples["w"]

    with pyro.get_param_store().scope():
        pyro.param("AutoLowRankMultivariateNormal.loc", torch.ones(2))
        state = torch.get_rng_state()
        with torch.no_grad(), pyro.poutine.trace() as tracer:
            alone = [draws(seed) for seed in range(3)]
        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(draws, range(3)))
        assert not tracer.trace.nodes
        assert {name: x.tolist() for name, x in pyro.get_param_store().items()} == {
            "AutoLowRankMultivariateNormal.loc": [1, 1]
        }
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, alone, together))
    assert not torch.equal(alone[1], alone[2])


def test_a_short_variational_fit_warns(linear, seed):
    with pytest.warns(pp.ConvergenceWarning, match="Raise num_warmup"):
        fit(Ridge(), *linear, seed, method="variational", num_warmup=10)


@pytest.mark.parametrize(
    "setting", [{"autoguide": "flow"}, {"batch_size": 0}, {"validation_fraction": 1.0}]
)
def test_bad_settings_are_named(linear, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        fit(Ridge(), *linear, 0, method="variational", **setting)
