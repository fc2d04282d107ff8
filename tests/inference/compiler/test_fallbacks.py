"""A model gets the right density on some back end, or a clear error: never a wrong one."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from compiled import normal
from scipy import stats
from torch import tensor

import ppmodels as pp
from ppmodels.inference.compiler.codegen.vector_math import FUNCTIONS
from ppmodels.inference.compiler.ir import gradient

Z = tensor([[-1.5, 0.3], [0.4, -0.2], [2.0, 1.0]], dtype=torch.float64)


def with_factor(function):
    def model():
        z = pyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        pyro.factor("factor", function(z))

    return model


def assert_is(density, function):
    points = Z.clone().requires_grad_()
    values = torch.stack([function(z) for z in points])
    torch.testing.assert_close(density(Z), (values, *torch.autograd.grad(values.sum(), points)))


def test_an_operation_without_a_rule_runs_in_torch_and_is_named():
    def function(z):
        return torch.linalg.householder_product(z[:, None], z[:1]).sum()

    with pytest.warns(pp.FallbackWarning, match="householder"):
        density = pp.log_density(with_factor(function))
    assert density.backend == "torch"
    assert_is(density, function)
    with pytest.raises(ValueError, match="householder"):
        pp.log_density(with_factor(function), backend="native")


def counts(z):
    return z[: int((z > 0).sum())].sum() + z[0]


def selects(z):
    return z[z > 0].cumsum(0).sum() + z[0]


def measures_a_selection(z):
    return z.sum() * len(z[z > 0])


def hides_its_refusal(z):
    try:
        return z[0] * round(z[1].item())
    except ValueError:
        return z[0] * 0


@pytest.mark.parametrize("function", [counts, selects, measures_a_selection, hides_its_refusal])
def test_control_flow_on_a_latent_runs_eagerly(function):
    with pytest.warns(pp.FallbackWarning, match="eagerly"):
        density = pp.log_density(with_factor(function))
    assert density.backend == "eager"
    assert_is(density, function)
    for backend in ("native", "torch"):
        with pytest.raises(ValueError, match="cannot be traced"):
            pp.log_density(with_factor(function), backend=backend)


@pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")
def test_a_model_that_shows_a_latent_to_numpy_is_sampled():
    def model():
        assert np.isfinite(pyro.sample("x", dist.Normal(0.0, 1.0)).detach().numpy())

    options = {"num_warmup": 0, "num_samples": 4, "max_tree_depth": 2, "progress": False}
    with pytest.warns(pp.FallbackWarning):
        posterior = pp.sample(model, num_chains=1, **options)
    exact = dist.Normal(0.0, 1.0).log_prob(posterior.samples["x"].double())
    assert posterior.backend == "eager"
    assert torch.allclose(posterior.statistics["log_density"], exact)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: tensor([z[0], z[1]]).square().sum(),
        lambda z: torch.Tensor([z[0], z[1]]).square().sum(),
        lambda z: tensor(sum(z.tolist()) ** 2),
        lambda z: tensor(np.square(z.detach().numpy()).sum()),
        lambda z: tensor(np.square(z.numpy()).sum()),
        lambda z: tensor(np.square(np.asarray(z)).sum()),
        lambda z: z[1] * math.exp(z[0]),
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_latent_that_leaves_torch_is_refused(function):
    with pytest.raises(ValueError, match="leaves torch"):
        pp.log_density(with_factor(function))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_detach_does_not_change_the_density(backend):
    model = with_factor(lambda z: (z * z.detach()).sum())
    if backend == "native":
        assert_is(pp.log_density(model, backend=backend), lambda z: (z * z).sum())
    else:
        with pytest.raises(ValueError, match="gradient"):
            pp.log_density(model, backend=backend)


def subsamples():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 10, subsample_size=3) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=torch.arange(10.0)[rows])


def has_a_discrete_latent():
    pyro.sample("mean", dist.Normal(pyro.sample("count", dist.Poisson(0.5)), 1.0))


def changes_its_sites():
    if pyro.sample("first", dist.Normal(0.0, 1.0)) > 0:
        pyro.sample("second", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (subsamples, "'rows' subsamples"),
        (has_a_discrete_latent, "'count' is discrete"),
        (changes_its_sites, "'second' appears"),
        (with_factor(lambda z: (z * torch.randn(2)).sum()), "random"),
        (with_factor(lambda z: torch.nn.functional.dropout(z.expand(20, 2)).sum()), "random"),
        (with_factor(lambda z: z.sum() * np.random.default_rng().random()), "random"),
    ],
)
@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
def test_a_model_without_one_fixed_density_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        pp.log_density(model)(Z)


def observes(family, value):
    def model():
        pyro.sample("y", family(pyro.sample("x", dist.Normal(0.0, 1.0))), obs=tensor(value))

    return model


def _shifted_exponential(x):
    return dist.TransformedDistribution(
        dist.Exponential(1.0), dist.transforms.AffineTransform(x, 1.0)
    )


def _correlated(x):
    return dist.MultivariateNormal(torch.zeros(2), torch.eye(2) + x * (1 - torch.eye(2)))


@pytest.mark.parametrize("backend", ["native", "torch", "eager"])
@pytest.mark.parametrize(
    ("family", "value"),
    [
        (lambda x: dist.Pareto(x.exp(), 2.0), 2.0),
        (lambda x: dist.Uniform(x, 5.0), 1.0),
        (lambda x: dist.Poisson(1 - x), 0.0),
        (lambda x: dist.Normal(0.0, 1 - x), 0.0),
        (lambda x: dist.Bernoulli(x.exp() / 2), 1.0),
        (lambda x: dist.OrderedLogistic(x, torch.stack([x, 1 + 0 * x])), 0),
        (_shifted_exponential, 1.0),
        (_correlated, [0.0, 0.0]),
    ],
)
@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
def test_the_density_is_zero_outside_a_support(family, value, backend):
    if backend == "eager":
        density = pp.log_density(observes(lambda x: family(x + 0 * int(x)), value))
    else:
        density = pp.log_density(observes(family, value), backend=backend)
    values, gradients = density(tensor([[0.2], [1.5], [0.1]], dtype=torch.float64))
    assert density.backend == backend
    assert values[1] == -math.inf
    assert values[::2].isfinite().all() and gradients[::2].isfinite().all()


def test_each_component_of_a_mixture_keeps_its_own_support():
    def family(x):
        components = dist.Pareto(torch.stack([x.exp(), 0.5 + 0 * x]), 2.0)
        return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), components)

    x = np.array([0.2, 1.5])
    mixed = (stats.pareto.pdf(2, 2, scale=np.exp(x)) + stats.pareto.pdf(2, 2, scale=0.5)) / 2
    with pyro.validation_enabled(False):  # it wants the value inside every component
        values = pp.log_density(observes(family, 2.0))(tensor(x)[:, None])[0]
    np.testing.assert_allclose(values, np.log(mixed) + stats.norm.logpdf(x))


@pytest.mark.parametrize("broken", ["value", "gradient"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_verification_catches_a_broken_rule(monkeypatch, broken, dtype):
    def function(z):
        return z.tanh().sum() - z.square().sum()

    density = pp.log_density(with_factor(function)) if dtype == torch.float32 else None
    if broken == "value":
        monkeypatch.setitem(FUNCTIONS, "tanh", lambda x, f=FUNCTIONS["tanh"]: f(x) * 1.02)
    else:
        monkeypatch.setitem(gradient._POINTWISE, "tanh", lambda g, y, x: (g * (1 - y),))
    with pytest.warns(pp.FallbackWarning, match="eager Pyro"):
        density = density or pp.log_density(with_factor(function))
        values = density(Z.to(dtype))[0]
    assert density.backend == "torch"
    torch.testing.assert_close(values, torch.stack([function(z) for z in Z.to(dtype)]))


def ill_conditioned():
    x = torch.linspace(0, 1, 40)
    length = pyro.sample("length", dist.LogNormal(0.0, 1.0))
    size = pyro.sample("size", dist.LogNormal(0.0, 1.0))
    kernel = size * (-((x[:, None] - x) / length).square()).exp() + 1e-10 * torch.eye(40)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(40), kernel), obs=(6 * x).sin())


def far_from_zero():
    mean = pyro.sample("mean", dist.Normal(10_000.0, 1.0))
    pyro.sample("y", dist.Normal(mean, 0.01).expand([200]).to_event(1), obs=1e4 + normal(200) / 100)


def cancels():
    rate = pyro.sample("rate", dist.Normal(0.0, 1.0))
    counts = (1e6 + 1e3 * normal(50)).round()
    pyro.sample("y", dist.Poisson(1e6 + 100 * rate).expand([50]).to_event(1), obs=counts)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        (ill_conditioned, torch.float64),
        *(
            (model, dtype)
            for model in (far_from_zero, cancels)
            for dtype in (torch.float32, torch.float64)
        ),
    ],
)
def test_verification_accepts_right_builds_of_hard_models(model, dtype):
    density = pp.log_density(model, backend="native")
    assert density(-torch.ones(1, density.size, dtype=dtype))[0].isfinite()
