"""Classifier and Regressor: predictions from known draws, then whole fits."""

import copy
import pickle
import re
from contextlib import suppress
from unittest import SkipTest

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
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import estimator_checks_generator

from ppmodels.estimators import members, methods
from ppmodels.estimators.classifier import Classifier
from ppmodels.estimators.fits import Fit
from ppmodels.estimators.regressor import Regressor
from ppmodels.inference.errors import ConvergenceWarning
from ppmodels.inference.results.posterior import Posterior
from ppmodels.process.contract import Process
from ppmodels.process.sequences import SequenceProcess
from ppmodels.process.sizes import Sizes
from ppmodels.processes.linear import Linear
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

    class FromThePrior(methods.NetworkMethod):
        def fit(self, training):
            process, sizes = training.process, training.sizes
            posterior = Posterior(prior_draws(process, sizes), "eager")
            vars(posterior).update(x=training.x, c=training.c, settings=training.settings)
            return Fit(process, sizes, posterior)

    for name in methods.METHODS:
        monkeypatch.setitem(methods.METHODS, name, FromThePrior())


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
    regressor = Regressor(Network(4, noise="constant")).fit(X, y)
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
    regressor = Regressor(Robust(4, noise="constant")).fit(X, y)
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
    swapped = classifier.predict_proba(frame[["depth", "width"]])
    np.testing.assert_array_equal(swapped, classifier.predict_proba(frame))
    assert not hasattr(classifier.fit(X, y), "feature_names_in_")


ROWS = [[0.0], [1.0], [2.0]]


@pytest.mark.parametrize(
    ("estimator", "X", "y", "message"),
    [
        (Regressor(), [[0.0], [np.inf], [2.0]], [0, 1, 0], "is not finite"),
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
    monkeypatch.setattr(methods.METHODS["committee"], "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        classifier.set_params(process__activation="sigmoid").fit(ROWS, [0, 1, 0])
    np.testing.assert_array_equal(classifier.predict_proba(X), before)
    assert list(classifier.classes_) == ["fig", "pear", "plum"]


def test_vector_targets_are_scaled_column_by_column(known_draws, table):
    X, _, y = table
    Y = np.stack([y, X[:, 0] / 1000], axis=1)
    regressor = Regressor(Network(4, noise="constant")).fit(X, Y)
    means = Y.mean(0) + Y.std(0) * outputs(regressor, X)
    t = {name: v.reshape(6, 1, -1).numpy() for name, v in regressor.posterior_.samples.items()}
    shares = t["noise_ratio"] / stats.gmean(t["noise_ratio"], axis=-1, keepdims=True)
    stds = Y.std(0) * t["noise_scale"] * shares
    mean, std = regressor.predict(X, return_std=True)
    np.testing.assert_allclose(regressor.posterior_.c, stats.zscore(Y), atol=1e-12)
    np.testing.assert_allclose(regressor.votes(X), means, rtol=1e-10)
    np.testing.assert_allclose(mean, means.mean(0), rtol=1e-10)
    np.testing.assert_allclose(std**2, (means**2 + stds**2).mean(0) - mean**2, rtol=1e-8)
    expected = special.logsumexp(stats.norm.logpdf(Y, means, stds).sum(-1), axis=0, b=1 / 6)
    np.testing.assert_allclose(regressor.log_predictive(X, Y), expected, rtol=1e-9)
    with pytest.raises(ValueError, match="1 columns, but in training it had 2"):
        regressor.log_predictive(X, y)
    with pytest.raises(ValueError, match="takes one target"):
        Classifier().fit(X, Y > 0)


class Bag(SequenceProcess):
    """Each step adds its own term to the logits."""

    standardise_inputs = True

    def prior(self, sizes):
        shape = [sizes.symbols or sizes.inputs, sizes.classes]
        return {"weight": pyro.sample("weight", dist.Normal(0.0, 1.0).expand(shape).to_event(2))}

    def head(self, x, theta):
        weight = theta["weight"]
        terms = x[..., :-1] @ weight if x.is_floating_point() else weight[x[..., 0]]
        return dist.Categorical(logits=(terms * x[..., -1:]).sum(1))


def bag_weights(classifier):
    return classifier.posterior_.samples["weight"].flatten(0, 1).numpy()


def test_channels_are_standardised_over_real_steps_and_padding_has_no_effect(known_draws, seed):
    X = [np.random.default_rng(seed + n).normal([50, -3], [9, 1], (n, 2)) for n in (1, 2, 5)]
    classifier, steps = Classifier(Bag()).fit(X, ["a", "b", "a"]), np.concatenate(X)
    assert classifier.sizes_ == Sizes(2, 2, steps=5)
    queries = [*X, np.tile(X[1], (4, 1))]  # the last is longer than any in training
    totals = np.stack([((query - steps.mean(0)) / steps.std(0)).sum(0) for query in queries])
    expected = special.softmax(totals @ bag_weights(classifier), axis=-1).mean(0)
    np.testing.assert_allclose(classifier.predict_proba(queries), expected)
    np.testing.assert_allclose([classifier.predict_proba([q])[0] for q in queries], expected)
    with pytest.raises(ValueError, match="1 channels, but those in training had 2"):
        classifier.predict([[1.0, 2.0]])


@pytest.mark.parametrize(
    "spell",
    [
        list,
        np.array,
        torch.tensor,
        lambda s: "".join(map(str, s)),
        lambda s: pd.Series(s, dtype=str),
    ],
)
def test_classes_share_one_alphabet(known_draws, spell):
    classifier = Classifier(Bag()).fit([spell([7, 2, 2]), spell([9, 2])], ["A", "B"])
    expected = special.softmax(bag_weights(classifier)[:, 1:].sum(1), axis=-1).mean(0)
    np.testing.assert_allclose(classifier.predict_proba([spell([7, 9])])[0], expected)
    with pytest.raises(ValueError, match=r"Sequence 1 has the symbol '?3'?, which was not seen"):
        classifier.predict([spell([2]), spell([2, 3])])


def test_named_channels_are_found_by_name(known_draws):
    frame = pd.DataFrame({"u": [1.0, 2.0], "v": [5.0, 3.0]})
    classifier = Classifier(Bag()).fit([frame, frame + 1], [0, 1])
    swapped = classifier.predict_proba([frame[["v", "u"]]])
    np.testing.assert_array_equal(swapped, classifier.predict_proba([frame]))
    with pytest.raises(ValueError, match=r"in training they were \['u', 'v'\]"):
        classifier.predict([frame.rename(columns={"v": "w"})])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([[0, 1], []], "Sequence 1 is empty"),
        ([np.ones((0, 2)), np.ones((3, 2))], "Sequence 0 is empty"),
        ([[0.5], [1.0, np.nan]], "Sequence 1 has a missing value at step 1"),
        ([["a"], ["b", None]], "Sequence 1 has a missing value at step 1"),
        ([[0.5], [np.inf]], "Sequence 1 is infinite at step 0"),
        ([np.ones((2, 3)), np.ones((3, 2))], "Sequence 1 has 2 channels"),
        ([[[1.0, 2.0], [3.0]], [[1.0, 2.0]]], "Sequence 0 must have shape"),
        ([[0.5], ["a"]], "Sequence 1 holds 'a'"),
        ([[1], ["1"]], "of one type"),
        ([0.5, 1.5], "even if it holds only one"),
        ([], "no sequences"),
        (pd.DataFrame({"step": [0, 1]}), "list of sequences"),
    ],
)
def test_bad_sequences_are_named(X, message):
    with pytest.raises(ValueError, match=message):
        Classifier(Bag()).fit(X, [0, 1])


class Thresholds(Process):
    """A hard head."""

    standardise_inputs = False

    def prior(self, sizes):
        return {"cut": pyro.sample("cut", dist.Normal(0.0, 1.0))}

    def head(self, x, theta):
        above = x[:, 0] > theta["cut"]
        return dist.Categorical(logits=torch.stack([~above, above], -1).to(x.dtype).log())


def test_hard_votes_give_exact_shares_and_ties_go_to_the_smallest_label(known_draws):
    classifier, X = Classifier(Thresholds()).fit(ROWS, ["no", "yes", "yes"]), [[-2], [0], [2]]
    classifier.posterior_ = Posterior({"cut": torch.tensor([[-1.0, 1.0]])}, "by hand")
    mean, spread = classifier.predict_proba(X, return_std=True)
    np.testing.assert_allclose(mean, [[1, 0], [0.5, 0.5], [0, 1]])
    np.testing.assert_allclose(spread[:, 0], [0, 0.5, 0])
    assert classifier.predict(X).tolist() == ["no", "no", "yes"]
    assert classifier.votes(X, soft=True)[..., 1].tolist() == [[0, 1, 1], [0, 0, 1]]
    assert classifier.log_predictive(X, ["yes"] * 3).tolist() == [-np.inf, np.log(0.5), 0]
    assert not hasattr(classifier, "model_")


class Wave(Process):
    """The posterior of the frequency has many modes, and the offset is taken from the data."""

    tasks = ("regress",)
    standardise_inputs = False

    def prior(self, sizes):
        return {name: pyro.sample(name, dist.Normal(0.0, 30.0)) for name in ("frequency", "origin")}

    def head(self, x, theta):
        return dist.Normal(torch.sin(theta["frequency"] * (x[:, 0] - theta["origin"])), 0.3)

    def start(self, x, c, sizes, seed):
        return {"frequency": torch.tensor(99.9)}

    def fixed_sites(self, x, c, sizes, seed):
        return {"origin": x.min()}


@short_runs
@pytest.mark.parametrize("method", ["map", "committee"])
def test_a_fit_begins_at_the_start_and_keeps_its_fixed_sites(method, seed):
    x = np.append(0, np.random.default_rng(seed).uniform(0, 5, 99))
    regressor = Regressor(Wave(), method, random_state=seed, **SHORT)
    regressor.fit(x[:, None] + 3, np.sin(100 * x))
    samples = regressor.posterior_.samples
    np.testing.assert_allclose(samples["frequency"], 100, atol=0.15)
    assert samples["origin"].shape == samples["frequency"].shape and (samples["origin"] == 3).all()
    assert regressor.score(x[:, None] + 3, np.sin(100 * x)) > 0.9


@pytest.mark.long
def test_a_map_regression_that_uses_up_its_data_widens_its_noise_or_says_so(seed):
    X = np.random.default_rng(seed).normal(size=(200, 8))
    y, regressor = X.sum(1) + X[::-1, 0] / 100, Regressor(Network(()), "map", random_state=seed)
    assert regressor.fit(X[:12], y[:12]).posterior_.diagnostics["noise_widened_by"] > 2**0.5
    with pytest.warns(ConvergenceWarning, match="too narrow"):  # a known noise cannot be widened
        Regressor(Linear(noise_covariance=1e-4), "map", random_state=seed).fit(X[:12], y[:12])
    diagnostics = regressor.fit(X, y).posterior_.diagnostics
    assert diagnostics["well_determined"] == pytest.approx(9, abs=0.1)
    assert not diagnostics["advice"] and diagnostics["noise_widened_by"] == 1


def test_the_default_regressor_has_the_tags_of_its_process():
    assert get_tags(Regressor()) == get_tags(Regressor(Network()))
    assert get_tags(Regressor()).target_tags.multi_output
    assert not get_tags(Regressor(Wave())).target_tags.multi_output


def crossed(seed, rows):
    """Labels that no straight line separates."""
    X = np.random.default_rng(seed).normal(size=(rows, 2))
    X += 0.5 * np.sign(X)
    return X, np.where(X[:, 0] * X[:, 1] > 0, "same", "other")


@pytest.mark.long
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
@pytest.mark.slow
def test_grid_search_in_a_pipeline_finds_the_hidden_layer(seed):
    pipeline = make_pipeline(StandardScaler(), Classifier(random_state=seed, **SHORT))
    search = GridSearchCV(pipeline, {"classifier__process__hidden": [(), (6,)]}, cv=2)
    search.fit(*crossed(seed, 120))
    X, y = crossed(seed + 1, 200)
    assert search.best_params_ == {"classifier__process__hidden": (6,)}
    assert search.score(X, y) > 0.9
    for twin in (pickle.loads(pickle.dumps(search)), copy.deepcopy(search)):
        np.testing.assert_array_equal(twin.predict_proba(X), search.predict_proba(X))


@pytest.mark.long
@short_runs
@pytest.mark.parametrize("value", [0.0, 7.3])
def test_a_constant_target_is_predicted(table, seed, value):
    X, y = table[0], np.full(30, value)
    regressor = Regressor(Network(3), random_state=seed, **SHORT).fit(X, y)
    mean, std = regressor.predict(X, return_std=True)
    np.testing.assert_allclose(mean, value, atol=1e-11)
    assert ((std > 0) & (std < 1e-11)).all()
    assert np.isfinite(regressor.log_predictive(X, y)).all()


# These look at what a fit has learnt. The others look at how its inputs are taken.
CHECKS_OF_LEARNING = re.compile(
    "_train|_int$|idempotent|1sample|1feature|_classes|_multioutput|weight_equivalence"
)


@short_runs
@pytest.mark.long
@pytest.mark.parametrize("kind", [Classifier, Regressor])
@pytest.mark.parametrize("learns", [True, False], ids=["learning", "inputs"])
def test_scikit_learns_checks(kind, learns, request):
    if not learns:
        request.getfixturevalue("known_draws")
    # Of a check's variants, the last is the hardest: float32 in memory that cannot be written.
    checks = {
        check.func.__name__ if learns else check: (estimator, check)
        for estimator, check in estimator_checks_generator(kind(Network(3), **SHORT))
        if bool(CHECKS_OF_LEARNING.search(check.func.__name__)) == learns
    }
    assert len(checks) > 4
    for estimator, check in checks.values():
        with suppress(SkipTest):
            check(estimator)
