"""The methods that rest on one network are held to scores on simulated data with a known truth."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import ppmodels as pp
from ppmodels.estimators.base import refined
from ppmodels.inference.networks.folds import fold_shares

QUIET = {"progress": False, "random_state": 0}


def shares(x, c, weights=None, fraction=0.25, folds=4):
    weights = np.ones(len(c)) if weights is None else weights
    return fold_shares(*map(torch.tensor, (x, c, weights)), fraction, folds, seed=0).numpy()


def test_folds_are_stratified_and_leave_each_class_a_row():
    x, c = np.arange(101.0)[:, None], np.array([0] * 80 + [1] * 20 + [2])
    by_class = np.eye(3)[c].T @ shares(x, c)
    np.testing.assert_array_equal(by_class, [[20, 20, 20, 20, 0], [5, 5, 5, 5, 0], [0, 0, 0, 0, 1]])
    assert shares(x, c, fraction=0.3, folds=1)[:80, 0].sum() == 24
    assert set(c[shares(x, c, fraction=0.999, folds=1)[:, 1] > 0]) == {0, 1, 2}


def test_a_weight_gives_the_folds_of_so_many_copies():
    rng = np.random.default_rng(0)
    times = rng.integers(1, 5, 16)
    for x in (rng.normal(size=(16, 3)), np.indices((4, 4)).reshape(2, -1).T.astype(float)):
        c = np.arange(16) % 2
        repeated = shares(x.repeat(times, 0), c.repeat(times))
        np.testing.assert_array_equal(repeated, shares(x, c, 1.0 * times).repeat(times, 0))


def test_rows_that_recur_by_chance_in_one_hot_columns_are_dealt_out_singly():
    cells = np.indices((3,) * 6).reshape(6, -1).T.repeat(4, 0)
    x, c = np.eye(3)[cells].reshape(len(cells), -1), cells.sum(1) % 2
    assert (shares(x, c).max(1) < 1).mean() > 0.9


@pytest.mark.parametrize("method", ["early_stopping", pytest.param("map", marks=pytest.mark.slow)])
@pytest.mark.long
def test_a_start_that_learns_the_rows_by_heart_does_not_flatter_the_validation(method):
    class ByHeart(pp.Linear):
        def start(self, x, c, sizes, seed):
            weight = torch.linalg.pinv(x) @ (10.0 * c.double() - 5)[:, None]
            return {"weight": weight, "bias": x.new_zeros(1)}

    X, y = np.random.default_rng(0).normal(size=(40, 80)), np.arange(40) % 2
    found = pp.Classifier(ByHeart(), method, num_chains=2, **QUIET).fit(X, y).posterior_.diagnostics
    assert found["validation_log_loss"] > 0.5  # the labels are noise, of log 2 nats


@pytest.mark.slow
def test_copied_rows_are_not_learnt_by_heart_but_a_pattern_that_recurs_is_learnt():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1060, 6)), rng.integers(2, size=1060)
    for method in ("map", "early_stopping"):
        fitted = pp.Classifier(method=method, **QUIET).fit(X[:60].repeat(4, 0), y[:60].repeat(4))
        assert -fitted.log_predictive(X[60:], y[60:]).mean() < math.log(2) + 0.12
    X = rng.integers(2, size=(100, 2))
    fitted = pp.Classifier(method="map", **QUIET).fit(X, parity := X.sum(1) % 2)
    assert -fitted.log_predictive(X, parity).mean() < 0.1


@pytest.mark.long
@pytest.mark.parametrize("usual", [0.03, 30.0])
def test_the_search_finds_a_scale_from_either_side(usual):
    def model(x, y=None):
        scale = pyro.sample("scale", dist.LogNormal(math.log(usual), 3.0))
        w = pyro.sample("w", dist.Normal(0.0, scale).expand([40]).to_event(1))
        pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(200, 40)), 0.4 * rng.normal(size=40)
    y = rng.random(200) < special.expit(X @ w)
    posterior = pp.Classifier(model, "map", **QUIET).fit(X, y).posterior_
    assert posterior.diagnostics["priors"] == "set by cross-validation"
    assert 0.2 < posterior.samples["scale"].item() < 0.8


@pytest.mark.long
@pytest.mark.parametrize("method", ["map", "variational"])
def test_a_curve_is_found_in_few_rows_with_honest_intervals(method):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (1060, 1))
    y = np.sin(3 * X[:, 0]) + 0.3 * rng.normal(size=1060)
    fitted = pp.Regressor(method=method, num_warmup=500, **QUIET).fit(X[:60], y[:60])
    mean, std = fitted.predict(X[60:], return_std=True)
    assert np.std(mean - y[60:]) < 0.42 < 0.6 * y.std()
    assert 0.8 < np.mean(abs(mean - y[60:]) < 1.645 * std) < 0.98


@pytest.mark.long
def test_early_stopping_has_honest_intervals_on_five_rows():
    covered = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.uniform(0, 3, (305, 1))
        y = X[:, 0] + 0.3 * rng.normal(size=305)
        fitted = pp.Regressor(pp.Network(3), "early_stopping", **QUIET).fit(X[:5], y[:5])
        mean, std = fitted.predict(X[5:], return_std=True)
        covered.append(np.mean(abs(mean - y[5:]) < stats.norm.ppf(0.95) * std))
    assert np.mean(covered) > 0.7


def test_early_stopping_needs_a_row_to_hold_out():
    with pytest.raises(ValueError, match="a row to hold out"):
        pp.Classifier(method="early_stopping").fit([[0.0], [1.0]], [0, 1])


@pytest.mark.slow
def test_laplace_stays_sure_of_classes_that_are_far_apart():
    rng = np.random.default_rng(0)
    y = np.arange(560) % 4
    X = 3 * rng.normal(size=(4, 10))[y] + rng.normal(size=(560, 10))
    single = pp.Classifier(method="map", **QUIET).fit(X[:60], y[:60])
    moderated = refined(single, "laplace", X[:60], y[:60])
    assert moderated.posterior_.diagnostics["narrowed_by"] < 1
    assert -moderated.log_predictive(X[60:], y[60:]).mean() < 0.08


@pytest.mark.long
def test_weights_give_a_linear_model_the_evidence_of_repeated_rows():
    rng = np.random.default_rng(0)
    X, times = rng.normal(size=(30, 4)), rng.integers(1, 4, 30)
    y = X[:, 0] + rng.normal(size=30)
    fit = pp.Regressor(pp.Linear(), "laplace", **QUIET).fit
    repeated = fit(X.repeat(times, 0), y.repeat(times)).evidence_
    weighted = fit(X, y, sample_weight=times + 1e-7).evidence_  # not whole, so not repeated
    assert weighted.log_evidence == pytest.approx(repeated.log_evidence, abs=0.01)
    assert weighted.well_determined == pytest.approx(repeated.well_determined, abs=0.01)
