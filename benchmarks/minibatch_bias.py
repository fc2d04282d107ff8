"""How far the minibatch committee is from one that reads every row, on 20,000 rows.

Differences are in units of the reference's standard deviation, with Monte Carlo standard errors.

Three targets are small enough to mix, so long runs show the sampler's own bias, as in
`mclmc_bias.py`. The table gives the largest difference among a regression's weights, or among a
1-8-1 network's predictions. The references are the closed form, NUTS, and MCLMC on every row.

A network of (16, 16) units does not mix in any run that can be afforded. For it, the default fits
with and without minibatches are each set against a longer fit on every row. The table gives the
root mean square shift of the predictions at new rows, and the mean change in their spread.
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
    return {"linear": largest_differences(found["w"], torch.tensor(exact))}


def logistic():
    X, logits, generator = design()
    y = (generator.logistic(size=ROWS) < logits).astype(int)
    exact = pp.Classifier(logistic_model, sampler="nuts", **COMMON).fit(X, y)
    found = long_run(pp.Classifier(logistic_model, batch_size=BATCH, **COMMON).fit(X, y))
    return {"logistic": largest_differences(found["w"], long_run(exact)["w"])}


def curve():
    """A gentle one. With sin 2x the chains stay in modes 100 nats apart, minibatches or not."""
    generator = np.random.default_rng(0)
    X = generator.normal(size=(ROWS, 1))
    y = np.sin(X[:, 0]) + NOISE * generator.normal(size=ROWS)
    runs, x = [], torch.linspace(-2, 2, 9, dtype=torch.float64)[:, None]
    for batch_size, draws in ((BATCH, 8000), (ROWS, 1000)):  # about as many passes
        fitted = pp.Regressor(pp.Network(8, noise="constant"), batch_size=batch_size, **COMMON)
        w = fitted.set_params(num_warmup=draws, num_samples=draws).fit(X, y).posterior_.samples
        hidden = (x @ w["weight_0"] + w["bias_0"][..., None, :]).tanh()
        runs.append((hidden @ w["weight_out"])[..., 0] + w["bias_out"])
    return {"1-8-1 network": largest_differences(*runs)}


def long_run(fitted):
    return fitted.posterior_.extended(1000).samples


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


def network():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(ROWS + 1000, 5))
    mean = np.sin(2 * X[:, 0]) + X[:, 1] * np.tanh(X[:, 2]) + 0.5 * X[:, 3]
    y = mean + NOISE * generator.normal(size=len(X))

    def votes(name, **settings):
        start, fitted = time.process_time(), pp.Regressor(pp.Network((16, 16)), **COMMON | settings)
        members = fitted.fit(X[:ROWS], y[:ROWS]).votes(X[ROWS:])
        miss = np.sqrt(np.mean((members.mean(0) - mean[ROWS:]) ** 2))
        print(
            f"{name}: {time.process_time() - start:.0f} CPU seconds; the mean misses the truth by "
            f"{miss:.4f}, and the members' spread is {np.sqrt(members.var(0).mean()):.4f}"
        )
        return torch.tensor(members).unflatten(0, fitted.posterior_.samples["bias_out"].shape[:2])

    exact = votes("reference", batch_size=ROWS, num_warmup=1024, num_samples=1024, random_state=1)
    return {
        f"(16, 16) network, {name}": typical_differences(votes(name, batch_size=size), exact)
        for name, size in {"minibatches": None, "every row": ROWS}.items()
    }


def typical_differences(found, exact):
    """Each chain's draws are alike, so the errors come from leaving out one chain at a time."""

    def differences(*runs):
        noise = sum(x.mean(1).var(0) / len(x) for x in runs)
        shift = (runs[0].mean((0, 1)) - runs[1].mean((0, 1))).square() - noise
        variances = [x.var(1, correction=0).mean(0) + x.mean(1).var(0) for x in runs]
        spread = (variances[0] / variances[1]).log().mean().div(2).expm1()
        return torch.stack([(shift.mean() / variances[1].mean()).clamp(min=0).sqrt(), spread])

    def without_each(run):
        return [torch.cat([run[:chain], run[chain + 1 :]]) for chain in range(len(run))]

    left_out = (
        torch.stack([differences(rest, exact) for rest in without_each(found)]),
        torch.stack([differences(found, rest) for rest in without_each(exact)]),
    )
    errors = sum(x.var(0, correction=0) * (len(x) - 1) for x in left_out).sqrt()
    return [f"{x:+.3f} ± {e:.3f}" for x, e in zip(differences(found, exact), errors, strict=True)]


TARGETS = {target.__name__: target for target in (linear, logistic, curve, network)}


def main():
    arguments = harness.parser(__doc__, data=False, cases=TARGETS).parse_args()
    warnings.simplefilter("always", pp.ConvergenceWarning)
    found = (row for name in arguments.case for row in TARGETS[name]().items())
    rows = [f"| {name} | {' | '.join(cells)} |" for name, cells in found]
    print("| Target | Mean | Standard deviation |", "|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
