"""Renaming labels or categories, or rescaling a column, changes a fit by Monte Carlo error only."""

import numpy as np
import pandas as pd
import pytest

import ppmodels as pp

CHAINS = 16


def chain_means(X, y, label, seed):
    """(chains, rows): each chain's probability of the label, on a few of the rows."""
    settings = {"num_chains": CHAINS, "num_warmup": 100, "num_samples": 150, "progress": False}
    fit = pp.Classifier(pp.Network(3), random_state=seed, **settings).fit(X, y)
    votes = fit.votes(X[:12], soft=True)[..., list(fit.classes_).index(label)]
    return votes.reshape(CHAINS, -1, 12).mean(1)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppmodels.inference.errors.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
def test_names_units_and_the_order_of_columns_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"u": rng.normal(size=60), "town": rng.choice(["a", "b", "c"], 60)})
    X["member"] = rng.random(60) < 0.2
    y = pd.Series(np.digitize(X["u"] + (X["town"] == "a") + rng.normal(size=60), [-0.3, 0.9]))
    X.loc[[2, 20, 40], "u"] = np.nan  # an odd number remain, so the median survives a negation
    original = chain_means(X, y, 0, seed)
    renamed = X.assign(town=X["town"].map({"a": "z", "b": "x", "c": "y"}))
    rescaled = X.assign(u=5e8 - 1e6 * X["u"], member=7 - 3 * X["member"]).iloc[:, ::-1]
    for changed in (
        chain_means(renamed, y.map({0: "low", 1: "middle", 2: "high"}), "low", seed + 1),
        chain_means(rescaled, y, 0, seed + 2),
    ):
        error = np.sqrt((original.var(0, ddof=1) + changed.var(0, ddof=1)) / CHAINS)
        assert (np.abs(original.mean(0) - changed.mean(0)) < 5 * error).all()
        assert 5 * error.mean() < np.ptp(original.mean(0)) / 2  # or anything would pass
