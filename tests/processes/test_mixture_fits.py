"""Mixtures through the estimators."""

import pickle

import numpy as np
import pyro.distributions as dist
import pytest
from scipy import stats

import ppmodels as pp

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")

SHORT = {"num_chains": 8, "backend": "native", "progress": False}
COUNTS = pp.Mixture(3, family=dist.Poisson, priors={"rate": dist.Gamma(2.0, 0.5)})


def fitted(process, X, y, seed, method="map", estimator=pp.Classifier, **options):
    if method == "committee":
        options |= {"num_warmup": 100, "num_samples": 64}
    return estimator(process, method, random_state=seed, **SHORT, **options).fit(X, y)


def excess_loss(classifier, process, truth):
    """The mean over test rows of KL(true posterior ‖ fit), that is, −G."""
    p = process.head(truth.x, truth.theta).probs.numpy()
    return stats.entropy(p, classifier.predict_proba(truth.X), axis=1).mean()


@pytest.mark.parametrize(
    ("covariance", "method", "objective"),
    [
        ("diagonal", "committee", "conditional"),
        ("spherical", "map", "conditional"),
        pytest.param("full", "ensemble", "conditional", marks=pytest.mark.slow),
        ("full", "committee", "joint"),
        ("diagonal", "map", "joint"),
    ],
)
@pytest.mark.slow
def test_a_fit_comes_close_to_the_true_posterior(covariance, method, objective, seed):
    theta = {
        "mean": [[-2.0, 0.0], [0.0, 1.0], [2.0, 0.0]],
        "scale": np.full((3, 2), 0.7),
        "log_weight": np.log([[0.45, 0.1, 0.45], [0.05, 0.9, 0.05]]),
        "class_logit": [0.0, 0.0],
    }
    source = pp.Mixture(3)
    train, test = (source.simulate(500, pp.Sizes(2, 2), theta, seed=2 * seed + k) for k in (0, 1))
    process = pp.Mixture(3, covariance=covariance)
    classifier = fitted(process, train.X, train.y, seed, method, objective=objective)
    assert classifier.posterior_.backend == "native"
    assert excess_loss(classifier, source, test) < 0.035  # a constant guess has 0.28


@pytest.mark.parametrize("objective", ["conditional", "joint"])
@pytest.mark.long
def test_a_family_of_the_user_s_is_fitted_to_raw_counts(objective, seed):
    theta = {
        "rate": [[1.0, 6.0], [4.0, 4.0], [7.0, 1.0]],
        "log_weight": np.log([[0.45, 0.1, 0.45], [0.05, 0.9, 0.05]]),
        "class_logit": [0.0, 0.0],
    }
    train, test = (COUNTS.simulate(500, pp.Sizes(2, 2), theta, seed=2 * seed + k) for k in (0, 1))
    classifier = fitted(COUNTS, train.X.astype(int), train.y, seed, objective=objective)
    assert excess_loss(classifier, COUNTS, test) < 0.03
    copy = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_array_equal(copy.predict_proba(test.X), classifier.predict_proba(test.X))
    for bad in (-1, 0.5):
        with pytest.raises(ValueError, match=r"Row 1 of X.*outside the components' support"):
            classifier.predict([[1, 2], [bad, 2]])


@pytest.mark.slow
def test_training_by_g_beats_the_generative_fit_of_a_misspecified_model(seed):
    random = np.random.default_rng(seed)
    y = random.integers(2, size=3000)
    along, across = random.normal(0, 3, 3000), random.normal(y - 0.5, 0.5)
    X = np.column_stack([along + across, along])  # one slanted cloud a class
    process = pp.Mixture(2, covariance="spherical")
    generative, by_g = (
        -fitted(process, X[:1000], y[:1000], seed, objective=objective).log_predictive(
            X[1000:], y[1000:]
        )
        for objective in ("joint", "conditional")
    )
    gain = generative - by_g
    assert gain.mean() > 10 * stats.sem(gain)


@pytest.mark.parametrize(
    ("method", "objective"),
    [("committee", "conditional"), ("map", "conditional"), ("map", "joint")],
)
@pytest.mark.long
def test_the_predictive_density_has_a_mode_on_each_branch(method, objective, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=300)
    y = random.choice([-1, 1], 300) * (3 + x) + random.normal(0, 0.3, 300)
    regressor = fitted(
        pp.Mixture(2), x[:, None], y, seed, method, pp.Regressor, objective=objective
    )
    grid = np.linspace(-8, 8, 161)
    density = np.exp(regressor.log_predictive(np.ones((161, 1)), grid))
    expected = (stats.norm(-4, 0.3).pdf(grid) + stats.norm(4, 0.3).pdf(grid)) / 2
    assert density.sum() * 0.1 == pytest.approx(1, abs=0.01)
    assert np.abs(density - expected).sum() * 0.1 / 2 < 0.25  # any one mode would give over 0.5
    mean, std = regressor.predict([[1.0]], return_std=True)
    assert mean == pytest.approx(density @ grid * 0.1, abs=0.02)
    assert std**2 == pytest.approx(density @ (grid - mean) ** 2 * 0.1, rel=0.02)


@pytest.mark.long
@pytest.mark.parametrize(
    ("covariance", "method", "objective"),
    [("full", "map", "joint"), ("diagonal", "committee", "conditional")],
)
def test_three_components_on_two_distinct_rows(covariance, method, objective, seed):
    X, y = np.tile([[0.0, 1.0], [1.0, 3.0]], (20, 1)), np.tile([0, 1], 20)
    process = pp.Mixture(3, covariance=covariance)
    classifier = fitted(process, X, y, seed, method, objective=objective)
    for member in (0, -1):
        sites = {k: v[member, member] for k, v in classifier.posterior_.samples.items()}
        scale = process.simulate(1, classifier.sizes_, sites).theta["scale"]
        assert ((scale.diagonal(0, 1, 2) if covariance == "full" else scale) >= 1e-3).all()
    assert np.isfinite(classifier.predict_log_proba([[0.5, 2.0], [50.0, -50.0]])).all()
    assert (classifier.predict_proba(X)[range(40), y] > 0.9).all()


@pytest.mark.parametrize("objective", ["conditional", "joint"])
@pytest.mark.long
def test_float32_points_10000_apart(objective, seed):
    y = np.tile([0, 1], 30)
    X = np.float32(np.random.default_rng(seed).normal(size=(60, 2)) + 10_000 * y[:, None])
    classifier = fitted(pp.Mixture(3), X, y, seed, objective=objective)
    assert np.isfinite(classifier.predict_log_proba(np.float32([[5000, 5000], [0, 1e4]]))).all()
    assert (classifier.predict_proba(X)[range(60), y] > 0.9).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": 0}, "components"),
        ({"covariance": "tied"}, "covariance must be one of"),
        ({"family": dist.Poisson}, "priors must give a distribution"),
        ({"priors": {"rate": dist.Gamma(2.0, 1.0)}}, "family must be"),
        (
            {"family": dist.Poisson, "priors": {"rate": dist.Gamma(2.0, 1.0).expand([3])}},
            "2 inputs",
        ),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(pp.Mixture(**options), np.eye(2), [0, 1], 0)


def test_only_gaussian_components_regress():
    with pytest.raises(ValueError, match="cannot regress"):
        pp.Regressor(COUNTS).fit(np.eye(2), [0.0, 1.0])
