"""Guides against closed forms, enumeration and quadrature."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive

import ppmodels as pp
from ppmodels.inversion.supports import kind_of, limits_of

pytestmark = pytest.mark.filterwarnings("error")


def invert(model, *args, causes=("c",), effects=("x",), **options):
    return pp.invert(model, *args, causes=causes, effects=effects, progress=False, **options)


def simulate(model, rows):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        found = Predictive(model, num_samples=rows)()
    return {name: x.squeeze(1) if x.ndim > 1 else x for name, x in found.items()}


S = torch.tensor([[1.0, 0.9], [0.5, -0.2], [2.0, 2.1]])


def linear():
    c = pyro.sample("c", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    nuisance = pyro.sample("nuisance", dist.Normal(torch.zeros(3), 0.3).to_event(1))
    pyro.sample("x", dist.Normal(S @ c + nuisance, 0.4).to_event(1))


@pytest.mark.long
def test_a_linear_guide_reaches_the_closed_form_as_rows_grow(seed):
    test = simulate(linear, 200)
    covariance = torch.linalg.inv(S.T @ S / 0.25 + torch.eye(2))
    exact = dist.MultivariateNormal(test["x"] @ S / 0.25 @ covariance, covariance)
    guides = [invert(linear, rows=rows, seed=seed) for rows in (250, 10_000)]
    few, many = ((g.log_prob(test, test) - exact.log_prob(test["c"])).abs().mean() for g in guides)
    assert many < 0.04 and many < few / 2
    draws = guides[1].sample({"x": test["x"][0]}, 20_000)["c"]
    assert draws.shape == (20_000, 2) and draws.dtype == torch.float32
    torch.testing.assert_close(draws.mean(0), exact.mean[0], atol=0.04, rtol=0)
    torch.testing.assert_close(draws.T.cov(), covariance, atol=0.02, rtol=0)
    before, after = (g.uncertainty({"x": test["x"][:20]}).mean() for g in guides)
    assert 0 < after < before / 10


def test_a_posterior_may_be_far_narrower_than_its_prior(seed):
    def model():
        c = pyro.sample("c", dist.Uniform(0.0, torch.tensor(1e9, dtype=torch.float64)))
        pyro.sample("x", dist.Normal(c * 1e-12, 1e-9))

    found = invert(model, seed=seed).summary({"x": 3e-4}).loc["c"]
    assert found["mean"] == pytest.approx(3e8, abs=200)
    assert found["sd"] == pytest.approx(1000, rel=0.1)


@pytest.mark.long
def test_discrete_causes_match_enumeration(seed):
    classes, counts = dist.Categorical(torch.tensor([0.5, 0.0, 0.2, 0.3])), dist.Poisson(2.0)

    def effect(k, n):
        return dist.Normal(torch.stack([k + n, k - 0.5 * n], -1), 1.0).to_event(1)

    def model():
        pyro.sample("x", effect(pyro.sample("k", classes), pyro.sample("n", counts)))

    guide = invert(model, causes=["n", "k"], rows=600, seed=seed)
    k, n = torch.cartesian_prod(torch.arange(4), torch.arange(25)).T
    divergences = []
    for x in simulate(model, 20)["x"]:
        p = (classes.log_prob(k) + counts.log_prob(n) + effect(k, n * 1.0).log_prob(x)).softmax(0)
        q = guide.log_prob({"k": k, "n": n}, {"x": x}).exp()
        assert q.sum() == pytest.approx(1, abs=1e-3) and not q[k == 1].any()
        divergences.append((p.xlogy(p) - p.xlogy(q))[k != 1].sum())
    assert np.mean(divergences) < 0.07
    draws = guide.sample({"x": x}, 10_000)
    assert draws["k"].dtype == torch.int64
    shares = torch.bincount(25 * draws["k"] + draws["n"].long(), minlength=100) / 10_000
    assert (shares - q).abs().max() < 0.02
    corrected = guide.correct({"x": x}, 10_000)
    shares = torch.bincount(25 * corrected.samples["k"] + corrected.samples["n"].long(), None, 100)
    assert (shares / 10_000 - p).abs().max() < 0.03 and corrected.pareto_k == 0
    outside = {"k": [4, 0, 0], "n": [1, -1, 0.5]}
    assert guide.log_prob(outside, {"x": x}).tolist() == [-math.inf] * 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("prior", "x"),
    [
        (dist.Bernoulli(0.3), 0.5),
        pytest.param(dist.OneHotCategorical(torch.ones(3)), [0.4] * 3, marks=pytest.mark.slow),
    ],
    ids=["flag", "indicators"],
)
def test_an_effect_that_favours_no_class_leaves_the_prior(prior, x, monkeypatch, seed):
    monkeypatch.setattr("ppmodels.inversion.factors._DRAWS", 32)

    def model():
        pyro.sample("x", dist.Normal(pyro.sample("c", prior), 0.6).to_event())

    guide = invert(model, rows=400, seed=seed)
    assert (guide.sample({"x": x}, 4000)["c"].mean(0) - prior.mean).abs().max() < 0.12
    every = {"c": prior.enumerate_support()}
    assert guide.log_prob(every, {"x": x}).exp().sum() == pytest.approx(1)


def two_modes(x=None):
    share = pyro.sample("c", dist.Beta(2.0, 1.0))
    pyro.sample("x", dist.Normal((4 * share - 2) ** 2, 0.2), obs=x)


def by_quadrature(x):
    """A grid, the posterior density on it, and the log evidence."""
    grid = (torch.arange(2000) + 0.5) / 2000
    joint = 2 * grid * dist.Normal((4 * grid - 2) ** 2, 0.2).log_prob(torch.tensor(x)).exp()
    return grid, joint / joint.mean(), float(joint.mean().log())


@pytest.fixture(scope="module")
def bimodal():
    return invert(two_modes)


@pytest.mark.long
@pytest.mark.parametrize("x", [1.0, 2.0, 3.9])
def test_both_modes_have_their_shares_and_the_density_integrates_to_one(bimodal, x):
    grid, exact, _ = by_quadrature(x)
    density = bimodal.log_prob({"c": grid}, {"x": x}).exp()
    assert density.mean() == pytest.approx(1, abs=2e-3)
    assert ((density - exact) * (grid > 0.5)).mean().abs() < 0.08
    assert (density - exact).abs().mean() < 0.3
    draws = bimodal.sample({"x": x}, 10_000)["c"]
    assert draws.min() > 0 and draws.max() < 1
    shares = torch.histc(draws, 40, 0, 1) / 10_000
    assert (shares - density.view(40, -1).mean(1) / 40).abs().max() < 0.02
    assert bimodal.log_prob({"c": [-0.01, 1.01, math.nan]}, {"x": x}).isneginf().all()


@pytest.mark.long
def test_importance_weights_give_the_evidence_and_the_relative_entropy(bimodal):
    grid, exact, log_evidence = by_quadrature(2.0)
    log_q = bimodal.log_prob({"c": grid}, {"x": 2.0})
    found = bimodal.correct({"x": 2.0}, 8000)
    assert abs(found.log_evidence.value - log_evidence) < 4 * found.log_evidence.standard_error
    assert abs(found.G.value + (exact.xlogy(exact) - exact * log_q).mean()) < 4 * found.G[1]
    assert max(found.G.standard_error, found.log_evidence.standard_error) < 0.005
    assert abs(found.samples["c"].mean() - (grid * exact).mean()) < 0.015
    assert found.effective_size > 7000


@pytest.mark.long
def test_the_checks_pass_a_right_guide_and_fail_a_wrong_one(bimodal):
    assert bimodal.check(300, progress=False).is_calibrated

    def noisier():
        c = pyro.sample("c", dist.Beta(2.0, 1.0))
        pyro.sample("x", dist.Normal((4 * c - 2) ** 2, 0.8))

    pairs = Predictive(noisier, num_samples=600, parallel=True)()
    is_familiar = (pairs["x"] > 0) & (pairs["x"] < 4)
    wrong = bimodal.check({name: x[is_familiar] for name, x in pairs.items()})
    assert not wrong.is_calibrated and wrong.to_frame()["within_90"].max() < 0.8


@pytest.mark.long
def test_the_verdict_compares_the_two_methods_on_the_same_pairs():
    test = simulate(linear, 300)
    guides = {m: invert(linear, rows=250, method=m) for m in ("committee", "map")}
    verdict = guides["map"].verdict(test, progress=False)
    for method, guide in guides.items():
        assert getattr(verdict, method).value == pytest.approx(
            -guide.log_prob(test, test).mean().item()
        )
    assert verdict.difference.value == pytest.approx(verdict.map.value - verdict.committee.value)
    with pytest.raises(ValueError, match="no members"):
        guides["map"].uncertainty(test)


@pytest.mark.long
def test_heavy_tails_do_no_harm(seed):
    def model():
        c = pyro.sample("c", dist.Cauchy(0.0, 1.0))
        pyro.sample("x", dist.Cauchy(c, 0.1))

    guide, test = invert(model, rows=500, seed=seed), simulate(model, 400)
    c, x = test["c"], test["x"]
    exact = dist.Cauchy(0.0, 1.0).log_prob(c) + dist.Cauchy(c, 0.1).log_prob(x)
    exact -= dist.Cauchy(0.0, 1.1).log_prob(x)
    assert (exact - guide.log_prob(test, test)).mean() < 0.15


def hierarchy():
    a = pyro.sample("a", dist.Uniform(1.0, 2.0))
    return pyro.sample("c", dist.Uniform(-a.sqrt(), a**2))


PRIORS = {
    "positive": dist.Gamma(3.0, 2.0),
    "crowded at its ends": dist.Beta(0.5, 0.5),
    "above a limit": dist.Pareto(2.0, 3.0),
    "angle": dist.VonMises(3.0, 1.0),
    "simplex": dist.Dirichlet(torch.tensor([2.0, 3.0, 4.0])),
    "correlations": dist.LKJCholesky(2, 3.0),
    "matrix": dist.Uniform(torch.tensor([[0.0], [5.0]]), 6.0).to_event(2),
}


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
@pytest.mark.long
def test_draws_keep_to_the_support_and_follow_the_density(prior, filters_only, seed):
    def model():
        c = pyro.sample("c", prior)
        pyro.sample("x", dist.Normal(c.sum().clamp(max=4), 3.0))

    guide = invert(model, seed=seed)
    draws = guide.sample({"x": 1.0}, 4000)
    assert draws["c"].shape[1:] == prior.shape() and prior.support.check(draws["c"]).all()
    # The prior integrates to one, and so E_q[p / q] is 1 only if q is the density of the draws.
    ratios = (prior.log_prob(draws["c"]) - guide.log_prob(draws, {"x": 1.0})).exp()
    assert ratios.mean() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    ("base", "transform", "lower", "upper"),
    [
        (dist.Uniform(-1.0, 1.0), dist.transforms.ExpTransform(), 1 / math.e, math.e),
        (dist.Beta(1.0, 2.0), dist.transforms.AffineTransform(2.0, 3.0), 2, 5),
        (dist.Exponential(1.0), dist.transforms.AffineTransform(2.0, -1.0), -math.inf, 2),
    ],
)
def test_a_transformed_prior_keeps_the_limits_of_its_base(
    base, transform, lower, upper, filters_only
):
    def model():
        c = pyro.sample("c", dist.TransformedDistribution(base, [transform]))
        pyro.sample("x", dist.Normal(c, 1.0))

    guide = invert(model, rows=200)
    draws = guide.sample({"x": 2.0})["c"]
    assert lower < draws.min() and draws.max() < upper
    log_q = guide.log_prob({"c": [upper - 0.01, upper + 0.01]}, {"x": 2.0})
    assert log_q.isfinite().tolist() == [True, False]


def test_a_shifted_count_is_a_count():
    prior = dist.TransformedDistribution(dist.Poisson(2.0), dist.transforms.AffineTransform(1, 1))
    site = pyro.poutine.trace(lambda: pyro.sample("c", prior)).get_trace().nodes["c"]
    assert kind_of(site) == "count" and limits_of(site) == (1, math.inf)


@pytest.mark.long
def test_limits_may_follow_another_cause(filters_only, tmp_path):
    def model():
        pyro.sample("x", dist.Normal(hierarchy(), 1.0))

    guide = invert(model, causes=["c", "a"])
    draws = guide.sample({"x": 2.0}, 4000)
    a, c = draws["a"], draws["c"]
    assert ((-a.sqrt() < c) & (c < a**2)).all() and (a**2 - c).min() < 0.01
    ratios = (-guide.log_prob(draws, {"x": 2.0})).exp() * (c > 0)
    assert ratios.mean() == pytest.approx(7 / 3, rel=0.08)  # the area under a²
    assert guide.log_prob({"a": 1.1, "c": 2.0}, {"x": 2.0}) == -math.inf
    guide.save(path := tmp_path / "guide")
    with pytest.raises(ValueError, match="limits of 'c' follow other causes"):
        pp.Guide.load(path)
    assert pp.Guide.load(path, model).sample({"x": 2.0}, 4000)["c"].equal(c)


def test_limits_that_follow_a_latent_become_the_widest_that_it_allows(filters_only):
    def model():
        pyro.sample("x", dist.Normal(hierarchy(), 1.0))
        pyro.sample("free", dist.Uniform(0.0, pyro.sample("top", dist.LogNormal(0.0, 1.0))))

    guide = invert(model, causes=["c", "free"])
    edges = {"c": [-1.42, -1.41, 3.999, 4.001, 0.0, 0.0], "free": [1, 1, 1, 1, 1e4, -0.1]}
    is_possible = guide.log_prob(edges, {"x": 1.0}).isfinite()
    assert is_possible.tolist() == [False, True, True, False, True, False]


@pytest.mark.long
def test_exchangeable_rows_are_found_and_summarised_without_loss(filters_only, seed):
    def model(x=None):
        c = pyro.sample("c", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 60):
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(c * u, 1.0), obs=x)

    guide, test = (
        invert(model, torch.zeros(60), effects=["u", "x"], seed=seed),
        simulate(model, 200),
    )
    precision = 1 + test["u"].square().sum(1)
    exact = dist.Normal((test["u"] * test["x"]).sum(1) / precision, precision.rsqrt())
    log_q = guide.log_prob(test, test)
    assert (exact.log_prob(test["c"]) - log_q).mean() < 0.08
    flipped = {name: test[name].flip(1) for name in ("u", "x")}
    torch.testing.assert_close(guide.log_prob(test, flipped), log_q)


def test_rows_with_causes_of_their_own_are_not_taken_as_exchangeable(seed):
    def model():
        c = pyro.sample(
            "c", dist.Normal(pyro.sample("mean", dist.Normal(0.0, 1.0)), 0.3).expand([3])
        )
        pyro.sample("x", dist.Normal(c, 1.0))

    means = invert(model, seed=seed).summary({"x": [-2.0, 0.0, 2.0]})["mean"]
    assert means["c[2]"] - means["c[0]"] == pytest.approx(4 * 0.09 / 1.09, abs=0.12)


def autoregression():
    c, noise = pyro.sample("c", dist.Uniform(-0.8, 0.8)), torch.randn(80)
    steps = [noise[0]]
    for each in noise[1:]:
        steps.append(c * steps[-1] + each)
    pyro.deterministic("x", torch.stack(steps))


@pytest.mark.long
@pytest.mark.parametrize(
    ("summary", "least", "most"),
    [
        ("auto", -1.2, -0.85),
        (lambda x: x[1:] @ x[:-1] / (x @ x), -1.2, -0.85),
        ("rows", 0.0, 0.6),  # which has only the variance to go by
    ],
    ids=["learnt", "supplied", "shuffled"],
)
def test_a_series_is_summarised(summary, least, most, filters_only, seed):
    """For long series the entropy of c is that of N(0, (1 − c²) / steps): about −0.95."""
    guide = invert(autoregression, summary=summary, seed=seed)
    assert least < guide.check(progress=False).E.value < most


def test_a_process_is_inverted_at_its_theta(seed):
    A, N = np.array([[2.0]]), 0.5 * np.eye(2)
    theta, sizes = (
        pp.Linear.theta_from_model(np.array([[1.0], [-0.5]]), N, A),
        pp.Sizes(2, targets=1),
    )
    test = pp.Linear().simulate(500, sizes, theta, seed=5)
    guide = pp.invert(pp.Linear(), theta, sizes, rows=4000, seed=seed, progress=False)
    log_q = guide.log_prob({"c": test.c}, {"x": test.x})
    assert (log_q - test.posterior.log_prob(test.c)).abs().mean() < 0.04
    assert -0.005 < guide.correct({"x": test.x[0]}).G.value < 0.001


def test_an_observation_unlike_the_simulations_gets_a_warning():
    guide = invert(linear)
    guide.log_prob(*[simulate(linear, 200)] * 2)
    for x in ([50.0, 0.0, 0.0], [2.5, 0.0, -3.0]):  # the second is ordinary in each element alone
        with pytest.warns(UserWarning, match="unlike anything that was simulated"):
            assert guide.sample({"x": x})["c"].isfinite().all()
