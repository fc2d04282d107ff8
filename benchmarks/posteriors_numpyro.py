"""The models of posteriors.py, line for line in NumPyro."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.nn import logsumexp
from numpyro.distributions import constraints


def arK(y, K):
    alpha = numpyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = numpyro.sample("beta", dist.Normal(0.0, 10.0).expand([K]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = jnp.stack([y[K - k : -k] for k in range(1, K + 1)], axis=-1)
    with numpyro.plate("time", len(y) - K):
        numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[K:])


def eight_schools(y, sigma):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("schools", len(y)):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def garch11(y, sigma1):
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = numpyro.sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    alpha1 = numpyro.sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = numpyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1))
    numpyro.factor("flat_on_triangle", jnp.log1p(-alpha1))

    def step(variance, previous):
        variance = alpha0 + alpha1 * (previous - mu) ** 2 + beta1 * variance
        return variance, variance

    first = jnp.asarray(sigma1**2)
    _, later = jax.lax.scan(step, first, y[:-1])
    with numpyro.plate("time", len(y)):
        numpyro.sample("y", dist.Normal(mu, jnp.sqrt(jnp.append(first, later))), obs=y)


def squared_exponential(x, diagonal):
    rho = numpyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2.0))
    covariance = alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2)
    return covariance + diagonal * jnp.eye(len(x))


def gp_pois_regr(x, k):
    factor = jnp.linalg.cholesky(squared_exponential(x, 1e-10))
    z = numpyro.sample("z", dist.Normal(jnp.zeros_like(x), 1.0).to_event(1))
    f = numpyro.deterministic("f", factor @ z)
    with numpyro.plate("points", len(x)):
        numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def gp_regr(x, y):
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    covariance = squared_exponential(x, sigma)
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros_like(x), covariance), obs=y)


def hmm_example(y):
    theta1 = numpyro.sample("theta1", dist.Dirichlet(jnp.ones(2)))
    theta2 = numpyro.sample("theta2", dist.Dirichlet(jnp.ones(2)))
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1.0).log_prob(mu).sum())
    transitions = jnp.log(jnp.stack([theta1, theta2]))
    emissions = dist.Normal(mu, 1.0).log_prob(y[:, None])

    def step(forward, emission):
        return logsumexp(forward[:, None] + transitions, axis=0) + emission, None

    forward, _ = jax.lax.scan(step, emissions[0], emissions[1:])
    numpyro.factor("y", logsumexp(forward))


def kidiq(mom_iq, kid_score):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real_vector, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("children", len(mom_iq)):
        numpyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def low_dim_gauss_mix(y):
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = numpyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def sblrc(X, y):
    beta = numpyro.sample("beta", dist.Normal(0.0, 10.0).expand([X.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10.0))
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def kilpisjarvi(x, y, alpha_mean, alpha_scale, beta_mean, beta_scale):
    alpha = numpyro.sample("alpha", dist.Normal(alpha_mean, alpha_scale))
    beta = numpyro.sample("beta", dist.Normal(beta_mean, beta_scale))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    with numpyro.plate("years", len(y)):
        numpyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)


def lotka_volterra(y_init, y):
    theta = numpyro.sample("theta", dist.ImproperUniform(constraints.positive, (), (4,)))
    prior = dist.Normal(jnp.array([1.0, 0.05, 1.0, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05]))
    numpyro.factor("theta_prior", prior.log_prob(theta).sum())
    z_init = numpyro.sample("z_init", dist.LogNormal(jnp.log(10), 1.0).expand([2]).to_event(1))
    sigma = numpyro.sample("sigma", dist.LogNormal(-1.0, 1.0).expand([2]).to_event(1))

    def slope(z):
        prey, predators = z[0], z[1]
        return z * jnp.stack([theta[0] - theta[1] * predators, theta[3] * prey - theta[2]])

    def step(z, h):
        k1 = slope(z)
        k2 = slope(z + h / 2 * k1)
        k3 = slope(z + h / 2 * k2)
        k4 = slope(z + h * k3)
        z = z + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return z, z

    _, path = jax.lax.scan(step, z_init, jnp.full(4 * len(y), 0.25))
    numpyro.sample("y_init", dist.LogNormal(jnp.log(z_init), sigma).to_event(1), obs=y_init)
    with numpyro.plate("years", len(y)):
        numpyro.sample("y", dist.LogNormal(jnp.log(path[3::4]), sigma).to_event(1), obs=y)


def nes(ideology, race, age, education, gender, income, party):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real_vector, (), (9,)))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    ages = [(age == group).astype(age.dtype) for group in (2, 3, 4)]
    X = jnp.stack([jnp.ones_like(age), ideology, race, *ages, education, gender, income], -1)
    with numpyro.plate("voters", len(party)):
        numpyro.sample("party", dist.Normal(X @ beta, sigma), obs=party)


def half_student_t(df, scale):
    return dist.FoldedDistribution(dist.StudentT(df, 0.0, scale))


def diamonds(X, y):
    centred = X[:, 1:] - X[:, 1:].mean(0)
    b = numpyro.sample("b", dist.Normal(0.0, 1.0).expand([centred.shape[1]]).to_event(1))
    intercept = numpyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = numpyro.sample("sigma", half_student_t(3.0, 10.0))
    with numpyro.plate("diamonds", len(y)):
        numpyro.sample("y", dist.Normal(intercept + centred @ b, sigma), obs=y)


def basis_gp(name, basis, frequencies):
    sd = numpyro.sample(f"sd_{name}", half_student_t(3.0, 36.0))
    length = numpyro.sample(f"length_{name}", dist.InverseGamma(1.124909, 0.0177))
    z = numpyro.sample(f"z_{name}", dist.Normal(0.0, 1.0).expand([len(frequencies)]).to_event(1))
    decay = jnp.exp(-0.25 * (length * frequencies[:, 0]) ** 2)
    return basis @ (sd * jnp.sqrt(jnp.sqrt(2 * jnp.pi) * length) * decay * z)


def accel_gp(basis_mu, frequencies_mu, basis_sigma, frequencies_sigma, y):
    mu = numpyro.sample("intercept_mu", dist.StudentT(3.0, -13.0, 36.0))
    mu = mu + basis_gp("mu", basis_mu, frequencies_mu)
    log_sigma = numpyro.sample("intercept_sigma", dist.StudentT(3.0, 0.0, 10.0))
    log_sigma = log_sigma + basis_gp("sigma", basis_sigma, frequencies_sigma)
    with numpyro.plate("times", len(y)):
        numpyro.sample("y", dist.Normal(mu, jnp.exp(log_sigma)), obs=y)


def election88(black, female, previous, age, edu, age_edu, state, region, y):
    beta = numpyro.sample("beta", dist.Normal(0.0, 100.0).expand([5]).to_event(1))
    X = jnp.stack([jnp.ones_like(y), black, female, previous, female * black], -1)
    logits = X @ beta
    groups = {"a": (age, 4), "b": (edu, 4), "c": (age_edu, 16), "d": (state, 51), "e": (region, 5)}
    for name, (index, size) in groups.items():
        sigma = numpyro.sample(f"sigma_{name}", dist.Uniform(0.0, 100.0))
        with numpyro.plate(f"groups_{name}", size):
            logits = logits + numpyro.sample(name, dist.Normal(0.0, sigma))[index]
    with numpyro.plate("voters", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def irt_2pl(y):
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2.0))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2.0))
    mu_b = numpyro.sample("mu_b", dist.Normal(0.0, 5.0))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2.0))
    items, people = (
        numpyro.plate("items", len(y), dim=-2),
        numpyro.plate("people", y.shape[1], dim=-1),
    )
    with people:
        theta = numpyro.sample("theta", dist.Normal(0.0, sigma_theta))
    with items:
        a = numpyro.sample("a", dist.LogNormal(0.0, sigma_a))
        b = numpyro.sample("b", dist.Normal(mu_b, sigma_b))
    with items, people:
        numpyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def radon(counties, county, log_uranium, floor, y):
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0.0, 10.0))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1.0))
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1.0))
    beta = numpyro.sample("beta", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
    with numpyro.plate("counties", counties):
        alpha = mu_alpha + sigma_alpha * numpyro.sample("alpha_raw", dist.Normal(0.0, 1.0))
    with numpyro.plate("houses", len(y)):
        mu = alpha[county] + beta[0] * log_uranium + beta[1] * floor
        numpyro.sample("y", dist.Normal(mu, sigma_y), obs=y)


def ovarian(x, y, intercept_scale, global_scale, slab_scale, slab_df):
    beta0 = numpyro.sample("beta0", dist.Normal(0.0, intercept_scale))
    tau = numpyro.sample("tau", dist.HalfCauchy(2 * global_scale))
    caux = numpyro.sample("caux", dist.InverseGamma(slab_df / 2, slab_df / 2))
    with numpyro.plate("genes", x.shape[1]):
        z = numpyro.sample("z", dist.Normal(0.0, 1.0))
        local = numpyro.sample("lambda", dist.HalfCauchy(1.0))
    slab = slab_scale**2 * caux
    beta = z * tau * jnp.sqrt(slab * local**2 / (slab + tau**2 * local**2))
    with numpyro.plate("patients", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=beta0 + x @ beta), obs=y)


def bym2(node1, node2, exposure, scaling, y):
    beta0 = numpyro.sample("beta0", dist.Normal(0.0, 1.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    rho = numpyro.sample("rho", dist.Beta(0.5, 0.5))
    phi = numpyro.sample("phi", dist.ImproperUniform(constraints.real_vector, (), (len(y),)))
    numpyro.factor("neighbours", -0.5 * jnp.square(phi[node1] - phi[node2]).sum())
    numpyro.factor("sum_to_zero", dist.Normal(0.0, 0.001 * len(y)).log_prob(phi.sum()))
    with numpyro.plate("tracts", len(y)):
        theta = numpyro.sample("theta", dist.Normal(0.0, 1.0))
        effect = jnp.sqrt(1 - rho) * theta + jnp.sqrt(rho / scaling) * phi
        numpyro.sample(
            "y", dist.Poisson(jnp.exp(jnp.log(exposure) + beta0 + sigma * effect)), obs=y
        )


def network(x, y):
    unit = dist.Normal(0.0, 1.0)
    w1 = numpyro.sample("w1", unit.expand([x.shape[1], 8]).to_event(2))
    b1 = numpyro.sample("b1", unit.expand([8]).to_event(1))
    w2 = numpyro.sample("w2", unit.expand([8]).to_event(1))
    b2 = numpyro.sample("b2", unit)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=jnp.tanh(x @ w1 + b1) @ w2 + b2), obs=y)
