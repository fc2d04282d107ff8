"""Linear and its closed forms, and every sampler against the closed-form posterior."""

import math

import numpy as np
import pytest
import torch
from pyro import poutine
from scipy import stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, LogisticRegression

import ppmodels as pp
from ppmodels.distributions.linear.filter import LinearFilter
from ppmodels.processes.linear import BIAS_SCALE, Linear

pytestmark = pytest.mark.filterwarnings("error::ppmodels.inference.errors.FallbackWarning")

S = np.array([[1.0, 0.5], [-0.3, 1.2], [0.8, -0.7]])
N = np.array([[0.5, 0.2, 0.0], [0.2, 0.8, -0.3], [0.0, -0.3, 0.6]])
A = np.array([[1.5, -0.4], [-0.4, 0.7]])
JOINT = np.block([[S @ A @ S.T + N, S @ A], [A @ S.T, A]])  # the covariance of (x, c)
L0 = A @ S.T @ np.linalg.inv(S @ A @ S.T + N)
C = A - L0 @ S @ A
OTHER_C = np.array([[0.05, 0.04], [0.04, 0.4]])
QUICK = {"num_chains": 8, "progress": False}


def pairs(rows, seed):
    return np.split(np.random.default_rng(seed).multivariate_normal([0] * 5, JOINT, rows), [3], 1)


def pairs_with_exact_moments(rows, seed):
    z = np.random.default_rng(seed).normal(size=(rows, 5))
    white = np.linalg.qr(z - z.mean(0)).Q * math.sqrt(rows)
    return np.split(white @ np.linalg.cholesky(JOINT).T, [3], 1)


def assert_same_filter(found, gain, offset, covariance, atol=1e-10):
    np.testing.assert_allclose(found.gain, gain, atol=atol)
    np.testing.assert_allclose(found.offset, offset, atol=atol)
    np.testing.assert_allclose(found.covariance, covariance, atol=atol)


def test_the_three_forms_of_the_filter_agree(seed):
    assert_same_filter(LinearFilter.from_model(S, N, A), L0, 0, C)
    assert_same_filter(LinearFilter.from_data(*pairs_with_exact_moments(20, seed)), L0, 0, C)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("keep", [1.0, 0.7])
def test_batches_give_weighted_least_squares(keep, fit_intercept, seed):
    x, c = (values + 3 for values in pairs(30, seed))
    batches = np.split(np.arange(30), [1, 2, 9, 29])
    found = LinearFilter.from_data(x[:1], c[:1], fit_intercept=fit_intercept)
    for batch in batches[1:]:
        found = found.update(x[batch], c[batch], keep=keep)
    weights = np.repeat(keep ** np.arange(4, -1, -1), [len(batch) for batch in batches])
    peer = LinearRegression(fit_intercept=fit_intercept).fit(x, c, weights)
    residual = c - peer.predict(x)
    scatter = residual.T * weights @ residual / weights.sum()
    assert_same_filter(found, peer.coef_, peer.intercept_, scatter)
    np.testing.assert_allclose(found(x), peer.predict(x), atol=1e-10)


@pytest.mark.parametrize(("dtype", "far"), [(np.float64, 1e6), (np.float32, 100)])
def test_awkward_columns_leave_the_predictions_alone(dtype, far, seed):
    x, c = pairs(50, seed)
    awkward = np.c_[x[:, 0] * 1e9, x[:, 1] * 1e-9, x[:, 2] + far, x[:, 0] + x[:, 1], [0.1] * 50]
    awkward = awkward.astype(dtype)
    expected = LinearRegression().fit(x, c).predict(x)
    np.testing.assert_allclose(LinearFilter.from_data(awkward, c)(awkward), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LinearFilter.from_model(S, -N, A), "N must be .* positive definite"),
        (lambda: LinearFilter.from_model(S, N, np.tril(A)), "A must be .* symmetric"),
        (lambda: LinearFilter.from_model(S.T, N, A), r"N must be .* \(2, 2\)"),
        (lambda: LinearFilter.from_model(S, N, A).update(S.T, A), "from_data"),
        (lambda: LinearFilter.from_model(S, N, A)(S), "3 inputs"),
        (lambda: LinearFilter.from_data(S, [1, np.nan, 2]), "c must be real and finite"),
        (lambda: LinearFilter.from_data(S, [1, 2]), "rows"),
        (lambda: LinearFilter.from_data(S, N).update(N, S), "this batch"),
        (lambda: LinearFilter.from_data(S, N).update(S, N, keep=0), "keep"),
        (lambda: Linear().exact_posterior(S, N), "prior_scale and noise_covariance"),
        (lambda: Linear(noise_covariance=1.0).prior(pp.Sizes(2, 2)), "continuous"),
        (lambda: Linear(noise_covariance=A).prior(pp.Sizes(2)), "noise_covariance"),
        (lambda: Linear(prior_scale=0).prior(pp.Sizes(2)), "prior_scale"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("s", "a"), [(S, A), (S[:, 0], 1.5)], ids=["vector", "scalar"])
def test_theta_from_a_model_is_that_model(s, a, seed):
    theta, (x, c) = Linear.theta_from_model(s, N, a), pairs(5, seed)
    c = c if s.ndim == 2 else c[:, 0]
    trace = poutine.trace(Linear().model).get_trace(torch.tensor(x), torch.tensor(c), theta=theta)
    expected = stats.multivariate_normal(cov=a).logpdf(c).sum()
    expected += (
        stats.multivariate_normal(cov=N)
        .logpdf(x - np.inner(c.reshape(5, -1), s.reshape(3, -1)))
        .sum()
    )
    assert trace.log_prob_sum().item() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("kind", [{}, {"targets": 2}, {"classes": 2}, {"classes": 3}], ids=str)
def test_the_head_is_bayes_rule(kind, seed):
    """Then Q(c) Q(x|c) / q(c|x) is Q(x), whatever c is."""
    process, sizes = Linear(x_distribution="learnt"), pp.Sizes(3, **kind)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        theta = {name: value.double() for name, value in process.prior(sizes).items()}
        x, c = process.model(sizes=sizes, theta=theta, rows=6)
    x, c = x[:1].expand(6, -1), torch.arange(6) % sizes.classes if sizes.classes else c
    log_joint = process.cause(theta).log_prob(c) + process.effect(c, theta).log_prob(x)
    log_q = process.head(x, theta).log_prob(c)
    np.testing.assert_allclose(log_joint, log_q + (log_joint - log_q)[0], rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("noise", [C, OTHER_C, None], ids=["true", "other", "learnt"])
def test_gradient_training_reaches_the_filter_whatever_c(noise, seed):
    x, c = pairs_with_exact_moments(400, seed)
    process = Linear(prior_scale=100.0, noise_covariance=noise)
    fitted = pp.Regressor(process, "map", random_state=seed, **QUICK).fit(x * 10 + 5, c - 2)
    assert fitted.posterior_.backend == "native"
    np.testing.assert_allclose(fitted.model_.gain * 10, L0, atol=2e-3)
    np.testing.assert_allclose(fitted.model_(x * 10 + 5), x @ L0.T - 2, atol=5e-3)
    if noise is None:
        np.testing.assert_allclose(fitted.model_.covariance, C, atol=5e-3)


def test_the_closed_form_is_gaussian_conditioning(seed):
    x, c = pairs(7, seed)
    found = Linear(prior_scale=2.0, noise_covariance=OTHER_C).exact_posterior(x, c)
    design = np.kron(np.c_[x, np.ones(7)], np.eye(2))
    prior = np.diag([4 / 3] * 6 + [BIAS_SCALE**2] * 2)
    marginal = design @ prior @ design.T + np.kron(np.eye(7), OTHER_C)
    gain = prior @ design.T @ np.linalg.inv(marginal)
    np.testing.assert_allclose([*found.weight.flatten(), *found.bias], gain @ c.ravel(), atol=1e-9)
    np.testing.assert_allclose(found.covariance, prior - gain @ design @ prior, atol=1e-9)
    expected = stats.multivariate_normal(cov=marginal).logpdf(c.ravel())
    assert found.log_evidence == pytest.approx(expected)


@pytest.mark.parametrize("method", ["nuts", "mclmc", "smc"])
@pytest.mark.parametrize(
    "noise", [0.3, pytest.param(OTHER_C, marks=pytest.mark.slow)], ids=["scalar", "vector"]
)
@pytest.mark.long
def test_samplers_reproduce_the_closed_form(method, noise, seed):
    x, c = map(torch.tensor, pairs(12, seed))
    c = c if np.ndim(noise) else c[:, 0]
    process, chains = Linear(prior_scale=1.0, noise_covariance=noise), 32
    exact = process.exact_posterior(x, c)
    posterior = pp.sample(
        process.conditional,
        x,
        c,
        method=method,
        num_chains=chains,
        num_warmup=300,
        num_samples=300,
        seed=seed,
        progress=False,
    )
    assert posterior.backend == "native"
    draws = torch.cat([posterior.samples["weight"].flatten(2), posterior.samples["bias"]], -1)
    mean = torch.cat([exact.weight.flatten(), exact.bias])
    white = (draws - mean) @ torch.linalg.cholesky(exact.covariance).inverse().T
    second = white.mT @ white / white.shape[1] - torch.eye(len(mean))
    bias = 0.03 if method == "mclmc" else 0  # it has no accept step
    for by_chain in (white.mean(1), second):
        error = by_chain.std(0) / math.sqrt(chains)
        assert (error < 0.04).all()
        assert (by_chain.mean(0).abs() < 5 * error + bias).all()
    if method == "smc":
        assert posterior.log_evidence_error < 0.1
        assert abs(posterior.log_evidence - exact.log_evidence) < 4.5 * posterior.log_evidence_error


@pytest.mark.parametrize("noise", [0.3, OTHER_C], ids=["scalar", "vector"])
def test_laplace_reproduces_the_closed_form(noise, seed):
    x, c = map(stats.zscore, pairs(12, seed))
    c = c if np.ndim(noise) else c[:, 0]
    process = Linear(prior_scale=1.0, noise_covariance=noise)
    exact = process.exact_posterior(x, c)
    fitted = pp.Regressor(process, "laplace", random_state=seed, progress=False).fit(x, c)
    assert fitted.posterior_.log_evidence == pytest.approx(exact.log_evidence, abs=1e-4)
    C, w = np.atleast_2d(noise), np.r_[exact.weight.flatten(), exact.bias]
    designs = [np.kron([*row, 1], np.eye(len(C))) for row in x]
    rows = [
        stats.multivariate_normal(d @ w, C + d @ exact.covariance.numpy() @ d.T) for d in designs
    ]
    mean, std = (part.reshape(12, -1) for part in fitted.predict(x, return_std=True))
    np.testing.assert_allclose(mean, [row.mean for row in rows], atol=2e-3)
    np.testing.assert_allclose(std**2, [row.cov.diagonal() for row in rows], rtol=1e-8)
    expected = [row.logpdf(value) for row, value in zip(rows, c, strict=True)]
    np.testing.assert_allclose(fitted.log_predictive(x, c), expected, atol=5e-3)


@pytest.mark.parametrize("method", ["committee", "ensemble"])
def test_default_fits_are_near_least_squares(method, seed):
    x, c = pairs(400, seed)
    fitted = pp.Regressor(Linear(), method, random_state=seed, **QUICK).fit(x, c[:, 0])
    best = LinearFilter.from_data(x, c[:, 0])
    assert_same_filter(fitted.model_, best.gain, best.offset, best.covariance, atol=0.02)


def classes_of_one_shape(classes, rows, seed):
    generator = np.random.default_rng(seed)
    y = generator.choice(classes, rows, p=np.arange(1, classes + 1) / math.comb(classes + 1, 2))
    x = generator.multivariate_normal([0] * 3, N, rows) + np.eye(3)[y]
    return (x - x.mean(0)) / x.std(0), y


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifier_is_softmax_regression(classes, seed):
    x, y = classes_of_one_shape(classes, 200, seed)
    ours = pp.Classifier(Linear(prior_scale=1.0), "map", random_state=seed, **QUICK).fit(x, y)
    # A constant column of this size gives the peer's intercept the prior of our bias.
    padded = np.c_[x, np.full(200, BIAS_SCALE * math.sqrt(3))]
    peer = LogisticRegression(C=1 / 3, fit_intercept=False, tol=1e-8).fit(padded, y)
    np.testing.assert_allclose(ours.predict_proba(x), peer.predict_proba(padded), atol=2e-3)


@pytest.mark.long
def test_the_joint_objective_is_linear_discriminant_analysis(seed):
    x, y = classes_of_one_shape(3, 1000, seed)
    x = x**3 + x  # so that logistic regression is far from it
    process = Linear(prior_scale=100.0)
    ours = pp.Classifier(process, "map", objective="joint", random_state=seed, **QUICK).fit(x, y)
    peer = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y)
    logistic = LogisticRegression().fit(x, y)
    near, far = (abs(q.predict_proba(x) - peer.predict_proba(x)).mean() for q in (ours, logistic))
    assert near < 2e-3 < far / 5
