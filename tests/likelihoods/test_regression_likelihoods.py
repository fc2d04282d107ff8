"""Each likelihood for a number against SciPy, and what a Regressor makes of it."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, special, stats
from sklearn.linear_model import PoissonRegressor
from torch.autograd.functional import jacobian, jvp

import ppmodels as pp
from ppmodels.estimators import methods
from ppmodels.estimators.fits import Fit
from ppmodels.estimators.uncertainty import (
    moments_and_quantiles,
    noise_and_ignorance,
    predictive_cdf,
)
from ppmodels.likelihoods.table import as_likelihood
from ppmodels.tables.targets import infer_task, likelihood_for_counts

QUICK = {"progress": False, "random_state": 0}
NAMES = ["normal", "student_t", "lognormal", "poisson", "negative_binomial", "zero_inflated"]
NAMES += ["mixture"]
LEVELS = np.array([0.001, 0.05, 0.5, 0.95])
pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")


@pytest.fixture
def from_the_prior(monkeypatch):
    """A committee is five draws from the prior, so that its members differ widely."""

    class FromThePrior(methods.NetworkMethod):
        def fit(self, training):
            model = training.row_model()
            joint = model.joint()
            z = model.prior_points(joint, 5, ())
            z[:, joint.latents["weight_out"].span] *= 0.2
            posterior = model.posterior(joint, z[None], "eager", {}, [])
            return Fit(training.process, training.sizes, posterior)

    monkeypatch.setitem(methods.METHODS, "committee", FromThePrior())


def scipy_members(name, fitted, x, y):
    """The members of a linear network at the standardised input x, and their weights."""
    t = {site: values[0].numpy() for site, values in fitted.posterior_.samples.items()}
    outputs = x * t["weight_out"][:, 0] + t["bias_out"]
    a, noise, equal = outputs[:, 0], t.get("noise_scale"), np.full(5, 0.2)
    spread = min(max(y.var(), y.mean()) ** 0.5 / y.mean(), 1)
    if name == "poisson":
        return stats.poisson(y.mean() * np.exp(spread * a)), equal
    if name == "negative_binomial":
        r = (spread * noise) ** -2
        return stats.nbinom(r, r / (r + y.mean() * np.exp(spread * a))), equal
    if name == "zero_inflated":  # each member is two: its counts, and a count that is surely 0
        r, gate = (spread * noise) ** -2, special.expit(outputs[:, 1])
        chance = r / (r + y.mean() * np.exp(spread * a))
        return stats.nbinom(np.r_[r, r], np.r_[chance, [1.0] * 5]), np.r_[1 - gate, gate] / 5
    if name == "lognormal":
        centre, unit = np.log(y).mean(), np.log(y).std()
        return stats.lognorm(unit * noise, scale=np.exp(centre + unit * a)), equal
    if name == "student_t":
        y = stats.mstats.winsorize(y, 0.1)
        return stats.t(2 + t["extra_df"], y.mean() + y.std() * a, y.std() * noise), equal
    if name == "mixture":
        logits, a, widths = np.split(outputs, 3, 1)
        equal = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True)).ravel() / 5
        a, noise = a.ravel(), (noise[:, None] * np.exp(2 * np.tanh(widths / 3))).ravel()
    return stats.norm(y.mean() + y.std() * a, y.std() * noise), equal


@pytest.mark.parametrize("size", [1, 10**6])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.long
def test_every_prediction_is_that_of_scipys_mixture(name, size, from_the_prior, tmp_path):
    X, y = np.tile([[-1.0], [1.0]], (10, 1)), size * (1.0 + np.arange(20) % 7)
    pp.Regressor(pp.Network((), likelihood=name), **QUICK).fit(X, y).save(tmp_path / "model")
    fitted, row = pp.load(tmp_path / "model"), [[0.5]]
    members, weights = scipy_members(name, fitted, 0.5, y)
    is_count = hasattr(members.dist, "pmf")

    mean = weights @ members.mean()
    variance = weights @ (members.var() + (members.mean() - mean) ** 2)
    np.testing.assert_allclose(
        fitted.predict(row, return_std=True), [[mean], [variance**0.5]], 1e-6
    )
    assert sum(noise_and_ignorance(fitted, row))[0] == pytest.approx(variance)

    quantiles = fitted.predict_quantiles(row, LEVELS)[0]
    at_once = moments_and_quantiles(fitted, row, LEVELS)[:, 0]
    np.testing.assert_allclose(at_once, np.r_[*fitted.predict(row, return_std=True), quantiles])
    reached = members.cdf(quantiles[:, None]) @ weights
    before = members.cdf(quantiles[:, None] - is_count) @ weights
    assert (before < LEVELS + 1e-7).all() and (reached > LEVELS - 1e-7).all()
    np.testing.assert_allclose(predictive_cdf(fitted, row * 4, quantiles), (before + reached) / 2)

    density = (members.pmf if is_count else members.pdf)(quantiles[:, None]) @ weights
    np.testing.assert_allclose(fitted.log_predictive(row * 4, quantiles), np.log(density), 1e-6)
    draws = fitted.sample_y(row, 4000, random_state=0)
    np.testing.assert_allclose((quantiles >= draws.T).mean(0), reached, atol=0.03)


@pytest.mark.parametrize("level", [0.05, 0.4, 0.95])
def test_quantiles_are_found_between_modes_of_any_distance_and_width(level):
    means, stds = np.array([-40.0, 0.0, 0.1, 3e4]), np.array([0.01, 1.0, 30.0, 1e-3])
    expected = optimize.brentq(lambda q: stats.norm.cdf(q, means, stds).mean() - level, -1e3, 1e5)
    parameters = torch.tensor(np.stack([means, stds]))[..., None]
    assert as_likelihood("normal").quantiles([level], *parameters).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "grid", "tolerance"),
    [
        ("student_t", np.linspace(-300, 300, 30_001), 1e-5),
        ("poisson", np.arange(200.0), 1e-9),
        ("negative_binomial", np.arange(400.0), 0.3),  # that of r is approximate
    ],
)
def test_the_fisher_information_is_the_variance_of_the_score(name, grid, tolerance):
    likelihood, w = as_likelihood(name), torch.tensor([0.7, -0.4, 0.5], dtype=torch.float64)

    def head(w):
        theta = {"noise_scale": w[1].exp(), "extra_df": w[2].exp()}
        theta |= {"log_usual_count": w.new_ones(()), "count_spread": w.new_ones(())}
        return likelihood.head(w[:1, None], theta, w)

    values = torch.tensor(grid)
    scores = (
        torch.stack([jvp(lambda w: head(w).log_prob(values), w, v)[1] for v in w.diag()], 1) / w
    )
    exact = scores.T * head(w).log_prob(values).softmax(0) @ scores
    J = torch.cat(jacobian(lambda w: tuple(likelihood.fisher(head(w))), w))
    np.testing.assert_allclose(J.T @ J, exact, rtol=tolerance, atol=1e-6)
    np.testing.assert_allclose((J.T @ J)[0], exact[0], atol=1e-6)


def simulated(name, rows, size=1.0):
    """Inputs, targets, and the targets' true distribution."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 1))
    mean = size * np.exp(1 + 0.5 * X[:, 0])
    truth = {
        "student_t": stats.t(3, size * X[:, 0], 0.2 * size),
        "lognormal": stats.lognorm(0.7, scale=mean),
        "poisson": stats.poisson(mean),
        "negative_binomial": stats.nbinom(2, 2 / (2 + mean)),
        "zero_inflated": stats.nbinom(2, 2 / (2 + mean)),
        "mixture": stats.dweibull(4, size * X[:, 0], size),
    }[name]
    return X, truth.rvs(random_state=rng), truth


def nats_lost(name, process, method, size=1.0):
    X, y, truth = simulated(name, 1300, size)
    fitted = pp.Regressor(process, method, **QUICK).fit(X[:300], y[:300])
    assert fitted.posterior_.backend == "native"
    lower, upper = fitted.predict_quantiles(X[300:600], [0.05, 0.95]).T
    assert 0.83 < ((lower <= y[300:600]) & (y[300:600] <= upper)).mean() < 0.99
    best = (truth.logpmf if hasattr(truth.dist, "pmf") else truth.logpdf)(y)[300:]
    return (best - fitted.log_predictive(X[300:], y[300:])).mean()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "method", "size"),
    [
        ("student_t", "laplace", 1e-9),
        ("lognormal", "laplace", 1e40),
        pytest.param("poisson", "map", 1e3, marks=pytest.mark.slow),
        ("negative_binomial", "committee", 1.0),
        pytest.param("mixture", "map", 1e9, marks=pytest.mark.slow),
    ],
)
def test_a_fit_comes_close_to_the_truth_in_any_units(name, method, size):
    lost = nats_lost(name, pp.Network((), likelihood=name), method, size)
    assert lost < (0.15 if name == "mixture" else 0.04)


@pytest.mark.slow
@pytest.mark.parametrize("method", list(methods.METHODS))
@pytest.mark.parametrize("family", [pp.Network, pp.RBF])
@pytest.mark.parametrize("name", NAMES[1:])
def test_every_method_fits_every_likelihood(name, family, method):
    assert nats_lost(name, family(4, likelihood=name), method) < 0.3


@pytest.mark.parametrize("name", NAMES[:-1])
def test_vector_targets_are_predicted_one_by_one(name, from_the_prior):
    X, y = np.eye(6), np.c_[np.arange(1.0, 7), np.arange(1.0, 7) * 1000]
    fitted = pp.Regressor(pp.Network(2, likelihood=name), **QUICK).fit(X, y)
    medians, draws = fitted.predict_quantiles(X, [0.5]), fitted.sample_y(X, 2000, 0)
    assert (medians.shape, draws.shape) == ((6, 2, 1), (6, 2, 2000))
    assert ((draws < medians).mean(-1) < 0.55).all() and ((draws <= medians).mean(-1) > 0.45).all()
    assert np.isfinite(fitted.log_predictive(X, y)).all()


@pytest.mark.parametrize(
    ("name", "y", "message"),
    [
        ("lognormal", [1, 0, 2], "positive numbers, but y has the value 0"),
        ("poisson", [1, -1, 2], "counts .* the value -1"),
        ("negative_binomial", [1, 2.5, 2], "counts .* the value 2.5"),
        ("mixture", np.eye(3), "takes one target"),
    ],
)
def test_targets_that_a_likelihood_cannot_give_are_refused(name, y, message):
    with pytest.raises(ValueError, match=message):
        pp.Regressor(pp.Network(likelihood=name)).fit(np.eye(3), y)


def test_by_default_a_positive_target_has_one_distribution_above_zero(from_the_prior):
    X, y = np.linspace(-1, 1, 30)[:, None], np.geomspace(0.5, 40, 30)
    default, normal = (
        pp.Regressor(pp.Network((), likelihood=name), **QUICK).fit(X, y)
        for name in (None, "normal")
    )
    assert normal.predict_quantiles(X, 0.02).min() < 0 < default.predict_quantiles(X, 0.02).min()
    np.testing.assert_array_equal(default.log_predictive(X, y), normal.log_predictive(X, y))
    np.testing.assert_array_equal(default.predict(X), normal.predict(X))

    low, high = default.predict_quantiles(X[:1], [0.02, 0.9])[0]
    assert low < y.min()
    grid = np.geomspace(low, high, 4000)
    density = np.exp(default.log_predictive(np.tile(X[:1], (len(grid), 1)), grid))
    assert np.trapezoid(density, grid) == pytest.approx(0.88, abs=1e-3)
    draws = default.sample_y(X[:1], 4000, random_state=0)
    assert draws.min() > 0 and (draws < low).mean() == pytest.approx(0.02, abs=0.01)
    assert np.isfinite(default.log_predictive(X[:2], [0.0, -1.0])).all()


def test_by_default_counts_are_negative_binomial_and_other_zeros_are_a_floor(from_the_prior):
    X, y, _ = simulated("negative_binomial", 200)
    counts, amounts = (pp.Regressor(**QUICK).fit(X, target) for target in (y, 1.5 * y))
    assert (counts.process_.likelihood, amounts.process_.likelihood) == ("negative_binomial", None)
    assert counts.predict_quantiles(X, 0.01).min() == amounts.predict_quantiles(X, 0.01).min() == 0
    assert (counts.log_predictive(X[:2], [-1, 0.5]) == -np.inf).all()


@pytest.mark.parametrize(
    ("frequencies", "task"),
    [
        ([275, 246, 178, 84, 67, 27, 17, 12, 1, 2, 1, 1, 2], "regress"),
        ([12, 45, 70, 62, 52, 31, 15, 8, 4, 1], "regress"),
        ([100] * 10, "classify"),
        ([500, 30, 5], "classify"),
        ([900, 15, 14, 15, 14, 14, 13], "classify"),
        ([160, 5, 12, 21, 27, 26, 22, 15, 9, 5, 3, 1], "regress"),
        ([143, 77, 2, 2, 35, 20, 5, 52], "classify"),
        ([70, 76, 17, 13, 9, 29], "classify"),
        ([0, 300, 200, 100, 50, 20, 10, 5], "classify"),
    ],
)
def test_counts_are_told_from_numbered_classes(frequencies, task):
    found, note = infer_task(pd.Series(np.repeat(np.arange(len(frequencies)), frequencies)))
    assert found == task and ("counts" in note) == (task == "regress")


@pytest.mark.parametrize(("r", "mean"), [(0.1, 20), (0.5, 200), (1, 0.8), (50, 6), (0.05, 0.1)])
def test_zeros_get_a_cause_of_their_own_only_if_they_stand_apart(r, mean):
    y = stats.nbinom(r, r / (r + mean)).rvs(3000, random_state=0)
    assert likelihood_for_counts(y) == "negative_binomial"
    amounts = 500 * y * (np.arange(3000) % 3 > 0)
    assert likelihood_for_counts(amounts) == "zero_inflated"


@pytest.mark.long
def test_amounts_that_are_mostly_zero_in_one_group_are_predicted_near_their_means():
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(0, 2, 700), rng.normal(size=(700, 6))]
    chance, size = np.where(X[:, 0] > 0, 0.99, 0.2), 6000 * np.exp(0.3 * X[:, 1])
    y = (rng.random(700) < chance) * (size * rng.gamma(4, 1 / 4, 700)).round(-2)
    fitted = pp.Regressor(**QUICK, num_chains=8, num_warmup=100, num_samples=100)
    errors = fitted.fit(X[:400], y[:400]).predict(X[400:]) - (chance * size)[400:]
    assert np.sqrt(np.mean(errors**2)) < 0.3 * (chance * size).std()


def test_students_distribution_function_is_scipys():
    df, t = 2 + np.geomspace(1e-4, 1e7, 60)[:, None], np.sinh(np.linspace(-14, 14, 501)) / 10
    parameters = np.broadcast_arrays(t, 0 * df, np.sqrt(df / (df - 2)), df)
    found = as_likelihood("student_t").cdf(*map(torch.tensor, parameters))
    np.testing.assert_allclose(found, stats.t.cdf(t, df), rtol=1e-4, atol=1e-12)
    np.testing.assert_allclose(found, stats.t.cdf(t, df), rtol=0, atol=2e-8)


def test_linear_keeps_a_positive_target_positive_unless_told_otherwise():
    X, y, _ = simulated("lognormal", 100)
    default, normal = (
        pp.Regressor(pp.Linear(likelihood=name), "map", **QUICK).fit(X, y)
        for name in (None, "normal")
    )
    assert normal.predict_quantiles(X, 0.02).min() < 0 < default.predict_quantiles(X, 0.02).min()
    np.testing.assert_array_equal(default.model_.gain, normal.model_.gain)


def test_linear_with_a_poisson_likelihood_is_poisson_regression(tmp_path):
    X, y, _ = simulated("poisson", 300)
    process = pp.Linear(prior_scale=10.0, likelihood="poisson")
    pp.Regressor(process, "map", num_chains=1, **QUICK).fit(X, y).save(tmp_path / "model")
    expected = PoissonRegressor(alpha=0).fit(X, y).predict(X)
    np.testing.assert_allclose(pp.load(tmp_path / "model").predict(X), expected, rtol=0.01)
    with pytest.raises(ValueError, match="no objective 'joint'"):
        pp.Regressor(process, objective="joint").fit(X, y)


def test_levels_outside_zero_and_one_are_refused():
    with pytest.raises(ValueError, match="levels must lie between 0 and 1"):
        pp.Regressor().predict_quantiles(np.eye(2), [5, 95])


@pytest.mark.long
def test_a_modules_zero_inflated_outputs_are_log_means_and_then_logits():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1))
    log_means, logits = [5, 2] + x * [0.3, -0.5], [0, -1] + x * [2, 1]
    y = rng.poisson(np.exp(log_means)) * (rng.random((400, 2)) > special.expit(logits))
    process = pp.Module(torch.nn.Linear(1, 4), "zero_inflated")
    layer = pp.Regressor(process, "map", **QUICK).fit(x, y).to_module().requires_grad_(False)
    found = np.c_[layer.bias, layer.weight]
    assert found[:2] == pytest.approx(np.array([[5, 0.3], [2, -0.5]]), abs=0.1)
    assert found[2:] == pytest.approx(np.array([[0, 2], [-1, 1]]), abs=0.6)  # 3 standard errors
