"""One example of every distribution in `pyro.distributions`.

Each is made from a real number m and two positive ones, a and b, all of any one batch shape.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from pyro.distributions import constraints, transforms
from pyro.distributions.torch_distribution import ExpandedDistribution


@dataclass(frozen=True)
class Entry:
    make: Callable
    value: list | float | None = None  # an observation, where Pyro has no sampler
    is_latent: bool = True  # whether a map onto its support is known
    has_batches: bool = True
    has_density: bool = True
    is_circular: bool = False
    is_costly: bool = False


def vector(m, a, b):
    return torch.stack([m, a - 1, 0.5 - b], -1)


def root(m, a, b):
    v = vector(m, a, b)
    return (0.3 * v[..., None] * v[..., None, :]).tril(-1) + v.exp().diag_embed()


def square(m, a, b):
    return root(m, a, b) @ root(m, a, b).mT


def steps(loc, scale, size):
    """A Gaussian for each step of a hidden Markov model."""
    return dist.Normal(loc[..., None, None].expand(*loc.shape, 1, size), scale[..., None, None])


def linear_system(m, a, b, noise=lambda fn: fn.to_event(1)):
    initial = dist.Normal(vector(m, a, b)[..., :2], 1.0)
    transition = torch.tensor([[0.5, 0.2], [-0.1, 0.7]])
    return (
        noise(initial),
        transition,
        noise(steps(m, a, 2)),
        torch.tensor([[1.0], [0.4]]),
        noise(steps(-m, b, 1)),
    )


def full(fn):
    return dist.MultivariateNormal(fn.loc, scale_tril=fn.scale.diag_embed())


def gaussian_hmm(m, a, b):
    return dist.GaussianHMM(*linear_system(m, a, b), duration=2)


def gaussian_mrf(m, a, b):
    return dist.GaussianMRF(
        full(dist.Normal(m[..., None], 1.0)), full(steps(m, a, 2)), full(steps(-m, b, 2))
    )


def discrete_hmm(m, a, b):
    v = vector(m, a, b)
    emission = dist.Normal(v[..., None, :], 1.0)
    return dist.DiscreteHMM(v, root(m, a, b)[..., None, :, :], emission, duration=4)


def sine_bivariate(m, a, b):
    return dist.SineBivariateVonMises(m, -m, 2 + a, 2 + b, correlation=0.3 + 0 * m)


def rejector(m, a, b):
    """An exponential of rate a + b, from one of rate a."""
    shapes = {"batch_shape": a.shape, "event_shape": ()}
    return dist.Rejector(dist.Exponential(a), lambda x: -b * x, (a / (a + b)).log(), **shapes)


def shifted_gamma(m, a, b):
    moves = [transforms.ExpTransform().inv, transforms.AffineTransform(m, b)]
    return dist.TransformedDistribution(dist.Gamma(1 + a, b), moves)


def two_rows(x):
    return torch.stack([x, 0.5 * x + 0.2], -2)


LEAVES = [1.0, 2.0, 3.0]

ABSTRACT = {"Distribution", "ExponentialFamily", "TorchDistribution"}
POINT_MASSES = {"Delta", "Unit"}  # `deterministic` and `factor`, which have tests of their own

CATALOGUE = {
    "AVFMultivariateNormal": Entry(
        lambda m, a, b: dist.AVFMultivariateNormal(
            vector(m, a, b), root(m, a, b), torch.ones(2, 1, 3)
        ),
        has_batches=False,
    ),
    "AffineBeta": Entry(lambda m, a, b: dist.AffineBeta(1 + a, 1 + b, -1.0, 3.0)),
    "AsymmetricLaplace": Entry(dist.AsymmetricLaplace),
    "Bernoulli": Entry(lambda m, a, b: dist.Bernoulli(m.sigmoid())),
    "Beta": Entry(lambda m, a, b: dist.Beta(a, b)),
    "BetaBinomial": Entry(lambda m, a, b: dist.BetaBinomial(a, b, 4)),
    "Binomial": Entry(lambda m, a, b: dist.Binomial(4, logits=m)),
    "Categorical": Entry(lambda m, a, b: dist.Categorical(logits=vector(m, a, b))),
    "Cauchy": Entry(lambda m, a, b: dist.Cauchy(m, a)),
    "Chi2": Entry(lambda m, a, b: dist.Chi2(a)),
    "CoalescentTimes": Entry(
        lambda m, a, b: dist.CoalescentTimes(torch.tensor(LEAVES).expand(*a.shape, 3), a),
        value=[0.0, 0.5],
        is_latent=False,
    ),
    "CoalescentTimesWithRate": Entry(
        lambda m, a, b: dist.CoalescentTimesWithRate(
            torch.tensor(LEAVES), a[..., None] * torch.linspace(1, 2, 5)
        ),
        value=[0.0, 0.5],
        is_latent=False,
    ),
    "ContinuousBernoulli": Entry(lambda m, a, b: dist.ContinuousBernoulli(logits=m)),
    "Dirichlet": Entry(lambda m, a, b: dist.Dirichlet(vector(m, a, b).exp())),
    "DirichletMultinomial": Entry(
        lambda m, a, b: dist.DirichletMultinomial(vector(m, a, b).exp(), 3)
    ),
    "DiscreteHMM": Entry(discrete_hmm, is_costly=True),
    "Empirical": Entry(
        lambda m, a, b: dist.Empirical(torch.arange(3.0), vector(m, a, b)),
        has_batches=False,
        is_latent=False,
    ),
    "ExpandedDistribution": Entry(
        lambda m, a, b: ExpandedDistribution(dist.Gamma(a, b), (*a.shape,))
    ),
    "Exponential": Entry(lambda m, a, b: dist.Exponential(a)),
    "ExtendedBetaBinomial": Entry(lambda m, a, b: dist.ExtendedBetaBinomial(a, b, 4)),
    "ExtendedBinomial": Entry(lambda m, a, b: dist.ExtendedBinomial(4, logits=m)),
    "FisherSnedecor": Entry(lambda m, a, b: dist.FisherSnedecor(2 + a, 3 + b)),
    "FoldedDistribution": Entry(lambda m, a, b: dist.FoldedDistribution(dist.StudentT(b, m, a))),
    "Gamma": Entry(lambda m, a, b: dist.Gamma(a, b)),
    "GammaGaussianHMM": Entry(
        lambda m, a, b: dist.GammaGaussianHMM(
            dist.Gamma(a, b), *linear_system(m, a, b, full), duration=2
        ),
        value=[[0.1], [0.5]],
        is_costly=True,
    ),
    "GammaPoisson": Entry(lambda m, a, b: dist.GammaPoisson(a, b)),
    "GaussianHMM": Entry(gaussian_hmm, is_costly=True),
    "GaussianMRF": Entry(gaussian_mrf, value=[[0.4]], is_costly=True),
    "GaussianScaleMixture": Entry(
        lambda m, a, b: dist.GaussianScaleMixture(
            vector(m, a, b).exp(), torch.stack([m, b]), torch.stack([a, 2 * b])
        ),
        has_batches=False,
    ),
    "GeneralizedPareto": Entry(lambda m, a, b: dist.GeneralizedPareto(0 * m, a, 0.2 * b)),
    "Geometric": Entry(lambda m, a, b: dist.Geometric(m.sigmoid())),
    "GroupedNormalNormal": Entry(
        lambda m, a, b: dist.GroupedNormalNormal(
            m.expand(2), a.expand(2), b.expand(3), torch.tensor([0, 1, 1])
        ),
        value=[0.3, -0.2, 1.0],
        is_latent=False,
        has_batches=False,
    ),
    "Gumbel": Entry(lambda m, a, b: dist.Gumbel(m, a)),
    "HalfCauchy": Entry(lambda m, a, b: dist.HalfCauchy(a)),
    "HalfNormal": Entry(lambda m, a, b: dist.HalfNormal(a)),
    "ImproperUniform": Entry(
        lambda m, a, b: dist.ImproperUniform(constraints.positive, m.shape, (2,)), value=[1.0, 2.0]
    ),
    "Independent": Entry(lambda m, a, b: dist.Gamma(vector(m, a, b).exp(), 2.0).to_event(1)),
    "IndependentHMM": Entry(
        lambda m, a, b: dist.IndependentHMM(
            gaussian_hmm(*(torch.stack([x, 2 * x], -1) for x in (m, a, b)))
        ),
        is_costly=True,
    ),
    "InverseGamma": Entry(lambda m, a, b: dist.InverseGamma(a, b)),
    "Kumaraswamy": Entry(lambda m, a, b: dist.Kumaraswamy(a, b)),
    "LKJ": Entry(lambda m, a, b: dist.LKJ(4, a), has_batches=False),
    "LKJCholesky": Entry(lambda m, a, b: dist.LKJCholesky(4, a)),
    "LKJCorrCholesky": Entry(lambda m, a, b: dist.LKJCorrCholesky(3, a), has_batches=False),
    "Laplace": Entry(lambda m, a, b: dist.Laplace(m, a)),
    "LinearHMM": Entry(
        lambda m, a, b: dist.LinearHMM(*linear_system(m, a, b), duration=2), has_density=False
    ),
    "LogNormal": Entry(lambda m, a, b: dist.LogNormal(m, a)),
    "LogNormalNegativeBinomial": Entry(
        lambda m, a, b: dist.LogNormalNegativeBinomial(a, m, 0.3 * b), value=2.0
    ),
    "Logistic": Entry(lambda m, a, b: dist.Logistic(m, a)),
    "LogisticNormal": Entry(lambda m, a, b: dist.LogisticNormal(vector(m, a, b), a[..., None])),
    "LowRankMultivariateNormal": Entry(
        lambda *p: dist.LowRankMultivariateNormal(vector(*p), root(*p)[..., :2], vector(*p).exp())
    ),
    "MaskedDistribution": Entry(
        lambda *p: dist.LogNormal(vector(*p), 1.0).mask(torch.arange(3) != 1).to_event(1)
    ),
    "MaskedMixture": Entry(
        lambda m, a, b: dist.MaskedMixture(a > 0, dist.Normal(m, a), dist.Laplace(m, b))
    ),
    "MixtureOfDiagNormals": Entry(
        lambda *p: dist.MixtureOfDiagNormals(
            two_rows(vector(*p)), two_rows(vector(*p)).exp(), vector(*p)[..., :2]
        )
    ),
    "MixtureOfDiagNormalsSharedCovariance": Entry(
        lambda *p: dist.MixtureOfDiagNormalsSharedCovariance(
            two_rows(vector(*p)), vector(*p).exp(), vector(*p)[..., :2]
        )
    ),
    "MixtureSameFamily": Entry(
        lambda *p: dist.MixtureSameFamily(
            dist.Categorical(logits=vector(*p)), dist.Gamma(1 + vector(*p).exp(), 2.0)
        )
    ),
    "Multinomial": Entry(lambda *p: dist.Multinomial(3, logits=vector(*p))),
    "MultivariateNormal": Entry(lambda *p: dist.MultivariateNormal(vector(*p), square(*p))),
    "MultivariateStudentT": Entry(
        lambda m, a, b: dist.MultivariateStudentT(2 + a, vector(m, a, b), root(m, a, b))
    ),
    "NanMaskedMultivariateNormal": Entry(
        lambda *p: dist.NanMaskedMultivariateNormal(vector(*p), square(*p)),
        value=[0.3, math.nan, 1.0],
    ),
    "NanMaskedNormal": Entry(
        lambda *p: dist.NanMaskedNormal(vector(*p), 1.0).to_event(1),
        value=[0.3, math.nan, 1.0],
    ),
    "NegativeBinomial": Entry(lambda m, a, b: dist.NegativeBinomial(a, logits=m)),
    "Normal": Entry(lambda m, a, b: dist.Normal(m, a)),
    "OMTMultivariateNormal": Entry(
        lambda *p: dist.OMTMultivariateNormal(vector(*p), root(*p)), has_batches=False
    ),
    "OneHotCategorical": Entry(lambda *p: dist.OneHotCategorical(vector(*p).softmax(-1))),
    "OneHotCategoricalStraightThrough": Entry(
        lambda *p: dist.OneHotCategoricalStraightThrough(logits=vector(*p))
    ),
    "OneOneMatching": Entry(
        lambda *p: dist.OneOneMatching(root(*p)), has_batches=False, is_latent=False
    ),
    "OneTwoMatching": Entry(
        lambda *p: dist.OneTwoMatching(square(*p)[:2, :2].repeat(2, 1)),
        has_batches=False,
        is_latent=False,
    ),
    "OrderedLogistic": Entry(
        lambda m, a, b: dist.OrderedLogistic(m, torch.stack([-a, b], -1)),
    ),
    "Pareto": Entry(lambda m, a, b: dist.Pareto(0.5, 1 + a)),
    "Poisson": Entry(lambda m, a, b: dist.Poisson(a)),
    "ProjectedNormal": Entry(lambda *p: dist.ProjectedNormal(vector(*p)), is_latent=False),
    "Rejector": Entry(rejector, is_latent=False, has_batches=False),
    "RelaxedBernoulli": Entry(lambda m, a, b: dist.RelaxedBernoulli(torch.tensor(0.7), logits=m)),
    "RelaxedBernoulliStraightThrough": Entry(
        lambda m, a, b: dist.RelaxedBernoulliStraightThrough(torch.tensor(0.7), logits=m)
    ),
    "RelaxedOneHotCategorical": Entry(
        lambda *p: dist.RelaxedOneHotCategorical(torch.tensor(0.9), logits=vector(*p))
    ),
    "RelaxedOneHotCategoricalStraightThrough": Entry(
        lambda *p: dist.RelaxedOneHotCategoricalStraightThrough(
            torch.tensor(0.9), logits=vector(*p)
        )
    ),
    "SineBivariateVonMises": Entry(sine_bivariate, is_circular=True),
    "SineSkewed": Entry(
        lambda m, a, b: dist.SineSkewed(
            dist.VonMises(m[..., None], a[..., None]).to_event(1), torch.tensor([0.4])
        ),
        is_circular=True,
    ),
    "SkewLogistic": Entry(dist.SkewLogistic),
    "SoftAsymmetricLaplace": Entry(dist.SoftAsymmetricLaplace, has_batches=False),
    "SoftLaplace": Entry(lambda m, a, b: dist.SoftLaplace(m, a)),
    "SpanningTree": Entry(
        lambda *p: dist.SpanningTree(vector(*p)), has_batches=False, is_latent=False
    ),
    "Stable": Entry(lambda m, a, b: dist.Stable(1 + m.sigmoid(), 0.3, a, m)),
    "StableWithLogProb": Entry(lambda m, a, b: dist.StableWithLogProb(1.6, 0.3, a, m)),
    "StudentT": Entry(lambda m, a, b: dist.StudentT(1 + b, m, a)),
    "TransformedDistribution": Entry(shifted_gamma),
    "TruncatedPolyaGamma": Entry(lambda m, a, b: dist.TruncatedPolyaGamma(a), has_batches=False),
    "Uniform": Entry(lambda m, a, b: dist.Uniform(-9 - a, 9 + b), value=0.5),
    "VonMises": Entry(lambda m, a, b: dist.VonMises(m, 3 * a), is_circular=True),
    "VonMises3D": Entry(
        lambda *p: dist.VonMises3D(vector(*p)), value=[0.6, 0.0, 0.8], is_latent=False
    ),
    "Weibull": Entry(lambda m, a, b: dist.Weibull(a, b)),
    "Wishart": Entry(lambda *p: dist.Wishart(6.0, square(*p)), is_latent=False),
    "ZeroInflatedDistribution": Entry(
        lambda m, a, b: dist.ZeroInflatedDistribution(dist.Binomial(4, logits=a), gate_logits=m)
    ),
    "ZeroInflatedNegativeBinomial": Entry(
        lambda m, a, b: dist.ZeroInflatedNegativeBinomial(a, logits=-b, gate_logits=m)
    ),
    "ZeroInflatedPoisson": Entry(lambda m, a, b: dist.ZeroInflatedPoisson(a, gate=m.sigmoid())),
}
