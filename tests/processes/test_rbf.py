"""RBF: its potentials, its fits, and the closed forms that it shares with Network."""

import math

import numpy as np
import pyro
import pytest
import torch
from scipy import special, stats
from sklearn.datasets import make_circles
from sklearn.linear_model import LinearRegression

import ppmodels as pp
from ppmodels.distributions.linear.filter import LinearFilter
from ppmodels.inversion.least_squares import fit_hidden_layer, fit_output_layer, webb_lowe
from ppmodels.processes.rbf import RBF

pytestmark = [
    pytest.mark.usefixtures("own_random_state"),
    pytest.mark.filterwarnings("error::ppmodels.inference.errors.FallbackWarning"),
]

QUICK = {"num_chains": 8, "progress": False}
A = np.array([[1.5, -0.4], [-0.4, 0.7]])


def tensors(**values):
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


@pytest.mark.parametrize("covariance", ["spherical", "diagonal", "full"])
@pytest.mark.parametrize(
    ("basis", "phi"), [("gaussian", lambda d: np.exp(-d / 2)), ("cauchy", lambda d: 2 / (2 + d))]
)
def test_potentials_are_functions_of_a_quadratic_form(covariance, basis, phi):
    process, x = RBF(4, covariance=covariance, basis=basis), torch.randn(5, 3).double()
    theta = {name: value.double() for name, value in process.prior(pp.Sizes(3, 2)).items()}
    for j in range(4):
        R = np.eye(3)
        if covariance == "full":
            R[np.tril_indices(3, -1)] = theta["shear"][j]
        R = R / theta["log_width"][j].exp().numpy()
        B, offset = R.T @ R, (x - theta["centre"][j]).numpy()
        assert (
            len(set(B[B != 0].round(12))) == {"spherical": 1, "diagonal": 3, "full": 6}[covariance]
        )
        expected = phi(np.einsum("ni,ik,nk->n", offset, B, offset))
        np.testing.assert_allclose(process.potentials(x, theta)[:, j], expected, atol=1e-12)


@pytest.mark.parametrize("covariance", ["spherical", "full"])
def test_a_narrow_unit_keeps_its_digits_in_compiled_float32(covariance):
    """At 64 ± 1/1024, an expanded square would be off by hundreds."""
    process, width = RBF(1, covariance=covariance), 2.0**-10
    x = 64 + width * torch.tensor([[0.0, 0.0], [1.0, 0.0], [1.0, -2.0]])

    def model(x):
        level = pyro.sample("level", pyro.distributions.Normal(0.0, 1.0))
        theta = {"centre": 64 + 0 * level.expand(1, 2), "log_width": level.expand(1, 1)}
        theta |= {"shear": 0 * level.expand(1, 1)} if covariance == "full" else {}
        pyro.factor("bumps", process.potentials(x, theta).sum())

    density = pp.log_density(model, x, backend="native")
    values, gradients = density(torch.tensor([[math.log(width)]]))
    d = np.array([0, 1, 5])
    assert values.item() == pytest.approx(
        stats.norm.logpdf(math.log(width)) + np.exp(-d / 2).sum(), abs=1e-4
    )
    assert gradients.item() == pytest.approx(d @ np.exp(-d / 2) - math.log(width), abs=1e-4)


def test_simulated_x_matches_quadrature():
    theta = tensors(
        centre=[[-1.0], [0.8]], log_width=[[-1.0], [-0.5]], weight_out=[[2.0], [-1.5]], bias_out=[0]
    )
    c, grid = torch.ones(2000, dtype=torch.int64), np.linspace(-8, 8, 16_001)
    x, _ = RBF(2).model(c=c, sizes=pp.Sizes(1, 2), theta=theta)
    bumps = np.exp(-(((grid[:, None] - [-1, 0.8]) / np.exp([-1, -0.5])) ** 2) / 2)
    cdf = special.softmax(-(grid**2) / 2 + bumps @ [2, -1.5]).cumsum()
    assert stats.kstest(x[:, 0], lambda x: np.interp(x, grid, cdf)).pvalue > 1e-4


@pytest.mark.parametrize(
    ("process", "method"),
    [
        (RBF(), "committee"),
        (RBF(4, covariance="full"), "map"),
        (RBF(6, covariance="spherical", centres="fixed", basis="cauchy"), "ensemble"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_rings_are_learnt_natively(process, method, seed):
    X, y = make_circles(400, noise=0.1, factor=0.4, random_state=seed)
    fitted = pp.Classifier(process, method, random_state=seed, **QUICK).fit(X[:80], y[:80])
    assert fitted.posterior_.backend == "native"
    assert -fitted.log_predictive(X[80:], y[80:]).mean() < 0.15  # chance scores 0.69
    assert ("shift" in fitted.posterior_.samples) == (process.centres == "trained")


def test_fixed_centres_are_the_means_of_the_clusters():
    x = (torch.tensor([-5.0, 0.0, 5.0]) + 0.1 * torch.randn(20, 3)).double()
    theta = fit_output_layer(RBF(3, centres="fixed"), x.reshape(-1, 1), torch.randn(60))
    np.testing.assert_allclose(theta["centre"].flatten().sort().values, x.mean(0), atol=1e-9)


@pytest.mark.long
def test_more_units_than_distinct_rows(seed):
    X, y = np.array([[0.0, 7.0], [1.0, 7.0]] * 10), np.array([0, 1] * 10)
    fitted = pp.Classifier(RBF(5), "map", random_state=seed, **QUICK).fit(X, y)
    assert (fitted.predict(X) == y).all()


@pytest.mark.long
def test_the_map_network_does_not_fit_the_noise(seed):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(600, 4))
    y = np.sin(1.5 * X[:, 0]) + np.exp(-(X[:, 1] ** 2)) + 0.8 * generator.normal(size=600)
    fitted = pp.Regressor(RBF(), "map", random_state=seed, **QUICK).fit(X[:100], y[:100])
    assert -fitted.log_predictive(X[100:], y[100:]).mean() < 1.8  # the noise alone costs 1.2


@pytest.mark.long
def test_each_target_has_its_own_noise(seed):
    generator = np.random.default_rng(seed)
    X = generator.uniform(-2, 2, (300, 1))
    noise = generator.normal(size=(300, 2)) * [0.05, 0.5]
    Y = np.c_[np.sin(2 * X), np.cos(X)] + noise
    fitted = pp.Regressor(RBF(8), "map", random_state=seed, **QUICK).fit(X, Y)
    _, std = fitted.predict(X, return_std=True)
    np.testing.assert_allclose(std[0], noise.std(0), rtol=0.1)


@pytest.mark.parametrize(
    "setting",
    [{"units": 0}, {"covariance": "tied"}, {"centres": True}, {"basis": "x"}, {"prior_scale": -1}],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        pp.Classifier(RBF(**setting)).fit([[0.0], [1.0]], [0, 1])


def collinear_features(seed):
    generator = np.random.default_rng(seed)
    U = generator.uniform(size=(40, 4))
    return np.c_[U, U[:, 0] - U[:, 1]], U[:, :2] ** 2 + generator.normal(size=(40, 2))


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_e_is_a_constant_less_half_of_d(fit_intercept, seed):
    U, c = collinear_features(seed)
    D = webb_lowe(U, c, A, fit_intercept=fit_intercept).item()
    residual = c - LinearFilter.from_data(U, c, fit_intercept=fit_intercept)(U).numpy()
    E = -stats.multivariate_normal(cov=A).logpdf(residual).mean()
    U, c = (U - U.mean(0), c - c.mean(0)) if fit_intercept else (U, c)
    UU, Uc, cc, precision = U.T @ U / 40, U.T @ c / 40, c.T @ c / 40, np.linalg.inv(A)
    assert pytest.approx(np.trace(np.linalg.pinv(UU, 1e-12) @ Uc @ precision @ Uc.T)) == D
    constant = np.linalg.slogdet(2 * np.pi * A)[1] / 2
    assert pytest.approx(np.trace(precision @ cc) / 2 - D / 2 + constant) == E


def test_the_gradient_of_d_matches_finite_differences(seed):
    U, c = collinear_features(seed)
    U = torch.tensor(U[:10, :4], requires_grad=True)
    assert torch.autograd.gradcheck(lambda U: webb_lowe(U, c[:10], A), U)


@pytest.mark.parametrize("process", [RBF(5), pp.Network((4, 3)), pp.Network(())], ids=str)
@pytest.mark.parametrize("targets", [(), (2,)])
def test_the_output_layer_is_least_squares(process, targets, seed):
    x, c = torch.randn(60, 2).double(), torch.randn(60, *targets).double()
    theta = fit_output_layer(process, x, c, seed=seed)
    U = process.potentials(x, theta)
    expected = LinearRegression(tol=0).fit(U, c).predict(U)
    head = process.head(x, theta)
    np.testing.assert_allclose(head.mean, expected, atol=1e-6)
    np.testing.assert_allclose(head.stddev[0], (c.numpy() - expected).std(0))


@pytest.mark.long
@pytest.mark.parametrize(
    ("process", "truth", "start"),
    [
        (RBF(1), {"centre": [[0.7, -0.3]], "log_width": [[-0.5, 0.2]]}, [[0.0, 0.0]]),
        (pp.Network(1), {"weight_0": [[1.5], [-2.0]], "bias_0": [0.5]}, [[0.5], [0.0]]),
    ],
    ids=["rbf", "network"],
)
def test_climbing_d_finds_the_hidden_layer(process, truth, start):
    x, truth = torch.randn(200, 2).double(), tensors(**truth)
    c = 3 * process.potentials(x, truth)[:, 0] - 1 + 1e-3 * torch.randn(200)
    theta = process.prior(pp.Sizes(2)) | {name: 0 * value for name, value in truth.items()}
    theta[next(iter(truth))] = torch.tensor(start)
    found = fit_hidden_layer(process, x, c, theta)
    for name, value in truth.items():  # tanh is odd, so signs are free
        np.testing.assert_allclose(found[name].abs(), value.abs(), atol=0.02)
    assert found["noise_scale"] < 2e-3


def test_an_unfinished_climb_warns_and_fixed_centres_stay(seed):
    x, process = torch.randn(100, 2), RBF(4, centres="fixed")
    before = fit_output_layer(process, x, x.prod(1), seed=seed)
    with pytest.warns(pp.ConvergenceWarning, match="still rising"):
        after = fit_hidden_layer(process, x, x.prod(1), before, steps=2)
    assert torch.equal(after["centre"], before["centre"])
    assert after["noise_scale"] < before["noise_scale"]


def test_least_squares_refuses_a_softmax_head():
    with pytest.raises(ValueError, match="one-of-N"):
        fit_output_layer(RBF(), torch.randn(4, 2), [0, 1, 0, 1], RBF().prior(pp.Sizes(2, 2)))
