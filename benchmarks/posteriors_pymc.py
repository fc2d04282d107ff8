"""The models of posteriors.py in PyMC, with the same names and the same parameterisation."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import transforms


def scan(step, **arguments):
    return pytensor.scan(step, **arguments, return_updates=False)


def arK(y, K):
    alpha = pm.Normal("alpha", 0, 10)
    beta = pm.Normal("beta", 0, 10, shape=K)
    sigma = pm.HalfCauchy("sigma", 2.5)
    lags = np.stack([y[K - k : -k] for k in range(1, K + 1)], axis=-1)
    pm.Normal("y", alpha + pt.dot(lags, beta), sigma, observed=y[K:])


def eight_schools(y, sigma):
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    z = pm.Normal("z", shape=len(y))
    pm.Normal("y", pm.Deterministic("theta", mu + tau * z), sigma, observed=y)


def garch11(y, sigma1):
    mu = pm.Flat("mu")
    alpha0 = pm.HalfFlat("alpha0")
    alpha1 = pm.Uniform("alpha1", 0, 1)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat_on_triangle", pt.log1p(-alpha1))
    first = pt.as_tensor(np.float64(sigma1**2))
    later = scan(
        lambda shock, variance, beta1: shock + beta1 * variance,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=first,
        non_sequences=beta1,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def squared_exponential(x, diagonal):
    rho = pm.Gamma("rho", 25, 4)
    alpha = pm.HalfNormal("alpha", 2)
    return alpha**2 * pt.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + diagonal * np.eye(len(x))


def gp_pois_regr(x, k):
    factor = pt.linalg.cholesky(squared_exponential(x, 1e-10))
    f = pm.Deterministic("f", factor @ pm.Normal("z", shape=len(x)))
    pm.Poisson("k", pt.exp(f), observed=k.astype(int))


def gp_regr(x, y):
    sigma = pm.HalfNormal("sigma", 1)
    pm.MvNormal("y", np.zeros_like(x), squared_exponential(x, sigma), observed=y)


def hmm_example(y):
    theta1 = pm.Dirichlet("theta1", np.ones(2))
    theta2 = pm.Dirichlet("theta2", np.ones(2))
    positive_ordered = transforms.Chain([transforms.log, transforms.ordered])
    mu = pm.Normal("mu", [3, 10], 1, default_transform=positive_ordered)
    emissions = pm.logp(pm.Normal.dist(mu, 1), y[:, None])

    def step(emission, forward, transitions):
        return pt.logsumexp(forward[:, None] + transitions, axis=0) + emission

    forward = scan(
        step,
        sequences=emissions[1:],
        outputs_info=emissions[0],
        non_sequences=pt.log(pt.stack([theta1, theta2])),
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))


def kidiq(mom_iq, kid_score):
    beta = pm.Flat("beta", shape=2)
    sigma = pm.HalfCauchy("sigma", 2.5)
    pm.Normal("kid_score", beta[0] + beta[1] * mom_iq, sigma, observed=kid_score)


def low_dim_gauss_mix(y):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=transforms.ordered, initval=[-1.0, 1.0])
    sigma = pm.HalfNormal("sigma", 2, shape=2)
    theta = pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=y)


def sblrc(X, y):
    beta = pm.Normal("beta", 0, 10, shape=X.shape[1])
    sigma = pm.HalfNormal("sigma", 10)
    pm.Normal("y", pt.dot(X, beta), sigma, observed=y)


def kilpisjarvi(x, y, alpha_mean, alpha_scale, beta_mean, beta_scale):
    alpha = pm.Normal("alpha", alpha_mean, alpha_scale)
    beta = pm.Normal("beta", beta_mean, beta_scale)
    pm.Normal("y", alpha + beta * x, pm.HalfFlat("sigma"), observed=y)


def lotka_volterra(y_init, y):
    means, scales = [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]
    theta = pm.Normal("theta", means, scales, transform=transforms.log)
    z_init = pm.LogNormal("z_init", np.log(10), 1, shape=2)
    sigma = pm.LogNormal("sigma", -1, 1, shape=2)

    def step(u, v, alpha, beta, gamma, delta, h=0.25):
        # On scalars, PyTensor fuses the whole step and allocates nothing inside it.
        def slope(u, v):
            return u * (alpha - beta * v), v * (delta * u - gamma)

        u1, v1 = slope(u, v)
        u2, v2 = slope(u + h / 2 * u1, v + h / 2 * v1)
        u3, v3 = slope(u + h / 2 * u2, v + h / 2 * v2)
        u4, v4 = slope(u + h * u3, v + h * v3)
        return u + h / 6 * (u1 + 2 * u2 + 2 * u3 + u4), v + h / 6 * (v1 + 2 * v2 + 2 * v3 + v4)

    path = scan(step, outputs_info=list(z_init), non_sequences=list(theta), n_steps=4 * len(y))
    pm.LogNormal("y_init", pt.log(z_init), sigma, observed=y_init)
    pm.LogNormal("y", pt.log(pt.stack(path, axis=-1)[3::4]), sigma, observed=y)


def nes(ideology, race, age, education, gender, income, party):
    ages = [age == group for group in (2, 3, 4)]
    X = np.stack([np.ones_like(age), ideology, race, *ages, education, gender, income], -1)
    pm.Normal("party", pt.dot(X, pm.Flat("beta", shape=9)), pm.HalfFlat("sigma"), observed=party)


def diamonds(X, y):
    centred = X[:, 1:] - X[:, 1:].mean(0)
    b = pm.Normal("b", shape=centred.shape[1])
    intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    sigma = pm.HalfStudentT("sigma", nu=3.0, sigma=10.0)
    pm.Normal("y", intercept + pt.dot(centred, b), sigma, observed=y)


def basis_gp(name, basis, frequencies):
    sd = pm.HalfStudentT(f"sd_{name}", nu=3.0, sigma=36.0)  # as integers, they overflow
    length = pm.InverseGamma(f"length_{name}", 1.124909, 0.0177)
    z = pm.Normal(f"z_{name}", shape=len(frequencies))
    decay = pt.exp(-0.25 * (length * frequencies[:, 0]) ** 2)
    return pt.dot(basis, sd * pt.sqrt(np.sqrt(2 * np.pi) * length) * decay * z)


def accel_gp(basis_mu, frequencies_mu, basis_sigma, frequencies_sigma, y):
    mu = pm.StudentT("intercept_mu", nu=3, mu=-13, sigma=36)
    mu = mu + basis_gp("mu", basis_mu, frequencies_mu)
    log_sigma = pm.StudentT("intercept_sigma", nu=3, mu=0, sigma=10)
    log_sigma = log_sigma + basis_gp("sigma", basis_sigma, frequencies_sigma)
    pm.Normal("y", mu, pt.exp(log_sigma), observed=y)


def election88(black, female, previous, age, edu, age_edu, state, region, y):
    X = np.stack([np.ones_like(y), black, female, previous, female * black], -1)
    logits = pt.dot(X, pm.Normal("beta", 0, 100, shape=5))
    groups = {"a": (age, 4), "b": (edu, 4), "c": (age_edu, 16), "d": (state, 51), "e": (region, 5)}
    for name, (index, size) in groups.items():
        sigma = pm.Uniform(f"sigma_{name}", 0, 100)
        logits = logits + pm.Normal(name, 0, sigma, shape=size)[index]
    pm.Bernoulli("y", logit_p=logits, observed=y.astype(int))


def irt_2pl(y):
    items, people = y.shape
    theta = pm.Normal("theta", 0, pm.HalfCauchy("sigma_theta", 2), shape=people)
    a = pm.LogNormal("a", 0, pm.HalfCauchy("sigma_a", 2), shape=(items, 1))
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), shape=(items, 1))
    pm.Bernoulli("y", logit_p=a * (theta - b), observed=y.astype(int))


def radon(counties, county, log_uranium, floor, y):
    mu_alpha = pm.Normal("mu_alpha", 0, 10)
    sigma_alpha = pm.HalfNormal("sigma_alpha", 1)
    sigma_y = pm.HalfNormal("sigma_y", 1)
    beta = pm.Normal("beta", 0, 10, shape=2)
    alpha = mu_alpha + sigma_alpha * pm.Normal("alpha_raw", shape=counties)
    pm.Normal("y", alpha[county] + beta[0] * log_uranium + beta[1] * floor, sigma_y, observed=y)


def ovarian(x, y, intercept_scale, global_scale, slab_scale, slab_df):
    beta0 = pm.Normal("beta0", 0, intercept_scale)
    tau = pm.HalfCauchy("tau", 2 * global_scale)
    slab = slab_scale**2 * pm.InverseGamma("caux", slab_df / 2, slab_df / 2)
    z = pm.Normal("z", shape=x.shape[1])
    local = pm.HalfCauchy("lambda", 1, shape=x.shape[1])
    beta = z * tau * pt.sqrt(slab * local**2 / (slab + tau**2 * local**2))
    pm.Bernoulli("y", logit_p=beta0 + pt.dot(x, beta), observed=y.astype(int))


def bym2(node1, node2, exposure, scaling, y):
    beta0 = pm.Normal("beta0")
    sigma = pm.HalfNormal("sigma", 1)
    rho = pm.Beta("rho", 0.5, 0.5)
    phi = pm.Flat("phi", shape=len(y))
    pm.Potential("neighbours", -0.5 * pt.square(phi[node1] - phi[node2]).sum())
    pm.Potential("sum_to_zero", pm.logp(pm.Normal.dist(0, 0.001 * len(y)), phi.sum()))
    effect = pt.sqrt(1 - rho) * pm.Normal("theta", shape=len(y)) + pt.sqrt(rho / scaling) * phi
    pm.Poisson("y", pt.exp(np.log(exposure) + beta0 + sigma * effect), observed=y.astype(int))


def network(x, y):
    w1 = pm.Normal("w1", shape=(x.shape[1], 8))
    b1 = pm.Normal("b1", shape=8)
    w2 = pm.Normal("w2", shape=8)
    b2 = pm.Normal("b2")
    pm.Bernoulli("y", logit_p=pt.tanh(pt.dot(x, w1) + b1) @ w2 + b2, observed=y.astype(int))
