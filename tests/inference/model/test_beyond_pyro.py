"""Models for which Pyro's NUTS is no reference, against formulas; and those that are refused."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import ppmodels as pp
from ppmodels.inference.model.batching import map_rows
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.model.starts import prior_draws


def T(values):
    return torch.tensor(values, dtype=torch.float64)


def with_a_support_for_each_state():
    with pyro.plate("rows", 2):
        is_wide = pyro.sample("is_wide", dist.Bernoulli(0.3))
        pyro.sample("x", dist.Uniform(-is_wide, T([1, 2]) + 2 * is_wide))


def test_a_latent_reaches_the_support_of_every_state():
    density, z = pp.log_density(with_a_support_for_each_state), T([[-2, 0], [0.9, 2], [-0.5, -3]])
    share, widths = z.sigmoid(), T([4, 5])
    x = widths * share - 1
    mixed = 0.3 / widths + 0.7 * ((x > 0) & (x < T([1, 2]))).double() / T([1, 2])
    torch.testing.assert_close(density.constrain(z)["x"], x)
    torch.testing.assert_close(density(z)[0], (mixed * widths * share * (1 - share)).log().sum(1))


def test_prior_draws_span_the_supports_of_the_states(seed):
    joint = LogJoint(with_a_support_for_each_state, ())
    x = map_rows(joint.latent_values, prior_draws(joint, 2000, seed))["x"][:, 0]
    wide, narrow = stats.uniform(-1, 4), stats.uniform(0, 1)
    assert stats.kstest(x, lambda x: 0.3 * wide.cdf(x) + 0.7 * narrow.cdf(x)).pvalue > 1e-4


def direction():
    mean = pyro.sample("mean", dist.ProjectedNormal(torch.zeros(3)))
    pyro.sample("y", dist.VonMises3D(5 * mean), obs=T([0, 0, 1]))


@pytest.mark.long
@pytest.mark.parametrize("method", ["nuts", "smc"])
def test_a_latent_on_a_sphere_has_its_exact_posterior(method, seed):
    """Uniform a priori, it is von Mises-Fisher a posteriori, and y is uniform."""
    posterior = pp.sample(direction, method=method, num_samples=500, seed=seed, progress=False)
    mean = posterior.samples["mean"].flatten(0, 1)
    assert posterior.backend == "native"
    np.testing.assert_allclose(mean.norm(dim=-1), 1, rtol=1e-6)
    assert mean[:, 2].mean() == pytest.approx(1 / math.tanh(5) - 1 / 5, abs=5 * 0.2 / 1000**0.5)
    if method == "smc":
        assert posterior.log_evidence == pytest.approx(-math.log(4 * math.pi), abs=0.12)


def test_the_density_of_a_latent_on_a_circle_integrates_to_one():
    density = pp.log_density(lambda: pyro.sample("u", dist.ProjectedNormal(T([1, -0.5]))))
    axis = torch.linspace(-9, 9, 120, dtype=torch.float64)
    mass = density(torch.cartesian_prod(axis, axis))[0].exp().sum() * axis.diff()[0] ** 2
    assert mass == pytest.approx(1, abs=1e-6)


def likelihood(make, value):
    def model():
        free = pyro.sample("free", dist.ImproperUniform(dist.constraints.real, (), ()))
        with pyro.plate("rows", 1):
            pyro.sample("y", make(free), obs=T([value]))

    return LogJoint(model, ())(T([0])).item()


@pytest.mark.parametrize("value", [-2.0, 0.3, 4.0])
def test_a_stable_law_in_its_classical_coordinates(value):
    found = likelihood(lambda free: dist.Stable(1.5, 0.5, loc=free, coords="S"), value)
    assert found == pytest.approx(stats.levy_stable(1.5, 0.5).logpdf(value), abs=1e-3)


@pytest.mark.parametrize("focus", [0.1, 30.0, 9000.0])
def test_the_bivariate_von_mises_is_normalised_at_any_concentration(focus):
    found = likelihood(
        lambda free: dist.SineBivariateVonMises(free, 0.0, focus, focus, T(0.9 * focus)), [0, 0]
    )
    m = np.arange(100 if focus < 1 else 200)  # the series of Singh et al., in logarithms
    with np.errstate(divide="ignore"):
        terms = np.log(special.binom(2 * m, m)) + 2 * np.log(0.45**m * special.ive(m, focus))
    assert found == pytest.approx(-math.log(4 * math.pi**2) - special.logsumexp(terms), abs=1e-8)


def test_pyros_own_classes_are_left_as_they_were():
    before = dist.Stable.log_prob, vars(dist.SineBivariateVonMises)["norm_const"]
    likelihood(lambda free: dist.Stable(1.5, 0.5, loc=free), 0.0)
    assert (dist.Stable.log_prob, vars(dist.SineBivariateVonMises)["norm_const"]) == before


@pytest.mark.filterwarnings("error::ppmodels.FallbackWarning")
def test_a_branch_on_a_fresh_draw_is_vectorised_and_keeps_its_odds(seed):
    def run(row):
        draw = torch.empty(()).uniform_()
        pair = torch.stack([row, -row])
        size = row if row.item() > 0 else pair[pair >= 0].sum()
        return {"size": size, "draw": draw, "next": torch.rand(()) + (1 if draw < 0.1 else 0)}

    rows = torch.linspace(-1, 1, 4000)
    found = map_rows(run, rows, seed)
    torch.testing.assert_close(found["size"], rows.abs())
    assert ((found["next"] >= 1) == (found["draw"] < 0.1)).all()
    assert all(stats.kstest(found[k] % 1, "uniform").pvalue > 1e-4 for k in ("draw", "next"))


def test_numbers_from_a_models_own_generator_are_the_same_in_every_draw():
    def model():
        features = torch.randn(3, generator=torch.Generator().manual_seed(1))
        pyro.deterministic("sum", features + pyro.sample("shift", dist.Normal(0.0, 1.0)))

    found = pp.log_density(model).constrain(T([[0], [1]]))["sum"]
    torch.testing.assert_close(found[1], found[0] + 1)


def test_a_failed_factor_that_no_one_catches_rules_out_one_state_only():
    def model():
        link = pyro.sample("link", dist.Normal(0.0, 1.0))
        is_linked = pyro.sample("is_linked", dist.Bernoulli(0.5))
        matrix = torch.eye(2) + (link * is_linked)[..., None, None] * T([[0, 1], [1, 0]])
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), matrix), obs=T([0, 0]))

    expected = stats.norm.logpdf([2, 0, 0]).sum() + math.log(0.5)
    assert LogJoint(model, ())(T([2])).item() == pytest.approx(expected)


def test_a_model_with_only_discrete_latents_is_solved_exactly(seed):
    def model():
        is_ill = pyro.sample("is_ill", dist.Bernoulli(0.1))
        pyro.sample("test", dist.Bernoulli(0.2 + 0.7 * is_ill), obs=T(1))

    posterior = pp.sample(model, num_samples=400).extended(100)
    is_ill = posterior.discrete(seed=seed)["is_ill"]
    assert posterior.samples == {} and is_ill.shape == (8, 500)
    assert stats.binomtest(int(is_ill.sum()), 4000, 0.09 / 0.27).pvalue > 1e-4
    assert posterior.log_evidence == pytest.approx(math.log(0.27))
    assert "Log evidence -1.31" in repr(posterior)


@pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")  # chains diverge at a wall
def test_a_models_own_checks_rule_points_out(seed, tmp_path):
    def model():
        low = pyro.sample("low", dist.Normal(0.0, 1.0))
        assert low < 0, "low must be negative"
        if pyro.sample("high", dist.Normal(0.0, 1.0)) < 0:
            raise ValueError("high must be positive")

    options = {"num_warmup": 50, "num_samples": 50, "seed": seed, "progress": False}
    posterior = pp.sample(model, init_values={"high": 0.5}, **options)
    assert posterior.backend == "native"
    assert posterior.samples["low"].max() < 0 < posterior.samples["high"].min()
    posterior.save(tmp_path / "run")
    with pytest.raises(AssertionError, match="low must be negative"):
        pp.sample(model, init_values={"low": 0.5}, **options)


def test_a_check_that_always_fails_is_shown_as_it_is():
    def model():
        assert pyro.sample("scale", dist.HalfNormal(1.0)) < 0, "never"

    with pytest.raises(AssertionError, match="never"):
        pp.log_density(model)


def branches_on_a_coin():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(mean if pyro.sample("coin", dist.Bernoulli(0.5)) else 0, 1.0))


def coins_as_one_event():
    pyro.sample("coins", dist.Bernoulli(torch.full((3,), 0.5)).to_event(1))


def rows_drawn_by_hand():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 50, subsample=torch.randperm(50)[:5]) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.arange(50.0)[rows])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (branches_on_a_coin, r"\['coin'\] cannot be summed out.*torch.where"),
        (coins_as_one_event, "'coins' is discrete.*pyro.plate"),
        (rows_drawn_by_hand, "random numbers outside"),
        (lambda: torch.manual_seed(0), "sets torch's seed"),
        (lambda: pyro.sample("y", dist.Normal(0.0, 1.0), obs=T(1)), "no latent site"),
    ],
)
def test_a_refusal_says_what_to_change(model, message):
    with pytest.raises(ValueError, match=message):
        pp.log_density(model)
