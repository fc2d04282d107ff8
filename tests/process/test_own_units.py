"""A process sees the data in their own units, unless it asks for them to be standardised."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import ppmodels as pp

QUIET = {"progress": False, "random_state": 0}
SHORT = QUIET | {"num_chains": 8, "num_warmup": 150, "num_samples": 256}


class Fever(pp.Process):
    def prior(self, sizes):
        usual = dist.Normal(torch.tensor([36.8, 38.5]), 0.2).to_event(1)
        return {"mean": pyro.sample("mean", usual)}

    def cause(self, theta):
        return dist.Categorical(torch.ones(2))

    def effect(self, c, theta):
        return dist.Normal(theta["mean"][c, None], 0.5).to_event(1)


class Line(pp.Process):
    """y = level + slope × x + noise, with priors that are given in the units of x and y."""

    tasks, objectives = ("regress",), ("conditional",)

    def __init__(self, level, slope, noise):
        self.level, self.slope, self.noise = level, slope, noise

    def prior(self, sizes):
        return {k: pyro.sample(k, dist.Normal(*getattr(self, k))) for k in ("level", "slope")}

    def head(self, x, theta):
        return dist.Normal(theta["level"] + theta["slope"] * x[:, 0], self.noise)

    def exact(self, x, y):
        """The predictive mean and standard deviation at the training rows, and the evidence."""
        centre, spread = np.array([self.level, self.slope]).T
        design = np.column_stack([np.ones_like(x), x])
        white, residual = design * spread / self.noise, (y - design @ centre) / self.noise
        left, singular, _ = np.linalg.svd(white, full_matrices=False)
        hat = left * (singular**2 / (1 + singular**2)) @ left.T
        evidence = stats.norm.logpdf(0, 0, self.noise) * len(y) - np.log1p(singular**2).sum() / 2
        evidence -= residual @ (residual - hat @ residual) / 2
        mean = design @ centre + self.noise * hat @ residual
        return mean, self.noise * np.sqrt(1 + hat.diagonal()), evidence


# The process, the mean and spread of x, and the true level and slope.
LINES = {
    "house prices": (Line((0, 1e6), (0, 1e4), 2e4), (120, 40), (5e4, 2500)),
    "years": (Line((0, 1e4), (0, 10), 0.1), (2010, 5), (-46, 0.03)),
    "nanometres": (Line((5e-7, 1e-7), (0, 1e-8), 1e-9), (20, 3), (6e-7, 2e-9)),
    "a far offset": (Line((1e7, 10), (0, 1), 0.05), (0, 1), (1e7 + 3, 0.5)),
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "method"),
    [(case, method) for case in LINES for method in ("laplace", "committee")]
    + [("house prices", "variational"), ("nanometres", "early_stopping"), ("years", "ensemble")],
)
def test_a_line_is_found_whatever_its_units(case, method):
    process, inputs, (level, slope) = LINES[case]
    generator = np.random.default_rng(0)
    x = generator.normal(*inputs, 30)
    y = generator.normal(level + slope * x, process.noise)
    mean, std, evidence = process.exact(x, y)
    fit = pp.Regressor(process, method, **SHORT if method == "committee" else QUIET)
    found, spread = fit.fit(x[:, None], y).predict(x[:, None], return_std=True)
    assert (abs(found - mean) < (1 if method == "early_stopping" else 0.1) * std).all()
    if method in ("laplace", "committee"):
        np.testing.assert_allclose(spread, std, rtol=0.03)
    if method == "laplace":
        assert fit.evidence_.log_evidence == pytest.approx(evidence, abs=0.01)


def test_a_constant_target_is_data_like_any_other():
    process, x, y = Line((60, 10), (0, 1), 2.0), np.arange(5.0), np.full(5, 70.0)
    fit = pp.Regressor(process, "laplace", **QUIET).fit(x[:, None], y)
    found = fit.predict(x[:, None], return_std=True)
    np.testing.assert_allclose(found, process.exact(x, y)[:2], rtol=1e-4)


def test_a_guide_is_trained_in_the_units_of_its_process():
    theta, sizes = {"mean": [36.8, 38.5]}, pp.Sizes(1, 2)
    guide = pp.train_guide(Fever(), theta, sizes, rows=2000, progress=False)
    test = Fever().simulate(1000, sizes, theta)
    assert pp.relative_entropy(guide, test.X, test.posterior).value > -0.005
    np.testing.assert_allclose(guide.posterior_.samples["mean"][0, 0], theta["mean"], atol=0.1)


@pytest.mark.parametrize("C", [400.0, [[400.0, 3.0], [3.0, 0.04]]], ids=["number", "pair"])
def test_a_known_noise_covariance_is_in_the_units_of_y(C, tmp_path):
    generator, matrix = np.random.default_rng(0), np.atleast_2d(C)
    X = generator.normal(size=(50, 1))
    y = generator.multivariate_normal(np.zeros(len(matrix)), matrix, 50) + 1000 + 50 * X
    process = pp.Linear(noise_covariance=C)
    pp.Regressor(process, "map", **QUIET).fit(X, y).save(tmp_path / "linear")
    for fit in (pp.load(tmp_path / "linear"), pp.load(tmp_path / "linear", process)):
        np.testing.assert_allclose(fit.model_.covariance, matrix)
        assert fit.process.noise_covariance == C


@pytest.mark.long
def test_a_cause_prior_is_in_the_units_of_y(tmp_path):
    generator = np.random.default_rng(0)
    X, y = generator.normal(size=(60, 1)), generator.uniform(500, 900, 60)
    process = pp.ExactGibbs(pp.Network((), prior_scale=0.05), dist.Uniform(500.0, 900.0), draws=128)
    pp.Regressor(process, "map", **QUIET).fit(X, y).save(tmp_path / "exact")
    fit = pp.load(tmp_path / "exact", process)
    # x says nothing, so the prediction is the prior.
    assert fit.log_predictive(X, y).mean() == pytest.approx(-np.log(400), abs=0.01)
    np.testing.assert_allclose(fit.predict(X), 700, atol=15)
    with pytest.raises(ValueError, match="in the units of y"):
        pp.Regressor(pp.ExactGibbs(cause_prior=dist.Normal(0.0, 1.0))).fit(X, y)
