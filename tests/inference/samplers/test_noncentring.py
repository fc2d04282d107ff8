"""Hierarchical models as people write them: the change of coordinates, and what it achieves."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppmodels as pp
from ppmodels.inference.density import noncentring
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.density.noncentring import NoncentredJoint, hierarchical_sites
from ppmodels.inference.methods.engine import Engine
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.results.diagnostics import mixing

EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12], dtype=torch.float64)
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18], dtype=torch.float64)


def schools(y=EFFECTS, errors=ERRORS):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, errors), obs=y)


def exact_moments(errors):
    """Means and standard deviations of mu, log tau and theta, with theta integrated out."""
    mu, log_tau = torch.cartesian_prod(
        torch.linspace(-20, 30, 200).double(), torch.linspace(-12, 6, 300).double()
    ).T[..., None]
    tau = log_tau.exp()
    prior = dist.Normal(0.0, 5.0).log_prob(mu) + dist.HalfCauchy(5.0).log_prob(tau) + log_tau
    likelihood = dist.Normal(mu, tau.hypot(errors)).log_prob(EFFECTS).sum(1, keepdim=True)
    weights = (prior + likelihood).softmax(0)
    variance = 1 / (tau**-2 + errors**-2)
    means = torch.cat([mu, log_tau, variance * (mu / tau**2 + EFFECTS / errors**2)], 1)
    squares = means**2 + torch.nn.functional.pad(variance, (2, 0))
    mean = (weights * means).sum(0)
    return mean, ((weights * squares).sum(0) - mean**2).sqrt()


def assert_moments(draws, mean, sd):
    """Within four and a half Monte Carlo errors, in the first moment and the second."""
    standard = (draws - mean) / sd
    for x in (standard, standard**2 - 1):
        errors = x.std((0, 1)).numpy() / np.sqrt(mixing(x.numpy())[1])
        assert (x.mean((0, 1)).abs().numpy() < 4.5 * errors).all()


def unconstrained(posterior):
    mu, tau, theta = posterior.samples.values()
    return torch.cat([mu[..., None], tau.log()[..., None], theta], -1)


@pytest.fixture(scope="module")
def fitted():
    return pp.sample(schools, progress=False)


def assert_right_on_eight_schools(posterior):
    assert posterior.diagnostics["advice"] == []
    assert not posterior.statistics["diverging"].any()
    assert posterior.diagnostics["ess"] > 1500
    assert_moments(unconstrained(posterior), *exact_moments(ERRORS))


@pytest.mark.long
def test_centred_eight_schools_is_right_with_no_divergence(fitted):
    assert_right_on_eight_schools(fitted)
    assert fitted.diagnostics["noncentred"]["theta"] > 0.6
    assert "Non-centred while sampling: theta" in repr(fitted)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 11))
def test_and_for_other_seeds(seed):
    assert_right_on_eight_schools(pp.sample(schools, seed=seed, progress=False))


def test_as_written_it_warns():
    with pytest.warns(pp.ConvergenceWarning):
        posterior = pp.sample(schools, noncentre=False, progress=False)
    assert "noncentred" not in posterior.diagnostics


def test_the_log_density_is_the_models_own(fitted):
    values, _ = pp.log_density(schools)(unconstrained(fitted)[0])
    assert torch.allclose(fitted.statistics["log_density"][0], values)


def test_a_normal_likelihood_is_learnt_exactly(fitted):
    precision, observation = fitted._run.chains.centring.joint.learnt
    assert torch.allclose(precision, ERRORS**-2, rtol=1e-5)
    assert torch.allclose(observation, EFFECTS, rtol=1e-5)


def test_groups_with_much_data_stay_centred():
    posterior = pp.sample(schools, EFFECTS, ERRORS / 100, num_samples=500, progress=False)
    assert posterior.diagnostics["noncentred"] == {"theta": 0.0}
    assert posterior.diagnostics["ess"] > 2000
    assert_moments(unconstrained(posterior), *exact_moments(ERRORS / 100))


def test_a_loaded_run_goes_on_in_the_same_coordinates(fitted, tmp_path):
    fitted.save(tmp_path / "run")
    loaded = pp.Posterior.load(tmp_path / "run", schools)
    assert loaded.diagnostics["noncentred"] == fitted.diagnostics["noncentred"]
    in_one, in_two = fitted.extended(37), loaded.extended(14).extended(23)
    assert torch.equal(unconstrained(in_one), unconstrained(in_two))


def test_a_long_run_is_converted_as_a_short_one_is(fitted):
    short, long = fitted.extended(10), fitted.extended(4000)
    assert torch.equal(unconstrained(short), unconstrained(long)[:, :1010])


def test_a_warm_start_takes_over_the_coordinates(fitted):
    assert_right_on_eight_schools(pp.sample(schools, warm_start=fitted, seed=1, progress=False))


def test_chains_start_at_the_given_values():
    start = {"mu": 3.0, "tau": 0.2, "theta": torch.linspace(2, 4, 8).double()}
    joint = NoncentredJoint(LogJoint(schools, ()), ["theta"], EFFECTS)
    w = joint.unconstrain(lambda site: torch.as_tensor(start[site["name"]], dtype=torch.float64))
    assert torch.allclose(joint.constrain(w)["theta"], start["theta"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.long
def test_a_funnel_whose_neck_is_narrower_than_rounding(dtype):
    def funnel():
        v = pyro.sample("v", dist.Normal(-20.0, 15.0))
        pyro.sample("x", dist.Normal(1.0, (v / 2).exp()).expand([3]).to_event(1))

    posterior = pp.sample(funnel, dtype=dtype, num_samples=500, progress=False)
    assert not posterior.statistics["diverging"].any()
    assert_moments(posterior.samples["v"][..., None].double(), -20, 15)


def nested_slopes(effects):
    """Eight units in two regions, each with a correlated pair of effects, measured once."""
    y = torch.stack([EFFECTS, ERRORS - 12], -1) / 10
    scales = pyro.sample("scales", dist.HalfNormal(1.0).expand([3]).to_event(1))
    factor = scales[:2, None] * pyro.sample("correlation", dist.LKJCholesky(2, 3.0))
    with pyro.plate("regions", 2):
        region = effects("region", torch.zeros(2), scales[2] * torch.eye(2))
    with pyro.plate("units", 8):
        unit = effects("unit", region[torch.arange(8) // 4], factor)
        pyro.sample("y", dist.Normal(unit, 1.0).to_event(1), obs=y)


@pytest.mark.slow
def test_nested_correlated_effects_agree_with_those_non_centred_by_hand():
    def centred(name, mean, factor):
        return pyro.sample(name, dist.MultivariateNormal(mean, scale_tril=factor))

    def by_hand(name, mean, factor):
        return mean + pyro.sample(name, dist.Normal(torch.zeros(2), 1.0).to_event(1)) @ factor.T

    ours = pp.sample(nested_slopes, centred, progress=False)
    known = pp.sample(
        nested_slopes, by_hand, num_samples=10_000, target_accept_prob=0.95, progress=False
    )
    assert ours.diagnostics["converged"] and list(ours.diagnostics["noncentred"]) == [
        "region",
        "unit",
    ]
    exact = known.samples["scales"].double().log()
    assert_moments(ours.samples["scales"].double().log(), exact.mean((0, 1)), exact.std((0, 1)))


def every_family():
    loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    correlation = pyro.sample("correlation", dist.LKJCholesky(3, 1.0))
    with pyro.plate("groups", 2):
        for family in (dist.Normal, dist.Cauchy, dist.Laplace, dist.Logistic, dist.SoftLaplace):
            loc = pyro.sample(family.__name__, family(loc, scale))
        scale = pyro.sample("LogNormal", dist.LogNormal(loc / 9, scale / 9))
        pyro.sample("StudentT", dist.StudentT(1 + scale, loc, scale).expand([3, 2]))
        for family in (dist.Gamma, dist.InverseGamma, dist.Beta):
            pyro.sample(family.__name__, family(scale, 1 + scale))
        factor = scale[:, None, None] * correlation
        x = pyro.sample(
            "Multivariate", dist.MultivariateNormal(loc[:, None].expand(2, 3), scale_tril=factor)
        )
        pyro.sample("y", dist.Normal(x.sum(-1), 1.0), obs=torch.ones(2))
    pyro.sample("process", dist.MultivariateNormal(torch.zeros(5), torch.eye(5) + scale[0]))


def test_the_density_is_the_models_times_the_jacobian_in_every_family():
    joint, generator = LogJoint(every_family, ()), torch.Generator().manual_seed(0)
    points = 0.5 * torch.randn(2, joint.size, dtype=torch.float64, generator=generator)
    names = hierarchical_sites(joint, points)
    assert names == list(joint.latents)[3:]
    other = NoncentredJoint(joint, names, points)
    other.learnt.uniform_(0.1, 2, generator=generator)

    w = points[0]
    z, log_jacobian, _ = other.to_model(w, other.learnt)
    jacobian = torch.autograd.functional.jacobian(lambda w: other.to_model(w, other.learnt)[0], w)
    assert log_jacobian == pytest.approx(jacobian.logdet().item())
    assert other(w) == pytest.approx(joint(z).item() + log_jacobian.item())
    assert torch.allclose(other.from_model(z), w)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_built_density_follows_what_is_learnt(backend):
    joint = NoncentredJoint(LogJoint(schools, ()), ["theta"], EFFECTS)
    points = torch.linspace(-1, 1, 30, dtype=torch.float64).view(3, 10)
    density = build_density(joint, points, backend)
    for _ in range(5):  # torch records it again after a few calls
        joint.learnt.add_(1)
        assert density(points)[0].tolist() == pytest.approx([joint(w).item() for w in points])


def test_a_negative_scale_is_still_a_wall():
    def model():
        pyro.sample("x", dist.Normal(0.0, pyro.sample("scale", dist.Normal(1.0, 1.0))))

    joint = NoncentredJoint(LogJoint(model, ()), ["x"], EFFECTS)
    assert joint(torch.tensor([-1.0, 0.3]).double()) == -math.inf


def test_a_branch_may_scale_the_site_or_rule_the_point_out():
    def model():
        v = pyro.sample("v", dist.Normal(0.0, 1.0))
        assert v < 2
        with pyro.poutine.scale(scale=4.0 if v < 0 else 1.0):
            pyro.sample("x", dist.Normal(0.0, v.exp()))

    joint = LogJoint(model, ())
    other = NoncentredJoint(joint, ["x"], EFFECTS)
    for w in torch.tensor([[-1.0, 0.7], [1.0, 0.7]]).double():
        z, log_jacobian, _ = other.to_model(w, other.learnt)
        assert other(w) == pytest.approx(joint(z).item() + log_jacobian.item())
    assert other(torch.tensor([3.0, 0.7]).double()) == -math.inf


def test_sites_that_are_left_as_written():
    class Tilted(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value) + value

    def model():
        scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
        pyro.sample("fixed_scale", dist.Normal(scale, 1.0))
        pyro.sample("own_density", Tilted(0.0, scale))
        pyro.sample("masked", dist.Normal(0.0, scale).mask(False))
        with pyro.poutine.scale(scale=2.0):
            pyro.sample("weighted", dist.Normal(0.0, scale))
        is_wide = pyro.sample("is_wide", dist.Bernoulli(0.5))
        pyro.sample("mixed", dist.Normal(0.0, scale + is_wide))
        pyro.sample("plain", dist.Normal(0.0, scale))

    points = torch.linspace(-1, 1, 14, dtype=torch.float64).view(2, 7)
    assert hierarchical_sites(LogJoint(model, ()), points) == ["plain"]


def test_a_loop_that_would_outgrow_the_compiler_stays_as_written(monkeypatch):
    def walk():
        scale, x = pyro.sample("scale", dist.LogNormal(0.0, 0.1)), 0.0
        for t in range(4):
            x = pyro.sample(f"x{t}", dist.Normal(x, scale))

    monkeypatch.setattr(noncentring, "_FEW_SITES", 2)
    assert Engine(LogJoint(walk, ()), EFFECTS, "auto", 0).noncentre() is not None
    monkeypatch.setattr(noncentring, "MAX_OPERATIONS", 140)
    engine = Engine(LogJoint(walk, ()), EFFECTS, "auto", 0)
    assert engine.noncentre() is None and type(engine.joint) is LogJoint
