"""The default committee on the regression tables, beside a random forest in the same run.

"published" is airfoil as the bde package reports it: train_test_split(test_size=0.2,
random_state=0), a standardised target, four hidden layers of 16, and the negative log likelihood
of one Gaussian fitted to the predictive. Targets: RMSE at most 0.1215, and NLL at most −0.934.

Elsewhere row i is tested in fold i % 5, and scores are in the target's units. Target: central 90%
intervals cover 85 to 95% of the rows.
"""

import time

import harness
import numpy as np
from scipy.stats import norm
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split

import ppmodels as pp


def forest_rmse(X, y, splits, seed):
    forest = RandomForestRegressor(random_state=seed)
    errors = [forest.fit(X[a], y[a]).predict(X[b]) - y[b] for a, b in splits]
    return np.sqrt(np.mean(np.concatenate(errors) ** 2))


def published(data, seed):
    X, y = harness.read_table(data, "airfoil")
    training, test = train_test_split(np.arange(len(y)), test_size=0.2, random_state=0)
    y = (y - y[training].mean()) / y[training].std()
    start = time.perf_counter()
    fitted = pp.Regressor(pp.Network((16,) * 4), progress=False, random_state=seed)
    mean, spread = fitted.fit(X[training], y[training]).predict(X[test], return_std=True)
    seconds = time.perf_counter() - start
    return (
        f"RMSE {root_mean_squared_error(y[test], mean):.4f} "
        f"(forest {forest_rmse(X, y, [(training, test)], seed):.4f}), "
        f"NLL {-norm.logpdf(y[test], mean, spread).mean():.3f}, {seconds:.0f} s, "
        f"R-hat {fitted.posterior_.diagnostics['r_hat']:.2f}"
    )


def folded(data, name, method, seed):
    table, y, splits = harness.split_table(data, name)
    X = table.to_numpy(float)
    ours = harness.score(
        pp.Regressor(pp.Network(), method, progress=False, random_state=seed), X, y, splits
    )
    return (
        f"RMSE {ours.rmse:.3f} (forest {forest_rmse(X, y, splits, seed):.3f}), "
        f"log loss {ours.log_loss:.3f}, coverage {ours.coverage:.1%}, {ours.seconds:.0f} s"
        f"{'' if ours.converged else ', not converged'}"
    )


def main():
    cases = ["published", "yacht", "energy", "concrete", "airfoil", "mcycle"]
    parser = harness.parser(__doc__, cases=cases)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", default="committee", help="for the folded tables")
    options = parser.parse_args()
    harness.describe_machine("scikit-learn")
    for name in options.case:
        if name == "published":
            line = published(options.data, options.seed)
        else:
            line = folded(options.data, name, options.method, options.seed)
        print(f"{name:10}{line}", flush=True)


if __name__ == "__main__":
    main()
