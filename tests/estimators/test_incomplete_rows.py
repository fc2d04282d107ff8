"""Under the joint objective missing inputs are summed out, and unlabelled rows take part."""

from itertools import product

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import integrate, special, stats

import ppmodels as pp
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.model.sites import is_data
from ppmodels.process.contract import in_float64
from ppmodels.process.incomplete import IncompleteModel

JOINT = {"method": "map", "objective": "joint", "progress": False, "random_state": 0}
BITS = pp.Mixture(3, family=dist.Bernoulli, priors={"probs": dist.Beta(2.0, 2.0)})


def at_a_draw(process, sizes):
    """θ, and log Q(x, c) by the process's own cause and effect."""
    with in_float64(seed=3):
        theta = process.prior(sizes)

    def log_joint(x, c):
        with in_float64():
            return process.cause(theta).log_prob(c) + process.effect(c, theta).log_prob(x)

    return theta, log_joint


def summed_out(process, theta, x):
    with in_float64():
        return process.marginalised(x.nan_to_num(0), ~x.isnan(), theta)


def test_missing_bits_are_summed_out_as_by_enumeration():
    theta, log_joint = at_a_draw(BITS, pp.Sizes(3, 2))
    rows = torch.tensor(list(product([0, 1, np.nan], repeat=3)), dtype=torch.float64)
    log_density, head = summed_out(BITS, theta, rows)
    whole = rows[~rows.isnan().any(1)]
    table = log_joint(whole[:, None], torch.arange(2)).exp()
    exact = ((rows[:, None] == whole) | rows[:, None].isnan()).all(-1).double() @ table
    torch.testing.assert_close(log_density.exp()[:, None] * head.probs, exact)


@pytest.mark.parametrize("sizes", [pp.Sizes(3, 3), pp.Sizes(3)], ids=["classes", "number"])
@pytest.mark.parametrize(
    "process",
    [pp.Linear(x_distribution="learnt"), pp.Mixture(2), pp.Mixture(2, covariance="full")],
    ids=["linear", "diagonal", "full"],
)
def test_a_missing_number_is_summed_out_as_by_quadrature(process, sizes):
    theta, log_joint = at_a_draw(process, sizes)
    x, c = process.simulate(1, sizes, theta).x[0], process.simulate(1, sizes, theta).c
    grid = x.repeat(40_001, 1)
    grid[:, 1] += torch.linspace(-60, 60, len(grid), dtype=torch.float64)
    exact = integrate.trapezoid(log_joint(grid, c).exp(), grid[:, 1])
    rows = torch.stack([x.index_fill(0, torch.tensor(1), np.nan), x, x * np.nan])
    log_density, head = summed_out(process, theta, rows)
    found = log_density + head.log_prob(c)
    expected = [np.log(exact), log_joint(x, c).item(), process.cause(theta).log_prob(c).item()]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_unlabelled_sequence_counts_by_the_sum_over_its_classes():
    process = pp.HMM(2)
    x, sizes = process.prepare(["abba", "ab", "bbb"]), pp.Sizes(1, 2, steps=4, symbols=2)
    model = IncompleteModel(process, has_missing_inputs=False)
    joint = LogJoint(model, (x, torch.tensor([1, -1, 0])), {"sizes": sizes})
    z = torch.randn(joint.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    found = joint.total(joint.scored(z), is_data)
    with in_float64():
        theta = poutine.condition(process.prior, joint.latent_values(z))(sizes)
        each = process.cause(theta).logits + process.effect(torch.arange(2), theta).log_prob(
            x[:, None]
        )
    torch.testing.assert_close(found, each[0, 1] + each[1].logsumexp(0) + each[2, 0])


@pytest.mark.long
def test_a_linear_regression_recovers_the_gaussian_conditionals(tmp_path):
    rng = np.random.default_rng(0)
    covariance = np.array([[1, 0.8, 0.9], [0.8, 1, 0.6], [0.9, 0.6, 1]])
    data = rng.multivariate_normal(np.zeros(3), covariance, 1500)
    X, y = data[:, :2], 100 + 10 * data[:, 2]
    X[X[:, 1] > 0.3, 0] = np.nan  # at random given the other input, where imputing is biased
    y[rng.random(len(y)) < 0.3] = np.nan
    fitted = pp.Regressor(pp.Linear(), **JOINT).fit(X, y)
    assert fitted.posterior_.backend == "native"
    rows = [[np.nan, 1.0], [1.0, np.nan], [np.nan, np.nan]]
    mean, std = fitted.predict(rows, return_std=True)
    np.testing.assert_allclose(mean, [106, 109, 100], atol=0.8)
    np.testing.assert_allclose(std, [8, 19**0.5, 10], rtol=0.08)
    np.testing.assert_allclose(fitted.predict_quantiles(rows, 0.9), stats.norm.ppf(0.9, mean, std))
    draws = fitted.posterior_.predictive(np.tile(rows, (500, 1)))["c"].reshape(500, 3)
    np.testing.assert_allclose(draws.mean(0), mean, atol=2)
    fitted.save(tmp_path / "model")
    np.testing.assert_array_equal(pp.load(tmp_path / "model").predict(rows), mean)


class Clouds(pp.Process):
    def __init__(self, spread=None):
        self.spread = spread

    def prior(self, sizes):
        centres = dist.Normal(0.0, 3.0).expand([2, sizes.inputs]).to_event(2)
        return {"centre": pyro.sample("centre", centres)}

    def cause(self, theta):
        return dist.Categorical(torch.ones(2))

    def effect(self, c, theta):
        if self.spread:
            return dist.MultivariateStudentT(4.0, theta["centre"][c], torch.eye(2))
        return dist.Normal(theta["centre"][c], 1.0).to_event(1)


@pytest.mark.long
@pytest.mark.parametrize(
    "method",
    ["committee"]
    + [pytest.param(m, marks=pytest.mark.slow) for m in ("map", "variational", "early_stopping")],
)
def test_a_few_labels_and_many_incomplete_rows_place_the_classes_of_an_own_process(method):
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    X = rng.normal(3.0 * labels[:, None] - 1.5, size=(400, 2))
    X[rng.random(X.shape) < 0.3] = np.nan
    y = ["ab"[label] if row < 10 else None for row, label in enumerate(labels)]
    fitted = pp.Classifier(Clouds(), **JOINT | {"method": method}).fit(X, y)
    centres = fitted.posterior_.samples["centre"].flatten(0, 1).numpy()
    np.testing.assert_allclose(centres.mean(0), [[-1.5, -1.5], [1.5, 1.5]], atol=0.35)
    exact = special.softmax(stats.norm.logpdf(0.4, centres[..., 1]), 1).mean(0)
    np.testing.assert_allclose(fitted.predict_proba([[np.nan, 0.4]])[0], exact)
    assert fitted.classes_.tolist() == ["a", "b"]


@pytest.mark.long
def test_a_missing_category_is_summed_out_and_is_no_category_of_its_own():
    rng = np.random.default_rng(0)
    y = np.arange(600) % 2
    usual = np.where(y, "red", rng.choice(["green", "blue"], 600))
    colour = np.where(rng.random(600) < 0.7, usual, rng.choice(["red", "green", "blue"], 600))
    X = pd.DataFrame({"colour": np.where(rng.random(600) < 0.3, None, colour)})
    fitted = pp.Classifier(pp.Mixture(6), **JOINT).fit(X, y)
    assert fitted.input_names_ == ["colour=green", "colour=red"]
    q = fitted.predict_proba(pd.DataFrame({"colour": ["red", "blue", None]}))[:, 1]
    np.testing.assert_allclose(q, [0.8 / 0.9, 0.1 / 0.55, 0.5], atol=0.07)


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (pp.Classifier(Clouds("heavy"), **JOINT), [0, 1, 0], "MultivariateStudentT has no known"),
        (pp.Classifier(pp.Mixture(), **JOINT), [None] * 3, "Every target in y is missing"),
        (pp.Regressor(pp.Linear(), **JOINT), [[1, 2], [np.nan, 1], [0, 1]], "Row 1 of y lacks"),
        (pp.Classifier(pp.Mixture()), [0, 1, np.nan], "y contains NaN"),
    ],
)
def test_what_cannot_be_summed_out_is_refused(estimator, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit([[0.0, np.nan], [1.0, 2.0], [0.5, 1.0]], y)
