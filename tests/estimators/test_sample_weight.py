"""A weight of 3 is the row three times, and 0 is no row."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import sklearn
from scipy import stats
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import ppmodels as pp
from ppmodels.estimators import methods
from ppmodels.estimators.fits import Fit

QUICK = {"progress": False, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")


@pytest.fixture
def handed_over(monkeypatch):
    """Fitting only records what a method is given."""
    found = []

    class Stop(Exception):
        pass

    class Record(methods.NetworkMethod):
        def fit(self, training) -> Fit:
            found.append(training)
            raise Stop

    def training_of(estimator, *data):
        with pytest.raises(Stop):
            estimator.fit(*data)
        return found[-1]

    monkeypatch.setitem(methods.METHODS, "committee", Record())
    return training_of


def untidy(rows=40):
    rng = np.random.default_rng(0)
    size = np.where(rng.random(rows) < 0.2, np.nan, rng.normal(50, 9, rows))
    X = pd.DataFrame({"size": size, "colour": rng.choice(["red", "green", "blue"], rows)})
    return X, rng.normal(size=rows), rng.integers(0, 4, rows)


@pytest.mark.filterwarnings("ignore:Missing values")
def test_whole_weights_hand_over_the_rows_of_the_repeated_table_in_any_order(handed_over):
    X, y, w = untidy()
    copies = np.random.default_rng(1).permutation(np.repeat(np.arange(len(y)), w))
    weighted = handed_over(pp.Regressor(), X, y, w)
    repeated = handed_over(pp.Regressor(), X.iloc[copies], y[copies])
    assert weighted.weights is None
    for mine, theirs in zip(weighted.rows, repeated.rows, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-12)


@pytest.mark.filterwarnings("ignore:Missing values")
def test_other_weights_reach_the_scaling_the_imputation_and_the_defaults(handed_over):
    X, y, w = untidy()
    y[w == 0] = 1e9
    training = handed_over(pp.Regressor(), X, y, 30.5 * w)
    weights, size = training.weights.numpy(), training.x[:, 0].numpy()
    assert weights.sum() == 30.5 * w.sum()
    for column in (size, training.c.numpy()):
        assert np.average(column, weights=weights) == pytest.approx(0, abs=0.01)
        assert np.average(column**2, weights=weights) == pytest.approx(1, abs=0.01)
    is_imputed = training.x[:, 1].numpy() > 0
    known = np.repeat(size[~is_imputed], (weights[~is_imputed] / 30.5).astype(int))
    np.testing.assert_allclose(size[is_imputed], np.quantile(known, 0.5, method="lower"))
    assert handed_over(pp.Classifier(), X, y > 0, 30.5 * w).process.hidden == (16, 16)
    assert handed_over(pp.Classifier(), X, y > 0, 1.5 * w).process.hidden == (16,)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
def test_weights_decide_which_cells_are_few_enough_to_be_wild(handed_over):
    X, y = np.random.default_rng(0).normal(size=(200, 1)), np.arange(200) % 2
    X[:20] = -9999
    slight = np.where(np.arange(200) < 20, 0.01, 1)
    assert handed_over(pp.Classifier(pp.Linear()), X, y, slight).x.min() > -5
    X[1:20] = 0
    heavy = handed_over(pp.Classifier(pp.Linear()), X, y, np.where(X[:, 0] < -99, 50.5, 1))
    assert heavy.x[heavy.weights == 1].std() < 0.01  # as with fifty copies of that row


def line(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(slope * x[:, 0], 1.0), obs=y)


@pytest.mark.long
@pytest.mark.parametrize(
    "method",
    ["committee", "laplace"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("map", "ensemble", "variational")],
)
def test_each_method_finds_the_weighted_conjugate_posterior(method):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=30), rng.uniform(0.1, 6, 30)
    y = np.where(w > 3, 1, -1) * x + rng.normal(size=30)
    precision = 1 + w @ x**2
    mean, std = w @ (x * y) / precision, precision**-0.5
    fitted = pp.Regressor(line, method, **QUICK).fit(x[:, None], y, sample_weight=w)
    slopes = fitted.votes([[1.0]])
    assert slopes.mean() == pytest.approx(mean, abs=0.2 * std)
    if method not in ("map", "ensemble"):
        assert slopes.std() == pytest.approx(std, rel=0.2)
    if method == "laplace":
        at_mode = w @ stats.norm.logpdf(y, mean * x) + stats.norm.logpdf(mean)
        exact = at_mode + np.log(2 * np.pi / precision) / 2
        assert fitted.evidence_.log_evidence == pytest.approx(exact, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("process", "options"),
    [
        (pp.Network(3), {"method": "early_stopping"}),
        (pp.Mixture(2), {"method": "map", "objective": "joint"}),
        (pp.Perceptron(noise=1.0), {"method": "map"}),
    ],
    ids=["network", "mixture", "perceptron"],
)
def test_weights_set_the_odds_of_classes_that_the_inputs_cannot_tell_apart(process, options):
    X, y = np.random.default_rng(0).normal(size=(400, 1)), np.arange(400) % 2
    fitted = pp.Classifier(process, **options, **QUICK).fit(X, y, np.where(y, 1.6, 0.4))
    assert fitted.predict_proba(X)[:, 1].mean() == pytest.approx(0.8, abs=0.05)
    balanced = fitted.with_class_prior("uniform").predict_proba(X)
    assert balanced[:, 1].mean() == pytest.approx(0.5, abs=0.08)


def test_a_sequence_of_no_weight_is_not_even_in_the_alphabet(handed_over):
    training = handed_over(pp.Classifier(pp.HMM()), ["ab", "zzzz", "ba"], [0, 2, 1], [0.5, 0, 2])
    assert training.sizes == pp.Sizes(1, classes=2, steps=2, symbols=2)


@pytest.mark.long
def test_weights_are_routed_through_a_pipeline_and_cross_validation():
    x, w = np.ones((40, 1)), np.tile([0.25, 4.75], 20)
    y = np.tile([0.0, 2.0], 20)
    with sklearn.config_context(enable_metadata_routing=True):
        regressor = pp.Regressor(line, "map", **QUICK)
        regressor.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        pipeline = make_pipeline(FunctionTransformer(), regressor)
        found = cross_validate(
            pipeline, x, y, cv=2, params={"sample_weight": w}, return_estimator=True
        )
    for fitted in found["estimator"]:
        assert fitted.predict(x[:1])[0] == pytest.approx(95 / 51, abs=1e-3)


@pytest.mark.long
def test_the_posterior_shows_a_table_with_copies_in_its_own_order():
    x, y = np.array([[1.0], [50.0], [1.0], [-50.0]]), np.array([1.0, 50.0, 1.0, -50.0])
    posterior = pp.Regressor(line, num_chains=2, num_samples=32, **QUICK).fit(x, y).posterior_
    np.testing.assert_allclose(posterior.predictive()["y"].mean((0, 1)), y, atol=1)
    exported, slopes = posterior.to_arviz(), posterior.samples["slope"].numpy()
    np.testing.assert_array_equal(exported["observed_data"]["y"], y)
    exact = stats.norm.logpdf(y, slopes[..., None] * x[:, 0])
    np.testing.assert_allclose(exported["log_likelihood"]["y"], exact)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "not negative, but at row 1"),
        ([1, 1, np.nan], "finite"),
        ([1, 1], "3 rows"),
        ([0, 0, 0], "zero"),
        (["a", "b", "c"], "numbers"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        pp.Regressor().fit(np.eye(3), [1.0, 2.0, 3.0], sample_weight=weights)


def test_weights_that_add_up_to_one_row_get_a_warning(handed_over):
    with pytest.warns(UserWarning, match="adds up to 1, .* divide them by their mean"):
        handed_over(pp.Regressor(), np.eye(50), np.arange(50.0), np.full(50, 0.02))
