"""Pyro's effect handlers, reparameterisers, modules and contributed packages."""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.contrib import autoname, gp
from pyro.contrib.conjugate.infer import BetaBinomialPair, collapse_conjugate
from pyro.infer import autoguide, reparam
from pyro.nn import PyroModule, PyroParam, PyroSample

from .case import N, T, X, case, counts, flips, group, noise, normal, positive, x, y


def smoking():
    effect = normal("effect")
    with pyro.plate("people", N):
        smokes = pyro.sample("smokes", dist.Bernoulli(logits=x))
        tar = pyro.sample("tar", dist.Normal(smokes, 1.0))
        pyro.sample("harm", dist.Normal(effect * tar + x, 1.0))


case(poutine.condition(smoking, {"tar": X[:, 0], "harm": y}), "conditioned")
case(
    poutine.condition(poutine.do(smoking, {"smokes": flips}), {"harm": y}),
    "intervened_on_a_discrete_cause",
    has_few_states=True,
)
case(
    poutine.do(poutine.condition(smoking, {"smokes": flips, "harm": y}), {"effect": 0.5}),
    "intervened_on_a_parameter",
)


@case
def scoped_submodels():
    def part(data):
        pyro.sample("y", dist.Normal(normal("mean"), 1.0).expand([N]).to_event(), obs=data)

    autoname.scope(part, prefix="left")(x)
    with autoname.scope(prefix="right"), autoname.scope(prefix="inner"):
        part(y)


@case(name="one_name_counted_up")
@autoname.name_count
def one_name_counted_up():
    level = T(0)
    for value in y[:3]:
        level = pyro.sample("level", dist.Normal(level, 1.0))
        pyro.sample("y", dist.Normal(level, 0.5), obs=value)


@case
def named_objects():
    root = autoname.named.Object("root")
    mean = root.mean.sample_(dist.Normal(0.0, 1.0))
    root.rows = autoname.named.List()
    for value in y[:2]:
        root.rows.add().y.sample_(dist.Normal(mean, 1.0), obs=value)


@case
def a_plate_that_subsamples_everything():
    w = normal("w", 3)
    with pyro.plate("rows", N, subsample_size=N):
        batch = pyro.subsample(X, event_dim=1)
        pyro.sample("y", dist.Normal(batch @ w, 1.0), obs=pyro.subsample(y, event_dim=0))


@case
def a_plate_given_all_its_rows():
    w = normal("w", 3)
    with pyro.plate("rows", N, subsample=torch.arange(N).flip(0)) as rows:
        pyro.sample("y", dist.Normal(X[rows] @ w, 1.0), obs=y[rows])


@case
def a_plate_given_some_rows():
    mean = normal("mean")
    with pyro.plate("rows", N, subsample=torch.tensor([1, 4])) as rows:
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows])


@case
def weights_and_stacked_plates():
    mean = normal("mean", 3)
    with pyro.plate_stack("cells", X.shape), poutine.scale(scale=1 + counts[:, None]):
        pyro.sample("y", dist.Cauchy(mean, 1.0), obs=X)
    with pyro.plate("of_no_size"):
        pyro.sample("more", dist.Normal(mean, 1.0), obs=X[0])


@case
def validated_everywhere():
    with pyro.validation_enabled(True):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3), validate_args=True))
        scale = pyro.sample("scale", dist.HalfNormal(1.0, validate_args=True))
        fn = dist.MultivariateNormal(shares, scale * torch.eye(3), validate_args=True)
        with pyro.plate("rows", N):
            pyro.sample("kind", dist.Categorical(shares, validate_args=True), obs=group)
            pyro.sample("y", fn, obs=X)


@case
def a_fixed_parameter():
    scale = pyro.param("scale", lambda: T(0.7), constraint=dist.constraints.positive)
    pyro.sample("y", dist.Normal(normal("mean"), scale), obs=T(1.5))


@case(is_factory=True)
def bayesian_network_as_modules():
    class Net(PyroModule):
        def __init__(self):
            super().__init__()
            layers = [PyroModule[torch.nn.Linear](3, 2), PyroModule[torch.nn.Linear](2, 1)]
            for layer in layers:
                layer.weight = PyroSample(dist.Normal(0, 1).expand(layer.weight.shape).to_event())
            self.layers = PyroModule[torch.nn.Sequential](layers[0], torch.nn.GELU(), layers[1])
            self.floor = PyroParam(T(0.1), constraint=dist.constraints.positive)

        @PyroSample
        def scale(self):
            return dist.HalfNormal(1 + self.floor)

        def forward(self):
            fn = dist.Normal(self.layers(X).squeeze(-1), self.scale)
            with pyro.plate("rows", N):
                pyro.sample("y", fn, obs=y)

    return Net()


@case(is_factory=True)
def parameters_lifted_to_latents():
    def fitted():
        w = pyro.param("w", torch.zeros(3))
        pyro.sample("y", dist.Normal(X @ w, 1.0).to_event(), obs=y)

    return poutine.lift(fitted, {"w": dist.Normal(torch.zeros(3), 1.0).to_event()})


@case(is_factory=True)
def contributed_gaussian_process():
    process = gp.models.GPRegression(X, y, gp.kernels.Matern52(3))
    process.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    process.kernel.variance = PyroSample(dist.LogNormal(0.0, 1.0))
    process.noise = PyroSample(dist.HalfNormal(1.0))
    return process.model


@case(is_factory=True)
def contributed_sparse_process():
    kernel = gp.kernels.RBF(3)
    kernel.lengthscale = PyroSample(dist.Gamma(2.0, 2.0))
    return gp.models.SparseGPRegression(X, y, kernel, Xu=noise(2, 3), approx="FITC").model


@case(name="collapsed_batting_averages")
@collapse_conjugate
def collapsed_batting_averages():
    mean, weight = pyro.sample("mean", dist.Beta(1.0, 1.0)), pyro.sample("k", dist.Pareto(1.0, 1.5))
    pair = BetaBinomialPair()
    with pyro.plate("players", N):
        skill = pyro.sample("skill", pair.latent(mean * weight, (1 - mean) * weight))
        pyro.sample("hits", pair.conditional(total_count=10 + counts, probs=skill), obs=counts)


def seen_through_noise(prior):
    value = pyro.sample("value", prior(positive("spread")))
    pyro.sample("y", dist.Normal(value, 0.5).to_event(), obs=torch.ones(value.shape))


def walk(spread):
    return dist.Normal(T([0, 1, 2, 3]), spread).to_event(1)


def linear_hmm(spread):
    shocks = dist.StudentT(4.0, torch.zeros(1), spread).to_event(1)
    return dist.LinearHMM(shocks, 0.9 * torch.eye(1), shocks, torch.eye(1), shocks, duration=2)


def from_guide(kind, make):
    def build(model):
        guide = kind(model)
        guide()
        return make(guide)

    return build


_student = reparam.StudentTReparam()
REPARAMETERISERS = {
    "ConjugateReparam": (
        lambda s: dist.Beta(s, 3.0),
        reparam.ConjugateReparam(dist.Beta(3.0, 2.0)),
    ),
    "DiscreteCosineReparam": (walk, reparam.DiscreteCosineReparam(smooth=1.0)),
    "GumbelSoftmaxReparam": (
        lambda s: dist.RelaxedOneHotCategorical(s, T([0.3, 0.7])),
        reparam.GumbelSoftmaxReparam(),
    ),
    "HaarReparam": (walk, reparam.HaarReparam(flip=True)),
    "LatentStableReparam": (lambda s: dist.Stable(1.7, 0.3, s), reparam.LatentStableReparam()),
    "LinearHMMReparam": (linear_hmm, reparam.LinearHMMReparam(_student, _student, _student)),
    "LocScaleReparam": (walk, reparam.LocScaleReparam()),
    "ProjectedNormalReparam": (
        lambda s: dist.ProjectedNormal(s * T([1, 0, 2])),
        reparam.ProjectedNormalReparam(),
    ),
    "SplitReparam": (walk, reparam.SplitReparam([1, 3], -1)),
    "StableReparam": (lambda s: dist.Stable(1 + s / (1 + s), 0.3), reparam.StableReparam()),
    "StudentTReparam": (lambda s: dist.StudentT(2 + s), _student),
    "SymmetricStableReparam": (lambda s: dist.Stable(1.6, 0, s), reparam.SymmetricStableReparam()),
    "TransformReparam": (lambda s: dist.LogNormal(0.0, s), reparam.TransformReparam()),
    "UnitJacobianReparam": (
        walk,
        reparam.UnitJacobianReparam(dist.transforms.Permute(torch.tensor([1, 0, 3, 2]))),
    ),
}
for _name, (_prior, _how) in REPARAMETERISERS.items():
    # Pyro's NUTS leaves the conjugate site out of its trace, and so draws it anew at each step.
    _model = poutine.reparam(partial(seen_through_noise, _prior), {"value": _how})
    case(_model, _name, has_potential=_name != "ConjugateReparam")


def guided(kind, reparameteriser):
    guide = kind(model := partial(seen_through_noise, walk))
    guide()
    return reparameteriser(guide.requires_grad_(False)).reparam(model)


case(
    partial(guided, autoguide.AutoIAFNormal, reparam.NeuTraReparam),
    "NeuTraReparam",
    is_factory=True,
)
case(
    partial(guided, autoguide.AutoStructured, reparam.StructuredReparam),
    "StructuredReparam",
    is_factory=True,
)


@case(name="AutoReparam", is_factory=True)
def reparameterised_automatically():
    return reparam.AutoReparam()(partial(seen_through_noise, walk))


@case(name="MinimalReparam")
@reparam.MinimalReparam()
def stable_returns():
    tails, skew = pyro.sample("tails", dist.Uniform(1.1, 2.0)), normal("skew").tanh()
    with pyro.plate("days", 3):
        pyro.sample("returns", dist.Stable(tails, skew, 0.5), obs=y[:3])
