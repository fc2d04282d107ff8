"""Our Laplace evidence and predictions against laplace-torch's, on the same weights.

Each network is fitted here, and its weights, prior precisions and noise are copied into a torch
module. The peer uses its full Gauss-Newton curvature and its linearised predictive, in float64.
With three classes its probit formula is not ours, so ours is applied to its logits' covariance.
Exits with an error if anything differs by more than 1e-6.

Also times the curvature on a long simulated table, against the peer on the same rows.
"""

import math
import sys
import time
import warnings
from pathlib import Path

import harness
import numpy as np
import torch
from pyro import poutine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ppmodels as pp
from ppmodels.estimators.base import refined

# This file has the peer's name, and must not be found in its place.
sys.path = [path for path in sys.path if Path(path).resolve() != Path(__file__).resolve().parent]
from laplace import Laplace  # noqa: E402
from laplace.curvature import GGNInterface  # noqa: E402

CASES = {"ripley_train": (8,), "wheat_seeds": (6,), "mcycle": (8,), "yacht": (8, 8)}
REGRESSIONS = ("mcycle", "yacht")
TOLERANCE = 1e-6


class FirstLogitZero(nn.Module):
    def forward(self, a):
        return torch.cat([torch.zeros_like(a), a], -1)


def peer(fitted, x, c, backend=GGNInterface):
    """laplace-torch, fitted at the estimator's weights and scales."""
    theta = {name: values[0, 0] for name, values in fitted.posterior_.samples.items()}
    model = poutine.condition(fitted.process_.prior, data=theta)
    sites = poutine.trace(model).get_trace(fitted.sizes_).nodes
    layers, spreads = [], []
    for name in [name.removeprefix("weight_") for name in theta if name.startswith("weight_")]:
        weight, bias = sites[f"weight_{name}"], sites[f"bias_{name}"]
        layer = nn.Linear(*weight["value"].shape, dtype=torch.float64)
        layer.weight.data, layer.bias.data = weight["value"].T.contiguous(), bias["value"].clone()
        layers += [layer, nn.Tanh()]
        spreads += [weight["fn"].stddev.T.flatten(), bias["fn"].stddev]
    layers[-1] = FirstLogitZero() if fitted.sizes_.classes == 2 else nn.Identity()
    is_regression = c.is_floating_point()
    result = Laplace(
        nn.Sequential(*layers),
        "regression" if is_regression else "classification",
        subset_of_weights="all",
        hessian_structure="full",
        backend=backend,
        prior_precision=torch.cat([spread.double() ** -2 for spread in spreads]),
        sigma_noise=theta["noise_scale"] if is_regression else 1.0,
    )
    result.fit(DataLoader(TensorDataset(x, c[:, None] if is_regression else c), batch_size=2048))
    return result


def moderated(mean, covariance):
    own = covariance.diagonal(0, -2, -1)
    variance = own[:, :, None] + own[:, None] - 2 * covariance
    gaps = (mean[:, None] - mean[:, :, None]) / (1 + math.pi / 8 * variance).sqrt()
    return (-gaps.logsumexp(-1)).softmax(-1)


def differences(X, y, hidden, is_regression):
    """Our log evidence, the peer's, and the largest difference in the predictions."""
    test = np.arange(len(X)) % 5 == 0
    kind = pp.Regressor if is_regression else pp.Classifier
    process = pp.Network(hidden, noise="constant")
    ours = kind(process, "laplace", progress=False, random_state=0).fit(X[~test], y[~test])
    x, x_test = ours._inputs(X[~test]), ours._inputs(X[test])
    if is_regression:
        centre, unit = y[~test].mean(), y[~test].std()
        theirs = peer(ours, x, torch.tensor((y[~test] - centre) / unit))
        mean, variance = (part.detach().flatten() for part in theirs(x_test))
        std = (variance + theirs.sigma_noise**2).sqrt()
        found = np.array(ours.predict(X[test], return_std=True))
        gap = (found - [centre + unit * mean.numpy(), unit * std.numpy()]) / unit
        evidence = float(theirs.log_marginal_likelihood()) - len(x) * math.log(unit)
    else:
        theirs = peer(ours, x, torch.tensor(np.searchsorted(ours.classes_, y[~test])))
        if len(ours.classes_) == 2:
            # The peer scales each logit by its own variance, and the first logit has none.
            expected = theirs(x_test, pred_type="glm", link_approx="probit")
        else:
            expected = moderated(*theirs._glm_predictive_distribution(x_test))
        gap = ours.predict_proba(X[test]) - expected.detach().numpy()
        evidence = float(theirs.log_marginal_likelihood())
    return ours.evidence_.log_evidence, evidence, np.abs(gap).max()


def time_curvature(rows):
    generator = np.random.default_rng(0)
    X = generator.standard_normal((rows, 10))
    y = (np.sin(2 * X[:, 0]) + X[:, 1] + generator.logistic(size=rows) > 0).astype(int)
    fitted = pp.Classifier(pp.Network(16), "map", progress=False, random_state=0)
    fitted.fit(X[:500], y[:500])
    x, c = fitted._inputs(X), torch.tensor(y)
    started = time.process_time()
    evidence = refined(fitted, "laplace", X, y).evidence_
    ours = time.process_time() - started
    peer(fitted, x, c, backend=None)  # its default, which is quicker but less exact
    theirs = time.process_time() - started - ours
    print(
        f"\nCurvature of {evidence.weights} weights on {rows:,} rows: {ours:.1f} CPU seconds; "
        f"laplace-torch {theirs:.1f} ({theirs / ours:.1f} times ours)"
    )


def main():
    parser = harness.parser(__doc__, cases=CASES)
    parser.add_argument("--rows", type=int, default=500_000, help="of the long table")
    options = parser.parse_args()
    harness.describe_machine("laplace-torch")
    warnings.simplefilter("ignore", pp.ConvergenceWarning)  # any weights will do
    print(f"{'table':14}{'log evidence':>14}{'laplace-torch':>15}{'difference':>12}  predictions")
    worst = 0.0
    for name in options.case:
        X, y = harness.read_table(options.data, name)
        ours, theirs, gap = differences(X, y, CASES[name], name in REGRESSIONS)
        print(f"{name:14}{ours:14.6f}{theirs:15.6f}{ours - theirs:12.1e}{gap:13.1e}", flush=True)
        worst = np.max([worst, abs(ours - theirs), gap])
    time_curvature(options.rows)
    if not worst < TOLERANCE:
        raise SystemExit(f"The two differ by {worst:.1e}.")


if __name__ == "__main__":
    main()
