"""How long a default committee runs, and how MCLMC crosses a ridge."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.special import rel_entr
from sklearn.linear_model import LogisticRegression

import ppmodels as pp
from ppmodels.inference.networks import committee

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")


@pytest.fixture
def lengths(monkeypatch, seed):
    """The warm-up and draws of a fit to a curve, with short rounds."""
    usual = committee.SAMPLERS["mclmc"]._replace(warmup=10, draws=16)
    monkeypatch.setitem(committee.SAMPLERS, "mclmc", usual)
    X = np.linspace(-1, 1, 100)[:, None]
    y = np.sin(6 * X[:, 0]) + 0.001 * np.random.default_rng(seed).normal(size=100)

    def fit(**settings):
        fitted = pp.Regressor(pp.Network(8), progress=False, random_state=seed, **settings)
        diagnostics = fitted.fit(X, y).posterior_.diagnostics
        assert "has not converged" in diagnostics["advice"][0]
        return diagnostics["warmup"], diagnostics["draws"]

    return fit


@pytest.mark.long
def test_rounds_that_have_not_settled_become_warm_up(lengths):
    assert lengths() == ((2 + 4 + 8) * (10 + 16) + 16 * 10, 16 * 16)


@pytest.mark.long
def test_a_run_stops_once_its_fit_is_still_though_some_error_is_left(monkeypatch, seed):
    monkeypatch.setattr(committee, "_ENOUGH", 0)
    X = np.random.default_rng(seed).normal(size=(60, 2))
    fitted = pp.Classifier(pp.Linear(), progress=False, random_state=seed).fit(X, np.arange(60) % 2)
    assert fitted.posterior_.diagnostics["draws"] == 512  # the second round, of four allowed


@pytest.mark.long
def test_given_lengths_are_kept(lengths):
    assert lengths(num_warmup=20, num_samples=32) == (20, 32)


@pytest.mark.long
def test_a_costly_run_grows_less(lengths, monkeypatch):
    monkeypatch.setattr(committee, "_MOST_WORK", 1)
    assert lengths() == (2 * (10 + 16) + 4 * 10, 4 * 16)


@pytest.mark.long
def test_an_easy_fit_stops_after_one_round_and_a_long_run_agrees(seed):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(100, 2))
    y = X[:, 0] + generator.logistic(size=100) > 0
    fitted = pp.Classifier(progress=False, random_state=seed).fit(X, y)
    found, short = fitted.posterior_.diagnostics, fitted.predict_proba(X)
    assert found["draws"] == 256 and not found["advice"]
    fitted.posterior_ = fitted.posterior_.extended(512).thinned(8)
    assert rel_entr(fitted.predict_proba(X), short).sum(1).mean() < 0.002


def test_the_monte_carlo_loss_is_the_divergence_that_stuck_chains_leave(seed):
    # Each chain keeps its own error in the mean of a unit normal, whose true mean is 0.
    generator, chains, rows, error = torch.Generator().manual_seed(seed), 16, 20_000, 0.2
    means = error * torch.randn(chains, 1, rows, generator=generator).expand(-1, 2, -1)
    log_q = dist.Normal(means, 1.0).log_prob(torch.randn(rows, generator=generator))
    assert committee.monte_carlo_loss(log_q) == pytest.approx(error**2 / chains / 2, rel=0.12)


@pytest.mark.long
def test_chains_in_separate_modes_are_reported_however_many_there_are(seed):
    def two_answers(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.factor("wells", -50 * (w[0].square() - 1).square())
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=0.5 * w[0] + 0.01 * w[1] * x[:, 0]), obs=y)

    X, y = np.random.default_rng(seed).normal(size=(20, 1)), np.arange(20) % 2
    with pytest.warns(pp.ConvergenceWarning, match="chains disagree"):
        fitted = pp.Classifier(two_answers, num_chains=64, progress=False, random_state=seed)
        assert not fitted.fit(X, y).posterior_.diagnostics["converged"]


@pytest.mark.long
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
