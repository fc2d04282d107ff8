"""The default committee against CatBoost, on tables that are split into two halves.

Defaults may be chosen on the "tune" half, and never on the "report" half. The halves are alternate
rows of INDEX.csv within each use. Each table has one 70/30 split, cut to 2,000 training rows.
CatBoost finds its number of trees on a fifth of the training rows, and is then fitted to them all.
Times are CPU seconds on one thread, and count that search and our compilation.

Targets, on the report half: the committee's log loss over CatBoost's is at most 0.91 in the
geometric mean, its RMSE at most 0.97 in the median, and its time at most 5 in the median. At most
one fit in six warns, and central 90% intervals cover 85 to 95% of the rows.
"""

import time
import warnings
from typing import NamedTuple

import harness
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import ppmodels as pp

HALVES = ("tune", "report")
MOST_TRAINING_ROWS = 2000


class Table(NamedTuple):
    name: str
    use: str  # "classify", "regress" or "count"
    X: pd.DataFrame
    X_test: pd.DataFrame
    y: pd.Series
    y_test: pd.Series


def read_index(data):
    index = pd.read_csv(data / "more_tables" / "INDEX.csv", index_col="name")
    index = index[index.use.isin(["classify", "regress", "count"])]
    return index.assign(half=[HALVES[i % 2] for i in index.groupby("use").cumcount()])


def names(data, half):
    index = read_index(data)
    return list(index.index[index.half == half])


def load(data, name):
    entry = read_index(data).loc[name]
    X = pd.read_csv(data / "more_tables" / f"{name}.csv")
    y = X.pop(entry.target)
    strata = y if entry.use == "classify" else None
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, random_state=0, stratify=strata)
    return Table(name, entry.use, X[:MOST_TRAINING_ROWS], X_test, y[:MOST_TRAINING_ROWS], y_test)


def error(fitted, table):
    """The log loss for classes, and otherwise the RMSE."""
    if table.use == "classify":
        return log_loss(table.y_test, fitted.predict_proba(table.X_test), labels=fitted.classes_)
    return root_mean_squared_error(table.y_test, fitted.predict(table.X_test))


def catboost(table, seed):
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = list(table.X.select_dtypes(exclude="number"))
    X, X_test = (
        part.astype(dict.fromkeys(text, "string")).fillna(dict.fromkeys(text, "missing"))
        for part in (table.X, table.X_test)
    )
    kind = CatBoostClassifier if table.use == "classify" else CatBoostRegressor
    settings = {"cat_features": text, "thread_count": 1, "random_seed": seed}
    settings |= {"verbose": False, "allow_writing_files": False}
    start = time.process_time()
    y = table.y
    is_held = y.groupby(y if table.use == "classify" else np.zeros(len(y))).cumcount() % 5 == 4
    search = kind(**settings, early_stopping_rounds=100)
    search.fit(X[~is_held], y[~is_held], eval_set=(X[is_held], y[is_held]))
    found = {"iterations": search.tree_count_, "learning_rate": search.learning_rate_}
    fitted = kind(**settings, **found).fit(X, y)
    seconds = time.process_time() - start
    return {"peer": error(fitted, table._replace(X_test=X_test)), "peer seconds": seconds}


def committee(table, seed):
    kind = pp.Classifier if table.use == "classify" else pp.Regressor
    start = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fitted = kind(progress=False, random_state=seed).fit(table.X, table.y)
        seconds, diagnostics = time.process_time() - start, fitted.posterior_.diagnostics
        found = {"ours": error(fitted, table), "seconds": seconds, "draws": diagnostics["draws"]}
        if table.use != "classify":
            low, high = fitted.predict_quantiles(table.X_test, [0.05, 0.95]).T
            found["covered"] = table.y_test.between(low, high).mean()
    return found | {"r_hat": diagnostics["r_hat"], "warns": bool(diagnostics["advice"])}


def summary(rows):
    rows = rows.assign(ratio=rows.ours / rows.peer, times=rows.seconds / rows["peer seconds"])
    is_classes = rows.use == "classify"
    return (
        f"{rows.to_string(float_format='{:.4g}'.format, na_rep='')}\n"
        f"Log loss {np.exp(np.log(rows.ratio[is_classes]).mean()):.3f} (geometric mean), "
        f"RMSE {rows.ratio[~is_classes].median():.3f} and time {rows.times.median():.1f} (medians) "
        f"of CatBoost's. {rows.warns.sum()} of {len(rows)} fits warn.\n"
    )


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--half", nargs="+", choices=HALVES, default=HALVES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    harness.describe_machine("catboost")
    torch.set_num_threads(1)
    for half in options.half:
        rows = {}
        for name in names(options.data, half):
            table = load(options.data, name)
            ours, peer = committee(table, options.seed), catboost(table, options.seed)
            rows[name] = {"use": table.use, **ours, **peer}
        print(
            f"The {half} half\n{summary(pd.DataFrame.from_dict(rows, orient='index'))}", flush=True
        )


if __name__ == "__main__":
    main()
