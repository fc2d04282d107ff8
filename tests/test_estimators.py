"""Classifier and Regressor: predictions from known draws, then whole fits."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from ppmodels.estimators import base, members
from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.regressor import Regressor
from ppmodels.process import Process, Sizes
from ppmodels.processes.network import Network

SHORT = {"num_chains": 2, "num_warmup": 100, "num_samples": 50, "progress": False}
short_runs = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")


class Counts(Process):
    """Poisson counts, whose rates are derived from a latent site."""

    methods = ("committee", "map")
    standardise_inputs = False

    def prior(self, sizes):
        log_rate = dist.Normal(0.0, 2.0).expand([sizes.classes, sizes.inputs]).to_event(2)
        return {"rate": pyro.sample("log_rate", log_rate).exp()}

    def cause(self, theta):
        return dist.Categorical(logits=torch.zeros(len(theta["rate"])))

    def effect(self, c, theta):
        return dist.Poisson(theta["rate"][c]).to_event(1)


def prior_draws(process, sizes, chains=2, draws=3):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        trace = pyro.poutine.trace(process.prior).get_trace
        traces = [trace(sizes) for _ in range(chains * draws)]
    return {
        name: torch.stack([t.nodes[name]["value"] for t in traces])
        .double()
        .unflatten(0, (chains, draws))
        for name in traces[0].stochastic_nodes
    }


@pytest.fixture
def known_draws(monkeypatch):
    """Fitting returns six draws from the prior, with the data and settings that it was given."""

    def fit_posterior(process, x, c, sizes, settings):
        return SimpleNamespace(samples=prior_draws(process, sizes), x=x, c=c, settings=settings)

    monkeypatch.setattr(base, "fit_posterior", fit_posterior)


@pytest.fixture
def table(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal([10.0, -300.0], [2.0, 50.0], size=(30, 2))
    return X, np.array(["pear", "fig", "plum"])[np.arange(30) % 3], rng.normal(1000, 40, 30)


def outputs(estimator, X):
    """(members, rows, outputs) of a network with one hidden layer that was fitted to X."""
    t = {name: v.flatten(0, 1).numpy() for name, v in estimator.posterior_.samples.items()}
    hidden = np.tanh(stats.zscore(X) @ t["weight_0"] + t["bias_0"][:, None])
    return hidden @ t["weight_out"] + t["bias_out"][:, None]


def test_classifier_averages_its_members_probabilities(known_draws, table):
    X, y, _ = table
    classifier = Classifier(Network(4)).fit(X, y)
    q, labels = special.softmax(outputs(classifier, X), axis=-1), np.array(["fig", "pear", "plum"])
    mean, spread = classifier.predict_proba(X, return_std=True)
    np.testing.assert_allclose([classifier.predict_proba(X), mean], [q.mean(0)] * 2, rtol=1e-10)
    np.testing.assert_allclose(spread, q.std(0), rtol=1e-9)
    np.testing.assert_array_equal(labels[classifier.posterior_.c], y)
    np.testing.assert_array_equal(classifier.votes(X), labels[q.argmax(-1)])
    np.testing.assert_array_equal(classifier.predict(X), labels[q.mean(0).argmax(-1)])
    np.testing.assert_allclose(
        classifier.log_predictive(X, ["pear"] * 30), np.log(q.mean(0)[:, 1]), rtol=1e-10
    )
    with pytest.raises(ValueError, match="'kiwi', which was not seen"):
        classifier.log_predictive(X[:2], ["fig", "kiwi"])


def test_regressor_is_the_mixture_of_its_members_in_the_units_of_y(known_draws, table):
    X, _, y = table
    regressor = Regressor(Network(4)).fit(X, y)
    means = y.mean() + y.std() * outputs(regressor, X)[..., 0]
    stds = y.std() * regressor.posterior_.samples["noise_scale"].reshape(-1, 1).numpy()
    mean, std = regressor.predict(X, return_std=True)
    np.testing.assert_allclose(regressor.posterior_.c, stats.zscore(y), atol=1e-12)
    np.testing.assert_allclose(regressor.votes(X), means, rtol=1e-10)
    np.testing.assert_allclose([regressor.predict(X), mean], [means.mean(0)] * 2, rtol=1e-10)
    np.testing.assert_allclose(std**2, (means**2 + stds**2).mean(0) - mean**2, rtol=1e-8)
    for target in (y, y + 1e6):  # the second density underflows
        expected = special.logsumexp(stats.norm.logpdf(target, means, stds), axis=0, b=1 / 6)
        np.testing.assert_allclose(regressor.log_predictive(X, target), expected, rtol=1e-9)


def test_a_confident_mistake_has_a_finite_score(known_draws, table):
    X, y, _ = table
    classifier = Classifier(Network(4)).fit(X, y == "fig")
    classifier.posterior_.samples["weight_out"][:] = 0
    classifier.posterior_.samples["bias_out"][:] = 2000
    np.testing.assert_allclose(classifier.log_predictive(X[:2], [False, True]), [-2000, 0])


def test_log_predictive_uses_the_heads_own_density(known_draws, table):
    class Robust(Network):
        def head(self, x, theta):
            normal = super().head(x, theta)
            return dist.Laplace(normal.loc, normal.scale)

    X, _, y = table
    regressor = Regressor(Robust(4)).fit(X, y)
    widths = y.std() * regressor.posterior_.samples["noise_scale"].reshape(-1, 1).numpy()
    expected = stats.laplace.pdf(y, regressor.votes(X), widths).mean(0)
    np.testing.assert_allclose(regressor.log_predictive(X, y), np.log(expected), rtol=1e-9)


def test_counts_reach_their_process_unscaled(known_draws, seed):
    X = np.random.default_rng(seed).poisson(3, size=(12, 4))
    classifier = Classifier(Counts()).fit(X, np.arange(12) % 3)
    rates = classifier.posterior_.samples["log_rate"].flatten(0, 1).exp().numpy()
    log_joint = stats.poisson.logpmf(X[None, :, None], rates[:, None]).sum(-1)
    expected = special.softmax(log_joint, axis=-1).mean(0)
    np.testing.assert_allclose(classifier.predict_proba(X), expected, rtol=1e-6)


def test_predictions_ignore_order_and_batching(known_draws, table, monkeypatch):
    X, y, _ = table
    classifier = Classifier().fit(X, y)
    whole, votes = classifier.predict_log_proba(X), classifier.votes(X)
    monkeypatch.setattr(members, "MEMBERS_AT_ONCE", 4)
    monkeypatch.setattr(members, "PAIRS_AT_ONCE", 28)
    np.testing.assert_allclose(classifier.predict_log_proba(X[::-1])[::-1], whole, atol=1e-12)
    np.testing.assert_allclose(classifier.predict_log_proba(X[3:4]), whole[3:4], atol=1e-12)
    np.testing.assert_array_equal(classifier.votes(X), votes)


def test_a_head_that_branches_on_theta_is_followed_for_each_member():
    class Switch(Process):
        def prior(self, sizes):
            return {"slope": pyro.sample("slope", dist.Normal(0.0, 1.0))}

        def head(self, x, theta):
            return dist.Normal(x[:, 0] * (theta["slope"] if theta["slope"] > 0 else 0), 1.0)

    slopes, x = torch.tensor([[2.0, -1.0], [-3.0, 4.0]]), torch.ones(1, 1)
    means = members.member_outputs(Switch(), Sizes(1), {"slope": slopes}, x)[:, 0, 0]
    assert means.tolist() == [2, 0, 0, 4]
    with pytest.raises(ValueError, match=r"missing the sites \['slope'\]"):
        members.member_outputs(Switch(), Sizes(1), {"slop": slopes}, x)


def test_a_process_may_hold_float32_constants():
    mix = torch.tensor([[1.0, 2.0], [0.0, 1.0]])

    class Mixed(Process):
        def prior(self, sizes):
            return {"w": mix @ pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))}

        def head(self, x, theta):
            return dist.Normal(x @ mix @ theta["w"], 0.1)

    z, x = torch.tensor([[[0.1, 0.2]]], dtype=torch.float64), torch.ones(1, 2)
    found = members.member_outputs(Mixed(), Sizes(2), {"z": z}, x)
    np.testing.assert_allclose(found, [[[0.5 + 3 * 0.2, 0.1]]], rtol=1e-14)


def test_prediction_is_unseen_by_pyros_handlers_and_draws_nothing(known_draws, table):
    X, y, _ = table
    classifier, state = Classifier().fit(X, y), torch.get_rng_state()
    with pyro.poutine.trace() as tracer:
        classifier.predict(X)
    assert not tracer.trace.nodes
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1.0), (0.0, 1e200), (0.0, 1e-200)])
def test_units_and_offsets_do_not_matter(known_draws, table, offset, unit):
    X, _, y = table
    plain = Regressor().fit(X, y).predict(X, return_std=True)
    X, y = offset + unit * X, offset + unit * y
    mean, std = Regressor().fit(X, y).predict(X, return_std=True)
    np.testing.assert_allclose([(mean - offset) / unit, std / unit], plain, rtol=1e-5)


@pytest.mark.parametrize(
    "column", [[0.0, 0.0], [0.1, 0.1], [0.1 + 0.2, 0.3], np.float32([1, 1 + 1e-7])], ids=str
)
def test_a_constant_column_is_ignored(known_draws, table, column):
    X, y, _ = table
    X = X.astype(np.asarray(column).dtype)
    X[:, 1] = np.tile(column, 15)
    classifier = Classifier().fit(X, y)
    assert not classifier.posterior_.x[:, 1].any()
    np.testing.assert_array_equal(
        classifier.predict_proba(X + np.array([0, 1e6])), classifier.predict_proba(X)
    )


def test_data_frames_keep_their_column_names(known_draws, table):
    X, y, _ = table
    frame = pd.DataFrame(X, columns=["width", "depth"])
    classifier = Classifier().fit(frame, pd.Series(y, dtype="category"))
    assert list(classifier.feature_names_in_) == ["width", "depth"]
    assert set(classifier.predict(frame)) <= set(y)
    with pytest.raises(ValueError, match="same order"):
        classifier.predict(frame[["depth", "width"]])
    assert not hasattr(classifier.fit(X, y), "feature_names_in_")


ROWS = [[0.0], [1.0], [2.0]]


@pytest.mark.parametrize(
    ("estimator", "X", "y", "message"),
    [
        (Classifier(), [[0.0], [np.nan], [2.0]], [0, 1, 0], "X contains NaN"),
        (Regressor(), [[0.0], [np.inf], [2.0]], [0, 1, 0], "X contains infinity"),
        (Regressor(), ROWS, [0, np.nan, 0], "y contains NaN"),
        (Regressor(), ROWS, [0, np.inf, 0], "y contains infinity"),
        (Classifier(), ROWS, ["a", np.nan, "b"], "y contains NaN"),
        (Classifier(), ROWS, ["a", None, "b"], "y contains NaN"),
        (Classifier(), ROWS, [0, 1], "X has 3 rows, but y has 2"),
        (Classifier(), ROWS, ["a", "a", "a"], "only one class, 'a'"),
        (Classifier(), ROWS, [0.5, 1.5, 0.1], "continuous"),
        (Regressor(Counts()), ROWS, [0, 1, 0], "Counts cannot regress"),
        (Classifier(Counts(), "ensemble"), ROWS, [0, 1, 0], "Counts has no method 'ensemble'"),
        (Classifier(random_state=-1), ROWS, [0, 1, 0], "Seed must be"),
    ],
)
def test_bad_input_is_one_clear_error(estimator, X, y, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, y)
    with pytest.raises(NotFittedError):
        estimator.predict(ROWS)


def test_a_prediction_that_is_nan_is_an_error(known_draws):
    classifier = Classifier(Counts()).fit(ROWS, [0, 1, 0])
    with pytest.raises(ValueError, match="row 1 is NaN"):
        classifier.predict([[2.0], [-1.0]])


def test_an_interrupted_refit_leaves_the_earlier_fit(known_draws, table, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    X, y, _ = table
    classifier = Classifier(Network(4)).fit(X, y)
    before = classifier.predict_proba(X)
    monkeypatch.setattr(base, "fit_posterior", interrupted)
    with pytest.raises(KeyboardInterrupt):
        classifier.set_params(process__activation="sigmoid").fit(ROWS, [0, 1, 0])
    np.testing.assert_array_equal(classifier.predict_proba(X), before)
    assert list(classifier.classes_) == ["fig", "pear", "plum"]


def crossed(seed, rows):
    """Labels that no straight line separates."""
    X = np.random.default_rng(seed).normal(size=(rows, 2))
    X += 0.5 * np.sign(X)
    return X, np.where(X[:, 0] * X[:, 1] > 0, "same", "other")


@short_runs
def test_fits_repeat_with_a_seed_and_leave_global_state_alone(seed):
    X, y = crossed(seed, 40)
    numpy_state, torch_state = pickle.dumps(np.random.get_state()), torch.get_rng_state()
    first, second, *unseeded = (
        Classifier(Network(3), random_state=state, **SHORT).fit(X, y).predict_proba(X)
        for state in (seed, seed, None, None)
    )
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(*unseeded)
    assert pickle.dumps(np.random.get_state()) == numpy_state
    assert torch.equal(torch.get_rng_state(), torch_state)


@short_runs
def test_grid_search_in_a_pipeline_finds_the_hidden_layer(seed):
    pipeline = make_pipeline(StandardScaler(), Classifier(random_state=seed, **SHORT))
    search = GridSearchCV(pipeline, {"classifier__process__hidden": [(), (6,)]}, cv=2)
    search.fit(*crossed(seed, 120))
    X, y = crossed(seed + 1, 200)
    assert search.best_params_ == {"classifier__process__hidden": (6,)}
    assert search.score(X, y) > 0.9
    for twin in (pickle.loads(pickle.dumps(search)), copy.deepcopy(search)):
        np.testing.assert_array_equal(twin.predict_proba(X), search.predict_proba(X))


@short_runs
@pytest.mark.parametrize("value", [0.0, 7.3])
def test_a_constant_target_is_predicted(table, seed, value):
    X, y = table[0], np.full(30, value)
    regressor = Regressor(Network(3), random_state=seed, **SHORT).fit(X, y)
    mean, std = regressor.predict(X, return_std=True)
    np.testing.assert_allclose(mean, value, atol=1e-11)
    assert ((std > 0) & (std < 1e-11)).all()
    assert np.isfinite(regressor.log_predictive(X, y)).all()


@short_runs
@pytest.mark.parametrize("estimator", [Classifier, Regressor])
def test_scikit_learns_checks(estimator):
    check_estimator(estimator(Network(3), **SHORT), on_skip=None)
