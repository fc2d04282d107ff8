from collections import namedtuple
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppmodels as pp

State = namedtuple("State", "position")
BUDGET, WARM_UP = 16_000, 100


@dataclass(frozen=True)
class Autoregressive(pp.Sampler):
    """Whatever the target, it draws from N(shift, 1), with a known correlation between draws."""

    correlation: float = 0.0
    shift: float = 0.0

    def init(self, density, position):
        return State(position)

    def step(self, density, state, noise):
        slope = density(state.position)[1]  # minus the position, for a standard normal
        kept, fresh = self.correlation, (1 - self.correlation**2) ** 0.5
        return State(self.shift - kept * (slope + self.shift) + fresh * noise.normal)


def run(targets, samplers, **settings):
    settings = {"gradients": BUDGET, "num_warmup": WARM_UP, "progress": False} | settings
    return pp.studies.samplers(targets, samplers, **settings)


@pytest.fixture(scope="module")
def study():
    samplers = {
        "slow": Autoregressive(0.6),
        "thinned": {"method": Autoregressive(0.6), "thin": 10},
        "<b>$shifted$": Autoregressive(0.1, shift=0.2),
    }
    return run(pp.targets.normal(3), samplers)


def test_each_run_spends_the_budget_with_its_warm_up(study):
    table = study.to_frame().loc["normal"]
    np.testing.assert_allclose(table["gradients"], BUDGET, rtol=0.01)
    np.testing.assert_allclose(table["draws"] * [1, 10, 1], BUDGET - 8 * WARM_UP, rtol=0.01)
    assert (table["cpu_seconds"] > table["compile_seconds"]).all()


def test_ess_and_monte_carlo_errors_are_those_of_the_known_chain(study):
    row, kept = study.to_frame().loc["normal", "slow"], BUDGET - 8 * WARM_UP
    assert row["ess_per_1000_gradients"] == pytest.approx(1000 * kept / 4 / BUDGET, rel=0.2)
    noise = study.moments.xs("slow", level="sampler")["monte_carlo_error"].groupby("moment").mean()
    of_mean, of_sd = np.sqrt(4 / kept), np.sqrt(1.36 / 0.64 / (2 * kept))
    assert list(noise) == pytest.approx([of_mean, of_sd], rel=0.1)
    assert row["error"] < 2 * row["monte_carlo_error"]


def test_a_bias_is_measured_and_pointed_out(study):
    table = study.to_frame().loc["normal"]
    assert list(table["biased"]) == [False, False, True]
    assert table["error"].iloc[2] == pytest.approx(0.2 / np.sqrt(2), abs=0.015)
    assert "with no warning: <b>$shifted$ on normal." in repr(study)
    assert "<b>" not in study._repr_html_()


def test_the_plot_shows_the_table(study):
    axes = study.plot()
    axes[0].figure.canvas.draw()
    plt.close("all")
    drawn = [line.get_xdata()[0] for line in axes[0].lines[:6:2]]
    assert drawn == list(study.to_frame()["ess_per_1000_gradients"])


def own_model():
    x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    pyro.deterministic("total", x.sum())


def test_reference_draws_bring_their_own_error_and_a_bare_model_has_none():
    totals = torch.randn(4, 100, generator=torch.Generator().manual_seed(0)) * 2**0.5
    known = pp.Target(own_model, reference={"total": totals}, sites=["total"])
    study = run([known, own_model], Autoregressive(0.1))
    table = study.to_frame().xs("Autoregressive(correlation=0.1)", level="sampler")
    assert list(table.index) == ["own_model", "own_model (2)"]
    assert table["error"].isna().tolist() == [False, True] and not table["biased"].any()
    assert repr(study).endswith("of draws: Autoregressive(correlation=0.1) on own_model (2).")
    assert study.moments["monte_carlo_error"].iloc[0] == pytest.approx(1 / 20, rel=0.25)


def test_a_warm_up_that_passes_the_budget_is_not_hidden():
    with pytest.warns(UserWarning, match="costs are not equal"):
        study = run(pp.targets.normal(3), Autoregressive(0.6), gradients=100)
    assert study.to_frame()["gradients"].item() > 8 * WARM_UP


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run([], "nuts"), "at least one"),
        (lambda: run(own_model, ["nuts", "nutz"]), "method must be one of"),
        (lambda: run(own_model, "nuts", num_samples=10), "from its budget"),
        (lambda: run(own_model, "mclmc", max_tree_depth=3), "the run of mclmc on own_model"),
        (lambda: run(pp.Target(own_model, sites="y"), Autoregressive(0.1)), "'y' is not a"),
        (lambda: pp.Target(own_model, mean={"x": 0}), "the same sites"),
        (lambda: pp.Target(own_model, mean={"x": 0}, sd={"x": 0}), "positive"),
        (lambda: pp.Target(own_model, reference={"x": np.ones(50)}), "chain, draw"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_nuts_finds_the_exact_answers_of_the_standard_targets(seed):
    *single, two_modes = pp.targets.standard()
    careful = pp.samplers.Nuts(target_accept_prob=0.95)
    studies = [
        pp.studies.samplers(single, careful, gradients=2_000_000, seed=seed, progress=False),
        pp.studies.samplers(two_modes, "smc", seed=seed, progress=False),
    ]
    table = pd.concat([study.to_frame() for study in studies])
    assert not table["biased"].any() and (table["monte_carlo_error"] < 0.03).all()
    assert (table["gradients"] > 8 * 1000).all()
