"""Every distribution of Pyro's: the density against its own `log_prob`, and draws against that."""

import inspect
import math
from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from catalogue import ABSTRACT, CATALOGUE, POINT_MASSES
from targets import gaussian
from torch.distributions import biject_to

import ppmodels as pp
from ppmodels.inference.model.draws import draw

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Singular sample")

FINITE = {"Empirical", "OneOneMatching", "OneTwoMatching", "SpanningTree"}
MASK = torch.tensor([[True, False], [True, True], [False, True]])


@pytest.fixture(autouse=True)
def float64_by_default(own_random_state):
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_the_catalogue_is_whole():
    classes = {name: getattr(dist, name) for name in dist.__all__}
    names = {
        name
        for name, kind in classes.items()
        if inspect.isclass(kind)
        and issubclass(kind, dist.Distribution | torch.distributions.Distribution)
    }
    assert names - ABSTRACT - POINT_MASSES == set(CATALOGUE)


def make(entry, free, shift=0.0):
    shift = torch.as_tensor(shift)
    return entry.make(free[0] + shift, (free[1] + shift).exp(), (free[2] - shift).exp())


def is_continuous(entry, fn):
    try:
        return entry.is_latent and not fn.support.is_discrete
    except NotImplementedError:
        return False


def onto(fn):
    if isinstance(fn, dist.GeneralizedPareto):  # torch's map onto (0, ∞) is NaN
        return dist.transforms.ExpTransform()
    support = fn.component_distribution.support if hasattr(fn, "_num_component") else fn.support
    return biject_to(support)


def variants(entry, free):
    """Alone; with a batch shape; and expanded by two plates, under a mask."""
    yield "alone", make(entry, free), None
    if entry.has_batches:
        yield "batched", make(entry, free, [0.1, -0.2]), None
        yield "plated", make(entry, free, [0.1, -0.2]), MASK


def cases():
    """A costly entry's batches are left to the slow checks."""
    for name, entry in CATALOGUE.items():
        if entry.has_density:
            yield pytest.param(entry, id=name, marks=[pytest.mark.slow] * entry.is_costly)
        if entry.is_costly:
            yield pytest.param(replace(entry, has_batches=False), id=f"{name} alone")


@pytest.mark.long
@pytest.mark.parametrize("entry", list(cases()))
def test_the_density_and_its_gradient_are_pyros(entry, recwarn):
    centre = torch.full((3,), 0.2)
    example = make(entry, centre)
    is_latent = is_continuous(entry, example)
    is_summed = example.has_enumerate_support and entry.has_batches

    def observation(fn, mask):
        shape = fn.batch_shape if mask is None else mask.shape
        if entry.value is not None:
            return torch.tensor(entry.value).expand(shape + torch.tensor(entry.value).shape)
        return fn.sample() if mask is None else torch.stack([fn.sample() for _ in mask])

    data = {kind: observation(fn, mask) for kind, fn, mask in variants(entry, centre)}

    def score(value, free):  # what follows from a summed-out latent
        return free[0] * (1.0 * value).reshape(*value.shape[: value.ndim - example.event_dim], -1)

    def model():
        free = pyro.sample("free", dist.ImproperUniform(dist.constraints.real, (), (3,)))
        columns, rows = pyro.plate("columns", 2, dim=-1), pyro.plate("rows", 3, dim=-2)
        for kind, fn, mask in variants(entry, free):
            if mask is None:
                pyro.sample(kind, fn, obs=data[kind])
                if is_latent:
                    pyro.sample(f"latent {kind}", fn)
                continue
            with columns, rows, pyro.poutine.mask(mask=mask):
                pyro.sample(kind, fn, obs=data[kind])
                if is_latent:
                    pyro.sample(f"latent {kind}", fn)
            with columns:
                k = pyro.sample("k", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
                pyro.sample("mixed", make(entry, free, 0.2 * k), obs=data["batched"])
                if is_summed:
                    value = pyro.sample("summed", fn, infer={"enumerate": "parallel"})
                    pyro.factor("score", score(value, free)[..., -1])

    def by_hand(z):
        free, rest, total = z[:3], z[3:], 0 * z.sum()
        for kind, fn, mask in variants(entry, free):
            counted = 1 if mask is None else mask
            total = total + (counted * fn.log_prob(data[kind])).sum()
            if is_latent:
                shape = onto(fn).inverse_shape(data[kind].shape)
                x, rest = rest[: math.prod(shape)].view(shape), rest[math.prod(shape) :]
                value = onto(fn)(x)
                total = total + (counted * fn.log_prob(value)).sum()
                total = total + onto(fn).log_abs_det_jacobian(x, value).sum()
        if entry.has_batches:
            off, on = (make(entry, free, [s, s]).log_prob(data["batched"]) for s in (0.0, 0.2))
            total = total + torch.logaddexp(off + math.log(0.7), on + math.log(0.3)).sum()
        if is_summed:
            values = fn.enumerate_support()
            total = total + (fn.log_prob(values) + score(values, free)[..., -1]).logsumexp(0).sum()
        assert not len(rest)
        return total

    density = pp.log_density(model)
    z = 0.2 + 0.3 * torch.randn(2, density.size)
    values = torch.stack([by_hand(point) for point in z.requires_grad_()])
    try:
        gradients = torch.autograd.grad(values.sum(), z)[0]
    except RuntimeError:  # GaussianScaleMixture writes in place
        steps = 1e-5 * torch.eye(density.size)
        rises = [[by_hand(point + h) - by_hand(point - h) for h in steps] for point in z.detach()]
        gradients = torch.tensor(rises) / 2e-5
    expected = values.detach(), gradients
    assert expected[0].isfinite().all()
    torch.testing.assert_close(density(z.detach()), expected, rtol=1e-7, atol=1e-7)
    assert density.backend == "native", [str(w.message) for w in recwarn]


@pytest.fixture(scope="module")
def posterior():
    return pp.sample(gaussian, num_chains=4, num_warmup=100, progress=False)


def assert_mean_zero(terms):
    terms = terms.reshape(len(terms), -1)
    assert (terms.mean(0).abs() <= 4.8 * terms.std(0) / math.sqrt(len(terms)) + 1e-9).all()


def assert_follows_its_density(name, fn, draws):
    """Frequencies if they are discrete, and otherwise Stein's identity E[f ∇log p + ∇f] = 0."""
    entry = CATALOGUE[name]
    if fn.support.is_discrete or name in FINITE:
        values, counts = draws.unique(dim=0, return_counts=True)
        for k in counts.argsort(descending=True)[:4]:
            p = float(fn.log_prob(values[k]).exp())
            assert abs(counts[k] / len(draws) - p) <= 4.5 * math.sqrt(p * (1 - p) / len(draws))
        return
    z = onto(fn).inv(draws).requires_grad_()
    value = onto(fn)(z)
    log_p = fn.log_prob(value).sum() + onto(fn).log_abs_det_jacobian(z, value).sum()
    slope, z = torch.autograd.grad(log_p, z)[0].reshape(len(z), -1), z.detach().reshape(len(z), -1)
    z = z - (0 if entry.is_circular else z.median(0).values)
    assert_mean_zero(slope * z.cos() - z.sin())
    assert_mean_zero(slope * z.sin() + z.cos())
    if z.shape[1] > 1:
        assert_mean_zero(slope[:, 1:] * z[:, :-1].sin())
    if not entry.is_circular:
        assert_mean_zero(slope * z.tanh() + 1 - z.tanh().square())


NO_SAMPLER = {"GammaGaussianHMM", "GaussianMRF", "GroupedNormalNormal", "ImproperUniform"}
NO_SAMPLER |= {"CoalescentTimesWithRate", "LogNormalNegativeBinomial", "VonMises3D"}
# Stein's identity needs a density on all of a support that real space maps onto.
NO_IDENTITY = {"CoalescentTimes", "LinearHMM", "MaskedDistribution", "ProjectedNormal"}
NO_IDENTITY |= {"GaussianScaleMixture", "Rejector", "Wishart"}
LOOPING = {"OneOneMatching", "OneTwoMatching", "SpanningTree", "Stable", "StableWithLogProb"}
LOOPING |= {"SineBivariateVonMises"}


@pytest.mark.parametrize("name", sorted(CATALOGUE.keys() - NO_SAMPLER - NO_IDENTITY - LOOPING))
@pytest.mark.filterwarnings("error::ppmodels.FallbackWarning")
def test_draws_follow_the_density(name, posterior, seed):
    """With parameters that depend on the draw, and with constant ones: vmap treats them apart."""
    entry, centre = CATALOGUE[name], torch.full((3,), 0.2)
    fn = make(entry, centre)
    example = fn.sample()

    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("varying", make(entry, centre + 0 * theta[0]), obs=example)
        pyro.sample("constant", fn, obs=example)

    drawn = posterior.predictive(model=model, model_kwargs={}, seed=seed)
    assert_follows_its_density(name, fn, torch.cat([*drawn["varying"], *drawn["constant"]]))


@pytest.mark.parametrize("name", sorted(LOOPING))
@pytest.mark.long
def test_samplers_that_cannot_be_vectorised_follow_the_density(name):
    """A prediction loops over these, which is slow, so they are asked for directly."""
    fn = make(CATALOGUE[name], torch.full((3,), 0.2))
    if name in FINITE:
        draws = torch.stack([draw(fn) for _ in range(400)])
    else:
        draws = draw(make(CATALOGUE[name], torch.full((3,), 0.2), torch.zeros(1000)))
    assert_follows_its_density(name, fn, draws)


@pytest.mark.parametrize(
    ("name", "statistic", "expected"),
    [
        ("Wishart", lambda x: x, lambda fn: fn.mean),
        ("Rejector", lambda x: x, lambda fn: 1 / (2 * math.exp(0.2))),
        (
            "GaussianScaleMixture",
            torch.square,
            lambda fn: fn.coord_scale**2 * (fn.component_logits.softmax(0) @ fn.component_scale**2),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
def test_other_draws_have_the_right_moments(name, statistic, expected, posterior, seed):
    fn = make(CATALOGUE[name], torch.full((3,), 0.2))
    example = fn.sample()

    def model():
        gaussian()
        pyro.sample("x", fn, obs=example)

    drawn = posterior.thinned(20).predictive(model=model, model_kwargs={}, seed=seed)["x"]
    assert_mean_zero(statistic(drawn.flatten(0, 1)) - expected(fn))
