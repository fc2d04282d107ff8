"""The head that keeps Z(c), against the linear filter and against plain quadrature."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import ppmodels as pp
from ppmodels.distributions.linear.filter import LinearFilter
from ppmodels.processes.exact_gibbs import ExactGibbs
from ppmodels.processes.rbf import RBF

pytestmark = [
    pytest.mark.usefixtures("own_random_state"),
    pytest.mark.filterwarnings(
        "error::ppmodels.inference.errors.FallbackWarning",
        "error::ppmodels.inference.errors.ConvergenceWarning",
    ),
]

LINEAR = pp.Network(hidden=(), prior_scale=1.0)
TANH = pp.Network(hidden=1, prior_scale=1.0)
S = torch.tensor([[0.4, -0.2], [0.1, 0.5]], dtype=torch.float64)
A = torch.tensor([[1.0, 0.3], [0.3, 0.6]], dtype=torch.float64)
TWO_MODES = dist.MixtureSameFamily(
    dist.Categorical(torch.tensor([0.3, 0.7])), dist.Normal(torch.tensor([-1.5, 0.6]), 0.3)
)
PRIORS = {
    "uniform": (dist.Uniform(-1.0, 2.0), stats.uniform(-1, 3).pdf, (-1, 2)),
    "gamma": (dist.Gamma(2.0, 2.0), stats.gamma(2, scale=0.5).pdf, (0, 12)),
    "student": (dist.StudentT(5.0, 0.0, 0.5), stats.t(5, scale=0.5).pdf, (-40, 40)),
    "two modes": (
        TWO_MODES,
        lambda c: 0.3 * stats.norm.pdf(c, -1.5, 0.3) + 0.7 * stats.norm.pdf(c, 0.6, 0.3),
        (-4, 4),
    ),
}


def one_tanh(weight):
    theta = {"weight_0": [[1.2]], "bias_0": [0.3], "weight_out": [[weight]]}
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in theta.items()}


@pytest.mark.parametrize("size", [1, 2])
def test_linear_potentials_give_the_linear_filter(size):
    prior = dist.MultivariateNormal(torch.zeros(2).double(), A) if size == 2 else None
    process, theta = ExactGibbs(LINEAR, prior, draws=8192), {"weight_out": -S[:, :size]}
    optimal = LinearFilter.from_model(-S[:, :size], 1.0, A[:size, :size])
    x = 3 * torch.rand(20, 2).double() - 1.5
    head = process.head(x, theta)
    expected = dist.MultivariateNormal(optimal(x), optimal.covariance)
    np.testing.assert_allclose(head.mean.reshape(20, -1), expected.mean, atol=3e-3)
    np.testing.assert_allclose(head.variance.reshape(20, -1), expected.variance, atol=5e-3)
    c = expected.mean + 0.5
    np.testing.assert_allclose(head.log_prob(c.squeeze(-1)), expected.log_prob(c), atol=5e-3)


def test_z_of_linear_potentials():
    """Z(c) = exp(|S c|²/2), so that Q(x|c) = N(−S c, I)."""
    c, x = 2 * torch.rand(5, 2).double() - 1, torch.randn(5, 2).double()
    log_prob = ExactGibbs(LINEAR).effect(c, {"weight_out": -S}).log_prob(x)
    expected = dist.Normal(-c @ S.T, 1.0).log_prob(x).sum(-1)
    np.testing.assert_allclose(log_prob, expected, atol=4.5 / math.sqrt(20_000))


def test_the_effective_sample_size_of_linear_potentials():
    """At c it is draws × exp(−s² c²), and c given x = 0 has variance 1 / (1 + s²)."""
    head = ExactGibbs(LINEAR, draws=8192).head(
        torch.zeros(1, 1), {"weight_out": torch.tensor([[0.5]])}
    )
    assert head.effective_sample_size.item() == pytest.approx(8192 * math.exp(-0.2), rel=0.02)


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.long
def test_any_prior_matches_plain_quadrature(name):
    prior, pdf, (low, high) = PRIORS[name]
    c = low + (high - low) * (np.arange(4000) + 0.5) / 4000
    u = np.linspace(-7, 7, 501)
    log_z = special.logsumexp(np.outer(c, np.tanh(1.2 * u + 0.3)), 1, special.softmax(-(u**2) / 2))
    mass = special.softmax(np.log(pdf(c)) + c * np.tanh(1.2 * 0.5 + 0.3) - log_z)
    head = ExactGibbs(TANH, prior).head(torch.tensor([[0.5]]).double(), one_tanh(1.0))
    density = head.log_prob(torch.tensor(c)[:, None]).exp()[:, 0]
    assert np.abs(density.numpy() * (c[1] - c[0]) - mass).sum() < 3e-3
    assert head.mean.item() == pytest.approx(mass @ c, abs=3e-3)
    cdf = mass.cumsum() - mass / 2
    assert stats.kstest(head.sample((2000,))[:, 0], lambda v: np.interp(v, c, cdf)).pvalue > 1e-4


def test_the_head_is_calibrated_on_simulated_pairs():
    box = dist.Uniform(torch.tensor([-1.0, 0.0]), torch.tensor([1.0, 2.0])).to_event(1)
    process, sizes = ExactGibbs(RBF(3, prior_scale=1.0), box), pp.Sizes(2, targets=2)
    theta = process.prior(sizes)
    x, c = process.model(sizes=sizes, theta=theta, rows=2000)
    head = process.head(x, theta)
    z = (c - head.mean) / head.stddev
    terms = torch.cat([z, z**2 - 1, z * (head.mean - head.mean.mean(0))], 1)
    assert (terms.mean(0).abs() < 4.5 * terms.std(0) / math.sqrt(2000)).all()


@pytest.mark.long
def test_the_cost_of_dropping_z_for_linear_potentials(seed):
    """The exact head is N(C s x, C), with C = 1 / (1 + s²). Without Z it is N(s x, 1)."""
    s, C = 0.5, 0.8
    theta = {"weight_out": torch.tensor([[s]]).double()}
    G, error = ExactGibbs(LINEAR, draws=4096).cost_of_dropping_z(theta, rows=1000, seed=seed)
    expected = -(C - 1 - math.log(C) + (s * (1 - C)) ** 2 * (1 + s**2)) / 2
    assert error < 5e-4
    assert abs(G - expected) < 4.5 * error


@pytest.mark.parametrize(
    ("process", "weight", "x", "doubt"),
    [
        (ExactGibbs(LINEAR), 3.0, 3.0, "effective sample size"),
        (ExactGibbs(LINEAR, nodes=14, draws=8192), 4.0, 0.8, "Raise nodes"),
        (ExactGibbs(LINEAR), 0.05, 150.0, "far tail"),
    ],
)
def test_an_unreliable_head_warns(process, weight, x, doubt):
    with pytest.warns(pp.ConvergenceWarning, match=doubt):
        process.head(torch.tensor([[x]]), {"weight_out": torch.tensor([[weight]])})


@pytest.mark.parametrize(
    ("process", "targets", "message"),
    [
        (ExactGibbs(), 3, "number or a pair"),
        (ExactGibbs(cause_prior=dist.Normal(0.0, 1.0)), 2, "event shape"),
        (ExactGibbs(cause_prior=dist.Uniform(-0.5, 0.5)), 1, "outside the support"),
        (ExactGibbs(cause_prior=TWO_MODES, nodes=5), 1, "integrates to"),
        (ExactGibbs(draws=0), 1, "draws"),
        (ExactGibbs(draws=True), 1, "draws"),
        (ExactGibbs("rbf"), 1, "family"),
    ],
)
def test_bad_settings_are_named(process, targets, message):
    with pytest.raises(ValueError, match=message):
        pp.Regressor(process).fit(
            torch.randn(9, 2).numpy(), torch.randn(9, targets).squeeze().numpy()
        )


@pytest.mark.filterwarnings("ignore:.*R-hat")
@pytest.mark.parametrize(
    "method", ["map", *(pytest.param(m, marks=pytest.mark.slow) for m in ("ensemble", "committee"))]
)
@pytest.mark.long
def test_fits_come_close_to_the_true_head(method, seed):
    process, theta = ExactGibbs(TANH, TWO_MODES, draws=256), one_tanh(1.0)
    x, c = process.model(sizes=pp.Sizes(1), theta=theta, rows=1200)
    lengths = {"num_warmup": 100, "num_samples": 64} if method == "committee" else {}
    fitted = pp.Regressor(
        process, method, num_chains=8, progress=False, random_state=seed, **lengths
    ).fit(x[:200].numpy(), c[:200].numpy())
    assert fitted.posterior_.backend == "native"
    ours = fitted.log_predictive(x[200:].numpy(), c[200:].numpy()).mean()
    best = process.head(x[200:], theta).log_prob(c[200:]).mean()
    assert ours > best - 0.15  # a Gaussian cannot follow the two modes this closely


def test_a_fit_that_ends_with_a_poor_z_warns(seed):
    x = np.random.default_rng(seed).normal(size=(40, 1))
    regressor = pp.Regressor(ExactGibbs(TANH, draws=64), "map", num_chains=2, progress=False)
    with pytest.warns(pp.ConvergenceWarning, match="Raise draws"):
        regressor.fit(x, x[:, 0])
