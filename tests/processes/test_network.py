"""Network: its prior, its head, and the data that its Gibbs model simulates."""

import logging
import math
import warnings

import numpy as np
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from scipy import special, stats

from ppmodels import Classifier, Regressor, load
from ppmodels.distributions.gibbs import simulation
from ppmodels.inference.errors import ConvergenceWarning
from ppmodels.process.sizes import Sizes
from ppmodels.processes.network import Network

pytestmark = [
    pytest.mark.usefixtures("own_random_state"),
    pytest.mark.filterwarnings("error::ppmodels.inference.errors.ConvergenceWarning"),
]

GRID = np.linspace(-9, 9, 18_001)
LEAST_P_VALUE = 1e-4


def tensors(**values):
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}


def one_input(weight_out, bias_out, **noise):
    """θ of a network with one input and two tanh units."""
    return tensors(
        weight_0=[[2.0, -1.5]], bias_0=[0.5, 1.0], weight_out=weight_out, bias_out=bias_out, **noise
    )


def outputs(theta, x):
    theta = {name: value.numpy() for name, value in theta.items()}
    hidden = np.tanh(np.outer(x, theta["weight_0"]) + theta["bias_0"])
    return hidden @ theta["weight_out"] + theta["bias_out"]


def follows(draws, log_density):
    """Kolmogorov and Smirnov's test against an unnormalised log density on the grid."""
    mass = special.softmax(log_density)
    cdf = mass.cumsum() - mass / 2
    return stats.kstest(draws.flatten(), lambda x: np.interp(x, GRID, cdf)).pvalue > LEAST_P_VALUE


SMALL = Network(hidden=2, prior_scale=1.0, noise="constant")
THREE_CLASSES = one_input([[1.0, -1.0, 0.2], [0.5, 0.8, -1.0]], [0.3, -0.2, 0.0])
CONTINUOUS = one_input([[0.6], [-0.4]], [0.2], noise_scale=0.7)


@pytest.mark.parametrize(
    ("network", "sizes", "shapes"),
    [
        (Network(), Sizes(3, 2), [(3, 16), (16, 1)]),
        (Network(), Sizes(3, 4), [(3, 16), (16, 4)]),
        (Network(), Sizes(3), [(3, 16), (16, 16), (16, 1), (16, 1)]),
        (Network(noise="constant"), Sizes(3), [(3, 16), (16, 16), (16, 1)]),
        (Network(hidden=()), Sizes(3), [(3, 1)]),
        (Network(hidden=[5, 4, 2]), Sizes(3, 3), [(3, 5), (5, 4), (4, 2), (2, 3)]),
        (Network(hidden=()), Sizes(3, 3), [(3, 3)]),
    ],
)
def test_layers(network, sizes, shapes):
    theta = network.prior(sizes)
    assert [value.shape for name, value in theta.items() if "weight" in name] == shapes
    for scale, weights in network.scales(sizes).items():
        assert {scale, *weights} <= {*theta, "c"}
    assert set(network.scales(sizes)) == {name for name in theta if "scale" in name}


BOUNDED = {"tanh": np.tanh, "sigmoid": special.expit}
UNBOUNDED = {
    "relu": lambda a: np.maximum(a, 0),
    "gelu": lambda a: a * stats.norm.cdf(a),
    "silu": lambda a: a * special.expit(a),
}


@pytest.mark.parametrize("classes", [2, 3, None])
@pytest.mark.parametrize("activation", [*BOUNDED, *UNBOUNDED])
def test_conditional_is_the_documented_density(classes, activation):
    f = (BOUNDED | UNBOUNDED)[activation]
    x = torch.randn(6, 3, dtype=torch.float64)
    c = torch.arange(6) % classes if classes else torch.randn(6, dtype=torch.float64)
    trace = poutine.trace(Network((4, 2), activation=activation).conditional).get_trace(x, c)
    t = {name: trace.nodes[name]["value"].double().numpy() for name in trace.stochastic_nodes}

    expected = stats.lognorm(1).logpdf(t["input_scale"]).sum()
    a = x.numpy()
    for layer in ("0", "1", "out"):
        scale = t[f"scale_{layer}"] / math.sqrt(a.shape[1])
        scale = scale * t["input_scale"] if layer == "0" else scale
        median = math.exp(1.5 if classes and layer == "out" else 0.5)
        expected += stats.lognorm(1, scale=median).logpdf(t[f"scale_{layer}"])
        expected += stats.norm(0, scale).logpdf(t[f"weight_{layer}"]).sum()
        expected += stats.norm(0, 3 if layer == "0" else 1).logpdf(t[f"bias_{layer}"]).sum()
        U, a = a, a @ t[f"weight_{layer}"] + t[f"bias_{layer}"]
        a = a if layer == "out" else f(a)
    if classes is None:
        expected += stats.lognorm(1.55, scale=math.exp(-1.5)).logpdf(t["noise_scale"])
        expected += stats.norm(0, 0.3 / math.sqrt(2)).logpdf(t["weight_noise"]).sum()
        U = np.tanh(U) if activation in UNBOUNDED else U
        noise = t["noise_scale"] * np.exp(U @ t["weight_noise"][:, 0])
        expected += stats.norm(a[:, 0], noise).logpdf(c).sum()
    elif classes == 2:
        expected += special.log_expit((2 * c.numpy() - 1) * a[:, 0]).sum()
    else:
        expected += special.log_softmax(a, axis=1)[np.arange(6), c].sum()
    assert trace.log_prob_sum().item() == pytest.approx(expected, rel=1e-5, abs=1e-4)


def test_a_fixed_prior_has_no_scale_sites():
    network, sizes = Network(hidden=400, prior_scale=3.0), Sizes(25, 2)
    theta = network.prior(sizes)
    assert not network.scales(sizes)
    assert set(theta) == {"weight_0", "bias_0", "weight_out", "bias_out"}
    assert theta["weight_0"].std().item() == pytest.approx(3 / 5, rel=4.5 / math.sqrt(20_000))


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden": (0,)},
        {"hidden": 2.5},
        {"hidden": "16"},
        {"activation": "x"},
        {"prior_scale": 0},
        {"noise": 0.1},
        {"least_noise": -1},
        {"least_noise": "0.1"},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Network(**setting).prior(Sizes(2, 2))


@pytest.mark.parametrize("method", ["rejection", "mcmc"])
def test_simulated_x_matches_quadrature(method, monkeypatch, caplog):
    if method == "mcmc":
        monkeypatch.setattr(simulation, "LEAST_ACCEPTANCE", 2.0)
    c = torch.arange(4500) % 3
    with caplog.at_level(logging.INFO, "ppmodels"):
        trace = poutine.trace(SMALL.model).get_trace(c=c, sizes=Sizes(1, 3), theta=THREE_CLASSES)
    assert trace.nodes["x"]["fn"].method == method
    assert f"by {method}" in caplog.text
    log_joint = stats.norm.logpdf(GRID)[:, None] + outputs(THREE_CLASSES, GRID)
    for k in range(3):
        assert follows(trace.nodes["x"]["value"][c == k], log_joint[:, k])


def test_causes_and_densities_match_quadrature():
    joint = stats.norm.pdf(GRID)[:, None] * np.exp(outputs(THREE_CLASSES, GRID))
    z = np.trapezoid(joint, GRID, axis=0)
    tolerance = 4.5 * 1.5 / math.sqrt(simulation.BASE_DRAWS)  # the weights vary by under 150%
    np.testing.assert_allclose(SMALL.cause(THREE_CLASSES).probs, z / z.sum(), rtol=tolerance)
    effect = SMALL.effect(torch.arange(3), THREE_CLASSES)
    density = effect.log_prob(torch.tensor(GRID)[:, None, None]).exp()
    np.testing.assert_allclose(density, joint / z, rtol=tolerance)


@pytest.mark.long
def test_continuous_pairs_match_quadrature():
    x, c = SMALL.model(sizes=Sizes(1), theta=CONTINUOUS, rows=3000)
    log_x = stats.norm.logpdf(GRID) + (outputs(CONTINUOUS, GRID)[:, 0] / 0.7) ** 2 / 2
    assert follows(x, log_x)
    means, mass = outputs(CONTINUOUS, GRID[::50])[:, 0], special.softmax(log_x[::50])
    density_c = stats.norm.pdf(GRID[:, None], means, 0.7) @ mass
    assert follows(c, np.log(density_c))
    log_prob = SMALL.cause(CONTINUOUS).log_prob(torch.tensor(GRID[7000:11001:500]))
    np.testing.assert_allclose(log_prob, np.log(density_c[7000:11001:500]), atol=0.06)
    head = SMALL.head(x, CONTINUOUS)
    assert stats.kstest(head.cdf(c), "uniform").pvalue > LEAST_P_VALUE


@pytest.mark.parametrize("classes", [2, 4])
def test_head_is_bayes_rule_on_simulated_data(classes):
    network, sizes, rows = Network(hidden=(5, 4), prior_scale=1.0), Sizes(3, classes), 5000
    theta = network.prior(sizes)
    x, c = network.model(sizes=sizes, theta=theta, rows=rows)
    q = network.head(x, theta).probs
    # If q is P(c|x), then 1[c] − q has mean zero against every function of x.
    tests = torch.cat([torch.ones(rows, 1), x, q.log() - q.log().mean(0)], dim=1)
    products = (torch.eye(classes)[c] - q)[:, :, None] * tests[:, None, :]
    variance = (q * (1 - q)).T @ tests.square() * (1 + rows / simulation.BASE_DRAWS)
    assert (products.sum(0).abs() < 4.5 * variance.sqrt()).all()


def test_linear_potentials_shift_the_normal():
    theta = tensors(weight_out=[[0.8], [-0.5]], bias_out=[0.3])
    network, shift = Network(hidden=(), prior_scale=1.0), theta["weight_out"][:, 0]
    x, _ = network.model(c=torch.ones(2000, dtype=torch.int64), sizes=Sizes(2, 2), theta=theta)
    assert stats.kstest((x - shift).flatten(), "norm").pvalue > LEAST_P_VALUE
    logits = network.cause(theta).logits
    assert abs(logits[1] - logits[0] - (0.3 + shift @ shift / 2)) < 0.04  # 4.5 standard errors


@pytest.mark.parametrize(("theta", "classes"), [(THREE_CLASSES, 3), (CONTINUOUS, None)])
def test_the_guide_inverts_the_model_exactly(theta, classes):
    """Only for an exact guide is the ELBO the same whichever c is drawn."""
    arguments = {"x": torch.randn(20, 1).double(), "sizes": Sizes(1, classes), "theta": theta}
    losses = [Trace_ELBO().loss(SMALL.model, SMALL.guide, **arguments) for _ in range(4)]
    assert np.ptp(losses) < 1e-8


def test_the_estimate_of_z_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    assert torch.equal(SMALL.cause(THREE_CLASSES).probs, SMALL.cause(THREE_CLASSES).probs)
    assert torch.equal(state, torch.get_rng_state())


def test_a_poor_estimate_of_z_is_reported():
    with pytest.warns(ConvergenceWarning, match="effective sample size"):
        Network(hidden=()).cause(tensors(weight_out=[[6.0]], bias_out=[0.0]))


def test_chains_that_cannot_cross_between_modes_are_reported(monkeypatch):
    monkeypatch.setattr(simulation, "PILOT_STEPS", (256, 512))
    two_tails = tensors(weight_0=[[3.0, -3.0]], bias_0=[-12.0, -12.0], weight_out=[[30.0], [30.0]])
    two_tails |= tensors(bias_out=[0.0])
    with pytest.warns(ConvergenceWarning, match="has not converged"):
        SMALL.effect(torch.tensor([1]), two_tails).sample()


def test_vector_pairs_follow_the_head():
    theta = one_input([[0.6, 0.1], [-0.4, 0.3]], [0.2, -0.1], noise_scale=0.8, noise_ratio=[1, 4])
    x, c = SMALL.model(sizes=Sizes(1, targets=2), theta=theta, rows=1000)
    z = (c.numpy() - outputs(theta, x)) / [0.4, 1.6]
    assert stats.kstest(z.flatten(), "norm").pvalue > LEAST_P_VALUE
    log_joint = SMALL.cause(theta).log_prob(c[:5]) + SMALL.effect(c[:5], theta).log_prob(x[:1])
    assert np.ptp((log_joint - SMALL.head(x[:1], theta).log_prob(c[:5])).numpy()) < 1e-8


def test_a_slight_linear_path_leaves_simulation_exact():
    effect = SMALL.effect(torch.tensor([1.0]), CONTINUOUS | tensors(weight_path=[[0.01]]))
    assert effect.method == "rejection"


@pytest.mark.slow
def test_pairs_with_a_linear_path_match_quadrature():
    network = Network(hidden=2, prior_scale=1.0, noise="constant", linear_path=True)
    theta = CONTINUOUS | tensors(weight_path=[[0.3]])
    x, c = network.model(sizes=Sizes(1), theta=theta, rows=2000)
    a = outputs(theta, GRID)[:, 0] + 0.3 * GRID
    assert follows(x, stats.norm.logpdf(GRID) + (a / 0.7) ** 2 / 2)
    z = (c.numpy() - outputs(theta, x)[:, 0] - 0.3 * x[:, 0].numpy()) / 0.7
    assert stats.kstest(z, "norm").pvalue > LEAST_P_VALUE


def test_a_curved_output_is_the_head_and_the_inverse_of_its_gibbs_model():
    theta = CONTINUOUS | tensors(output_curve=[0.8])
    x, c = torch.tensor(GRID[::100, None]), torch.linspace(-1, 1, 5, dtype=torch.float64)
    a = outputs(theta, GRID[::100])[:, 0]
    np.testing.assert_allclose(SMALL.head(x, theta).mean, a * np.exp(0.8 * np.tanh(a / 3)))
    log_joint = SMALL.cause(theta).log_prob(c) + SMALL.effect(c, theta).log_prob(x[-1:])
    assert np.ptp((log_joint - SMALL.head(x[-1:], theta).log_prob(c)).numpy()) < 1e-8


@pytest.mark.long
def test_varying_noise_pairs_match_quadrature():
    network = Network(hidden=2, prior_scale=1.0)
    theta = CONTINUOUS | tensors(weight_noise=[[0.4], [-0.2]])

    def mean_and_noise(x):
        log_factor = outputs(theta | {"weight_out": theta["weight_noise"]}, x) - 0.2
        return outputs(theta, x)[:, 0], 0.7 * np.exp(log_factor[:, 0])

    x, c = network.model(sizes=Sizes(1), theta=theta, rows=2000)
    a, noise = mean_and_noise(GRID)
    assert follows(x, stats.norm.logpdf(GRID) + np.log(noise) + (a / noise) ** 2 / 2)
    a, noise = mean_and_noise(x)
    assert stats.kstest((c.numpy() - a) / noise, "norm").pvalue > LEAST_P_VALUE
    log_joint = network.cause(theta).log_prob(c[:5]) + network.effect(c[:5], theta).log_prob(x[:1])
    assert np.ptp((log_joint - network.head(x[:1], theta).log_prob(c[:5])).numpy()) < 1e-8


@pytest.mark.long
def test_the_committee_finds_noise_that_varies(seed):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (400, 1))
    y = X[:, 0] + 0.2 * np.exp(X[:, 0]) * rng.normal(size=400)
    fitted = Regressor(Network(8), num_chains=8, random_state=seed).fit(X, y)
    _, spread = fitted.predict([[-0.6], [0.6]], return_std=True)
    # Some 200 rows tell of each log spread, to 1 / √400; the prior draws the two together.
    assert np.log(spread) == pytest.approx(np.log(0.2) + np.array([-0.6, 0.6]), abs=4.5 / 20)


@pytest.mark.long
@pytest.mark.parametrize(
    ("hidden", "rows", "layers"), [(None, 999, 1), (None, 1000, 2), (4, 1000, 1)]
)
def test_a_long_table_gets_a_second_layer(hidden, rows, layers):
    X = np.linspace(-1, 1, rows)[:, None]
    estimator = Classifier(Network(hidden), num_chains=1, num_warmup=0, num_samples=1)
    with pytest.warns(ConvergenceWarning):
        estimator.fit(X, X[:, 0] > 0)
    assert sum(name.startswith("bias") for name in estimator.posterior_.samples) == layers + 1
    assert estimator.process.hidden == hidden


@pytest.mark.long
def test_relu_units_carry_a_slope_beyond_the_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (200, 1))
    y = 2 * np.abs(x[:, 0]) - 1 + rng.normal(0, 0.05, 200)
    fitted = Regressor(Network(8, activation="relu"), "map", random_state=0).fit(x, y)
    mean, std = fitted.predict(np.array([[-1.2], [0.0], [0.5], [1.2]]), return_std=True)
    assert mean == pytest.approx([1.4, -1, 0, 1.4], abs=0.1)
    assert (std > 0.01).all() and (std < 0.25).all()


@pytest.mark.long
def test_noise_does_not_vanish_where_most_targets_are_equal(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 5))
    y = (rng.random(700) < 0.15) * rng.gamma(4, 1, 700)
    fitted = Regressor(num_chains=8, num_warmup=100, num_samples=100, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted.fit(x[:200], y[:200])
    fitted.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.predict(x[200:], return_std=True)[1].min() >= 0.1 * y[:200].std()
    assert -loaded.log_predictive(x[200:], y[200:]).mean() < 10


def test_threshold_units_predict_but_refuse_gradients():
    network, x = Network(hidden=2, activation="sign"), torch.tensor([[-1.0], [0.0], [1.0]]).double()
    assert network.potentials(x, THREE_CLASSES).tolist() == [[-1, 1], [1, 1], [1, -1]]
    with pytest.raises(ValueError, match="version_space"):
        Classifier(network).fit(x.numpy(), [0, 1, 0])


@pytest.mark.parametrize(
    ("rows", "inputs", "width"),
    [(4999, 5, 16), (5000, 5, 32), (300_000, 5, 48), (5000, 10_000, 16)],
)
def test_a_long_table_widens_the_default_network_but_not_past_the_limit(rows, inputs, width):
    x, c = torch.zeros(1).expand(rows, inputs), torch.arange(rows) % 2
    chosen = Network().for_data(x, c, Sizes(inputs, 2), torch.ones(1))
    assert chosen.hidden == (width, width)
