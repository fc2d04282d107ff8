"""The Laplace method against dense formulas, closed forms and SMC."""

import copy
import math
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, special, stats
from sklearn.datasets import make_moons
from torch.autograd.functional import jacobian

import ppmodels as pp
from ppmodels.estimators.base import refined
from ppmodels.inference.networks import jacobians, laplace
from ppmodels.likelihoods.multivariate_normal import MultivariateNormal

QUICK = {"num_chains": 8, "progress": False}
HIDDEN = 3


class Tiny(pp.Process):
    """One tanh layer with N(0, 1) weights. For regression, a second output is the log noise."""

    tasks = ("classify", "regress")
    standardise_target = True

    def prior(self, sizes):
        outputs = 2 if sizes.classes is None else sizes.classes
        count = (sizes.inputs + 1 + outputs) * HIDDEN
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([count]).to_event(1))
        return {"w": w} if sizes.classes else {"w": w, "floor": torch.tensor(-1.0)}

    def head(self, x, theta):
        a = tiny_outputs(theta["w"], x)
        if "floor" not in theta:
            return dist.Categorical(logits=a)
        return dist.Normal(a[:, 0], (theta["floor"] + 0.3 * a[:, 1]).exp())


def tiny_outputs(w, x):
    w, inputs = w.reshape(-1, HIDDEN), x.shape[1]
    return torch.tanh(x @ w[:inputs] + w[inputs]) @ w[inputs + 1 :].T


def table(rows, classes, seed):
    generator = np.random.default_rng(seed)
    X = generator.standard_normal((rows, 2))
    if classes is None:
        noise = generator.standard_normal(rows) * (0.2 + 0.2 * (X[:, 1] > 0))
        return X, 50 + 7 * (np.sin(X[:, 0]) + noise)
    order = np.argsort(np.argsort(X[:, 0] + 0.5 * generator.standard_normal(rows)))
    return X, order * classes // rows


def fitted(process, X, y, seed, method="laplace"):
    kind = pp.Regressor if np.asarray(y).dtype.kind == "f" else pp.Classifier
    return kind(process, method, random_state=seed, **QUICK).fit(X, y)


def dense(model, X, X_new, fisher):
    """The posterior precision, and the outputs' means and covariances at new rows."""
    w = model.posterior_.samples["w"][0, 0]
    (J, a), (J_new, a_new) = (
        (jacobian(lambda w, x=x: tiny_outputs(w, x), w).numpy(), tiny_outputs(w, x).numpy())
        for x in map(torch.tensor, (X, X_new))
    )
    H = np.eye(len(w)) + sum(j.T @ fisher(row) @ j for j, row in zip(J, a, strict=True))
    return w.numpy(), H, a, a_new, J_new @ np.linalg.inv(H) @ J_new.transpose(0, 2, 1)


def assert_evidence(found, w, H, log_likelihood):
    log_occam = -(w @ w + np.linalg.slogdet(H)[1]) / 2
    assert found.log_likelihood == pytest.approx(log_likelihood)
    assert found.log_occam_factor == pytest.approx(log_occam)
    assert found.log_evidence == pytest.approx(log_likelihood + log_occam)
    assert found.well_determined == pytest.approx(len(w) - np.trace(np.linalg.inv(H)))
    assert (found.weights, found.curvature) == (len(w), "exact")


@pytest.mark.long
@pytest.mark.parametrize(("classes", "rows"), [(2, 40), (3, 40), (2, 6)])
def test_classes_match_the_dense_formulas(classes, rows, seed):
    (X, y), X_new = table(rows, classes, seed), 2 * table(20, 2, seed + 1)[0]
    model = fitted(Tiny(), X, y, seed)

    def fisher(a):
        p = special.softmax(a)
        return np.diag(p) - np.outer(p, p)

    w, H, a, a_new, S = dense(model, X, X_new, fisher)
    assert_evidence(model.evidence_, w, H, special.log_softmax(a, 1)[range(rows), y].sum())
    assert model.posterior_.log_evidence == model.evidence_.log_evidence
    q, spread = model.predict_proba(X_new, return_std=True)
    np.testing.assert_array_equal(q, model.predict_proba(X_new))
    if classes == 2:
        variance = S[:, 0, 0] + S[:, 1, 1] - 2 * S[:, 0, 1]
        moderated = special.expit((a_new[:, 1] - a_new[:, 0]) / np.sqrt(1 + np.pi * variance / 8))
        np.testing.assert_allclose(q[:, 1], moderated, rtol=1e-8)
    gaps = np.eye(classes)[None] - np.eye(classes)[:, None]  # [c, j] picks a_j − a_c
    kappa = (1 + np.pi / 8 * np.einsum("cjk,nkl,cjl->ncj", gaps, S, gaps)) ** -0.5
    pairwise = 1 / np.exp(kappa * np.einsum("cjk,nk->ncj", gaps, a_new)).sum(-1)
    np.testing.assert_allclose(q, pairwise / pairwise.sum(1, keepdims=True), rtol=1e-8)
    generator = np.random.default_rng(seed)
    draws = [generator.multivariate_normal(m, s, 20_000) for m, s in zip(a_new, S, strict=True)]
    exact = special.softmax(draws, -1)
    np.testing.assert_allclose(q, exact.mean(1), atol=0.1)  # the probit formula's own error
    np.testing.assert_allclose(spread, exact.std(1), atol=0.06)  # of 127 pairs of members
    np.testing.assert_array_equal(model.votes(X_new)[0], a_new.argmax(1))


@pytest.mark.parametrize("rows", [40, 5])
def test_noise_that_varies_with_x_matches_the_dense_formulas_in_the_units_of_y(rows, seed):
    (X, y), (X_new, y_new) = table(rows, None, seed), table(20, None, seed + 1)
    model = fitted(Tiny(), X, y, seed)

    def noise(a):
        return np.exp(-1 + 0.3 * a[..., 1])

    w, H, a, a_new, S = dense(model, X, X_new, lambda a: np.diag([noise(a) ** -2, 2 * 0.3**2]))
    in_training = stats.norm(y.mean() + y.std() * a[:, 0], y.std() * noise(a))
    assert_evidence(model.evidence_, w, H, in_training.logpdf(y).sum())
    mean = y.mean() + y.std() * a_new[:, 0]
    std = y.std() * np.sqrt(noise(a_new) ** 2 + S[:, 0, 0])
    np.testing.assert_allclose(model.predict(X_new, return_std=True), [mean, std], rtol=1e-8)
    expected = stats.norm(mean, std).logpdf(y_new)
    np.testing.assert_allclose(model.log_predictive(X_new, y_new), expected, rtol=1e-8)
    np.testing.assert_allclose(model.votes(X_new).mean(0), mean)
    ratios = model.votes(X_new).std(0) / (y.std() * np.sqrt(S[:, 0, 0]))
    np.testing.assert_allclose(ratios, 1, atol=4.5 / math.sqrt(2 * 127))


def test_a_full_covariance_has_the_textbook_fisher_information(seed):
    def head(z):
        root = torch.stack([z[2].exp(), 0 * z[0], z[3], z[4].exp()]).reshape(2, 2)
        return dist.MultivariateNormal(z[:2], scale_tril=root)

    z = torch.tensor(np.random.default_rng(seed).standard_normal(5))
    J = jacobian(
        lambda z: torch.cat([p.flatten() for p in MultivariateNormal().fisher(head(z))]), z
    )
    divergence = torch.autograd.functional.hessian(
        lambda v: torch.distributions.kl_divergence(head(z), head(v)), z
    )
    torch.testing.assert_close(J.T @ J, divergence)


class Smooth(pp.Process):
    """Linear regression with a known noise, whose neighbouring weights are correlated."""

    tasks = ("regress",)
    standardise_inputs = False
    COVARIANCE = 0.7 ** np.abs(np.arange(4) - np.arange(4)[:, None])

    def prior(self, sizes):
        prior = dist.MultivariateNormal(torch.zeros(4), torch.tensor(self.COVARIANCE))
        return {"w": pyro.sample("w", prior)}

    def head(self, x, theta):
        return dist.Normal(x @ theta["w"], 0.5)


def test_a_correlated_prior_has_its_exact_evidence(seed):
    generator = np.random.default_rng(seed)
    X, y = generator.standard_normal((8, 4)), stats.zscore(generator.standard_normal(8))
    exact = stats.multivariate_normal(cov=X @ Smooth.COVARIANCE @ X.T + 0.25 * np.eye(8)).logpdf(y)
    assert fitted(Smooth(), X, y, seed).evidence_.log_evidence == pytest.approx(exact, abs=1e-4)


@pytest.mark.slow
def test_the_evidence_of_a_constrained_site_and_of_logistic_weights_match_smc(seed):
    class Unknown(Smooth):
        def prior(self, sizes):
            return super().prior(sizes) | {"noise": pyro.sample("noise", dist.Gamma(2.0, 2.0))}

        def head(self, x, theta):
            return dist.Normal(x @ theta["w"], theta["noise"])

    generator = np.random.default_rng(seed)
    X = stats.zscore(generator.standard_normal((200, 4)))
    signal = stats.zscore(X[:, 0] + generator.standard_normal(200))
    for process, y in [(Unknown(), signal), (pp.Linear(prior_scale=2.0), (signal > 0).astype(int))]:
        data = torch.tensor(X), torch.tensor(y)
        smc = pp.sample(process.conditional, *data, method="smc", seed=seed, progress=False)
        found = fitted(process, X, y, seed).evidence_.log_evidence
        # The approximation's own error is of order weights² / rows.
        assert abs(found - smc.log_evidence) < 0.15 + 4.5 * smc.log_evidence_error < 0.6


@pytest.mark.slow
def test_the_evidence_of_a_hidden_unit_matches_smc_once_its_mirror_image_is_counted(seed):
    generator = np.random.default_rng(seed)
    X = stats.zscore(generator.standard_normal((400, 1)))
    y = (generator.random(400) < special.expit(2 * np.tanh(2 * X[:, 0]))).astype(int)
    process = pp.Network(1, prior_scale=2.0)
    data = torch.tensor(X), torch.tensor(y)
    smc = pp.sample(process.conditional, *data, method="smc", seed=seed, progress=False)
    found = fitted(process, X, y, seed).evidence_
    assert found.log_equivalent_modes == pytest.approx(math.log(2))
    gap = found.log_evidence + found.log_equivalent_modes - smc.log_evidence
    assert abs(gap) < 0.3 + 3 * smc.log_evidence_error < math.log(2)


@pytest.mark.long
def test_predictions_ignore_order_batching_and_copying(seed, monkeypatch):
    X, y = table(12, 3, seed)
    model = fitted(pp.Network(2), X, y, seed)
    q, votes = model.predict_proba(X), model.votes(X, soft=True)
    np.testing.assert_allclose(model.predict_proba(X[7:8]), q[7:8], rtol=1e-10)
    monkeypatch.setattr(jacobians, "at_once", lambda each: 1)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        with torch.inference_mode():
            np.testing.assert_allclose(twin.predict_proba(X[::-1]), q[::-1], rtol=1e-10)
        np.testing.assert_allclose(twin.votes(X[::-1], soft=True), votes[:, ::-1], rtol=1e-9)


@pytest.mark.long
def test_a_map_fit_turns_into_the_same_laplace_fit(seed):
    X, y = table(30, None, seed)
    process = pp.Network(2, prior_scale=1.0, noise="constant")
    single, direct = (fitted(process, X, y, seed, method) for method in ("map", "laplace"))
    turned = refined(single, "laplace", X, y)
    assert turned.evidence_ == direct.evidence_
    np.testing.assert_array_equal(turned.log_predictive(X, y), direct.log_predictive(X, y))
    np.testing.assert_allclose(single.predict(X), direct.predict(X))
    assert not hasattr(single, "evidence_")
    assert not hasattr(direct.set_params(method="map").fit(X, y), "evidence_")


@pytest.mark.long
def test_too_many_weights_and_rows_are_sketched_and_say_so(seed, monkeypatch):
    X, y = table(400, 2, seed)
    single = fitted(pp.Network(50, prior_scale=1.0), X, y, seed, "map")
    exact = refined(single, "laplace", X, y)
    monkeypatch.setattr(laplace, "LARGEST_DENSE", 150)
    sketched = refined(single, "laplace", X, y)
    assert (exact.evidence_.curvature, sketched.evidence_.curvature) == ("exact", "sketched")
    # Each well-determined eigenvalue has a relative error of √(2 / 150).
    error = math.sqrt(exact.evidence_.well_determined * 2 / 150) / 2
    assert abs(sketched.evidence_.log_evidence - exact.evidence_.log_evidence) < 0.2 + 4.5 * error
    np.testing.assert_allclose(sketched.predict_proba(X), exact.predict_proba(X), atol=0.02)
    monkeypatch.setattr("ppmodels.estimators.moderated.LARGEST_DENSE", 3)
    with pytest.warns(pp.ConvergenceWarning, match="sketched"):
        refined(single, "laplace", X, y)


@pytest.mark.long
def test_a_head_of_any_shape_gives_a_density_with_the_predicted_moments(seed):
    X, y = table(60, None, seed)
    model = fitted(pp.Mixture(2), X, y, seed)
    (mean,), (std,) = model.predict(X[:1], return_std=True)
    grid = np.linspace(mean - 25 * std, mean + 25 * std, 2001)
    density = np.exp(model.log_predictive(X[:1].repeat(len(grid), 0), grid))
    moments = [integrate.trapezoid(density * ((grid - mean) / std) ** k, grid) for k in range(3)]
    np.testing.assert_allclose(moments, [1, 0, 1], atol=2e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")
@pytest.mark.parametrize(
    "method",
    [
        "laplace",
        *(pytest.param(m, marks=pytest.mark.slow) for m in ("early_stopping", "variational")),
    ],
)
@pytest.mark.parametrize(
    "process",
    [pp.RBF(3), pp.HMM(2), pp.ExactGibbs(pp.RBF(3), draws=64)],
    ids=lambda p: type(p).__name__,
)
def test_every_family_beats_ignoring_its_inputs(process, method, seed):
    X, y = table(160, 2 if "classify" in process.tasks else None, seed)
    kind = pp.Classifier if "classify" in process.tasks else pp.Regressor
    blind = (
        math.log(0.5) if kind is pp.Classifier else stats.norm(y.mean(), y.std()).logpdf(y).mean()
    )
    if isinstance(process, pp.HMM):
        generator = np.random.default_rng(seed)
        X = [generator.normal(1.5 * c, size=(2 + k % 3, 1)) for k, c in enumerate(y)]
    model = kind(process, method, num_warmup=100, random_state=seed, **QUICK).fit(X[:80], y[:80])
    assert model.log_predictive(X[80:], y[80:]).mean() > blind + 0.05


@pytest.mark.long
def test_a_weak_prior_and_few_rows_leave_the_accuracy_of_the_map_network(seed):
    X, y = make_moons(530, noise=0.15, random_state=seed)
    single = fitted(pp.Network(16, prior_scale=30.0), X[:30], y[:30], seed, "map")
    moderated = refined(single, "laplace", X[:30], y[:30])
    assert moderated.score(X[30:], y[30:]) == single.score(X[30:], y[30:]) > 0.8
    assert (moderated.predict_proba(X).max(1) <= single.predict_proba(X).max(1)).all()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")
@pytest.mark.parametrize("case", ["five classes", "five numbers", "separable"])
def test_the_evidence_of_degenerate_data_is_finite(case, seed):
    x = np.linspace(-1, 1, 60 if case == "separable" else 5) ** 3
    X, y = np.c_[x, x], 2 * x if case == "five numbers" else (x > 0).astype(int)
    model = fitted(pp.Network(20), X, y, seed)
    assert math.isfinite(model.evidence_.log_evidence)
    assert 0 < model.evidence_.well_determined < len(x)
    assert np.isfinite(model.log_predictive(X, y)).all()


@pytest.mark.slow
def test_labels_that_are_pure_noise_score_near_log_2(seed):
    generator = np.random.default_rng(seed)
    X, y = generator.standard_normal((1200, 4)), generator.integers(2, size=1200)
    single, committee = (
        fitted(pp.Network(), X[:200], y[:200], seed, m) for m in ("map", "committee")
    )
    for model in (single, refined(single, "laplace", X[:200], y[:200]), committee):
        assert abs(-model.log_predictive(X[200:], y[200:]).mean() - math.log(2)) < 0.03


@pytest.mark.long
def test_a_noise_that_varies_is_fitted_where_the_data_have_one(seed):
    class Fan(Smooth):
        def prior(self, sizes):
            noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
            slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
            return super().prior(sizes) | {"noise": noise, "slope": slope}

        def head(self, x, theta):
            return dist.Normal(x @ theta["w"], theta["noise"] * (theta["slope"] * x[:, 0]).exp())

        def scales(self, sizes):
            return {"noise": ("c",)}

    generator = np.random.default_rng(seed)
    X, noise = stats.zscore(generator.standard_normal((800, 4))), generator.standard_normal(800)
    varying = fitted(Fan(), X, stats.zscore(noise * np.exp(0.5 * X[:, 0])), seed).posterior_
    assert varying.samples["slope"].item() == pytest.approx(0.5, abs=4.5 / math.sqrt(2 * 800))
    constant = fitted(Fan(), X, np.sign(noise), seed).posterior_
    assert constant.samples["slope"].item() == pytest.approx(0, abs=4.5 / math.sqrt(2 * 800))


def test_the_relevance_of_a_linear_model_is_its_standardised_slopes(seed):
    generator = np.random.default_rng(seed)
    X = generator.standard_normal((50, 3)) * [1, 100, 0.01]
    model = fitted(pp.Linear(), X, X @ [1, 0.02, 0] + generator.standard_normal(50), seed)
    slopes = np.abs(model.model_.gain[0].numpy()) * X.std(0)
    np.testing.assert_allclose(model.relevance_, slopes / slopes.sum())


@pytest.mark.long
def test_ranking_prefers_the_simplest_model_that_fits(seed):
    generator = np.random.default_rng(seed)
    X = generator.uniform(-2, 2, (80, 1))
    noise = 0.1 * generator.standard_normal(80)
    processes = {"line": pp.Linear(), "curve": pp.Network(4, prior_scale=3.0, noise="constant")}
    for y, expected in [(X[:, 0] + noise, "line"), (np.sin(2 * X[:, 0]) + noise, "curve")]:
        ranking = pp.rank_by_evidence(processes, X, y, seed=seed, **QUICK)
        frame = ranking.to_frame()
        assert list(frame.index) == ["line", "curve"]
        assert frame["rank"].idxmin() == frame["probability"].idxmax() == expected
        assert ranking.best is ranking.estimators[expected]
        assert frame["log_evidence"].max() == ranking.best.evidence_.log_evidence
        assert repr(ranking).splitlines()[2].startswith(expected)


@pytest.mark.parametrize(
    ("processes", "options", "message"),
    [
        ([], {}, "nothing to rank"),
        (pp.Network(), {}, "list or a dict"),
        ([pp.Network(2), pp.Network(2)], {}, "Name them in a dict"),
        ([pp.Network(2), pp.Perceptron()], {}, "Perceptron has no method 'laplace'"),
        ([pp.Network(2)], {"task": "cluster"}, "task must be"),
    ],
)
def test_a_ranking_refuses_bad_arguments(processes, options, message):
    with pytest.raises(ValueError, match=message):
        pp.rank_by_evidence(processes, *table(20, 2, 0), **options)


def test_a_ranking_infers_a_task_that_every_process_has():
    class OnlyRegresses(pp.Linear):
        tasks = ("regress",)

    X, _ = table(30, 2, 0)
    grades = np.random.default_rng(0).integers(3, size=30)
    ranking = pp.rank_by_evidence(
        [pp.Linear(prior_scale=1.0), OnlyRegresses(prior_scale=1.0)], X, grades, **QUICK
    )
    assert "Assumed" in repr(ranking)
    assert all(isinstance(fitted, pp.Regressor) for fitted in ranking.estimators.values())


def test_the_joint_objective_has_no_laplace_fit():
    with pytest.raises(ValueError, match="objective='conditional'"):
        pp.Classifier(pp.Linear(), "laplace", objective="joint").fit(*table(20, 2, 0))
