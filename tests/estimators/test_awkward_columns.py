"""A wild cell, a long tail or collinear columns cost a built-in family little."""

import numpy as np
import pytest
from sklearn.exceptions import DataConversionWarning
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error as rmse

import ppmodels as pp

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")
SHORT = {"num_chains": 8, "num_warmup": 100, "num_samples": 64, "progress": False}
SMALL = pp.Network(4, noise="constant")
NOISE, ROWS = 0.1, 300


def fit(process, X, y):
    kind = pp.Classifier if y.dtype == bool else pp.Regressor
    return kind(process, random_state=0, **SHORT).fit(X[:ROWS], y[:ROWS])


@pytest.fixture
def normals(seed):
    """Three causes, and noise."""
    *causes, noise = np.random.default_rng(seed).normal(size=(4, 2 * ROWS))
    return *causes, NOISE * noise


@pytest.mark.parametrize(
    ("process", "wild"),
    [
        (pp.Linear(), 40.0),
        pytest.param(SMALL, -1e300, marks=pytest.mark.long),
        pytest.param(pp.RBF(6), 1e6, marks=pytest.mark.slow),
        pytest.param(pp.Mixture(2), -9999.0, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_wild_cell_costs_little_in_training_or_later(process, wild, normals, tmp_path):
    a, b, _, noise = normals
    X, y = np.c_[a, b], a + b + noise
    X[0, 0] = wild
    with pytest.warns(DataConversionWarning, match="Column '0' is far outside .* 1 of the rows"):
        fit(process, X, y).save(tmp_path / "model")
    fitted = pp.load(tmp_path / "model")
    assert rmse(y[ROWS:], fitted.predict(X[ROWS:])) < 1.5 * NOISE
    with pytest.warns(DataConversionWarning, match="Column '1' is far outside"):
        assert abs(fitted.predict([[0, 1e9], [0, 0], [1, 1]])[0]) < y.max()


def test_a_rare_event_is_still_told_from_an_ordinary_extreme(normals):
    a, b, _, _ = normals
    y = np.arange(len(a)) % 60 == 0
    X = np.c_[np.where(y, 1e6, a), b]
    with pytest.warns(DataConversionWarning):
        assert (fit(pp.Linear(), X, y).predict(X[:ROWS]) == y[:ROWS]).all()


@pytest.mark.long
def test_a_wild_step_costs_an_hmm_little(seed):
    y = np.arange(80) % 2 == 0
    X = np.random.default_rng(seed).normal(size=(80, 8, 1)) + 2 * y[:, None, None]
    X[0, 3] = 1e7
    with pytest.warns(DataConversionWarning, match="far outside"):
        fitted = fit(pp.HMM(1), X, y)
    assert fitted.score(X[1:], y[1:]) > 0.95


def test_linear_stays_linear_in_a_far_cell_that_the_target_follows(normals):
    a, b, _, noise = normals
    X = np.c_[np.exp(2 * a), b]
    X[0, 0] = 1e4
    y = X @ [0.01, 1] + noise
    fitted, far = fit(pp.Linear(), X, y), X[:20] * [10, 1]
    np.testing.assert_allclose(fitted.model_(far)[:, 0], fitted.predict(far), atol=1e-8)
    np.testing.assert_allclose(fitted.model_.gain[0], [0.01, 1], rtol=0.03)


@pytest.mark.long
def test_a_long_tail_costs_a_network_little(normals, tmp_path):
    a, b, _, noise = normals
    X, y = np.c_[np.exp(2 * a), b], a + b + noise
    fit(SMALL, X, y).save(tmp_path / "model")
    assert rmse(y[ROWS:], pp.load(tmp_path / "model").predict(X[ROWS:])) < 1.5 * NOISE


@pytest.mark.long
def test_the_signal_between_collinear_columns_is_found(normals, tmp_path):
    a, gap, b, noise = normals
    X, y = np.c_[a, a + 1e-3 * gap, b], gap + noise
    fit(pp.Linear(), X, y).save(tmp_path / "model")
    fitted, exact = pp.load(tmp_path / "model"), LinearRegression().fit(X[:ROWS], y[:ROWS])
    assert rmse(exact.predict(X), fitted.predict(X)) < 0.2 * NOISE
    np.testing.assert_allclose(fitted.model_.gain[0, :2], exact.coef_[:2], rtol=0.01)
    np.testing.assert_allclose(fitted.model_(np.eye(3))[:, 0], fitted.predict(np.eye(3)), atol=1e-7)


def test_a_wild_cell_among_collinear_columns_costs_little(normals):
    a, gap, b, noise = normals
    X, y = np.c_[a, a + 1e-3 * gap, b], gap + noise
    X[0, 0] = 1e6
    with pytest.warns(DataConversionWarning):
        fitted = fit(pp.Linear(), X, y)
    assert rmse(y[ROWS:], fitted.predict(X[ROWS:])) < 2 * NOISE


def test_a_rounding_error_between_columns_is_not_magnified(normals):
    a, b, _, noise = normals
    X, y = np.c_[a, b, a + b].round(3), a + noise
    assert fit(pp.Linear(), X, y).model_.gain.abs().max() < 3  # least squares gives about 10
