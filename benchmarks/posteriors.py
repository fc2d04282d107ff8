"""Nineteen posteriors of posteriordb, and a small network, as plain Pyro models."""

import math

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

import ppmodels as pp


def arK(y, K):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([K]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = torch.stack([y[K - k : -k] for k in range(1, K + 1)], dim=-1)
    with pyro.plate("time", len(y) - K):
        pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[K:])


def eight_schools(y, sigma):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * z, event_dim=0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def garch11(y, sigma1):
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = pyro.sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    alpha1 = pyro.sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1))
    pyro.factor("flat_on_triangle", torch.log1p(-alpha1))

    def step(variance, previous):
        variance = alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * variance
        return variance, variance

    first = y.new_tensor(sigma1**2)
    _, later = pp.scan(step, first, y[:-1])
    with pyro.plate("time", len(y)):
        pyro.sample("y", dist.Normal(mu, torch.cat([first[None], later]).sqrt()), obs=y)


def squared_exponential(x, diagonal):
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    covariance = alpha**2 * torch.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    return covariance + diagonal * torch.eye(len(x), dtype=x.dtype)


def gp_pois_regr(x, k):
    factor = torch.linalg.cholesky(squared_exponential(x, 1e-10))
    z = pyro.sample("z", dist.Normal(torch.zeros_like(x), 1.0).to_event(1))
    f = pyro.deterministic("f", factor @ z)
    with pyro.plate("points", len(x)):
        pyro.sample("k", dist.Poisson(f.exp()), obs=k)


def gp_regr(x, y):
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    covariance = squared_exponential(x, sigma)
    pyro.sample("y", dist.MultivariateNormal(torch.zeros_like(x), covariance), obs=y)


def hmm_example(y):
    theta1 = pyro.sample("theta1", dist.Dirichlet(torch.ones(2)))
    theta2 = pyro.sample("theta2", dist.Dirichlet(torch.ones(2)))
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,)))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum())
    transitions = torch.stack([theta1, theta2]).log()
    emissions = dist.Normal(mu, 1.0).log_prob(y[:, None])

    def step(forward, emission):
        return torch.logsumexp(forward[:, None] + transitions, dim=0) + emission, None

    forward, _ = pp.scan(step, emissions[0], emissions[1:])
    pyro.factor("y", torch.logsumexp(forward, dim=0))


def kidiq(mom_iq, kid_score):
    beta = pyro.sample("beta", dist.ImproperUniform(constraints.real_vector, (), (2,)))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("children", len(mom_iq)):
        pyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def low_dim_gauss_mix(y):
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(torch.stack([theta, 1 - theta]))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def sblrc(X, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([X.shape[1]]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def kilpisjarvi(x, y, alpha_mean, alpha_scale, beta_mean, beta_scale):
    alpha = pyro.sample("alpha", dist.Normal(alpha_mean, alpha_scale))
    beta = pyro.sample("beta", dist.Normal(beta_mean, beta_scale))
    sigma = pyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    with pyro.plate("years", len(y)):
        pyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)


def lotka_volterra(y_init, y):
    """The yearly populations come from four Runge-Kutta steps a year."""
    theta = pyro.sample("theta", dist.ImproperUniform(constraints.positive, (), (4,)))
    prior = dist.Normal(torch.tensor([1.0, 0.05, 1.0, 0.05]), torch.tensor([0.5, 0.05, 0.5, 0.05]))
    pyro.factor("theta_prior", prior.log_prob(theta).sum())
    z_init = pyro.sample("z_init", dist.LogNormal(math.log(10), 1.0).expand([2]).to_event(1))
    sigma = pyro.sample("sigma", dist.LogNormal(-1.0, 1.0).expand([2]).to_event(1))

    def slope(z):
        prey, predators = z[0], z[1]
        return z * torch.stack([theta[0] - theta[1] * predators, theta[3] * prey - theta[2]])

    def step(z, h):
        k1 = slope(z)
        k2 = slope(z + h / 2 * k1)
        k3 = slope(z + h / 2 * k2)
        k4 = slope(z + h * k3)
        z = z + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return z, z

    _, path = pp.scan(step, z_init, y.new_full([4 * len(y)], 0.25))
    pyro.sample("y_init", dist.LogNormal(z_init.log(), sigma).to_event(1), obs=y_init)
    with pyro.plate("years", len(y)):
        pyro.sample("y", dist.LogNormal(path[3::4].log(), sigma).to_event(1), obs=y)


def nes(ideology, race, age, education, gender, income, party):
    beta = pyro.sample("beta", dist.ImproperUniform(constraints.real_vector, (), (9,)))
    sigma = pyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    ages = [(age == group).to(age.dtype) for group in (2, 3, 4)]
    X = torch.stack([torch.ones_like(age), ideology, race, *ages, education, gender, income], -1)
    with pyro.plate("voters", len(party)):
        pyro.sample("party", dist.Normal(X @ beta, sigma), obs=party)


def half_student_t(df, scale):
    return dist.FoldedDistribution(dist.StudentT(df, 0.0, scale))


def diamonds(X, y):
    centred = X[:, 1:] - X[:, 1:].mean(0)
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([centred.shape[1]]).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", half_student_t(3.0, 10.0))
    with pyro.plate("diamonds", len(y)):
        pyro.sample("y", dist.Normal(intercept + centred @ b, sigma), obs=y)


def basis_gp(name, basis, frequencies):
    """A Gaussian process, as basis functions weighted by the root of its spectral density."""
    sd = pyro.sample(f"sd_{name}", half_student_t(3.0, 36.0))
    length = pyro.sample(f"length_{name}", dist.InverseGamma(1.124909, 0.0177))
    z = pyro.sample(f"z_{name}", dist.Normal(0.0, 1.0).expand([len(frequencies)]).to_event(1))
    decay = torch.exp(-0.25 * (length * frequencies[:, 0]) ** 2)
    return basis @ (sd * torch.sqrt(math.sqrt(2 * math.pi) * length) * decay * z)


def accel_gp(basis_mu, frequencies_mu, basis_sigma, frequencies_sigma, y):
    mu = pyro.sample("intercept_mu", dist.StudentT(3.0, -13.0, 36.0))
    mu = mu + basis_gp("mu", basis_mu, frequencies_mu)
    log_sigma = pyro.sample("intercept_sigma", dist.StudentT(3.0, 0.0, 10.0))
    log_sigma = log_sigma + basis_gp("sigma", basis_sigma, frequencies_sigma)
    with pyro.plate("times", len(y)):
        pyro.sample("y", dist.Normal(mu, log_sigma.exp()), obs=y)


def election88(black, female, previous, age, edu, age_edu, state, region, y):
    beta = pyro.sample("beta", dist.Normal(0.0, 100.0).expand([5]).to_event(1))
    X = torch.stack([torch.ones_like(y), black, female, previous, female * black], -1)
    logits = X @ beta
    groups = {"a": (age, 4), "b": (edu, 4), "c": (age_edu, 16), "d": (state, 51), "e": (region, 5)}
    for name, (index, size) in groups.items():
        sigma = pyro.sample(f"sigma_{name}", dist.Uniform(0.0, 100.0))
        with pyro.plate(f"groups_{name}", size):
            logits = logits + pyro.sample(name, dist.Normal(0.0, sigma))[index]
    with pyro.plate("voters", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def irt_2pl(y):
    sigma_theta = pyro.sample("sigma_theta", dist.HalfCauchy(2.0))
    sigma_a = pyro.sample("sigma_a", dist.HalfCauchy(2.0))
    mu_b = pyro.sample("mu_b", dist.Normal(0.0, 5.0))
    sigma_b = pyro.sample("sigma_b", dist.HalfCauchy(2.0))
    items, people = pyro.plate("items", len(y), dim=-2), pyro.plate("people", y.shape[1], dim=-1)
    with people:
        theta = pyro.sample("theta", dist.Normal(0.0, sigma_theta))
    with items:
        a = pyro.sample("a", dist.LogNormal(0.0, sigma_a))
        b = pyro.sample("b", dist.Normal(mu_b, sigma_b))
    with items, people:
        pyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def radon(counties, county, log_uranium, floor, y):
    mu_alpha = pyro.sample("mu_alpha", dist.Normal(0.0, 10.0))
    sigma_alpha = pyro.sample("sigma_alpha", dist.HalfNormal(1.0))
    sigma_y = pyro.sample("sigma_y", dist.HalfNormal(1.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    with pyro.plate("counties", counties):
        alpha = mu_alpha + sigma_alpha * pyro.sample("alpha_raw", dist.Normal(0.0, 1.0))
    with pyro.plate("houses", len(y)):
        mu = alpha[county] + beta[0] * log_uranium + beta[1] * floor
        pyro.sample("y", dist.Normal(mu, sigma_y), obs=y)


def ovarian(x, y, intercept_scale, global_scale, slab_scale, slab_df):
    """Logistic regression under the regularised horseshoe."""
    beta0 = pyro.sample("beta0", dist.Normal(0.0, intercept_scale))
    tau = pyro.sample("tau", dist.HalfCauchy(2 * global_scale))
    caux = pyro.sample("caux", dist.InverseGamma(slab_df / 2, slab_df / 2))
    with pyro.plate("genes", x.shape[1]):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        local = pyro.sample("lambda", dist.HalfCauchy(1.0))
    slab = slab_scale**2 * caux
    beta = z * tau * torch.sqrt(slab * local**2 / (slab + tau**2 * local**2))
    with pyro.plate("patients", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=beta0 + x @ beta), obs=y)


def bym2(node1, node2, exposure, scaling, y):
    beta0 = pyro.sample("beta0", dist.Normal(0.0, 1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    rho = pyro.sample("rho", dist.Beta(0.5, 0.5))
    phi = pyro.sample("phi", dist.ImproperUniform(constraints.real_vector, (), (len(y),)))
    pyro.factor("neighbours", -0.5 * (phi[node1] - phi[node2]).square().sum())
    pyro.factor("sum_to_zero", dist.Normal(0.0, 0.001 * len(y)).log_prob(phi.sum()))
    with pyro.plate("tracts", len(y)):
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        effect = torch.sqrt(1 - rho) * theta + torch.sqrt(rho / scaling) * phi
        pyro.sample("y", dist.Poisson(torch.exp(exposure.log() + beta0 + sigma * effect)), obs=y)


def network(x, y):
    """Not from posteriordb: eight tanh units, with N(0, 1) on every weight and bias."""
    unit = dist.Normal(0.0, 1.0)
    w1 = pyro.sample("w1", unit.expand([x.shape[1], 8]).to_event(2))
    b1 = pyro.sample("b1", unit.expand([8]).to_event(1))
    w2 = pyro.sample("w2", unit.expand([8]).to_event(1))
    b2 = pyro.sample("b2", unit)
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=torch.tanh(x @ w1 + b1) @ w2 + b2), obs=y)
