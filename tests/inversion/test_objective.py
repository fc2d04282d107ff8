"""E and G against closed forms and quadrature; guides, class priors and the joint objective."""

import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceEnum_ELBO, config_enumerate
from scipy import integrate, optimize, special, stats
from sklearn import metrics

import ppmodels as pp

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")


class Blobs(pp.Process):
    """Each class is a normal blob of its own width, so the true logits are quadratic."""

    standardise_inputs = False

    def prior(self, sizes):
        each = [sizes.classes, sizes.inputs]
        return {
            "share": pyro.sample("share", dist.Dirichlet(torch.ones(sizes.classes))),
            "centre": pyro.sample("centre", dist.Normal(0.0, 3.0).expand(each).to_event(2)),
            "width": pyro.sample("width", dist.LogNormal(0.0, 1.0).expand(each).to_event(2)),
        }

    def cause(self, theta):
        return dist.Categorical(theta["share"])

    def effect(self, c, theta):
        return dist.Normal(theta["centre"][c], theta["width"][c]).to_event(1)


class Echo(pp.Process):
    """c ~ N(0, 1) and x = c + noise, so that Q(c|x) = N(x / (1 + σ²), σ² / (1 + σ²))."""

    tasks = ("regress",)

    def prior(self, sizes):
        return {"noise": pyro.sample("noise", dist.LogNormal(0.0, 1.0))}

    def cause(self, theta):
        return dist.Normal(0.0, 1.0)

    def effect(self, c, theta):
        return dist.Normal(c[..., None], theta["noise"]).to_event(1)

    def head(self, x, theta):
        variance = theta["noise"] ** 2
        return dist.Normal(x[:, 0] / (1 + variance), (variance / (1 + variance)).sqrt())


SIZES = pp.Sizes(1, 2)
THETA = {"share": [0.7, 0.3], "centre": [[0], [1]], "width": [[1], [2]]}
LINEAR = pp.Network(hidden=())


def joint(x, share=(0.7, 0.3)):
    return np.array(share) * stats.norm.pdf(np.reshape(x, (-1, 1)), [0, 1], [1, 2])


def posterior(x, share=(0.7, 0.3)):
    return joint(x, share) / joint(x, share).sum(1, keepdims=True)


def expectation(function):
    """Of a function of x, under THETA."""
    return integrate.quad(lambda x: joint(x).sum() * function(x), -15, 15)[0]


def agrees(estimate, expected):
    return abs(estimate.value - expected) < 4.5 * estimate.standard_error


@pytest.fixture
def data(seed):
    return Blobs().simulate(20_000, SIZES, THETA, seed=seed)


def test_a_simulation_repeats_leaves_global_state_alone_and_knows_its_posterior(data, seed):
    state = torch.get_rng_state()
    again, other = (Blobs().simulate(20_000, SIZES, THETA, seed=s) for s in (seed, seed + 1))
    assert torch.equal(state, torch.get_rng_state())
    assert np.array_equal(again.X, data.X) and not np.array_equal(other.X, data.X)
    assert stats.kstest(data.X[data.y == 1, 0], stats.norm(1, 2).cdf).pvalue > 1e-5
    np.testing.assert_allclose(data.posterior.probs, posterior(data.X), rtol=1e-9)


def test_the_head_equals_pyros_enumeration_at_a_draw_from_the_prior(seed):
    sizes = pp.Sizes(2, 4)
    data = Blobs().simulate(9, sizes, seed=seed)
    marginals = TraceEnum_ELBO(max_plate_nesting=1).compute_marginals(
        config_enumerate(Blobs().model), lambda *a, **k: None, data.x, sizes=sizes, theta=data.theta
    )
    torch.testing.assert_close(Blobs().head(data.x, data.theta).probs, marginals["c"].probs)


def test_g_is_zero_at_the_truth_and_otherwise_negative_as_quadrature_says(data):
    exact = pp.relative_entropy(Blobs().head(data.x, data.theta), data.X, posterior(data.X))
    assert exact == pytest.approx((0, 0), abs=1e-12)

    wrong = Blobs().head(data.x, data.theta | {"share": torch.tensor([0.5, 0.5]).double()})
    G = pp.relative_entropy(wrong, data.X, data.posterior)
    assert G.value < -20 * G.standard_error
    assert agrees(
        G, -expectation(lambda x: stats.entropy(posterior(x)[0], posterior(x, (1, 1))[0]))
    )
    entropy = expectation(lambda x: stats.entropy(posterior(x)[0]))
    assert agrees(pp.cross_entropy(wrong, data.X, data.y), entropy - G.value)


@pytest.mark.long
def test_standard_errors_match_the_spread_over_fresh_data(seed):
    estimates = []
    for repeat in range(100):
        data = Echo().simulate(100, pp.Sizes(1), {"noise": 1}, seed=100 * seed + repeat)
        q = dist.StudentT(5.0, data.x[:, 0], 1.0)  # no closed form, so c is drawn too
        G = pp.relative_entropy(q, data.X, data.posterior, draws=2, seed=repeat)
        estimates.append([G, pp.cross_entropy(q, data.X, data.y)])
    values, errors = np.moveaxis(estimates, -1, 0)
    np.testing.assert_allclose(errors.mean(0), values.std(0, ddof=1), rtol=4.5 / np.sqrt(200))


def test_g_for_a_continuous_cause_has_its_closed_form(seed):
    data = Echo().simulate(5000, pp.Sizes(1), {"noise": 1}, seed=seed)
    assert pp.relative_entropy(data.posterior, data.X, data.posterior).value == 0
    # Ignoring x loses the mutual information, ½ log(1 + 1/σ²).
    blind = dist.Normal(torch.zeros(5000), 1.0)
    assert agrees(pp.relative_entropy(blind, data.X, data.posterior), -np.log(2) / 2)
    by_draws = dist.TransformedDistribution(blind, [])
    assert agrees(pp.relative_entropy(by_draws, data.X, data.posterior), -np.log(2) / 2)


def test_a_simplified_head_is_not_taken_for_the_truth(data):
    class Blind(Blobs):
        def head(self, x, theta):
            return self.cause(theta).expand(x.shape[:1])

    class Unshrunk(Echo):
        def head(self, x, theta):
            return dist.Normal(x[:, 0], theta["noise"])

    blind = Blind().simulate(10, SIZES, THETA)
    np.testing.assert_allclose(blind.posterior.probs, posterior(blind.X), rtol=1e-9)
    with pytest.raises(ValueError, match="not the exact inversion"):
        _ = Unshrunk().simulate(10, pp.Sizes(1)).posterior


@pytest.mark.long
def test_a_guide_that_can_represent_the_posterior_drives_g_to_zero(data, seed):
    for rows in (200, 5000):
        guide = pp.train_guide(Blobs(), THETA, SIZES, rows=rows, seed=seed)
        G = pp.relative_entropy(guide, data.X, data.posterior)
        # The logit has three free coefficients, so −2 × rows × G tends to χ² with 3 degrees.
        assert 0 < -2 * rows * G.value < stats.chi2(3).isf(1e-5)


@pytest.mark.slow
def test_a_simpler_guide_reaches_its_own_best_and_another_family_does_better(data, seed):
    def loss(line):
        logit = line[0] + line[1] * data.X[:, 0]
        q = special.expit(np.stack([-logit, logit], 1))
        return special.rel_entr(posterior(data.X), q).sum(1).mean()

    best = -optimize.minimize(loss, [0, 0]).fun
    line, network = (
        pp.train_guide(Blobs(), THETA, SIZES, guide, rows=3000, seed=seed)
        for guide in (LINEAR, pp.Network(3))
    )
    assert best < -0.05
    assert best - 0.005 < pp.relative_entropy(line, data.X, data.posterior).value <= best
    assert pp.relative_entropy(network, data.X, data.posterior).value > -0.01


def test_a_guide_for_a_continuous_cause(seed):
    guide = pp.train_guide(Echo(), {"noise": 2}, pp.Sizes(1), LINEAR, rows=2000, seed=seed)
    data = Echo().simulate(5000, pp.Sizes(1), {"noise": 2}, seed=seed)
    G = pp.relative_entropy(guide, data.X, data.posterior)
    assert -stats.chi2(3).isf(1e-5) / 4000 < G.value < 4.5 * G.standard_error
    assert agrees(pp.cross_entropy(guide, data.X, data.y), stats.norm(0, 0.8**0.5).entropy())


@pytest.fixture(scope="module")
def committee():
    data = Blobs().simulate(40, SIZES, THETA)
    labels = np.array(["usual", "rare"])[data.y]
    settings = {"num_warmup": 50, "num_samples": 16, "random_state": 0}
    return pp.Classifier(LINEAR, **settings).fit(data.X, labels), data.X, labels


def test_e_is_the_log_loss_and_g_matches_columns_by_label(committee):
    classifier, X, y = committee
    q = classifier.predict_proba(X)
    assert pp.cross_entropy(classifier, X, y).value == pytest.approx(metrics.log_loss(y, q))
    truth = pd.DataFrame(posterior(X), columns=["usual", "rare"])
    divergences = stats.entropy(posterior(X)[:, ::-1], q, axis=1)
    expected = -divergences.mean(), stats.sem(divergences)
    assert pp.relative_entropy(classifier, X, truth) == pytest.approx(expected)


def test_a_swapped_prior_multiplies_and_renormalises(committee):
    classifier, X, y = committee
    q, spread = classifier.predict_proba(X, return_std=True)
    frequencies = pd.Series(y).value_counts(normalize=True)
    expected = q * [0.9, 0.1] / frequencies[["rare", "usual"]].to_numpy()
    expected /= expected.sum(1, keepdims=True)
    swapped = classifier.with_class_prior("uniform").with_class_prior({"usual": 1, "rare": 9})
    swapped = pickle.loads(pickle.dumps(swapped))
    np.testing.assert_allclose(swapped.predict_proba(X), expected)
    np.testing.assert_allclose(swapped.predict_proba(X, return_std=True)[0], expected)
    np.testing.assert_allclose(swapped.log_predictive(X, ["rare"] * 40), np.log(expected[:, 0]))
    assert (swapped.votes(X) == "rare").mean() > (classifier.votes(X) == "rare").mean() + 0.3
    np.testing.assert_allclose(classifier.predict_proba(X), q)
    restored = swapped.with_class_prior(frequencies).predict_proba(X, return_std=True)
    np.testing.assert_allclose(restored, [q, spread])
    np.testing.assert_allclose(swapped.fit(X, y).predict_proba(X), q)


@pytest.mark.long
def test_a_swapped_prior_gives_the_posterior_of_the_new_population(seed):
    guide = pp.train_guide(Blobs(), THETA, SIZES, seed=seed)
    shifted = Blobs().simulate(5000, SIZES, THETA | {"share": [0.1, 0.9]}, seed=seed)
    before, after = (
        pp.relative_entropy(q, shifted.X, shifted.posterior).value
        for q in (guide, guide.with_class_prior([0.1, 0.9]))
    )
    assert before < -0.3 and after > -0.005


@pytest.mark.long
@pytest.mark.parametrize("method", ["map", "committee"])
def test_the_joint_objective_finds_each_classs_moments(seed, method):
    data = Blobs().simulate(1000, SIZES, THETA, seed=seed)
    fitted = pp.Classifier(Blobs(), method, objective="joint", random_state=seed).fit(
        data.X, data.y
    )
    assert fitted.posterior_.backend == "native"
    for c in range(2):
        x = data.X[data.y == c]
        for name, expected in {
            "centre": x.mean(),
            "width": x.std(),
            "share": len(x) / 1000,
        }.items():
            found = fitted.posterior_.samples[name][:, :, c].mean()
            assert found == pytest.approx(expected, abs=0.03)


def test_a_generative_fit_swaps_its_own_prior_and_not_the_frequencies(seed):
    class Even(Blobs):
        def cause(self, theta):
            return dist.Categorical(logits=torch.zeros(2))

    data = Blobs().simulate(200, SIZES, THETA, seed=seed)
    fitted = pp.Classifier(Even(), "map", objective="joint", random_state=seed).fit(data.X, data.y)
    swapped = fitted.with_class_prior("uniform")
    np.testing.assert_allclose(swapped.predict_proba(data.X), fitted.predict_proba(data.X))


def test_an_impossible_label_has_infinite_cost_unless_the_truth_rules_it_out_too():
    q, X = dist.Categorical(logits=torch.tensor([[0, -np.inf]] * 2)), np.zeros((2, 1))
    assert pp.cross_entropy(q, X, [0, 1]) == (np.inf, np.inf)
    assert pp.relative_entropy(q, X, [[0.5, 0.5]] * 2).value == -np.inf
    assert pp.relative_entropy(q, X, [[1, 0]] * 2) == (0, 0)


HALVES, NORMAL = np.full((40, 2), 0.5), dist.Normal(torch.zeros(40), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, X: q.with_class_prior({"rare": 1}), "the classes are"),
        (lambda q, X: q.with_class_prior([1, 0]), "positive weight"),
        (lambda q, X: q.with_class_prior([1, 1, 1]), "positive weight"),
        (lambda q, X: q.with_class_prior("flat"), "'uniform'"),
        (lambda q, X: pp.relative_entropy(q, X, HALVES[1:]), r"shape \(40, classes\)"),
        (lambda q, X: pp.relative_entropy(q, X, 2 * HALVES), "sum to one"),
        (lambda q, X: pp.relative_entropy(q, X, np.full((40, 4), 0.25)), "4 classes"),
        (lambda q, X: pp.relative_entropy(q, X, pd.DataFrame(HALVES)), "has the columns"),
        (lambda q, X: pp.relative_entropy(q, X, NORMAL), "predicts classes"),
        (lambda q, X: pp.relative_entropy(NORMAL, X, HALVES), "over classes"),
        (lambda q, X: pp.cross_entropy(NORMAL, X, X), r"y has shape \(40, 1\)"),
        (lambda q, X: pp.cross_entropy(NORMAL, X[:5], X[:5, 0]), r"batch shape \(5,\)"),
        (lambda q, X: pp.train_guide(Blobs(), THETA, SIZES, rows=1), "none of the 1 rows"),
        (lambda q, X: Blobs().simulate(5, SIZES, THETA | {"width": [[1], [-1]]}), "scale"),
        (lambda q, X: pp.Classifier(objective="joint").fit(X, X[:, 0] > 0), "no objective 'joint'"),
    ],
)
def test_bad_input_is_named(committee, call, message):
    with pytest.raises(ValueError, match=message):
        call(*committee[:2])
