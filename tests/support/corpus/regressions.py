"""Regressions and hierarchies, as in the Stan user's guide and NumPyro's examples."""

import math
from itertools import pairwise

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

from .case import N, T, X, case, counts, flips, group, labels, noise, normal, positive, x, y


@case
def eight_schools():
    mean, spread = normal("mean", scale=5.0), pyro.sample("spread", dist.HalfCauchy(5.0))
    with pyro.plate("schools", N):
        effect = pyro.deterministic("effect", mean + spread * normal("offset"), event_dim=0)
        pyro.sample("y", dist.Normal(effect, 1 + counts), obs=10 * y)


@case
def correlated_slopes():
    factor, scales = pyro.sample("factor", dist.LKJCholesky(3, 2.0)), positive("scales", 3)
    with pyro.plate("groups", 3):
        prior = dist.MultivariateNormal(torch.zeros(3), scale_tril=scales.diag() @ factor)
        slopes = pyro.sample("slopes", prior)
    with pyro.plate("rows", N):
        pyro.sample("y", dist.StudentT(4.0, (X * slopes[group]).sum(-1), 1.0), obs=y)


@case
def regularised_horseshoe():
    overall = pyro.sample("overall", dist.HalfCauchy(0.1))
    slab = pyro.sample("slab", dist.InverseGamma(2.0, 8.0))
    with pyro.plate("columns", 3):
        local = pyro.sample("local", dist.HalfCauchy(1.0))
        w = normal("w") * overall * torch.sqrt(slab * local**2 / (slab + (overall * local) ** 2))
    pyro.sample("y", dist.Bernoulli(logits=X @ w).to_event(1), obs=flips)


@case
def ordinal_regression():
    cuts = pyro.sample("cuts", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    slope = normal("slope")
    with pyro.plate("rows", N):
        pyro.sample("y", dist.OrderedLogistic(slope * x, cuts), obs=group)


@case
def softmax_regression_with_a_reference_class():
    w = torch.cat([normal("w", 3, 2), torch.zeros(3, 1)], dim=-1)
    with pyro.plate("rows", N):
        pyro.sample("y", dist.Categorical(logits=X @ w), obs=group)


@case
def item_response():
    people, items = pyro.plate("people", 4, dim=-2), pyro.plate("items", 3, dim=-1)
    with people:
        ability = normal("ability")
    with items:
        difficulty, sharpness = normal("difficulty"), positive("sharpness")
        guess = pyro.sample("guess", dist.Beta(2.0, 8.0))
    with people, items:
        right = guess + (1 - guess) * torch.sigmoid(sharpness * (ability - difficulty))
        pyro.sample("answers", dist.Bernoulli(right), obs=labels(2, 4, 3).double())


@case
def zero_inflated_counts_with_exposure():
    w, gate, shape = normal("w", 3), pyro.sample("gate", dist.Beta(1.0, 3.0)), positive("shape")
    logits = X @ w + torch.log1p(counts) - shape.log()
    with pyro.plate("rows", N):
        head = dist.ZeroInflatedNegativeBinomial(shape, logits=logits, gate=gate)
        pyro.sample("y", head, obs=counts)


@case
def censored_survival():
    times = dist.Weibull((X @ normal("w", 3, scale=0.3)).exp(), positive("shape"))
    with pyro.plate("patients", N):
        with pyro.poutine.mask(mask=flips == 1):
            pyro.sample("died", times, obs=y.abs())
        with pyro.poutine.mask(mask=flips == 0):
            pyro.factor("survived", torch.log1p(-times.cdf(y.abs() / 4)))


@case
def truncated_by_hand():
    fn = dist.Normal(normal("mean"), positive("scale"))
    pyro.factor("y", (fn.log_prob(y.abs()) - torch.log(1 - fn.cdf(T(0)))).sum())


@case
def errors_in_variables():
    slope, error = normal("slope"), positive("error")
    for i in pyro.plate("rows", 3):
        true = normal(f"true_{i}")
        pyro.sample(f"x_{i}", dist.Normal(true, error), obs=x[i])
        pyro.sample(f"y_{i}", dist.Normal(slope * true, 0.5), obs=y[i])


@case
def imputed_covariates():
    gaps = torch.where(flips == 1, x, math.nan)
    filled = gaps.clone()
    filled[gaps.isnan()] = pyro.sample("gaps", dist.Normal(0, 1).expand([3]).mask(False).to_event())
    pyro.sample("x", dist.Normal(normal("mean"), 1.0).expand([N]).to_event(), obs=filled)
    pyro.sample("y", dist.Normal(normal("slope") * filled, 1.0).to_event(), obs=y)


@case
def missing_outcomes_as_nan():
    mean, scale = X @ normal("w", 3), positive("scale")
    with pyro.plate("rows", N):
        pyro.sample("y", dist.NanMaskedNormal(mean, scale), obs=y.where(flips == 1, math.nan))


@case
def residuals_with_gaps():
    residuals = y.where(flips == 1, math.nan) - normal("level")
    pyro.sample("y", dist.NanMaskedNormal(0.0, positive("scale")), obs=residuals)


@case
def missing_cells_as_nan():
    root = positive("scales", 3)[:, None] * pyro.sample("factor", dist.LKJCholesky(3, 1.0))
    fn = dist.NanMaskedMultivariateNormal(normal("mean", 3), scale_tril=root)
    with pyro.plate("rows", N):
        pyro.sample("y", fn, obs=X.where(X > -0.5, math.nan))


@case
def monotonic_effect():
    steps = pyro.sample("steps", dist.Dirichlet(torch.ones(2)))
    levels = torch.nn.functional.pad(steps.cumsum(-1), (1, 0)) * normal("size")
    share = levels[group].sigmoid()
    with pyro.plate("rows", N):
        pyro.sample("y", dist.Beta(5 * share, 5 * (1 - share)), obs=y.sigmoid())


@case
def sum_to_zero_softly():
    skill = normal("skill", 3)
    pyro.sample("total", dist.Normal(skill.sum(), 0.01), obs=T(0))
    with pyro.plate("games", N):
        pyro.sample("won", dist.Bernoulli(logits=skill[group] - skill[group.roll(1)]), obs=flips)


@case
def factor_analysis():
    loadings, specific = normal("loadings", 3, 2), positive("specific", 3)
    with pyro.plate("rows", N):
        pyro.sample("y", dist.LowRankMultivariateNormal(torch.zeros(3), loadings, specific), obs=X)


@case
def gaussian_process():
    length, height = positive("length"), positive("height")
    kernel = height * torch.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    kernel += (positive("noise") + 1e-6) * torch.eye(N)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros(N), kernel), obs=y)


@case
def stick_breaking_mixture():
    with pyro.plate("sticks", 3):
        cut = pyro.sample("cut", dist.Beta(1.0, 2.0))
    pad = torch.nn.functional.pad
    weights = pad(cut, (0, 1), value=1) * pad((1 - cut).cumprod(-1), (1, 0), value=1)
    fn = dist.MixtureSameFamily(dist.Categorical(weights), dist.Poisson(positive("rates", 4)))
    with pyro.plate("rows", N):
        pyro.sample("y", fn, obs=counts)


@case(has_potential=False)
def a_bound_that_is_itself_latent():
    alpha = pyro.sample("alpha", dist.Uniform(0.0, 1.0))
    beta = pyro.sample("beta", dist.Uniform(0.0, 1 - alpha))
    variance, total = T(1), 0
    for before, now in pairwise(y):
        variance = 0.1 + alpha * before**2 + beta * variance
        total = total + dist.Normal(0, variance.sqrt()).log_prob(now)
    pyro.factor("garch", total)


@case
def compositional_counts():
    concentration = (x[:, None] * normal("slopes", 3) + 1).exp()
    seen = (3 * noise(N, 3).abs()).round()
    with pyro.plate("rows", N):
        pyro.sample("y", dist.DirichletMultinomial(concentration, seen.sum(-1)), obs=seen)
