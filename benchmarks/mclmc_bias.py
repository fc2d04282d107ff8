"""How far MCLMC's means and standard deviations are from NUTS's, at the default settings.

For each target, the quantity that differs most, in units of NUTS's standard deviation, with the
Monte Carlo standard error of the difference, which comes from the spread between chains.
"""

import warnings

import harness
import pyro
import pyro.distributions as dist
import torch

import ppmodels as pp
from ppmodels.inference.networks.committee import SAMPLERS

CHAINS = 16
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(100, 20, generator=GENERATOR)
LABELS = torch.bernoulli((X[:, 0] - X[:, 1]).sigmoid(), generator=GENERATOR)
CURVE = (2 * X[:40, 0]).sin() + 0.2 * torch.randn(40, generator=GENERATOR)


def gaussian():
    """50 dimensions; neighbours have correlation 0.8."""
    covariance = 0.8 ** (torch.arange(50.0)[:, None] - torch.arange(50.0)).abs()
    pyro.sample("judged", dist.MultivariateNormal(torch.zeros(50), covariance))


def skewed():
    pyro.sample("judged", dist.Gamma(2.0, 1.0).expand([3]).to_event(1))


def logistic():
    weight = pyro.sample("judged", dist.Normal(0.0, 1.0).expand([20]).to_event(1))
    pyro.sample("y", dist.Bernoulli(logits=X @ weight).to_event(1), obs=LABELS)


def network():
    """1-8-1 on 40 rows; judged on its predictions and its noise scale."""
    with pyro.plate("units", 8):
        w, b, v = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "wbv")
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 1.0))

    def predict(x):
        return (x[:, None] * w + b).tanh() @ v

    pyro.sample("y", dist.Normal(predict(X[:40, 0]), noise).to_event(1), obs=CURVE)
    pyro.deterministic("judged", torch.cat([predict(torch.linspace(-3, 3, 9)), noise[None]]))


def funnel():
    """Neal's, centred. NUTS fails on it too, so the reference samples the prior's own form."""
    log_variance = pyro.sample("judged", dist.Normal(0.0, 3.0))
    pyro.sample("x", dist.Normal(0.0, (log_variance / 2).exp()).expand([9]).to_event(1))


def unfolded_funnel():
    pyro.sample("judged", dist.Normal(0.0, 3.0))


TARGETS = {model.__name__: model for model in (gaussian, skewed, logistic, network, funnel)}


def draws(model, count, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pp.ConvergenceWarning)
        posterior = pp.sample(
            model, num_chains=CHAINS, num_samples=count, progress=False, **options
        )
    values = posterior.samples["judged"].reshape(CHAINS, count, -1)
    return values, posterior.diagnostics["converged"]


def largest(differences, errors):
    worst = differences.abs().argmax()
    return f"{differences[worst]:+.3f} ± {errors[worst]:.3f}"


def main():
    parser = harness.parser(__doc__, data=False, cases=TARGETS)
    parser.add_argument("--draws", type=int, default=10000, help="for each chain")
    parser.add_argument("--committee", action="store_true", help="as the estimators set it")
    arguments = parser.parse_args()
    method = SAMPLERS["mclmc"].sampler if arguments.committee else "mclmc"
    print("| Target | Mean | Standard deviation | MCLMC warned |\n|---|---|---|---|")
    for name in arguments.case:
        reference = unfolded_funnel if name == "funnel" else TARGETS[name]
        count = arguments.draws // (20 if name == "network" else 2)  # its trees are deep
        exact, _ = draws(reference, count, target_accept_prob=0.9, num_warmup=min(count, 1000))
        found, converged = draws(TARGETS[name], arguments.draws, method=method, thin=2)
        scores = [(x - exact.mean((0, 1))) / exact.std((0, 1)) for x in (found, exact)]
        means = [x.mean(1) for x in scores]
        variances = [(x - x.mean((0, 1))).square().mean(1) for x in scores]
        mean_error, variance_error = (
            (sum(x.var(0) for x in pair) / CHAINS).sqrt() for pair in (means, variances)
        )
        ratio = variances[0].mean(0).sqrt()
        cells = (
            largest(means[0].mean(0), mean_error),
            largest(ratio - 1, variance_error / 2 / ratio),
        )
        print(f"| {name} | {' | '.join(cells)} | {'no' if converged else 'yes'} |", flush=True)


if __name__ == "__main__":
    main()
