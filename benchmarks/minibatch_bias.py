"""How far the minibatch committee is from one that reads every row, on 20,000 rows.

The quantities are a regression's weights, or a network's predictions at new rows. Differences are
in units of the reference's standard deviation. For weights the table gives the largest, and for a
network the mean over the rows, each with its Monte Carlo standard error. The linear reference is
the closed form, the logistic one is NUTS, and the network's is MCLMC on every row.
"""

import time
import warnings

import harness
import numpy as np
import pyro
import pyro.distributions as dist
import torch

import ppmodels as pp

ROWS, BATCH, PRIOR, NOISE = 20_000, 128, 10.0, 0.5
COMMON = {"progress": False, "random_state": 0}


def design():
    """Correlated columns of unlike sizes, one heavy-tailed, and a category with 20 rows."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(ROWS, 10)) @ np.triu(np.full((10, 10), 0.5))
    X[:, 0], X[:, 1], X[:, 2] = 1, generator.standard_t(3, ROWS), np.arange(ROWS) < 20
    return X, X @ generator.normal(0, 0.4, 10), generator


def weights(x):
    return pyro.sample("w", dist.Normal(0.0, PRIOR).expand([x.shape[1]]).to_event(1))


def linear_model(x, y=None):
    mean = x @ weights(x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(mean, NOISE), obs=y)


def logistic_model(x, y=None):
    logits = x @ weights(x)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def linear():
    X, mean, generator = design()
    y = mean + NOISE * generator.normal(size=ROWS)
    covariance = np.linalg.inv(X.T @ X / NOISE**2 + np.eye(10) / PRIOR**2)
    exact = generator.multivariate_normal(covariance @ X.T @ y / NOISE**2, covariance, (16, 20_000))
    found = long_run(pp.Regressor(linear_model, batch_size=BATCH, **COMMON).fit(X, y))
    return largest_differences(found, torch.tensor(exact))


def logistic():
    X, logits, generator = design()
    y = (generator.logistic(size=ROWS) < logits).astype(int)
    exact = pp.Classifier(logistic_model, sampler="nuts", **COMMON).fit(X, y)
    found = long_run(pp.Classifier(logistic_model, batch_size=BATCH, **COMMON).fit(X, y))
    return largest_differences(found, long_run(exact))


def long_run(fitted):
    return fitted.posterior_.extended(1000).samples["w"]


def largest_differences(found, exact):
    scores = [(x - exact.mean((0, 1))) / exact.std((0, 1)) for x in (found, exact)]
    means = [x.mean(1) for x in scores]
    variances = [(x - x.mean((0, 1))).square().mean(1) for x in scores]
    errors = [sum(x.var(0) / len(x) for x in pair).sqrt() for pair in (means, variances)]
    differences = means[0].mean(0), variances[0].mean(0).sqrt() - 1
    return [
        f"{each[(worst := each.abs().argmax())]:+.3f} ± {error[worst]:.3f}"
        for each, error in zip(differences, (errors[0], errors[1] / 2), strict=True)
    ]


def network(chains=16):
    """Each chain's draws are alike, so the errors come from leaving out one chain at a time."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(ROWS + 1000, 5))
    mean = np.sin(2 * X[:, 0]) + X[:, 1] * np.tanh(X[:, 2]) + 0.5 * X[:, 3]
    y = mean + NOISE * generator.normal(size=len(X))
    runs = []
    for batch_size in (None, ROWS):
        start = time.process_time()
        fitted = pp.Regressor(
            pp.Network((16, 16)), num_chains=chains, batch_size=batch_size, **COMMON
        )
        fitted.fit(X[:ROWS], y[:ROWS])
        members = fitted.votes(X[ROWS:])
        runs.append(torch.tensor(members).unflatten(0, (chains, -1)))
        print(
            f"batch_size={batch_size}: {time.process_time() - start:.0f} CPU seconds; the mean "
            f"misses the truth by {np.sqrt(np.mean((members.mean(0) - mean[ROWS:]) ** 2)):.4f}, "
            f"and the members' spread is {np.sqrt(members.var(0).mean()):.4f}"
        )

    def differences(found, exact):
        noise = sum(x.mean(1).var(0) / len(x) for x in (found, exact))
        shift = (found.mean((0, 1)) - exact.mean((0, 1))).square() - noise
        variances = [x.var(1, correction=0).mean(0) + x.mean(1).var(0) for x in (found, exact)]
        squared_shift = shift.mean() / variances[1].mean()
        spread = (variances[0] / variances[1]).log().mean().div(2).expm1()
        return torch.stack([squared_shift.sign() * squared_shift.abs().sqrt(), spread])

    kept = [torch.arange(chains) != chain for chain in range(chains)]
    left_out = torch.stack([differences(*(run[k] for run in runs)) for k in kept])
    errors = left_out.std(0, correction=0) * (chains - 1) ** 0.5
    return [f"{x:+.3f} ± {e:.3f}" for x, e in zip(differences(*runs), errors, strict=True)]


TARGETS = {target.__name__: target for target in (linear, logistic, network)}


def main():
    arguments = harness.parser(__doc__, data=False, cases=TARGETS).parse_args()
    warnings.simplefilter("always", pp.ConvergenceWarning)
    rows = [f"| {name} | {' | '.join(TARGETS[name]())} |" for name in arguments.case]
    print("| Target | Mean | Standard deviation |", "|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
