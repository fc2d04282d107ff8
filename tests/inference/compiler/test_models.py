"""The models people write, compiled, against Pyro's own potential energy or a formula."""

import itertools
from contextlib import contextmanager

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from compiled import eager, normal
from pyro.infer import config_enumerate
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from pyro.ops.indexing import Vindex
from scipy import special, stats
from torch import tensor

import ppmodels as pp

X, Y = normal(70, 3), normal(70, seed=1)
GROUP = torch.arange(70) % 4
SYMBOLS = tensor([0, 2, 1, 1, 0])


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def pyro_density(model, names, z):
    with float64_by_default(), pyro.get_param_store().scope(), torch.random.fork_rng():
        starts, potential, _, _ = initialize_model(model)
        assert set(starts) == set(names)

        def log_joint(z):
            parts = z.split([starts[name].numel() for name in names])
            return -potential({n: x.view_as(starts[n]) for n, x in zip(names, parts, strict=True)})

        return eager(log_joint, z)


def assert_like_pyro(model, backend="native"):
    density = pp.log_density(model, backend=backend)
    z = 0.7 * normal(3, density.size)
    expected = pyro_density(model, list(density._joint.latents), z)
    assert expected[0].isfinite().all()
    torch.testing.assert_close(density(z), expected, rtol=1e-8, atol=1e-8)


def real(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event())


def simplex(name, *shape):
    return pyro.sample(name, dist.Dirichlet(2 * torch.ones(shape)).to_event(len(shape) - 1))


def plates():
    scale = pyro.sample("scale", dist.HalfCauchy(1.0))
    with pyro.plate("columns", 3):
        mean = pyro.sample("mean", dist.Normal(0.0, scale))
        with pyro.plate("rows", 70):
            pyro.sample("x", dist.Normal(mean, 1.0), obs=X)
    for k in pyro.plate("sequential", 3):
        pyro.sample(f"y{k}", dist.Normal(real(f"own{k}"), scale), obs=Y[k])


def masks_and_scales():
    w = real("w", 3)
    mean = pyro.deterministic("mean", X @ w)
    pyro.factor("penalty", -w.abs().sum())
    with pyro.plate("rows", 70):
        with pyro.poutine.mask(mask=Y > 0), pyro.poutine.scale(scale=0.3):
            pyro.sample("a", dist.Normal(mean, 1.0), obs=Y)
        with pyro.poutine.scale(scale=Y.exp()):
            pyro.sample("b", dist.Laplace(mean, 1.0).mask(GROUP > 1), obs=Y)


def indexed():
    effects, table = real("effects", 4), real("table", 4, 3)
    with pyro.plate("rows", 70):
        mean = effects[GROUP] + Vindex(table)[GROUP, GROUP % 3] + (table[GROUP] * X).sum(-1)
        pyro.sample("y", dist.Normal(mean, 1.0), obs=Y)


def module():
    net = PyroModule[torch.nn.Linear](3, 1)
    net.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 3]).to_event(2))
    net.bias = PyroSample(dist.Normal(0.0, 1.0).expand([1]).to_event(1))
    pyro.sample("y", dist.Normal(net(X)[:, 0], 1.0).to_event(1), obs=Y)


def parameters():
    scale = pyro.param("scale", tensor(2.0), constraint=dist.constraints.positive)
    pyro.sample("y", dist.Normal(real("mean"), scale).expand([70]).to_event(1), obs=Y)


def ordered():
    base = dist.Normal(0.0, 2.0).expand([3]).to_event(1)
    cuts = pyro.sample(
        "cuts", dist.TransformedDistribution(base, dist.transforms.OrderedTransform())
    )
    beta = real("beta", 3)
    with pyro.plate("rows", 70):
        pyro.sample("y", dist.OrderedLogistic(X @ beta, cuts), obs=GROUP)


def multivariate_normals():
    factor = pyro.sample("correlation", dist.LKJCholesky(3, 2.0)) * real("scales", 3, 1).exp()
    mean, matrix = real("mean", 3), factor @ factor.T
    pyro.sample("latent", dist.MultivariateNormal(mean, matrix))
    with pyro.plate("rows", 70):
        pyro.sample("a", dist.MultivariateNormal(mean, scale_tril=factor), obs=X)
        pyro.sample("b", dist.MultivariateNormal(mean, covariance_matrix=matrix), obs=X)
        pyro.sample("c", dist.MultivariateNormal(mean, precision_matrix=matrix), obs=X)


def gaussian_process():
    length, noise = real("length").exp(), real("noise").exp()
    kernel = (-torch.cdist(X / length, X / length).square()).exp() + noise * torch.eye(70)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(70), kernel), obs=Y)


def mixtures():
    weights, means, roots = simplex("weights", 2), real("means", 2, 3), real("roots", 2, 3, 3)
    components = dist.MultivariateNormal(means, roots @ roots.mT + torch.eye(3))
    with pyro.plate("rows", 70):
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=X)
        each = dist.Normal(means[:, 0], 1.0).log_prob(Y[:, None])
        pyro.factor("y", (weights.log() + each).logsumexp(-1))


@config_enumerate
def enumerated_mixture():
    weights = simplex("weights", 3)
    with pyro.plate("components", 3):
        means = pyro.sample("means", dist.Normal(0.0, 2.0))
    shifted = pyro.sample("shifted", dist.Bernoulli(0.3))
    with pyro.plate("rows", 70):
        k = pyro.sample("k", dist.Categorical(weights))
        pyro.sample("y", dist.Normal(means[k] + shifted, 1.0), obs=Y)


@config_enumerate
def markov_chain():
    transition, emission, state = simplex("transition", 2, 2), simplex("emission", 2, 3), 0
    for t in pyro.markov(range(5)):
        state = pyro.sample(f"state{t}", dist.Categorical(transition[state]))
        pyro.sample(f"y{t}", dist.Categorical(Vindex(emission)[state]), obs=SYMBOLS[t])


def discrete_hmm():
    transition, emission = simplex("transition", 2, 2), simplex("emission", 2, 3)
    hmm = dist.DiscreteHMM(tensor([0.0, -1e30]), transition.log(), dist.Categorical(emission))
    pyro.sample("y", hmm, obs=SYMBOLS)


MODELS = [plates, masks_and_scales, indexed, module, parameters, ordered, multivariate_normals]
MODELS += [gaussian_process, mixtures, enumerated_mixture, markov_chain, discrete_hmm]


@pytest.mark.long
@pytest.mark.parametrize("model", MODELS)
def test_native_density_is_pyros(model):
    assert_like_pyro(model)
    assert not pyro.get_param_store().keys()


@pytest.mark.parametrize("model", [ordered, multivariate_normals, enumerated_mixture, discrete_hmm])
@pytest.mark.long
def test_torch_density_is_pyros(model):
    assert_like_pyro(model, "torch")


def log_dirichlet(p):
    """With the Jacobian of stick breaking, which is the product of the probabilities."""
    return stats.dirichlet.logpdf(p, 2 * np.ones(len(p))) + np.log(p).sum()


@pytest.mark.parametrize("model", [markov_chain, discrete_hmm])
def test_enumeration_is_the_sum_over_every_path(model):
    density = pp.log_density(model, backend="native")
    z = normal(1, density.size)
    sites = density.constrain(z)
    transition, emission = sites["transition"][0].numpy(), sites["emission"][0].numpy()
    likelihood = sum(
        transition[(0, *path[:-1]), path].prod() * emission[path, SYMBOLS.tolist()].prod()
        for path in itertools.product(range(2), repeat=5)
    )
    expected = np.log(likelihood) + sum(map(log_dirichlet, [*transition, *emission]))
    assert density(z)[0].item() == pytest.approx(expected, rel=1e-10)


def test_a_support_that_depends_on_another_latent():
    def model():
        top = pyro.sample("top", dist.Exponential(1.0))
        pyro.sample("inside", dist.Uniform(0.0, top))
        pyro.sample("above", dist.Pareto(top, 3.0))

    z = normal(4, 3)
    top, share, excess = np.exp(z[:, 0].numpy()), special.expit(z[:, 1].numpy()), z[:, 2].numpy()
    expected = -top + np.log(top) + np.log(share * (1 - share)) + excess
    expected += stats.pareto.logpdf(top + np.exp(excess), 3, scale=top)
    np.testing.assert_allclose(pp.log_density(model, backend="native")(z)[0], expected, rtol=1e-10)


def test_missing_observations_are_latent():
    y, is_seen = tensor([0.5, torch.nan, 2.0]), tensor([True, False, True])

    def model():
        mean = real("mean")
        with pyro.plate("rows", 3):
            filled = pyro.sample("y", dist.Normal(mean, 1.0), obs=y, obs_mask=is_seen)
        pyro.sample("total", dist.Normal(filled.sum(), 1.0), obs=tensor(1.0))

    z = normal(1, 4)
    mean, *unseen = z[0].tolist()
    values, gradients = pp.log_density(model, backend="native")(z)
    expected = stats.norm.logpdf([0, 0.5, 2, *unseen], mean).sum()
    assert values.item() == pytest.approx(expected + stats.norm.logpdf(1, 2.5 + unseen[1]))
    assert gradients.isfinite().all()


def test_float32_tensors_are_promoted():
    x, layer = X.float(), torch.nn.Linear(3, 1)

    def model():
        pyro.sample("y", dist.Normal(layer(x * real("w", 3))[:, 0], 0.1).to_event(1), obs=x[:, 0])

    z = normal(1, 3)
    mean = ((x * z) @ layer.weight.double()[0] + layer.bias).detach()
    expected = stats.norm.logpdf(x[:, 0].double(), mean, 0.1).sum() + stats.norm.logpdf(z).sum()
    assert pp.log_density(model)(z)[0].item() == pytest.approx(expected, rel=1e-12)
    assert layer.weight.dtype == torch.float32


def test_integer_data_do_not_pass_through_float32():
    counts = tensor([1_000_003, 999_001])

    def model():
        rate = real("x").exp() * torch.where(counts > 0, 0.1, 0.2) * (counts / 3)
        pyro.sample("y", dist.Poisson(rate).to_event(1), obs=counts)

    rate = np.exp(3.4) * 0.1 * counts.numpy() / 3
    expected = stats.norm.logpdf(3.4) + stats.poisson.logpmf(counts, rate).sum()
    value = pp.log_density(model)(tensor([[3.4]], dtype=torch.float64))[0]
    assert value.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("support", ["positive_definite", "lower_cholesky"])
def test_latent_matrices(support):
    wishart = dist.Wishart(5.0, torch.eye(3, dtype=torch.float64))
    flat = dist.ImproperUniform(dist.constraints.lower_cholesky, (), (3, 3))
    is_wishart = support == "positive_definite"
    density = pp.log_density(lambda: pyro.sample("a", wishart if is_wishart else flat))
    z, joint = normal(6), density._joint
    matrix = joint.constrain(z)["a"]
    jacobian = torch.autograd.functional.jacobian(lambda z: joint.constrain(z)["a"], z)
    expected = jacobian[*torch.tril_indices(3, 3)].slogdet()[1].item()
    expected += stats.wishart.logpdf(matrix, 5, np.eye(3)) if is_wishart else 0
    assert density(z[None])[0].item() == pytest.approx(expected)
    assert density.backend == "native"
    torch.testing.assert_close(joint.unconstrain(lambda site: matrix), z)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_point_masses_are_reported_and_keep_their_density(backend):
    @pyro.poutine.reparam(config={"x": LocScaleReparam(0.0)})
    def model():
        mean = real("mean")
        with pyro.plate("rows", 2):
            x = pyro.sample("x", dist.Normal(mean, 3.0))
        pyro.sample("copy", dist.Delta(x, -x.sum(), event_dim=1))

    z, density = normal(2, 3), pp.log_density(model, backend=backend)
    x = z[:, :1] + 3 * z[:, 1:]
    torch.testing.assert_close(density.constrain(z)["x"], x)
    np.testing.assert_allclose(density(z)[0], stats.norm.logpdf(z).sum(1) - x.sum(1).numpy())
