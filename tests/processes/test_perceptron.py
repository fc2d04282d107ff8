import pickle
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats

import ppmodels as pp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def simulated(process, rows, seed):
    theta = {"weight": [1.5, -1.0]} | ({"bias": 0.5} if process.fit_intercept else {})
    data = process.simulate(rows, pp.Sizes(2, 2), theta, seed=seed)
    return data.x.numpy(), data.c.numpy()


def fitted(process, method, X, y, seed=0, **options):
    return pp.Classifier(process, method, progress=False, random_state=seed, **options).fit(X, y)


def test_the_model_labels_by_the_side_of_the_hyperplane_or_by_the_probit(seed):
    X, y = simulated(pp.Perceptron(), 500, seed)
    assert np.array_equal(y, X @ [1.5, -1] + 0.5 > 0)
    X, y = simulated(pp.Perceptron(noise=2.0), 20_000, seed)
    p = special.ndtr((X @ [1.5, -1] + 0.5) / 2)
    residuals = np.c_[X, np.ones(len(X))] * (y - p)[:, None]
    assert np.all(abs(residuals.mean(0)) < 4 * stats.sem(residuals))
    with pytest.raises(ValueError, match="x causes c"):
        pp.Perceptron().model(c=torch.tensor([0, 1]), sizes=pp.Sizes(2, 2))


def test_the_probit_head_keeps_its_digits_far_into_the_tails():
    x = torch.tensor([[-300.0], [-5.0], [0.0], [0.3], [40.0]], dtype=torch.float64)
    head = pp.Perceptron(noise=0.5).head(x, {"weight": torch.ones(1, dtype=torch.float64)})
    assert head.logits.numpy() == pytest.approx(special.log_ndtr(x.numpy() * [-2, 2]), rel=1e-12)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("method", "members"),
    [("committee", 1024), ("map", 1), ("ensemble", 15), ("bayes_point", 1), ("gibbs", 1)],
)
def test_every_method_classifies_every_training_row(method, members, has_bias, seed):
    process = pp.Perceptron(fit_intercept=has_bias)
    X, c = simulated(process, 40, seed)
    y = np.array(["no", "yes"])[c]
    classifier = pickle.loads(pickle.dumps(fitted(process, method, X, y, seed)))
    assert classifier.votes(X).shape == (members, 40)
    assert np.all(classifier.votes(X) == y)
    assert classifier.predict_proba(X) == pytest.approx(np.eye(2)[c])


def test_the_noisy_fits_match_quadrature_and_an_optimiser(seed):
    process = pp.Perceptron(noise=0.8, fit_intercept=False)
    X, y = simulated(process, 25, seed)

    def log_joint(w):
        return special.log_ndtr(w @ X.T * (2 * y - 1) / 0.8).sum(-1) - (w**2).sum(-1) / 2

    grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 150)] * 2), -1).reshape(-1, 2)
    mass, q = special.softmax(log_joint(grid)), special.ndtr(grid @ X.T / 0.8)
    error = np.sqrt(mass @ (q - mass @ q) ** 2 / 2000)
    committee = fitted(process, "committee", X, y, seed, num_samples=500)
    assert np.all(abs(committee.predict_proba(X)[:, 1] - mass @ q) < 5 * error + 1e-4)
    mode = optimize.minimize(lambda w: -log_joint(w), np.zeros(2)).x
    found = fitted(process, "map", X, y).posterior_.samples["weight"]
    assert found.ravel().numpy() == pytest.approx(mode, abs=1e-4)
    assert fitted(process, "ensemble", X, y).score(X, y) > 0.6


@pytest.mark.long
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_compare_scores_it(noise, seed):
    process = pp.Perceptron(noise=noise)
    X, y = simulated(process, 460, seed)
    result = pp.compare(process, X[:60], y[:60], test=(X[60:], y[60:]), seed=seed, progress=False)
    for score in (result.methods["map"], result.methods["committee"]):
        assert score.error < (0.3 if noise else 0.12)
        assert np.isfinite(score.log_loss)


def test_decide_takes_any_fitted_committee():
    process = pp.Perceptron(noise=1.0)
    X, c = simulated(pp.Perceptron(fit_intercept=False), 20, 0)
    y = np.array(["no", "yes"])[c]
    classifier, space = fitted(process, "committee", X, y), pp.version_space(X, y)
    choice = pp.decide(classifier, X=X[:5])
    assert list(choice.labels) == list(classifier.predict(X[:5]))
    assert choice.expected_right == pytest.approx(classifier.predict_proba(X[:5]).max(1).sum())
    by_votes = pp.decide(space.votes(-X[:5]), "joint")
    assert list(pp.decide(space, "joint", X=-X[:5]).labels) == list(by_votes.labels)
    with pytest.raises(ValueError, match="X="):
        pp.decide(classifier)


def test_a_subclass_is_fitted_under_its_own_prior():
    class Positive(pp.Perceptron):
        def prior(self, sizes):
            return {"weight": pyro.sample("weight", dist.LogNormal(torch.zeros(2), 1).to_event(1))}

    X, y = simulated(pp.Perceptron(), 20, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pp.FallbackWarning)
        classifier = fitted(Positive(noise=1.0), "map", X, y, num_chains=2)
    assert torch.all(classifier.posterior_.samples["weight"] > 0)


def test_what_a_perceptron_cannot_do_is_named():
    xor = [[0, 0], [0, 1], [1, 0], [1, 1]]
    for method in pp.Perceptron.methods:
        with pytest.raises(ValueError, match=r"not separable.*Perceptron\(noise="):
            fitted(pp.Perceptron(), method, xor, [0, 1, 1, 0])
    with pytest.raises(ValueError, match="two classes"):
        fitted(pp.Perceptron(), "committee", xor, [0, 1, 2, 0])
    with pytest.raises(ValueError, match="cannot regress"):
        pp.Regressor(pp.Perceptron()).fit(xor, [0.1, 0.2, 0.3, 0.5])
