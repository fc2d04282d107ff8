"""Every family keeps the contract."""

import json
import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from round_trip import reloaded
from scipy import stats
from sklearn.base import clone
from typer.testing import CliRunner

import ppmodels as pp
from ppmodels.cli.commands import app
from ppmodels.cli.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")

SHORT = {"num_chains": 4, "num_warmup": 100, "num_samples": 32, "progress": False}


class Case(NamedTuple):
    process: pp.Process
    sizes: pp.Sizes

    @property
    def backend(self):
        """Wall bounces branch on the data, so they have a compiler of their own."""
        return "numba" if isinstance(self.process, pp.Perceptron) else "native"


CASES = {
    "network-classes": Case(pp.Network(3), pp.Sizes(2, 3)),
    "network-vector": Case(pp.Network(3), pp.Sizes(2, targets=2)),
    "rbf-classes": Case(pp.RBF(4), pp.Sizes(2, 2)),
    "rbf-number": Case(pp.RBF(4), pp.Sizes(2)),
    "exact-number": Case(pp.ExactGibbs(pp.Network(2), draws=128), pp.Sizes(1)),
    "linear-classes": Case(pp.Linear(), pp.Sizes(2, 3)),
    "linear-vector": Case(pp.Linear(), pp.Sizes(3, targets=2)),
    "mixture-classes": Case(pp.Mixture(3), pp.Sizes(2, 2)),
    "mixture-number": Case(pp.Mixture(2), pp.Sizes(1)),
    "hmm-numbers": Case(pp.HMM(2), pp.Sizes(2, 2, steps=6)),
    "hmm-symbols": Case(pp.HMM(2), pp.Sizes(1, 2, steps=6, symbols=3)),
    "perceptron-hard": Case(pp.Perceptron(), pp.Sizes(3, 2)),
    "perceptron-noisy": Case(pp.Perceptron(noise=1.0), pp.Sizes(3, 2)),
}
# The rest of each case's methods are studies. Laplace contains a MAP fit.
QUICK_METHODS = {
    "network-classes": ("committee", "map", "ensemble", "early_stopping", "variational"),
    "network-vector": ("laplace",),
    "rbf-classes": ("committee", "map"),
    "rbf-number": ("laplace",),
    "exact-number": ("map",),
    "linear-classes": ("committee", "map"),
    "linear-vector": ("laplace",),
    "mixture-classes": ("committee", "map"),
    "mixture-number": ("laplace",),
    "hmm-numbers": ("committee",),
    "hmm-symbols": ("map",),
    "perceptron-hard": ("committee", "map", "ensemble", "bayes_point", "gibbs"),
    "perceptron-noisy": ("committee", "map", "bayes_point", "gibbs"),
}
FITS = [
    pytest.param(name, way, "conditional", marks=[pytest.mark.slow] * (way not in quick))
    for name, quick in QUICK_METHODS.items()
    for way in CASES[name].process.methods
] + [(name, "map", "joint") for name, case in CASES.items() if "joint" in case.process.objectives]


def baseline_loss(data):
    """E for the best guess that ignores x: class frequencies, or independent normals."""
    if data.sizes.classes:
        return -np.log(np.bincount(data.y)[data.y] / len(data.y)).mean()
    return np.log(2 * np.pi * np.e * data.y.var(0)).sum() / 2


def mild_theta(process, sizes, seed):
    """A draw from the prior. A Gibbs model with little noise would be slow to simulate."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        theta = process.prior(sizes)
    if "weight_out" in theta:
        theta["weight_out"] = (3 if sizes.classes else 1.5) * theta["weight_out"].sign()
        if "noise_scale" in theta:
            theta["noise_scale"] = torch.full_like(theta["noise_scale"], 1.3)
    return theta | {name: 0 * theta[name] for name in ("bias", "bias_out") if name in theta}


def informative(process, sizes):
    """Rows from the first θ of the prior at which x says much, but not everything, about c."""
    for seed in range(50):
        data = process.simulate(400, sizes, mild_theta(process, sizes, seed), seed=seed)
        gain = baseline_loss(data) - pp.cross_entropy(data.posterior, data.X, data.y).value
        if (sizes.classes is None or np.bincount(data.y, minlength=sizes.classes).min() > 60) and (
            0.2 < gain < 1.5
        ):
            return data
    pytest.fail("The prior never makes x informative.")


@pytest.fixture(scope="module")
def simulated():
    found = {}

    def simulate(name):
        if name not in found:
            found[name] = informative(*CASES[name])
        return found[name]

    return simulate


def test_every_family_of_the_command_line_has_a_case():
    assert {type(case.process).__name__ for case in CASES.values()} >= set(FAMILIES.values())


def test_every_case_is_fitted():
    assert QUICK_METHODS.keys() == CASES.keys()


def log_posterior_by_bayes_rule(process, x, theta, sizes):
    """Each c on a grid, and log Q(c|x) there as (grid, rows), from `cause` and `effect` alone."""
    if sizes.classes:
        grid, cell = torch.arange(sizes.classes), 1.0
    else:
        axis = torch.linspace(-6, 6, 25 if sizes.targets else 241, dtype=torch.float64)
        grid = torch.cartesian_prod(*[axis] * (sizes.targets or 1))
        cell = float(axis[1] - axis[0]) ** (sizes.targets or 1)
    effects = process.effect(grid, theta).log_prob(x[:, None]).T
    joint = process.cause(theta).log_prob(grid)[:, None] + effects
    return grid, joint.log_softmax(0) - np.log(cell)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in CASES if "perceptron" not in name])
def test_a_head_is_bayes_rule_on_the_cause_and_the_effect(name, simulated):
    (process, sizes), data = CASES[name], simulated(name)
    x, theta = data.x[:3], data.theta
    grid, expected = log_posterior_by_bayes_rule(process, x, theta, sizes)
    found = process.head(x, theta).log_prob(grid[:, None])
    is_likely = expected > -8
    if not sizes.classes:  # the grid may be too coarse to normalise a narrow posterior
        assert is_likely.sum(0).min() > 1
        found, expected = (each - each.logsumexp(0) for each in (found, expected))
    # ExactGibbs estimates Z(c) from one set of draws in its head, and another in its effect.
    tolerance = 0.05 if name == "exact-number" else 1e-8
    torch.testing.assert_close(found[is_likely], expected[is_likely], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["perceptron-hard", "perceptron-noisy"])
def test_a_perceptron_has_the_head_that_its_definition_gives(name, simulated):
    """x causes c, so there is nothing to invert."""
    process, data = CASES[name].process, simulated(name)
    a = (data.x @ data.theta["weight"] + data.theta["bias"]).numpy()
    expected = stats.norm.cdf(a / process.noise) if process.noise else a > 0
    np.testing.assert_allclose(process.head(data.x, data.theta).probs[:, 1], expected, atol=1e-12)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_a_family_simulates_from_the_model_that_its_head_inverts(name, simulated):
    (process, sizes), data = CASES[name], simulated(name)
    assert repr(clone(process)) == repr(process)
    assert len(data.X) == 400
    torch.testing.assert_close(process.prepare(data.X), data.x)
    head = process.head(data.x, data.theta)
    # If c really follows the head, it is as surprising as the head's own draws.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        excess = head.log_prob(head.sample()) - head.log_prob(data.c)
    assert excess.mean().abs() <= 4.5 * excess.std() / 400**0.5
    assert data.sizes == sizes


@pytest.mark.long
@pytest.mark.parametrize(("name", "method", "objective"), FITS)
def test_a_family_learns_by_each_of_its_methods(name, method, objective, simulated, tmp_path):
    (process, sizes), data = CASES[name], simulated(name)
    kind = pp.Classifier if sizes.classes else pp.Regressor
    estimator = clone(kind(process, method, objective=objective, random_state=0, **SHORT))
    if method == "variational":
        estimator.set_params(num_warmup=400)
    estimator.fit(data.X[:150], data.y[:150])
    X, y = data.X[150:], data.y[150:]
    assert estimator.posterior_.backend == CASES[name].backend
    assert estimator.sizes_ == sizes

    scores = estimator.log_predictive(X, y)
    if name == "perceptron-hard":
        assert estimator.score(X, y) > 0.9
    else:
        best = pp.cross_entropy(data.posterior, data.X, data.y).value
        assert -scores.mean() < best + 0.6 * (baseline_loss(data) - best)
    assert estimator.predict(X).shape == estimator.votes(X).shape[1:] == y.shape
    twin = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_allclose(twin.log_predictive(X[7:9], y[7:9]), scores[7:9], atol=1e-9)
    loaded = reloaded(estimator, tmp_path / "model")
    np.testing.assert_array_equal(loaded.log_predictive(X, y), scores)
    np.testing.assert_array_equal(loaded.votes(X[:5]), estimator.votes(X[:5]))


def as_table(X, y):
    if isinstance(X, np.ndarray):
        return pd.DataFrame(X).add_prefix("x").assign(label=y)
    tables = [
        pd.DataFrame(steps).add_prefix("x").assign(label=c) for steps, c in zip(X, y, strict=True)
    ]
    return pd.concat(tables, keys=range(len(y)), names=["sequence", "step"]).reset_index()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("network-classes", ["hidden=3"]),
        pytest.param("rbf-number", ["units=3"], marks=pytest.mark.slow),
        ("linear-classes", []),
        pytest.param(
            "mixture-classes", ["components=3", "covariance=spherical"], marks=pytest.mark.slow
        ),
        pytest.param("hmm-numbers", ["states=2"], marks=pytest.mark.slow),
        ("perceptron-noisy", []),
    ],
)
def test_a_family_runs_through_compare_on_the_command_line(name, settings, simulated, tmp_path):
    data, (training, test) = simulated(name), (tmp_path / "a.csv", tmp_path / "b.csv")
    for path, rows in ((training, slice(100)), (test, slice(100, 400))):
        as_table(data.X[rows], data.y[rows]).sample(frac=1, random_state=0).to_csv(
            path, index=False
        )
    arguments = [str(training), "--test", str(test), "--model", name.split("-")[0], "--json"]
    arguments += ["--method", "committee"] * (name != "linear-classes")
    settings = [*settings, "num_chains=4", "num_warmup=100", "num_samples=32"]
    done = CliRunner().invoke(app, ["compare", *arguments, *(f"--set={s}" for s in settings)])
    assert done.exit_code == 0, done.stderr
    result = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (result["rows"], result["test_rows"], result["backend"]) == (
        100,
        300,
        CASES[name].backend,
    )
    ours = {method: score for method, score in result["methods"].items() if not score["baseline"]}
    assert ours.keys() == {"committee", *["map", "laplace"] * (name == "linear-classes")}
    for score in ours.values():
        assert score["log_loss"] < baseline_loss(data) - 0.1
