"""Fits by minibatches, against closed forms and against fits that read every row."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from joblib import parallel_config
from sklearn.linear_model import LogisticRegression

import ppmodels as pp
from ppmodels.estimators.training import Settings, Training
from ppmodels.inference.networks.batch_plan import plan_batches
from ppmodels.inference.networks.batches import dealt

ROWS, BATCH, PRIOR, NOISE = 3001, 50, 30.0, 0.5
QUIET = {"progress": False, "random_state": 0}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def line(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, PRIOR).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


def logistic(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, PRIOR).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


@pytest.fixture(scope="module")
def awkward():
    """Sorted by y, with years beside an intercept, a category of three rows, and weights."""
    generator = np.random.default_rng(0)
    years, tails = generator.uniform(1990, 2020, ROWS), generator.standard_t(2, ROWS)
    X = np.column_stack([np.ones(ROWS), years, tails, np.arange(ROWS) < 3])
    y = X @ [-20, 0.01, 1, 25] + NOISE * generator.normal(size=ROWS)
    weights = generator.choice([0.5, 1, 3, 40], ROWS, p=[0.3, 0.5, 0.19, 0.01])
    covariance = np.linalg.inv(X.T * weights @ X / NOISE**2 + np.eye(4) / PRIOR**2)
    mean, order = covariance @ (X.T * weights) @ y / NOISE**2, y.argsort()
    return (X[order], y[order], weights[order]), mean, covariance


def whitened(posterior, mean, covariance):
    draws = posterior.samples["w"].flatten(0, 1).numpy()
    return np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)


def row_model(process, x, c, weights=None, **settings):
    classes = None if c.is_floating_point() else int(c.max()) + 1
    sizes = pp.Sizes(x.shape[1], classes)
    return Training(process, sizes, x, c, 0.0, Settings(**settings), weights).row_model()


def test_every_row_counts_as_often_as_its_weight_and_none_stands_out():
    weights = torch.tensor([1.0] * 100 + [0.01, 300.0], dtype=torch.float64)
    deal = dealt([torch.arange(90), torch.arange(90, 102)], weights, 7, seed=0)
    counted = deal.rows.long().flatten().bincount(deal.shares.flatten()) / len(deal.rows)
    torch.testing.assert_close(counted, weights)
    assert deal.shares.max() / len(deal.rows) < 1.5 * weights.mean()
    assert deal.rows[deal.parts[0]].max() == 89 and deal.rows[deal.parts[1]].min() == 90


def targets(likelihood, x):
    if likelihood == "categorical":
        return x[:, 0].abs().long().clamp(max=2)
    if likelihood == "multivariate_normal":
        return x.flip(1)
    is_count = likelihood in ("poisson", "negative_binomial", "zero_inflated")
    return (2 * x[:, 0].abs()).floor() if is_count else x[:, 0].exp()


OTHER_LIKELIHOODS = ("student_t", "lognormal", "poisson", "negative_binomial", "zero_inflated")


@pytest.mark.parametrize(
    ("likelihood", "backend"),
    [
        ("categorical", "torch"),
        ("normal", "native"),
        *(
            pytest.param(name, "native", marks=pytest.mark.slow)
            for name in (*OTHER_LIKELIHOODS, "mixture", "multivariate_normal", "categorical")
        ),
    ],
)
def test_the_batches_add_up_to_the_whole_tables_density(likelihood, backend):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(103, 2, generator=generator, dtype=torch.float64)
    c, weights = targets(likelihood, x), 0.1 + 3 * torch.rand(103, generator=generator).double()
    process = pp.Network(2, likelihood=likelihood)
    sizes = pp.Sizes(2, 3 if likelihood == "categorical" else None, 2 if c.ndim == 2 else None)
    settings = Settings(batch_size=10, backend=backend)
    model = Training(process, sizes, x, c, 0.0, settings, weights).row_model()
    plan = plan_batches(replace(model, needs_float64=True))
    batches, whole = plan.compile(plan.sample.engine(plan.sample.joint())), model.joint()
    z = 0.3 * torch.randn(2, whole.size, generator=generator, dtype=torch.float64)
    sums, value = batches.sums(z), whole(leaf := z[1].clone().requires_grad_())
    assert batches.density.backend == backend and batches.size == 10
    torch.testing.assert_close(sums.log_density[1], value.detach())
    torch.testing.assert_close(sums.gradient[1], torch.autograd.grad(value, leaf)[0])


@pytest.mark.parametrize(
    ("process", "rows", "pays"),
    [
        (pp.Network((16, 16)), 2000, False),
        (pp.Network((16, 16)), 20_000, True),
        (pp.Network((128, 128)), 600, True),
        (pp.Network(()), 20_000, False),
    ],
)
def test_minibatches_are_chosen_by_the_work(process, rows, pays):
    x = torch.randn(rows, 5, generator=torch.Generator().manual_seed(0))
    assert (plan_batches(row_model(process, x, (x[:, 0] > 0).long())) is not None) == pays


def test_a_batch_of_every_row_turns_them_off():
    x = torch.zeros(20_000, 5)
    assert plan_batches(row_model(pp.Network(32), x, x[:, 0], batch_size=20_000)) is None


class Coupled(pp.Network):
    def potentials(self, x, theta):
        return super().potentials(COUPLINGS[self.coupling](x), theta)


COUPLINGS = {
    "mean": lambda x: x - x.mean(0),
    "neighbour": lambda x: x + x.roll(1, 0),
    "place": lambda x: x + torch.arange(len(x))[:, None] / 1e4,
}


@pytest.mark.parametrize("coupling", COUPLINGS)
def test_rows_that_depend_on_each_other_are_never_taken_in_batches(coupling):
    x = torch.randn(20_000, 5, generator=torch.Generator().manual_seed(0))
    (process := Coupled((16, 16))).coupling = coupling
    assert plan_batches(row_model(process, x, x[:, 0])) is None
    with pytest.raises(ValueError, match="not a sum over the rows"):
        plan_batches(row_model(process, x, x[:, 0], batch_size=100))


@pytest.mark.parametrize("term", ["factor", "latent"])
def test_a_term_for_each_row_that_is_not_data_is_refused(term):
    def model(x, c, sizes):
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            if term == "factor":
                pyro.factor("penalty", -(w * x[:, 0]).square())
            else:
                w = pyro.sample("own", dist.Normal(w, 1.0))
            pyro.sample("c", dist.Normal(w, 1.0), obs=c)

    x = torch.randn(300, 1, generator=torch.Generator().manual_seed(0))
    given = replace(row_model(pp.Network(1), x, x[:, 0], batch_size=30), model=model, start=None)
    with pytest.raises(ValueError, match="not a sum over the rows"):
        plan_batches(given)


@pytest.mark.long
def test_the_committee_of_a_line_is_its_exact_posterior(awkward, seed):
    data, mean, covariance = awkward
    fitted = pp.Regressor(line, batch_size=BATCH, progress=False, random_state=seed).fit(*data)
    posterior = fitted.posterior_.extended(1500)
    assert posterior.backend == "native" and posterior.diagnostics["batch_size"] == BATCH
    white = whitened(posterior, mean, covariance)
    np.testing.assert_allclose(white.mean(1), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(white), np.eye(4), atol=0.15)


@pytest.mark.long
def test_the_map_fit_is_the_mode_even_of_a_rare_class(awkward):
    (X, _, weights), _, _ = awkward
    X, generator = X[:, :3], np.random.default_rng(1)
    labels = generator.logistic(size=ROWS) > 5 + 0.05 * (X[:, 1] - 2005)
    fitted = pp.Classifier(logistic, "map", batch_size=BATCH, **QUIET).fit(X, labels, weights)
    peer = LogisticRegression(C=PRIOR**2, fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    expected = peer.fit(X, labels, weights).predict_proba(X)
    assert fitted.posterior_.diagnostics["batch_size"] == BATCH and labels.mean() < 0.02
    np.testing.assert_allclose(fitted.predict_proba(X), expected, rtol=0.01)


@pytest.mark.slow
def test_a_diagonal_guide_has_the_exact_mean_and_precisions(awkward):
    data, mean, covariance = awkward
    options = {"batch_size": BATCH, "num_samples": 4000, **QUIET}
    draws = pp.Regressor(line, "variational", **options).fit(*data).posterior_.samples["w"][0]
    widths = np.diag(np.linalg.inv(covariance)) ** -0.5
    np.testing.assert_allclose((draws.mean(0).numpy() - mean) / widths, 0, atol=0.3)
    # The last two widths rest on a few rows, which most steps do not see.
    np.testing.assert_array_less(abs(draws.std(0).numpy() / widths - 1), [0.05, 0.05, 0.2, 0.2])


def curve(rows, seed=0):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(rows, 3))
    truth = np.sin(2 * X[:, 0]) + X[:, 1].clip(-1, 1)
    return X, truth + 0.3 * generator.normal(size=rows), truth


@pytest.mark.parametrize(
    "method",
    [
        pytest.param("committee", marks=pytest.mark.long),
        pytest.param("map", marks=pytest.mark.long),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("laplace", "ensemble", "variational", "early_stopping")
        ),
    ],
)
def test_a_network_finds_the_curve_and_the_noise(method):
    (X, y, _), (X_new, _, truth) = curve(4500), curve(300, seed=1)
    order = y.argsort()
    fitted = pp.Regressor(pp.Network((10, 6)), method, batch_size=100, **QUIET)
    mean, std = fitted.fit(X[order], y[order]).predict(X_new, return_std=True)
    assert fitted.posterior_.diagnostics["batch_size"] == 100
    assert np.sqrt(np.mean((mean - truth) ** 2)) < 0.08
    assert np.median(std) == pytest.approx(0.3, rel=0.08)


@pytest.mark.slow
def test_a_fine_pattern_is_found_on_a_table_that_is_only_just_long():
    generator = np.random.default_rng(0)
    X = generator.uniform(-1, 1, (6000, 16))
    truth = 0.7 * np.cos(2 * np.pi * X[:, 0]) + 2 * X[:, 1] * X[:, 2]
    fitted = pp.Regressor(**QUIET).fit(X[:5000], (truth + generator.normal(size=6000))[:5000])
    assert "batch_size" in fitted.posterior_.diagnostics
    # Without the cosine, the error would be 0.5.
    assert np.sqrt(np.mean((fitted.predict(X[5000:]) - truth[5000:]) ** 2)) < 0.25


@pytest.mark.slow
def test_too_few_chains_for_exact_targets_are_told_to_be_more():
    X, _, truth = curve(1000)
    regressor = pp.Regressor(pp.Network((12, 12)), batch_size=40, num_chains=2, **QUIET)
    with pytest.warns(pp.ConvergenceWarning, match=r"more num_chains \(now 2\)"):
        regressor.set_params(num_warmup=8, num_samples=8).fit(X, truth)


@pytest.mark.slow
def test_a_seed_gives_one_committee_whatever_the_workers():
    X, y, _ = curve(1500)
    options = {"batch_size": 40, "num_chains": 11, "num_warmup": 8, "num_samples": 8, **QUIET}
    with parallel_config(backend="threading"):
        alone, shared = (
            pp.Regressor(pp.Network((12, 12)), n_jobs=n, **options).fit(X, y) for n in (1, 3)
        )
    np.testing.assert_array_equal(alone.votes(X[:20]), shared.votes(X[:20]))


@pytest.mark.slow
def test_the_torch_back_end_draws_the_same_posterior(awkward):
    data, mean, covariance = awkward
    options = {"batch_size": 400, "backend": "torch", "num_warmup": 60, "num_samples": 200}
    posterior = pp.Regressor(line, **options, **QUIET).fit(*data).posterior_
    white = whitened(posterior, mean, covariance)
    assert posterior.backend == "torch" and posterior.diagnostics["batch_size"] == 400
    np.testing.assert_allclose(white.mean(1), 0, atol=0.2)
    np.testing.assert_allclose(np.cov(white), np.eye(4), atol=0.3)


@pytest.mark.slow
def test_a_row_that_the_model_rules_out_is_reported():
    def positive(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Exponential((x @ w).exp()), obs=y)

    X, y, _ = curve(30_000)
    y = np.where(np.arange(len(y)) == 12_345, -1, abs(y))
    with pytest.raises(ValueError, match="support"):
        pp.Regressor(positive, batch_size=500, **QUIET).fit(X, y)
