"""Likelihoods: their Fisher information, their predictions, and one that is added from outside."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch.autograd.functional import hessian, jacobian
from torch.distributions import kl_divergence

import ppmodels as pp
from ppmodels.likelihoods import table
from ppmodels.likelihoods.own_head import OwnHead
from ppmodels.process.likelihood import Likelihood

HEADS = {
    "two classes": ("categorical", lambda w: dist.Categorical(logits=w[None, :2] * w[2])),
    "three classes": ("categorical", lambda w: dist.Categorical(logits=w[None, :3] * w[3])),
    "a number": ("normal", lambda w: dist.Normal(w[:1] * w[1], w[2:3].exp())),
    "a vector": ("normal", lambda w: dist.Normal(w[None, :2], w[None, 2:4].exp()).to_event(1)),
    "a correlated vector": (
        "multivariate_normal",
        lambda w: dist.MultivariateNormal(
            w[None, :2], scale_tril=w[2:4].exp().diag() + w[4:].diag(-1)
        ),
    ),
}


@pytest.mark.parametrize("case", HEADS)
def test_the_fisher_information_is_the_curvature_of_the_divergence(case):
    name, head = HEADS[case]
    w = torch.tensor([0.3, -0.8, 0.5, -0.4, 0.7], dtype=torch.float64)
    expected = hessian(lambda v: kl_divergence(head(w), head(v)).sum(), w)
    declared = table.as_likelihood(name)
    for likelihood in [declared, OwnHead()] if declared.task == "regress" else [declared]:
        parts = jacobian(lambda v, own=likelihood: tuple(own.fisher(head(v))), w)
        J = torch.cat([part.reshape(-1, len(w)) for part in parts])
        torch.testing.assert_close(J.T @ J, expected)


def test_an_unusual_head_declares_its_information_unknown():
    assert OwnHead().fisher(dist.Laplace(torch.zeros(3), 1.0)) is None


def test_a_subclass_that_replaces_the_head_loses_the_likelihood_of_its_family():
    class Robust(pp.Network):
        def head(self, x, theta):
            normal = super().head(x, theta)
            return dist.StudentT(4.0, normal.loc, normal.scale)

    head = dist.StudentT(4.0, torch.zeros(3), 1.0)
    assert table.likelihood_of(Robust(), pp.Sizes(1)).fisher(head) is None


def test_a_head_with_no_moments_is_summarised_by_its_quantiles():
    normal = dist.Normal(torch.tensor([1.0], dtype=torch.float64), 0.5)
    head = dist.TransformedDistribution(normal, dist.transforms.ExpTransform())
    exact = stats.lognorm(0.5, scale=np.e)
    np.testing.assert_allclose(OwnHead().summary(head)[0], [exact.mean(), exact.std()], rtol=1e-6)


def test_heavy_tails_predict_their_centre():
    head = dist.StudentT(torch.tensor([0.5, 1.5, 4.0]), 3.0, 2.0)
    np.testing.assert_allclose(OwnHead().summary(head), [[3, np.inf], [3, np.inf], [3, 8**0.5]])


class Counts(Likelihood):
    def head(self, outputs, theta, hidden):
        return dist.Poisson(outputs.squeeze(-1).exp())

    def fisher(self, head):
        return [2 * head.rate.sqrt()]


@pytest.mark.long
def test_a_new_likelihood_takes_one_class_and_one_table_entry(monkeypatch, tmp_path):
    monkeypatch.setitem(table.LIKELIHOODS, "counts", Counts)
    generator = np.random.default_rng(0)
    X = generator.normal(size=(400, 1))
    rate = np.exp(2 + 0.5 * X[:, 0])
    y = generator.poisson(rate)
    fit = pp.Regressor(pp.Network((), likelihood="counts"), "map", progress=False, random_state=0)
    mean, std = fit.fit(X, y).predict(X, return_std=True)
    np.testing.assert_allclose(mean, rate, rtol=0.15)
    np.testing.assert_allclose(std**2, mean)
    np.testing.assert_allclose(fit.log_predictive(X, y), stats.poisson.logpmf(y, mean))
    fit.save(tmp_path / "counts")
    np.testing.assert_array_equal(pp.load(tmp_path / "counts").predict(X), mean)


def test_a_likelihood_decides_the_task():
    with pytest.raises(ValueError, match="cannot classify"):
        pp.Classifier(pp.RBF(likelihood=Counts())).fit(np.eye(2), [0, 1])
    with pytest.raises(ValueError, match="likelihood must be one of"):
        pp.Regressor(pp.Network(likelihood="gaussian")).fit(np.eye(2), [0, 1])
