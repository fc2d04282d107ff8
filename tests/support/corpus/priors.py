"""Less usual distributions: flows, spatial fields, stable laws, directions, and users' own."""

import math
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints, transforms

from .case import N, T, X, case, counts, noise, normal, positive, x, y


def with_a_flow_as_prior(make):
    prior = dist.TransformedDistribution(dist.Normal(torch.zeros(3), 1.0).to_event(1), make())

    def model():
        pyro.sample("y", dist.Normal(X @ pyro.sample("w", prior), 1.0).to_event(1), obs=y)

    return model


FLOWS = {
    "coupling": lambda: [
        transforms.affine_coupling(3, [4]),
        transforms.permute(3),
        transforms.affine_coupling(3, [4]),
    ],
    "autoregressive": lambda: [transforms.affine_autoregressive(3, [4])],
    "spline": lambda: [transforms.spline(3, count_bins=3)],
    "spline_coupling": lambda: [transforms.spline_coupling(3, hidden_dims=[4], count_bins=3)],
    "householder": lambda: [transforms.householder(3, 2), transforms.LeakyReLUTransform()],
}
for _name, _make in FLOWS.items():
    case(partial(with_a_flow_as_prior, _make), f"{_name}_flow", is_factory=True)


@case(is_factory=True)
def conditional_flow():
    flow = transforms.conditional_affine_coupling(3, context_dim=1, hidden_dims=[4])
    fn = dist.ConditionalTransformedDistribution(dist.Normal(torch.zeros(3), 1).to_event(), [flow])

    def model():
        cause = normal("cause", 1)
        with pyro.plate("rows", N):
            pyro.sample("y", fn.condition(cause), obs=X)

    return model


@case
def ordered_by_a_transform():
    base = dist.Normal(torch.zeros(2), 1.0).to_event(1)
    means = pyro.sample("means", dist.TransformedDistribution(base, transforms.OrderedTransform()))
    pyro.factor("y", dist.Normal(means, 1.0).log_prob(y[:, None]).logsumexp(-1).sum())


EDGES = torch.tensor([[0, 0, 1, 2, 3, 4, 1], [1, 2, 2, 3, 4, 5, 5]])
NEIGHBOURS = torch.zeros(N, N, dtype=torch.float64).index_put((*EDGES,), T(1))
NEIGHBOURS = NEIGHBOURS + NEIGHBOURS.T


def disease_counts(field):
    with pyro.plate("regions", N):
        pyro.sample("cases", dist.Poisson(field.exp()), obs=counts)


@case
def intrinsic_car_by_edges():
    field = pyro.sample("field", dist.ImproperUniform(constraints.real, (), (N,)))
    pyro.factor("smooth", -0.5 * (field[EDGES[0]] - field[EDGES[1]]).square().sum())
    pyro.factor("centred", dist.Normal(0.0, 0.01 * N).log_prob(field.sum()))
    disease_counts(positive("scale") * field)


@case
def dense_car():
    pull = pyro.sample("pull", dist.Uniform(0.0, 1.0))
    precision = positive("tau") * (NEIGHBOURS.sum(1).diag() - pull * NEIGHBOURS)
    prior = dist.MultivariateNormal(torch.zeros(N), precision_matrix=precision)
    disease_counts(pyro.sample("field", prior))


class SparseCar(dist.TorchDistribution):
    support = constraints.real_vector

    def __init__(self, pull, tau, neighbours):
        self.pull, self.tau, self.neighbours = pull, tau, neighbours
        super().__init__(torch.Size(), neighbours.shape[:1], validate_args=False)

    def sample(self, sample_shape=()):
        return torch.randn(self.shape(sample_shape))

    def log_prob(self, field):
        degree = NEIGHBOURS.sum(1)
        spectrum = torch.linalg.eigvalsh(NEIGHBOURS / (degree[:, None] * degree).sqrt())
        around = torch.sparse.mm(self.neighbours, field[:, None])[:, 0]
        energy = self.tau * field @ (degree * field - self.pull * around)
        return (N * self.tau.log() + torch.log1p(-self.pull * spectrum).sum() - energy) / 2


@case
def sparse_car():
    pull = pyro.sample("pull", dist.Uniform(0.0, 1.0))
    disease_counts(pyro.sample("field", SparseCar(pull, positive("tau"), NEIGHBOURS.to_sparse())))


@case
def stable_likelihood():
    tails = pyro.sample("tails", dist.Uniform(0.6, 1.4))
    skew = pyro.sample("skew", dist.Uniform(-1.0, 1.0))
    fn = dist.Stable(tails, skew, positive("scale"), normal("centre"))
    with pyro.plate("days", N):
        pyro.sample("returns", fn, obs=y)


@case
def stable_prior():
    shock = pyro.sample("shock", dist.Stable(1.5, 0.0).expand([2]).to_event(1))
    pyro.sample("y", dist.Normal(shock, 1.0).to_event(1), obs=y[:2])


@case
def circular_regression():
    heading = pyro.sample("heading", dist.VonMises(0.0, 0.5))
    fn = dist.VonMises(heading + 2 * torch.atan(normal("slope") * x), 4 * positive("focus"))
    with pyro.plate("rows", N):
        pyro.sample("angle", fn, obs=y)


ANGLES = 2 * noise(N, 2).atan()


@case
def dihedral_angles():
    centre, focus = normal("centre", 2), 5 * positive("focus", 2)
    link = pyro.sample("link", dist.Beta(2.0, 5.0))
    fn = dist.SineBivariateVonMises(*centre, *focus, weighted_correlation=link)
    with pyro.plate("residues", N):
        pyro.sample("angles", fn, obs=ANGLES)


@case
def skewed_dihedral_angles():
    base = dist.SineBivariateVonMises(T(0.3), T(-1), positive("focus"), T(2), T(0.4))
    skew = pyro.sample("skew", dist.Uniform(-0.5, 0.5).expand([2]).to_event(1))
    with pyro.plate("residues", N):
        pyro.sample("angles", dist.SineSkewed(base, skew), obs=ANGLES)


@case
def directions_in_space():
    pull = normal("pull", 3)
    with pyro.plate("rows", N):
        unit = X / X.norm(dim=-1, keepdim=True)
        pyro.sample("projected", dist.ProjectedNormal(pull), obs=unit)
        pyro.sample("fisher", dist.VonMises3D(pull), obs=unit)


class TruncatedNormal(dist.TorchDistribution):
    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012

    def __init__(self, loc, scale, low, high):
        self.loc, self.scale = torch.distributions.utils.broadcast_all(loc, scale)
        self.low, self.high = low, high
        super().__init__(self.loc.shape)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self):
        return constraints.interval(self.low, self.high)

    def sample(self, sample_shape=()):
        return self.low + (self.high - self.low) * torch.rand(self.shape(sample_shape))

    def log_prob(self, value):
        whole = dist.Normal(self.loc, self.scale)
        return whole.log_prob(value) - (whole.cdf(T(self.high)) - whole.cdf(T(self.low))).log()


@case
def a_users_truncated_normal():
    mean = pyro.sample("mean", TruncatedNormal(0.5, 1.0, 0.0, 2.0))
    with pyro.plate("rows", N):
        pyro.sample("y", TruncatedNormal(mean, positive("scale"), -math.pi, math.pi), obs=y)


@case
def gaussian_copula():
    factor, rates = pyro.sample("factor", dist.LKJCholesky(3, 2.0)), positive("rates", 3)
    margins, standard = dist.Exponential(rates), dist.Normal(0.0, 1.0)
    scores = standard.icdf(margins.cdf(X.abs()))
    joined = dist.MultivariateNormal(torch.zeros(3), scale_tril=factor).log_prob(scores)
    with pyro.plate("rows", N):
        pyro.sample("y", margins.to_event(1), obs=X.abs())
        pyro.factor("copula", joined - standard.log_prob(scores).sum(-1))


@case
def coalescent_times():
    size = positive("size")
    pyro.sample("tree", dist.CoalescentTimes(T([0, -0.2, -0.5]), 1 / size), obs=T([-2, -0.9]))


class Bare(dist.Distribution):
    """It has no shapes, as it does not come from torch's class."""

    support = constraints.real

    def __init__(self, centre):
        self.centre = centre

    def sample(self, sample_shape=()):
        return self.centre + torch.randn(self.centre.shape)

    def log_prob(self, value):
        return -(value - self.centre).cosh().log().sum()


@case
def a_users_bare_distribution():
    pyro.sample("y", Bare(X @ normal("w", 3)), obs=y)
