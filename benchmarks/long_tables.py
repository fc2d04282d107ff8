"""The default committee against default CatBoost, on long tables.

The real tables have an 80/20 split. The simulated ones are scored on 50,000 new rows. Each fit
runs on one thread in a process of its own. Times are CPU seconds for the fit, compilation included.
Memory is the peak during the fit, above what the process held before it.

Exits with an error unless every time is at most 4 times CatBoost's, and every log loss or RMSE at
most 1.005 times.
"""

import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from sklearn.datasets import make_classification, make_friedman1
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

MOST_TIME, MOST_ERROR = 4, 1.005
TEST_ROWS = 50_000


def mixed(rows, has_classes):
    """Sixteen numbers, of which seven are irrelevant, and two categories, of which one is."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(16, rows))
    x[1], x[2], x[3] = 0.6 * x[0] + 0.8 * x[1], np.exp(0.7 * x[2]), generator.uniform(0, 24, rows)
    kind, other = generator.choice(6, rows, p=[0.4, 0.3, 0.2, 0.07, 0.02, 0.01]), x[15] > 1
    level, slope = np.array([[0, 0.8, -0.6, 1.2, -1.5, 2], [0.8, -0.4, 0, 1, 0.3, -1]])[:, kind]
    signal = (
        0.8 * x[0] * np.tanh(x[4])
        + np.maximum(x[1], x[5])
        - np.log1p(x[2])
        + 0.7 * np.cos(np.pi * x[3] / 6)
        + level
        + slope * x[6]
        + 1.2 * ((x[7] > 0.3) & (x[3] < 15))
        + np.exp(-(x[8] ** 2) - x[5] ** 2)
        - 0.8
    )
    noise = generator.logistic(size=rows) if has_classes else generator.standard_t(8, rows)
    x[15] = generator.poisson(3, rows)
    X = pd.DataFrame(x.T).add_prefix("x")
    X["kind"] = pd.Categorical.from_codes(kind, list("abcdef"))
    X["other"] = pd.Categorical.from_codes(other.astype(int), ["no", "yes"])
    return X, signal + noise > 0 if has_classes else signal + noise


def numeric(rows, has_classes):
    """Scikit-learn's own simulations. CatBoost is much faster where there are no categories."""
    if has_classes:
        X, y = make_classification(rows, 20, n_informative=8, flip_y=0.1, random_state=0)
    else:
        X, y = make_friedman1(rows, 20, noise=1, random_state=0)
    return pd.DataFrame(X), y


REAL = {  # file, target, and whether that has classes
    "diamonds": ("diamonds", "price", False),
    "CPS1988": ("CPS1988", "parttime", True),
    "diamonds-cut": ("diamonds", "cut", True),
    "CPS1988-education": ("CPS1988", "education", False),
    "deliveries": ("deliveries", "time_to_delivery", False),
    "Default": ("Default", "default", True),
}
SIMULATED = {
    f"{make.__name__}-{task}-{size}": (make, rows, task == "classes")
    for make in (mixed, numeric)
    for task in ("classes", "numbers")
    for size, rows in {"100k": 100_000, "1m": 1_000_000}.items()
}
USUAL = ["diamonds", "CPS1988", "mixed-classes-100k", "mixed-numbers-100k", "mixed-numbers-1m"]


def load(data, name):
    if name in SIMULATED:
        make, rows, has_classes = SIMULATED[name]
        X, y = make(rows + TEST_ROWS, has_classes)
        return X[:rows], X[rows:], y[:rows], y[rows:], has_classes
    file, target, has_classes = REAL[name]
    X = pd.read_csv(data / "more_tables" / f"{file}.csv")
    y = X.pop(target)
    return *train_test_split(X, y, test_size=0.2, random_state=1), has_classes


def committee(X, has_classes, seed):
    import torch

    import ppmodels as pp

    torch.set_num_threads(1)
    return (pp.Classifier if has_classes else pp.Regressor)(random_state=seed, progress=False)


def catboost(X, has_classes, seed):
    from catboost import CatBoostClassifier, CatBoostRegressor

    settings = {"thread_count": 1, "random_seed": seed, "verbose": False}
    settings |= {"cat_features": list(X.select_dtypes(exclude="number"))}
    kind = CatBoostClassifier if has_classes else CatBoostRegressor
    return kind(**settings, allow_writing_files=False)


def measure(make, data, name, seed):
    X, X_test, y, y_test, has_classes = load(data, name)
    estimator = make(X, has_classes, seed)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = harness.megabytes("VmRSS"), time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        estimator.fit(X, y)
    seconds, memory = time.process_time() - start, harness.megabytes("VmHWM") - before
    if has_classes:
        error = log_loss(y_test, estimator.predict_proba(X_test))
    else:
        error = root_mean_squared_error(y_test, estimator.predict(X_test))
    size = {"rows": len(X), "table MB": X.memory_usage(deep=True).sum() / 1e6}
    return size, {"error": error, "seconds": seconds, "MB": memory, "warnings": len(caught)}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--case", nargs="+", choices=[*REAL, *SIMULATED], default=USUAL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="fits at a time, each on one thread")
    options = parser.parse_args()
    harness.describe_machine("catboost")
    rows = {}
    with ProcessPoolExecutor(options.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        fits = {
            name: [
                pool.submit(measure, make, options.data, name, options.seed)
                for make in (committee, catboost)
            ]
            for name in options.case
        }
        for name, pair in fits.items():
            (size, ours), (_, peer) = (fit.result() for fit in pair)
            ratios = {f"{k} ratio": ours[k] / peer[k] for k in ("error", "seconds")}
            rows[name] = size | ours | {f"peer {k}": peer[k] for k in ("error", "seconds")} | ratios
            print(name, {k: round(float(x), 4) for k, x in rows[name].items()}, flush=True)
    table = pd.DataFrame.from_dict(rows, orient="index")
    print(f"\n{table.to_string(float_format='{:.4g}'.format)}")
    if table["seconds ratio"].max() > MOST_TIME or table["error ratio"].max() > MOST_ERROR:
        sys.exit("The committee misses its target.")


if __name__ == "__main__":
    main()
