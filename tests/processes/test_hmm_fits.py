"""Hidden Markov models through the classifier."""

import pickle

import numpy as np
import pytest
from scipy import stats

import ppmodels as pp
from ppmodels.distributions.hmm.paths import best_path

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")

# The classes visit the same states equally often: only the order tells them apart.
STICKY_OR_RESTLESS = [[[0.85, 0.15], [0.15, 0.85]], [[0.3, 0.7], [0.7, 0.3]]]
LEVELS, NOISE = [90.0, 110.0], 4.0


def fitted(process, X, y, seed=0, method="map", **options):
    if method == "committee":
        options |= {"num_warmup": 80, "num_samples": 32}
    return pp.Classifier(
        process,
        method,
        num_chains=8,
        backend="native",
        progress=False,
        random_state=seed,
        **options,
    ).fit(X, y)


def simulated(symbols, rows, seed):
    if symbols:
        emissions = {"emission": [[[0.8, 0.15, 0.05], [0.05, 0.15, 0.8]]] * 2}
    else:
        emissions = {"mean": [np.c_[LEVELS]] * 2, "scale": np.full((2, 2, 1), NOISE)}
    source = pp.HMM(2)
    halves = np.full((2, 2), 0.5)
    theta = source.theta_from_probabilities(
        halves, STICKY_OR_RESTLESS, **emissions, lengths=range(5, 11)
    )
    sizes = pp.Sizes(1, 2, steps=10, symbols=3 if symbols else None)
    return source.simulate(rows, sizes, theta, seed=seed)


@pytest.fixture(scope="module")
def generative():
    train = simulated(False, 200, 0)
    return fitted(pp.HMM(2), train.X, np.array(["sticky", "restless"])[train.y], objective="joint")


@pytest.mark.parametrize(
    ("symbols", "method", "objective"),
    [
        (False, "committee", "conditional"),
        (False, "map", "conditional"),
        pytest.param(True, "ensemble", "conditional", marks=pytest.mark.slow),
        (True, "committee", "joint"),
    ],
)
@pytest.mark.slow
def test_a_fit_comes_close_to_the_true_posterior(symbols, method, objective, seed):
    train, test = simulated(symbols, 200, 2 * seed), simulated(symbols, 200, 2 * seed + 1)
    classifier = fitted(pp.HMM(2), train.X, train.y, seed, method, objective=objective)
    assert classifier.posterior_.backend == "native"
    truth = pp.HMM(2).head(test.x, test.theta).probs.numpy()
    excess = stats.entropy(truth, classifier.predict_proba(test.X), axis=1).mean()
    assert excess < 0.4 * stats.entropy(truth, [0.5, 0.5], axis=1).mean()


@pytest.mark.slow
def test_position_dependent_emissions_find_a_motif(seed):
    random = np.random.default_rng(seed)
    y, X = random.integers(2, size=300), random.choice(list("ACGT"), (300, 8))
    X[y == 1, 2:4], X[y == 0, 5:7] = ["G", "T"], ["G", "T"]
    process = pp.HMM(2, position_dependent=True)
    classifier = fitted(process, list(X[:150]), y[:150], seed)
    assert classifier.score(list(X[150:]), y[150:]) > 0.88  # the best possible is 0.97
    assert classifier.predict(["AAGT"]) == [1]
    with pytest.raises(ValueError, match=r"Sequence 1 has 9 steps.*at most 8"):
        classifier.predict(["AAGT", "A" * 9])


@pytest.mark.long
def test_left_to_right_paths_start_at_zero_and_climb_by_one(seed):
    random = np.random.default_rng(seed)
    y = np.tile([0, 1], 15)
    X = [np.linspace(-1, 1, 9)[:, None] * [2 * c - 1, 1] + random.normal(0, 0.2, (9, 2)) for c in y]
    process = pp.HMM(3, topology="left_to_right", covariance="full")
    classifier = fitted(process, X, y, seed, objective="joint")
    paths = np.array(classifier.model_.viterbi(X))
    assert classifier.score(X, y) == 1
    assert not paths[:, 0].any() and set(np.diff(paths).flat) == {0, 1}
    transition = classifier.model_.probabilities()["transition"]
    assert not np.tril(transition, -1).any() and not np.triu(transition, 2).any()


@pytest.mark.long
def test_the_generative_fit_recovers_the_parameters_in_the_data_s_units(generative):
    p = generative.model_.probabilities()
    np.testing.assert_allclose(np.sort(p["mean"][..., 0]), [LEVELS] * 2, atol=1)
    np.testing.assert_allclose(p["scale"], NOISE, atol=0.7)
    np.testing.assert_allclose(p["transition"], STICKY_OR_RESTLESS[::-1], atol=0.1)


def test_paths_and_posteriors_are_those_of_the_extracted_model(generative):
    process, model, X = pp.HMM(2), generative.model_, simulated(False, 20, 1).X
    theta, x = (
        process.theta_from_probabilities(**model.probabilities(), lengths=10),
        process.prepare(X),
    )
    head = process.head(x, theta)
    np.testing.assert_allclose(head.probs, generative.predict_proba(X), atol=1e-9)
    expected = best_path(process.effect(head.probs.argmax(1), theta).given(x)).T
    for path, padded in zip(model.viterbi(X), expected, strict=True):
        assert path.tolist() == padded[padded >= 0].tolist()

    low = model.probabilities()["mean"][..., 0].argmin(1)
    undecided = [np.array([90.0, 90.0, 100.0])]
    (restless,), (sticky,) = (model.state_posteriors(undecided, [c]) for c in generative.classes_)
    assert restless.shape == (3, 2) and restless[2, low[0]] < 0.5 < sticky[2, low[1]]
    with pytest.raises(ValueError, match="label 'calm'"):
        model.viterbi(undecided, ["calm"])
    with pytest.raises(ValueError, match="member must be an integer from 0 to 0"):
        model.viterbi(undecided, member=1)


def test_a_sequence_scores_the_same_alone_or_in_a_batch(generative):
    X = [np.random.default_rng(0).normal(100, 10, (length, 1)) for length in (1, 2, 5, 30)]
    alone = np.concatenate([generative.predict_log_proba([sequence]) for sequence in X])
    np.testing.assert_allclose(generative.predict_log_proba(X), alone, atol=1e-12)
    copy = pickle.loads(pickle.dumps(generative))
    np.testing.assert_allclose(copy.predict_log_proba(X), alone, atol=1e-12)
    for sequence, shares in zip(X, generative.model_.state_posteriors(X), strict=True):
        np.testing.assert_allclose(copy.model_.state_posteriors([sequence])[0], shares, atol=1e-12)
    with pytest.raises(ValueError, match="Sequence 1 is empty"):
        generative.predict([X[0], np.empty((0, 1))])


@pytest.mark.parametrize("objective", ["conditional", "joint"])
@pytest.mark.parametrize(
    "X", [[[5.0, 5.0, 5.0, 5.0, 4.0]] * 2, [[5.0], [4.0]]], ids=["nearly constant", "one step"]
)
@pytest.mark.slow
def test_degenerate_sequences_leave_a_proper_model(X, objective, seed):
    classifier = fitted(pp.HMM(3), X, [0, 1], seed, objective=objective)
    p = classifier.model_.probabilities()
    np.testing.assert_allclose(p["transition"].sum(-1), 1)
    np.testing.assert_allclose(p["initial"].sum(-1), 1)
    assert (p["scale"] > 0).all() and np.isfinite(p["scale"]).all()
    assert np.isfinite(classifier.predict_log_proba([[4.5, 100.0, 5.0]])).all()


@pytest.mark.long
def test_the_classes_share_one_alphabet(seed):
    classifier = fitted(pp.HMM(), [[0, 1, 1, 0], [0, 2, 2]], ["A", "B"], seed, objective="joint")
    assert classifier.model_.alphabet == (0, 1, 2)
    assert classifier.model_.probabilities()["emission"].min() > 1e-3
    assert np.isfinite(classifier.predict_log_proba([[1, 2]])).all()
    with pytest.raises(ValueError, match="symbol 3"):
        classifier.predict([[3]])


@pytest.mark.parametrize(
    "options",
    [
        {"states": 0},
        {"states": 2.5},
        {"topology": "ring"},
        {"covariance": "tied"},
        {"normalised": "no"},
    ],
)
def test_bad_settings_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fitted(pp.HMM(**options), ["ab", "ba"], [0, 1])
