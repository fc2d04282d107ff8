"""The default MAP network against a constant, early stopping, and a network with a fixed prior.

The tables and their halves are those of more_tables.py. Scores are test log losses, in nats a row.
"plain" is the MAP fit of Network(16, prior_scale=1.0, noise="constant"). The constant predicts the
classes' shares, or one normal distribution. Times are CPU seconds on one thread.

Targets, on the report half: the MAP network is never worse than the constant by more than two
standard errors. Against the better of early stopping and "plain", its log loss for classes is at
most 1.02 times as great in the geometric mean and 1.12 times at worst. For regression it is at most
0.15 nats greater. It takes no longer than the committee, which `--also committee` times.
"""

import time
import warnings

import harness
import more_tables
import numpy as np
import pandas as pd
import torch
from scipy import stats

import ppmodels as pp


def losses(table, seed, method, process=None):
    """Of each test row, and the seconds that the fit took."""
    kind = pp.Classifier if table.use == "classify" else pp.Regressor
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fitted = kind(process, method, progress=False, random_state=seed).fit(table.X, table.y)
        seconds = time.process_time() - start
        return -fitted.log_predictive(table.X_test, table.y_test), seconds


def constant_losses(table):
    if table.use == "classify":
        return -np.log(table.y.value_counts(normalize=True)[table.y_test].to_numpy())
    return -stats.norm.logpdf(table.y_test, table.y.mean(), table.y.std())


def scores(table, seed, others):
    (ours, seconds), constant = losses(table, seed, "map"), constant_losses(table)
    plain = pp.Network(16, prior_scale=1.0, noise="constant")
    found = {
        "use": table.use,
        "constant": constant.mean(),
        "plain": losses(table, seed, "map", plain)[0].mean(),
        "early_stopping": losses(table, seed, "early_stopping")[0].mean(),
        "map": ours.mean(),
        "seconds": seconds,
        "errors over constant": (ours - constant).mean() / stats.sem(ours - constant),
    }
    for method in others:
        each, seconds = losses(table, seed, method)
        found |= {method: each.mean(), f"{method} seconds": seconds}
    return found


def summary(rows):
    peer, is_classes = rows[["plain", "early_stopping"]].min(axis=1), rows.use == "classify"
    ratios, gaps = (rows["map"] / peer)[is_classes], (rows["map"] - peer)[~is_classes]
    return (
        f"{rows.to_string(float_format='{:.4g}'.format)}\n"
        f"Against the better peer: {stats.gmean(ratios):.3f} times the log loss (geometric mean), "
        f"{ratios.max():.3f} at worst; for regression {gaps.max():+.3f} nats at worst.\n"
        f"Worse than a constant on {(rows['errors over constant'] > 2).sum()} of {len(rows)}.\n"
    )


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--half", nargs="+", choices=more_tables.HALVES, default=more_tables.HALVES)
    parser.add_argument("--also", nargs="+", default=[], help="other methods to score")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    harness.describe_machine()
    torch.set_num_threads(1)
    for half in options.half:
        rows = {
            name: scores(more_tables.load(options.data, name), options.seed, options.also)
            for name in more_tables.names(options.data, half)
        }
        print(f"The {half} half", summary(pd.DataFrame.from_dict(rows, orient="index")), sep="\n")


if __name__ == "__main__":
    main()
