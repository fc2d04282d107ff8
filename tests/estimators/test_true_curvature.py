"""Laplace's method for heads whose Fisher information is not known, against closed forms."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats

import ppmodels as pp
from ppmodels.inference.networks import laplace

QUIET = {"num_chains": 8, "progress": False, "random_state": 0}


def counts(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 10.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Poisson((x @ w).exp()), obs=y)


def poisson_peak(X, y):
    """The mode, the precision there, and the Laplace evidence."""
    w = np.linalg.lstsq(X, np.log(y + 0.5), rcond=None)[0]
    for _ in range(30):
        rates = np.exp(X @ w)
        precision = X.T * rates @ X + np.eye(len(w)) / 100
        w = w + np.linalg.solve(precision, X.T @ (y - rates) - w / 100)
    peak = stats.poisson(rates).logpmf(y).sum() - w @ w / 200
    return w, precision, peak - np.linalg.slogdet(100 * precision)[1] / 2


@pytest.mark.long
@pytest.mark.parametrize("case", ["no residuals", "raw units"])
def test_counts_get_the_true_curvature_and_predict_from_draws(case, tmp_path):
    generator = np.random.default_rng(0)
    X, y = np.ones((10, 1)), np.full(10, 3.0)  # every row's gradient is zero at the mode
    if case == "raw units":
        X = np.c_[np.ones(50), generator.normal(5e4, 1e4, 50)]
        y = generator.poisson(np.exp(1 + X[:, 1] / 3e4)).astype(float)
    fitted = pp.Regressor(counts, "laplace", **QUIET).fit(X, y)
    w, precision, evidence = poisson_peak(X, y)
    assert fitted.evidence_.log_evidence == pytest.approx(evidence, abs=1e-3)
    assert fitted.posterior_.diagnostics["converged"]
    white = (fitted.posterior_.samples["w"][0].numpy() - w) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(white.mean(0), 0, atol=0.01)
    np.testing.assert_allclose(white.std(0), 1, atol=4.5 / (2 * 127) ** 0.5)
    every_count = np.arange(80.0)
    total = special.logsumexp(fitted.log_predictive(X[:1].repeat(80, 0), every_count))
    assert total == pytest.approx(0, abs=1e-6)
    fitted.save(tmp_path / "model")
    loaded = pp.load(tmp_path / "model", counts)
    assert loaded.evidence_ == fitted.evidence_
    np.testing.assert_array_equal(loaded.log_predictive(X, y), fitted.log_predictive(X, y))


class Skewed(pp.Process):
    tasks, objectives = ("regress",), ("conditional",)

    def prior(self, sizes):
        return {"w": pyro.sample("w", dist.Normal(0.0, 3.0).expand([sizes.inputs]).to_event(1))}

    def head(self, x, theta):
        return dist.Gumbel(x @ theta["w"], 0.5)


@pytest.mark.long
@pytest.mark.parametrize("largest", [3000, 2], ids=["exact", "sketched"])
def test_a_users_skewed_head_has_the_variance_of_its_hessian(largest, monkeypatch):
    monkeypatch.setattr(laplace, "LARGEST_DENSE", largest)
    generator = np.random.default_rng(0)
    X = generator.standard_normal((12, 2)) @ [[1.0, 0.5, 1.0], [0.0, 1.0, -1.0]]  # of rank 2
    y = generator.gumbel(X[:, 0], 0.5)

    def cost(w):
        return w @ w / 18 - stats.gumbel_r(X @ w, 0.5).logpdf(y).sum()

    w = optimize.minimize(cost, np.zeros(3), tol=1e-10).x
    precision = X.T * np.exp((X @ w - y) / 0.5) @ X / 0.5**2 + np.eye(3) / 9
    fitted = pp.Regressor(Skewed(), "laplace", **QUIET).fit(X, y)
    evidence = -cost(w) - np.linalg.slogdet(9 * precision)[1] / 2
    assert fitted.evidence_.log_evidence == pytest.approx(evidence, abs=1e-3)
    assert fitted.evidence_.curvature == ("exact" if largest > 2 else "sketched")
    new = generator.standard_normal((5, 3))
    variance = stats.gumbel_r(0, 0.5).var() + (new @ np.linalg.inv(precision) * new).sum(1)
    np.testing.assert_allclose(fitted.predict(new, return_std=True)[1] ** 2, variance, rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("rows", [40, 41], ids=["flat", "pointed"])
def test_absolute_errors_have_their_fisher_information_at_the_kink(rows):
    def median(x, y=None):
        centre = pyro.sample("centre", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Laplace(centre, 2.0), obs=y)

    X, y = np.ones((rows, 1)), np.random.default_rng(0).laplace(5, 2, rows)
    std = pp.Regressor(median, "laplace", **QUIET).fit(X, y).predict(X[:1], return_std=True)[1]
    assert std**2 - 2 * 2.0**2 == pytest.approx(2.0**2 / rows, rel=0.05)


@pytest.mark.long
def test_draws_of_a_network_are_narrowed_until_they_fit_and_that_is_said():
    def network(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 3.0).expand([3, 6]).to_event(2))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Poisson((torch.tanh(x * w[0] + w[1]) @ w[2]).exp()), obs=y)

    generator = np.random.default_rng(0)
    X = generator.uniform(-2, 2, (260, 1))
    rates = np.exp(2 + np.sin(2 * X[:, 0]))
    y = generator.poisson(rates).astype(float)
    with pytest.warns(pp.ConvergenceWarning, match="far from Gaussian"):
        fitted = pp.Regressor(network, "laplace", **QUIET).fit(X[:60], y[:60])
    truth = stats.poisson(rates).logpmf(y)[60:].mean()
    assert fitted.log_predictive(X[60:], y[60:]).mean() > truth - 0.25
