"""The mixture's mathematics, against enumeration and dense formulas."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceEnum_ELBO, config_enumerate
from scipy import stats
from torch.distributions import MultivariateNormal

import ppmodels as pp
from ppmodels.distributions.gaussian import fit_gaussians, scale_of

COVARIANCES = ["spherical", "diagonal", "full"]
POISSON = {"family": dist.Poisson, "priors": {"rate": dist.Gamma(2.0, 0.5)}}
DIRICHLET = {
    "family": dist.Dirichlet,
    "priors": {"concentration": dist.Gamma(4 * torch.ones(3), 1.0).to_event(1)},
}


def factors(theta):
    return theta["scale"] if theta["scale"].ndim == 3 else theta["scale"].diag_embed()


def component(theta, i):
    if "rate" in theta:
        return dist.Poisson(theta["rate"][i]).to_event(1)
    if "concentration" in theta:
        return dist.Dirichlet(theta["concentration"][i])
    return dist.MultivariateNormal(theta["mean"][i], scale_tril=factors(theta)[i])


def joint_gaussians(theta):
    """Each component over (x, c), with its covariance written out."""
    slope = theta["slope"][:, None] @ factors(theta)
    top = torch.nn.functional.pad(factors(theta), (0, 1))
    bottom = torch.cat([slope, theta["noise"][:, None, None]], dim=-1)
    mean = torch.cat([theta["mean"], theta["intercept"][:, None]], dim=-1)
    return MultivariateNormal(mean, scale_tril=torch.cat([top, bottom], dim=-2))


def assert_mean(values, expected):
    error = values.std(0) / len(values) ** 0.5
    assert ((values.mean(0) - expected).abs() < 4.5 * error).all()


@pytest.mark.parametrize("options", [*({"covariance": c} for c in COVARIANCES), POISSON, DIRICHLET])
def test_the_head_equals_enumeration_over_class_and_component(options, seed):
    process = pp.Mixture(4, **options)
    simulated = process.simulate(6, pp.Sizes(3, 3), seed=seed)
    theta, x = simulated.theta, simulated.x

    @config_enumerate
    def generative():
        with pyro.plate("rows", len(x)):
            c = pyro.sample("c", dist.Categorical(logits=theta["class_logit"]))
            i = pyro.sample("i", dist.Categorical(logits=theta["log_weight"][c]))
            pyro.sample("x", component(theta, i), obs=x)

    expected = TraceEnum_ELBO(max_plate_nesting=1).compute_marginals(generative, lambda: None)["c"]
    torch.testing.assert_close(process.head(x, theta).probs, expected.probs)
    each = component(theta, slice(None)).log_prob(x[:, None])
    density = (theta["log_weight"].log_softmax(-1)[simulated.c] + each).logsumexp(-1)
    torch.testing.assert_close(process.effect(simulated.c, theta).log_prob(x), density)


def test_each_covariance_has_its_own_form(seed):
    spherical, diagonal, full = (
        pp.Mixture(2, covariance=form).simulate(1, pp.Sizes(4, 2), seed=seed).theta["scale"]
        for form in COVARIANCES
    )
    assert (spherical == spherical[:, :1]).all()
    assert diagonal.shape == (2, 4) and len(diagonal.unique()) == 8
    assert not full.triu(1).any() and len(full.unique()) == 2 * 10 + 1


def test_the_m_step_recovers_a_covariance(seed):
    x = torch.tensor(np.random.default_rng(seed).normal(size=(500, 4))).cumsum(1)
    _, log_width, shear = fit_gaussians(x, torch.ones(500, 1).double(), "full")
    (factor,) = scale_of(log_width, shear, 4, "full")
    torch.testing.assert_close(factor @ factor.T, x.T.cov(), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("options", [{"covariance": "diagonal"}, {"covariance": "full"}, POISSON])
def test_simulated_rows_have_each_class_s_mean(options, seed):
    process, sizes = pp.Mixture(4, **options), pp.Sizes(3, 2)
    theta = process.simulate(1, sizes, seed=seed).theta
    theta |= {"class_logit": torch.zeros(2), "log_weight": theta["log_weight"].clamp(-2, 2)}
    simulated = process.simulate(20_000, sizes, theta, seed=seed)
    means = theta["log_weight"].softmax(-1) @ component(theta, slice(None)).mean
    for c in range(2):
        assert_mean(simulated.x[simulated.c == c], means[c])


@pytest.mark.parametrize("covariance", COVARIANCES)
def test_a_continuous_target_is_a_mixture_of_joint_gaussians(covariance, seed):
    process = pp.Mixture(3, covariance=covariance)
    simulated = process.simulate(20_000, pp.Sizes(2), seed=seed)
    theta, x, c = simulated.theta, simulated.x, simulated.c
    pairs, joint = torch.cat([x, c[:, None]], dim=1), joint_gaussians(theta)
    log_weight = theta["log_weight"].log_softmax(0)
    both = (log_weight + joint.log_prob(pairs[:, None])).logsumexp(1)
    inputs = (log_weight + component(theta, slice(None)).log_prob(x[:, None])).logsumexp(1)
    torch.testing.assert_close(process.head(x, theta).log_prob(c), both - inputs)
    generative = process.cause(theta).log_prob(c) + process.effect(c, theta).log_prob(x)
    torch.testing.assert_close(generative, both)

    second = joint.covariance_matrix + joint.mean[..., None] * joint.mean[:, None]
    assert_mean(pairs, log_weight.exp() @ joint.mean)
    assert_mean(
        pairs[..., None] * pairs[:, None], (log_weight.exp()[:, None, None] * second).sum(0)
    )


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_narrow_components_far_from_zero_keep_their_digits_when_compiled(covariance):
    process, width = pp.Mixture(2, covariance=covariance), 2.0**-5
    x = torch.tensor([[10_000.0, -10_000.0]]) + width * torch.tensor([[0.0], [1.0], [3.0]])
    scale = torch.full((2, 2), width)

    def model():
        theta = {
            "mean": pyro.sample("mean", dist.Normal(x[:2], 1.0).to_event(2)),
            "scale": scale.diag_embed() if covariance == "full" else scale,
            "log_weight": torch.tensor([[0.0, -1e30], [-1e30, 0.0]]),
            "class_logit": torch.zeros(2),
        }
        pyro.factor("c", process.head(x, theta).logits[:, 1].sum())

    value, _ = pp.log_density(model, backend="native")(x[:2].reshape(1, 4))
    expected = stats.logistic.logcdf([-1, 1, 5]).sum() + 4 * stats.norm.logpdf(0)
    assert float(value) == pytest.approx(expected, abs=1e-4)


def test_a_component_whose_support_excludes_a_row_has_no_say_in_it():
    process = pp.Mixture(
        2, family=lambda low: dist.Pareto(low, 1.0), priors={"low": dist.LogNormal(0.0, 1.0)}
    )
    theta = {
        "low": torch.tensor([[1.0], [3.0]]),
        "log_weight": torch.tensor([[0.8, 0.2], [0.2, 0.8]]).log(),
        "class_logit": torch.zeros(2),
    }
    with pyro.validation_enabled(False):
        probabilities = process.head(torch.tensor([[2.0], [4.0]]), theta).probs[:, 0]
    torch.testing.assert_close(probabilities, torch.tensor([0.8, 1.4 / 4]))
