"""A plain Pyro model(x, y=None) in the estimators and in compare, against closed forms."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroSample
from scipy import special, stats

import ppmodels as pp

QUIET = {"progress": False, "random_state": 0}
SHORT = QUIET | {"num_chains": 8, "num_warmup": 150, "num_samples": 256}
GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(3, 2, (40, 2))
Y = 70 + X @ [2.0, -1.0] + GENERATOR.normal(0, 2, 40)
FLAG = GENERATOR.random(40) < special.expit(X[:, 0] - 3)
NEW = np.array([[0.0, 0.0], [3.0, 3.0], [9.0, -2.0]])


def line(x, y=None, noise=2.0):
    """Its names are those that a process keeps for itself, and its constants are float32."""
    slope = pyro.sample("c", dist.Normal(torch.zeros(2), 3.0).to_event(1))
    level = pyro.sample("rows", dist.Normal(60.0, 10.0))
    mean = pyro.deterministic("mean", level + x @ slope)
    with pyro.plate("data", len(x)):
        pyro.sample("x", dist.Normal(mean, noise), obs=y)


def line_as_one_event(x, y):
    with pyro.plate("columns", 2):
        slope = pyro.sample("slope", dist.Normal(0.0, 3.0))
    level = pyro.sample("level", dist.Normal(60.0, 10.0))
    pyro.sample("y", dist.Normal(level + x @ slope, 2.0).to_event(1), obs=y.float())


class LineModule(PyroModule):
    def __init__(self):
        super().__init__()
        self.layer = PyroModule[torch.nn.Linear](2, 1)
        self.layer.weight = PyroSample(dist.Normal(0.0, 3.0).expand([1, 2]).to_event(2))
        self.layer.bias = PyroSample(dist.Normal(60.0, 10.0).expand([1]).to_event(1))

    def forward(self, x, y=None):
        mean = self.layer(x)
        with pyro.plate("data", x.shape[0]):
            pyro.sample("y", dist.Normal(mean, 2.0).to_event(1), obs=y)


def exact_line():
    """The predictive mean and standard deviation at NEW, and the log evidence."""
    design, new = (np.column_stack([rows, np.ones(len(rows))]) for rows in (X, NEW))
    centre, prior = np.array([0, 0, 60.0]), np.diag([9, 9, 100.0])
    marginal = design @ prior @ design.T + 4 * np.eye(len(X))
    gain = np.linalg.solve(marginal, design @ prior).T
    variance = np.diag(new @ (prior - gain @ design @ prior) @ new.T) + 4
    evidence = stats.multivariate_normal(design @ centre, marginal).logpdf(Y)
    return new @ (centre + gain @ (Y - design @ centre)), np.sqrt(variance), evidence


@pytest.mark.parametrize(
    "model", [line, line_as_one_event, LineModule()], ids=["plate", "event", "module"]
)
def test_laplace_is_exact_for_a_line_however_it_is_written(model, tmp_path):
    mean, std, evidence = exact_line()
    fit = pp.Regressor(model, "laplace", **QUIET).fit(X, Y)
    np.testing.assert_allclose(fit.predict(NEW, return_std=True), [mean, std], atol=5e-3)
    assert fit.evidence_.log_evidence == pytest.approx(evidence, abs=1e-3)
    fit.save(tmp_path / "line")
    loaded = pp.load(tmp_path / "line", process=model)
    np.testing.assert_array_equal(loaded.predict(NEW), fit.predict(NEW))
    assert loaded.process is model
    assert not list(pyro.get_param_store())
    with pytest.raises(ValueError, match="Pyro model, whose code"):
        pp.load(tmp_path / "line")
    with pytest.raises(ValueError, match="cannot be loaded"):
        pp.load(tmp_path / "line", process=partial(line, noise=3.0))


@pytest.mark.long
@pytest.mark.parametrize("method", ["committee", "map", "ensemble", "variational"])
def test_every_method_finds_the_line(method):
    mean, std, _ = exact_line()
    options = SHORT if method == "committee" else QUIET | {"autoguide": "full"}
    fit = pp.Regressor(lambda x, y=None: line(x, y), method, **options).fit(X, Y)
    found, spread = fit.predict(NEW, return_std=True)
    assert (abs(found - mean) < 0.15 * std).all()
    if method in ("committee", "variational"):
        np.testing.assert_allclose(spread, std, rtol=0.08)


def test_early_stopping_comes_within_the_noise_of_the_line():
    fit = pp.Regressor(line, "early_stopping", **QUIET).fit(X, Y)
    assert np.mean((fit.predict(X) - 70 - X @ [2.0, -1.0]) ** 2) < 2.0**2


def logistic(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=slope * (x[:, 0] - 3)), obs=y)


def counts(x, y=None):
    rate = pyro.sample("rate", dist.Gamma(2.0, 0.5))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Poisson(rate), obs=y)


@pytest.mark.long
def test_a_bernoulli_committee_matches_quadrature():
    slopes = np.linspace(-3, 6, 2001)[:, None]
    fits = stats.bernoulli.logpmf(FLAG, special.expit(slopes * (X[:, 0] - 3))).sum(1)
    weights = special.softmax(fits + stats.norm.logpdf(slopes[:, 0], 0, 2))
    fit = pp.Classifier(logistic, **SHORT).fit(X, np.where(FLAG, "yes", "no"))
    expected = weights @ special.expit(slopes * (NEW[:, 0] - 3))
    np.testing.assert_allclose(fit.predict_proba(NEW)[:, 1], expected, atol=0.01)


@pytest.mark.long
def test_a_categorical_mode_is_the_dirichlet_mode():
    class Die:
        def model(self, x, y=None):
            chances = pyro.sample("chances", dist.Dirichlet(2 * torch.ones(3)))
            pyro.sample("face", dist.Categorical(chances), obs=y)

    y = np.repeat([1, 2, 3], [20, 15, 5])
    fit = pp.Classifier(Die().model, "map", **QUIET).fit(X, y)
    np.testing.assert_allclose(fit.predict_proba(NEW[:1])[0], np.array([21, 16, 6]) / 43, atol=1e-3)


@pytest.mark.long
def test_compare_takes_a_count_model_as_a_regression(small_forests, tmp_path):
    y, test = np.random.default_rng(0).poisson(2.0, (2, 40))
    lengths = {name: SHORT[name] for name in ("num_chains", "num_warmup", "num_samples")}
    result = pp.compare(counts, X, y, test=(X + 1, test), progress=False, **lengths)
    shape, rate = 2 + y.sum(), 0.5 + len(y)
    assert result.task == "regress"
    exact = -stats.nbinom.logpmf(test, shape, rate / (rate + 1)).mean()
    assert result.methods["committee"].log_loss == pytest.approx(exact, abs=0.01)
    assert result.methods["laplace"].log_loss == pytest.approx(exact, abs=0.02)
    at_mode = -stats.poisson.logpmf(test, (shape - 1) / rate).mean()
    assert result.methods["map"].log_loss == pytest.approx(at_mode, abs=1e-3)
    result.methods["map"].estimator.save(tmp_path / "counts")
    assert pp.load(tmp_path / "counts", counts).predict(NEW) == pytest.approx(
        (shape - 1) / rate, 1e-3
    )


@pytest.mark.long
def test_the_evidence_ranks_a_list_of_models():
    ranking = pp.rank_by_evidence([partial(line, noise=9.0), line], X, Y, progress=False)
    assert list(ranking.estimators) == ["line(noise=9.0)", "line"]
    assert ranking.best.evidence_.log_evidence == pytest.approx(exact_line()[2], abs=1e-3)


@pytest.mark.long
def test_a_hierarchical_mode_does_not_collapse():
    def schools(x, y=None):
        spread = pyro.sample("spread", dist.HalfCauchy(0.2))
        noise = pyro.sample("noise", dist.HalfNormal(5.0))
        with pyro.plate("schools", 20):
            effect = pyro.sample("effect", dist.Normal(0.0, spread))
        with pyro.plate("pupils", len(x)):
            pyro.sample("score", dist.Normal(effect[x[:, 0].long()], noise), obs=y)

    generator, school = np.random.default_rng(0), np.tile(np.arange(20), 4)
    y = generator.normal(0, 3, 20)[school] + generator.normal(0, 2, 80)
    fit = pp.Regressor(schools, "map", **QUIET).fit(school[:, None], y)
    means, noise = y.reshape(4, 20).mean(0), y.reshape(4, 20).var(0, ddof=1).mean()
    shrunk = means * (1 - noise / 4 / np.mean(means**2))  # empirical Bayes
    np.testing.assert_allclose(fit.predict(np.arange(20)[:, None]), shrunk, rtol=0.05)


@pytest.mark.long
def test_a_student_t_head_ignores_an_outlier_and_predicts_even_without_a_mean():
    def robust(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 100.0))
        tails = pyro.sample("tails", dist.Uniform(0.3, 1.5))
        pyro.sample("y", dist.StudentT(tails, level, 1.0), obs=y)

    y = np.append(50 + np.linspace(-1, 1, 39), 1e4)
    fit = pp.Regressor(robust, **SHORT).fit(X, y)
    np.testing.assert_allclose(fit.predict(NEW), 50, atol=0.05)


def faulty(x, fault, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, y.std() if fault == "prior" else 1.0))
    mean = slope * (x[:, 0] - x[:, 0].mean() if fault == "centred" else x[:, 0])
    if fault == "parameter":
        mean = mean + pyro.param("level", torch.zeros(()))
    with pyro.plate("data", 40 if fault == "plate" else len(x)):
        if fault == "latent":
            mean = pyro.sample("own", dist.Normal(mean, 1.0))
        if fault == "twice":
            pyro.sample("x", dist.Normal(slope, 1.0), obs=x[:, 1])
        if fault == "factor":
            pyro.factor("extra", mean)
        mean = mean[:, None] if fault == "column" else mean
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y.log() if fault == "log" else y)


@pytest.mark.parametrize(
    ("fault", "message"),
    {
        "latent": "'own' changes shape with the rows",
        "twice": r"one observed site.*\['x', 'y'\]",
        "centred": "'y' depends on other rows",
        "prior": "'slope' depends on other rows, or on y",
        "factor": "'extra' depends on other rows",
        "parameter": "'level' has no prior",
        "column": "squeeze",
        "plate": r"Size its plate by len\(x\)",
        "log": "must observe y itself",
    }.items(),
)
@pytest.mark.filterwarnings("ignore:std")
def test_a_model_that_cannot_predict_new_rows_is_refused(fault, message):
    with pytest.raises(ValueError, match=message):
        pp.Regressor(partial(faulty, fault=fault)).fit(X, Y)
    assert not list(pyro.get_param_store())


def test_the_head_must_suit_the_task():
    with pytest.raises(ValueError, match="Use a Regressor"):
        pp.Classifier(counts).fit(X, FLAG)
    with pytest.raises(ValueError, match="has 2 classes, but y has 3"):
        pp.Classifier(logistic).fit(X, np.arange(40) % 3)
