"""Simulated data, from the posterior and from the prior."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from targets import linear, linear_data, sample

from ppmodels.inference.model import chunks

X, Y = linear_data(3, 20)


@pytest.fixture(scope="module")
def posterior():
    return sample(linear, X, Y, num_samples=500)


def assert_standard_normal(values):
    assert stats.kstest(values.flatten(), "norm").pvalue > 1e-4


def test_draws_at_the_training_inputs_are_new_data(posterior, seed):
    drawn = posterior.predictive(seed=seed)
    assert set(drawn) == {"mean", "y"}
    assert drawn["y"].shape == (8, 500, 20)
    assert not (drawn["y"] == Y).any()
    assert len(drawn["y"].unique()) == drawn["y"].numel()
    torch.testing.assert_close(drawn["mean"], posterior.samples["mean"])
    assert_standard_normal((drawn["y"] - drawn["mean"]) / 0.5)
    assert torch.equal(drawn["y"], posterior.predictive(X, seed=seed)["y"])
    assert not (drawn["y"] == posterior.predictive(seed=seed + 1)["y"]).any()


def test_draws_at_new_inputs_need_no_y(posterior, seed):
    new = torch.linspace(-3, 3, 15).view(5, 3)
    for drawn in (
        posterior.predictive(new, seed=seed),
        posterior.predictive(model_kwargs={"x": new}, seed=seed),
    ):
        assert_standard_normal((drawn["y"] - posterior.samples["theta"] @ new.double().T) / 0.5)


def test_the_prior_predictive_ignores_the_data(posterior, seed):
    for x, drawn in [
        (X, posterior.prior_predictive(seed=seed)),
        (X[:4], posterior.prior_predictive(X[:4], seed=seed)),
    ]:
        assert drawn["y"].shape == (1, 1000, len(x))
        assert_standard_normal(drawn["theta"] / 2)
        assert_standard_normal((drawn["y"] - drawn["theta"] @ x.T) / 0.5)


def test_each_chunk_has_its_own_noise(posterior, monkeypatch, seed):
    monkeypatch.setattr(chunks, "VALUES_AT_ONCE", 20000)
    drawn = posterior.predictive(seed=seed)
    noise = ((drawn["y"] - drawn["mean"]) / 0.5).flatten()
    assert len(noise.round(decimals=11).unique()) > 0.999 * len(noise)
    assert_standard_normal(noise)


def test_a_misspelt_site_is_named_and_not_drawn_from_its_prior(posterior):
    def misspelt(x):
        theta = pyro.sample("thetta", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
        pyro.sample("y", dist.Normal(x @ theta, 0.5).to_event(1))

    with pytest.raises(ValueError, match="no draws of the site 'thetta'"):
        posterior.predictive(X, model=misspelt)
    with pytest.raises(ValueError, match="no site 'theta'"):
        posterior.predictive(X, model=lambda x: pyro.sample("y", dist.Normal(0.0, 1.0)))


def test_latents_of_the_old_rows_are_not_used_for_new_ones():
    def model(rows):
        with pyro.plate("rows", rows):
            pyro.sample("effect", dist.Normal(0.0, 1.0))

    with pytest.raises(ValueError, match=r"'effect'.*old rows"):
        sample(model, 2).predictive(3)


def test_a_site_that_only_some_draws_have_is_left_out(posterior):
    middle = posterior.samples["theta"][..., 0].median()

    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
        pyro.deterministic("always", theta.sum())
        pyro.deterministic("ragged", theta[: 1 + int(theta[0] > middle)])
        pyro.deterministic("high" if theta[0] > middle else "low", theta[0])

    with pytest.warns(UserWarning, match=r"\['high', 'low', 'ragged'\] are left out"):
        assert set(posterior.thinned(50).predictive(model=model, model_kwargs={})) == {"always"}
