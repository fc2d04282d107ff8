"""How long a default committee runs, and how MCLMC crosses a ridge."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import ppmodels as pp
from ppmodels.inference.networks import committee

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")


@pytest.fixture
def lengths(monkeypatch, seed):
    """The warm-up and draws of a fit to a sharp curve, with defaults that are too short."""
    usual = committee.SAMPLERS["mclmc"]._replace(warmup=20, draws=32)
    monkeypatch.setitem(committee.SAMPLERS, "mclmc", usual)
    X = np.linspace(-1, 1, 100)[:, None]
    y = np.sin(6 * X[:, 0]) + 0.001 * np.random.default_rng(seed).normal(size=100)

    def fit(**settings):
        fitted = pp.Regressor(pp.Network(8), progress=False, random_state=seed, **settings)
        diagnostics = fitted.fit(X, y).posterior_.diagnostics
        return diagnostics["warmup"], diagnostics["draws"]

    return fit


def test_draws_that_are_still_improving_become_warm_up(lengths):
    assert lengths() == (20 + 2 * 32 + 2 * 64, 128)


def test_given_lengths_are_kept(lengths):
    assert lengths(num_warmup=20, num_samples=32) == (20, 32)


def test_a_costly_run_does_not_grow(lengths, monkeypatch):
    monkeypatch.setattr(committee, "_MOST_WORK", 1)
    assert lengths() == (20, 32)


def test_the_committees_sampler_crosses_a_long_ridge(seed):
    size, narrow = 20, 0.01
    along = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0))).Q
    widths = torch.tensor([1.0, narrow]).repeat(size // 2)

    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1e3).expand([size]).to_event(1))
        pyro.sample("ridge", dist.Normal(z @ along, widths).to_event(1), obs=torch.zeros(size))

    sampler = committee.SAMPLERS["mclmc"].sampler
    posterior = pp.sample(model, method=sampler, num_samples=2000, seed=seed, progress=False)
    scores = (posterior.samples["z"].double() @ along.double() / widths)[..., ::2].numpy()
    # The means of independent chains give the effective sample size. A random walk of these steps
    # would leave under one draw a chain.
    effective = 1 / np.square(scores.mean(1)).mean()
    assert effective > 10
    assert np.square(scores).mean() == pytest.approx(
        1, abs=4.5 * (2 / (80 * effective)) ** 0.5 + 0.06
    )


@pytest.mark.long
def test_a_vague_prior_on_raw_columns_strands_no_chain(seed):
    def logistic(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1000.0))
        w = pyro.sample("w", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=level + x @ w), obs=y)

    generator = np.random.default_rng(seed)
    white = generator.standard_normal((400, 2))
    X, y = [2015, 1e5] + white * [5, 2e4], white.sum(1) + generator.logistic(size=400) > 0
    fitted = pp.Classifier(logistic, progress=False, random_state=seed).fit(X, y)
    assert fitted.posterior_.diagnostics["r_hat"] < 1.05
    # With so many rows and so flat a prior, the committee is close to maximum likelihood.
    expected = LogisticRegression(C=1e6).fit(white, y).predict_proba(white)
    np.testing.assert_allclose(fitted.predict_proba(X), expected, atol=0.015)
