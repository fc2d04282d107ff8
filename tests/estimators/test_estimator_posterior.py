"""An estimator's posterior goes on, exports and predicts like any other, with any sampler."""

import copy
import pickle
from typing import NamedTuple

import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import ppmodels as pp
from ppmodels.estimators import methods
from ppmodels.estimators.fits import Fit
from ppmodels.inference.networks import rows
from ppmodels.inference.results.diagnostics import arviz

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")

SHORT = {"num_warmup": 60, "num_samples": 32, "progress": False, "random_state": 0}
GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal([300.0, -2.0], [40.0, 0.1], (60, 2))
Y = 1000 + 2 * X[:, 0] + 30 * GENERATOR.standard_normal(60)


@pytest.fixture(scope="module")
def line():
    return pp.Regressor(pp.Linear(), **SHORT).fit(X, Y)


def test_a_longer_posterior_begins_with_the_old_one_and_can_be_predicted_from(line):
    fitted, old = copy.copy(line), line.posterior_
    fitted.posterior_ = old.extended(16)
    for name, values in old.samples.items():
        assert torch.equal(fitted.posterior_.samples[name][:, :32], values)
    assert (old.diagnostics["draws"], fitted.posterior_.diagnostics["draws"]) == (32, 48)
    votes = fitted.votes(X).reshape(16, 48, -1)
    np.testing.assert_allclose(votes[:, :32].reshape(512, -1), line.votes(X))
    np.testing.assert_allclose(fitted.predict(X), votes.mean((0, 1)))
    fitted.posterior_ = fitted.posterior_.thinned(4)
    np.testing.assert_allclose(fitted.votes(X), votes[:, 3::4].reshape(192, -1))
    assert len(fitted.posterior_.summary()) == sum(x[0, 0].numel() for x in old.samples.values())
    with pytest.raises(ValueError, match="the sites of this fit"):
        fitted.posterior_ = pp.Posterior({"other": torch.zeros(1, 1)}, "eager")


@pytest.mark.long
def test_the_workers_change_no_draw_of_a_fit_or_of_its_extension(line):
    with joblib.parallel_config("threading"):
        shared = pp.Regressor(pp.Linear(), n_jobs=2, **SHORT).fit(X, Y).posterior_
        first, again = shared.extended(8), shared.extended(8)
    for name, values in line.posterior_.extended(8).samples.items():
        assert torch.equal(first.samples[name], values) and torch.equal(again.samples[name], values)


def pointwise_log_predictive(posterior):
    (values,) = posterior.to_arviz()["log_likelihood"].data_vars.values()
    values = values.to_numpy().reshape(-1, values.shape[-1])
    return special.logsumexp(values, 0) - np.log(len(values))


@pytest.mark.long
def test_the_export_is_in_the_units_of_y_and_gives_leave_one_out_scores(line):
    np.testing.assert_allclose(
        pointwise_log_predictive(line.posterior_), line.log_predictive(X, Y), 1e-5
    )
    exported = line.posterior_.to_arviz()
    np.testing.assert_allclose(exported["observed_data"]["c"], Y)
    design = np.c_[np.ones(60), X]
    hat = design @ np.linalg.pinv(design)
    errors, remaining = Y - hat @ Y, 1 - hat.diagonal()
    noise = errors.std(ddof=3)
    least_squares = stats.norm.logpdf(errors / remaining, 0, noise / np.sqrt(remaining)).sum()
    loo = arviz().loo(exported)
    found = loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo
    assert found == pytest.approx(least_squares, abs=2)  # the noise is learnt too, for about a nat


@pytest.mark.parametrize("method", ["map", "early_stopping"])
@pytest.mark.long
def test_a_long_table_exports_every_row(method, monkeypatch):
    monkeypatch.setattr(rows, "_FEW_VALUES", 0)
    monkeypatch.setattr(rows, "at_once", lambda each: 25)
    fitted = pp.Classifier(pp.Linear(prior_scale=1.0), method, validation_fraction=0.01, **SHORT)
    found = pointwise_log_predictive(fitted.fit(X, Y > 1600).posterior_)
    assert len(found) == 60
    assert np.isclose(found[:, None], fitted.log_predictive(X, Y > 1600)).any(1).all()


@pytest.mark.long
def test_a_perceptron_exports_its_likelihood_too():
    fitted = pp.Classifier(pp.Perceptron(noise=0.5), **SHORT).fit(X, Y > 1600)
    found = pointwise_log_predictive(fitted.posterior_)
    np.testing.assert_allclose(found, fitted.log_predictive(X, Y > 1600), atol=1e-9)


def test_predictive_draws_take_x_and_give_y_in_their_own_units(line):
    mean, std = line.predict(X[:5], return_std=True)
    for drawn in (line.posterior_.predictive(X[:5]), line.posterior_.predictive()):
        scores = (drawn["c"].flatten(0, 1)[:, :5].numpy() - mean) / std
        np.testing.assert_allclose(scores.mean(0), 0, atol=4.5 / 512**0.5)
        np.testing.assert_allclose(scores.std(0), 1, atol=4.5 / 1024**0.5)
    assert abs(line.posterior_.prior_predictive(X[:5])["c"].median() - Y.mean()) < Y.std()


@pytest.mark.parametrize("method", ["committee", "laplace"])
def test_neither_a_pickle_nor_a_file_holds_the_training_rows(method, tmp_path):
    many = GENERATOR.standard_normal((4000, 1))
    process, options = pp.Linear(prior_scale=1.0), SHORT | {"num_chains": 2}
    fitted = pp.Classifier(process, method, **options).fit(many, many[:, 0] > 0.1)
    fitted.save(tmp_path / "model")
    pickled = pickle.dumps(fitted)
    assert max(len(pickled), (tmp_path / "model").stat().st_size) < many.nbytes / 2
    twin = pickle.loads(pickled)
    np.testing.assert_array_equal(twin.predict_proba(many[:9]), fitted.predict_proba(many[:9]))
    with pytest.raises(ValueError, match="holds no model"):
        twin.posterior_.extended(4)


class Walk(NamedTuple):
    position: torch.Tensor
    value: torch.Tensor


class Metropolis(pp.Sampler):
    def init(self, density, position):
        return Walk(position, density(position)[0])

    def step(self, density, state, noise):
        proposed = state.position + 1.5 * noise.normal
        value = density(proposed)[0]
        accepts = noise.uniform[0].log() < value - state.value
        return Walk(
            *(torch.where(accepts, *pair) for pair in zip((proposed, value), state, strict=True))
        )


def level(x, y=None):
    mean = pyro.sample("mean", dist.Normal(1500.0, 50.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, 80.0), obs=y)


@pytest.mark.long
def test_a_users_sampler_finds_the_posterior_and_its_fit_is_saved(tmp_path):
    fitted = pp.Regressor(level, sampler=Metropolis(), progress=False, random_state=0).fit(X, Y)
    precision = 50.0**-2 + 60 / 80**2
    mean = (1500 / 50**2 + Y.sum() / 80**2) / precision
    scores = (fitted.posterior_.samples["mean"].numpy() - mean) * precision**0.5
    found = fitted.posterior_.diagnostics
    assert found["sampler"] == "Metropolis" and found["converged"]
    assert [scores.mean(), scores.std()] == pytest.approx([0, 1], abs=4.5 / found["ess"] ** 0.5)
    fitted.save(tmp_path / "model")
    loaded = pp.load(tmp_path / "model", level)
    np.testing.assert_array_equal(loaded.predict(X), fitted.predict(X))
    with pytest.raises(ValueError, match="instance of a Sampler, not 'Metropolis'"):
        loaded.fit(X, Y)


@pytest.mark.long
def test_compare_takes_a_users_sampler():
    options = {"methods": ["committee"], "num_samples": 64, "progress": False}
    result = pp.compare(
        level, X[:40], Y[:40], test=(X[40:], Y[40:]), sampler=Metropolis(), **options
    )
    assert result.methods["committee"].diagnostics[0]["sampler"] == "Metropolis"
    assert result.to_dict()["settings"]["sampler"] == "Metropolis"


@pytest.mark.long
def test_a_density_with_a_jump_is_sampled_exactly():
    def stepped(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal((w[0] > 0).to(x.dtype), 1.0), obs=y)

    fitted = pp.Regressor(stepped, progress=False, random_state=0).fit(X[:2], np.ones(2))
    found = fitted.posterior_.diagnostics
    assert found["sampler"] == "nuts"
    single = pp.Regressor(stepped, "map", progress=False, random_state=0).fit(X[:2], np.ones(2))
    assert "may jump" in single.posterior_.diagnostics["advice"][0]
    share = (fitted.posterior_.samples["w"][..., 0] > 0).double().mean()
    assert share == pytest.approx(special.expit(1), abs=4.5 * 0.45 / found["ess"] ** 0.5)


@pytest.mark.parametrize("method", methods.METHODS)
@pytest.mark.parametrize("name", ["num_chains", "num_samples", "num_warmup"])
def test_an_impossible_run_is_refused_before_the_data_are_read(method, name):
    with pytest.raises(ValueError, match=f"{name} is 1,000,000,000, and the limit"):
        pp.Regressor(method=method, **{name: 10**9}).fit(None, None)


def test_draws_that_would_not_fit_in_memory_are_refused():
    with pytest.raises(ValueError, match="num_samples=10,000,000 would need"):
        pp.Regressor(pp.Network((400, 400)), "variational", num_samples=10**7).fit(X, Y)


def test_a_new_method_needs_only_its_class_and_its_entry(monkeypatch):
    class Guess(methods.NetworkMethod):
        def fit(self, training):
            samples = {"mean": training.c.mean().reshape(1, 1)}
            return Fit(training.process, training.sizes, pp.Posterior(samples, "eager"))

    monkeypatch.setitem(methods.METHODS, "guess", Guess())
    monkeypatch.setattr(pp.Process, "methods", ("guess",))
    np.testing.assert_allclose(pp.Regressor(level, "guess").fit(X, Y).predict(X), Y.mean())
