import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import ppmodels as pp
from ppmodels.inference.results.ranks import Ranks, rank_among


def ranks_of(seed, runs=200, **draws):
    """The truth is standard normal, and each quantity's draws have their own mean and scale."""
    rng, columns = np.random.default_rng(seed), {}
    for name, (mean, scale) in draws.items():
        columns[name] = rank_among(rng.normal(size=runs), rng.normal(mean, scale, (99, runs)), rng)
    return Ranks(pd.DataFrame(columns), 99)


def test_p_values_are_those_of_enumerating_every_outcome():
    outcomes = np.array(list(itertools.product(range(4), repeat=5)))
    below, shares = (outcomes[..., None] < [1, 2, 3]).sum(1), np.array([0.25, 0.5, 0.75])
    tail = np.minimum(binom.cdf(below, 5, shares), binom.sf(below - 1, 5, shares)).min(1).round(12)
    found = Ranks(pd.DataFrame(outcomes.T), 3).to_frame()["p_value"]
    np.testing.assert_allclose(found, (tail <= tail[:, None]).mean(1))


def test_each_fault_is_named(seed):
    faults = {"too narrow": (0, 0.4), "too wide": (0, 2.5), "too high": (1, 1), "too low": (-1, 1)}
    result = ranks_of(seed, **faults)
    assert not result.is_calibrated
    assert list(result.to_frame()["draws_are"]) == list(faults)
    assert "Miscalibrated in 4 of 4" in repr(result)


def test_right_draws_pass_and_cover():
    result = ranks_of(0, 1000, right=(0, 1))
    assert result.is_calibrated
    covered = result.to_frame().loc["right", ["within_50", "within_90"]]
    assert list(covered) == pytest.approx([0.5, 0.9], abs=0.05)


def test_ties_are_spread_evenly():
    ranks = rank_among(np.zeros(4000), np.zeros((3, 4000)), np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(ranks), 1000, atol=120)


def test_a_curve_leaves_the_band_just_when_its_quantity_fails():
    result = ranks_of(0, 100, **{f"<b>${k}": (0.15 * k, 1) for k in range(5)})
    ax, failed = pp.plots.ranks(result), result.to_frame()["draws_are"] != ""
    edge = pd.DataFrame(ax.collections[0].get_paths()[0].vertices).groupby(0)[1]
    left = {
        line.get_label().replace("\\", ""): not pd.Series(line.get_ydata())
        .between(edge.min().to_numpy(), edge.max().to_numpy())
        .all()
        for line in ax.lines[1:]
    }
    plt.close("all")
    assert left == dict(failed) and 0 < failed.sum() < 5
    assert "<b>" not in result._repr_html_()
