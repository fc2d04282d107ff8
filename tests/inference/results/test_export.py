"""A Posterior as a table, as a pickle, and in ArviZ 0.23 or 1."""

import copy
import pickle

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import targets
import torch
from scipy import stats

import ppmodels as pp
from ppmodels.inference.results.diagnostics import arviz

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning", "ignore:The factors")
X = torch.linspace(-1, 1, 21, dtype=torch.float64).view(7, 3).sin()
Y = X.sum(1)


def matrix_model(x, y):
    with pyro.plate("inputs", 3, dim=-2), pyro.plate("units", 2, dim=-1):
        weight = pyro.sample("weight", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.LogNormal(0.0, 0.3))
    pyro.factor("penalty", -noise)
    with pyro.plate("rows", len(x)):
        mean = pyro.deterministic("mean", (x @ weight).sum(-1))
        pyro.sample("y", dist.Normal(mean, noise), obs=y)


@pytest.fixture(scope="module")
def tiny():
    return pp.sample(matrix_model, X, Y, num_chains=2, num_warmup=200, num_samples=5)


@pytest.fixture(scope="module")
def longer(tiny):
    return tiny.extended(495)


def test_arviz_gets_every_group_with_plates_as_dimensions(tiny):
    data = tiny.to_arviz()
    assert data.posterior["weight"].dims == ("chain", "draw", "inputs", "units")
    assert data.posterior["mean"].dims == ("chain", "draw", "rows")
    assert data.observed_data["y"].dims == ("rows",)
    assert list(data.log_likelihood.data_vars) == list(data.observed_data.data_vars) == ["y"]
    assert data.log_likelihood["y"].dims == ("chain", "draw", "rows")
    assert data.log_likelihood["y"].shape == (2, 5, 7)
    exact = stats.norm(tiny.samples["mean"], tiny.samples["noise"][..., None]).logpdf(Y)
    np.testing.assert_allclose(data.log_likelihood["y"], exact)
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    assert {"lp", "energy", "diverging", "tree_depth"} <= set(data.sample_stats.data_vars)
    assert data.sample_stats["diverging"].dtype == bool


@pytest.mark.filterwarnings("ignore:Estimated shape parameter", "ignore:Passing a dict or None")
@pytest.mark.parametrize("length", ["tiny", "longer"])
@pytest.mark.long
def test_arviz_can_work_with_the_export(length, request):
    az, data = arviz(), request.getfixturevalue(length).to_arviz()
    matplotlib.use("agg")
    assert len(az.summary(data)) == 6 + 1 + 7
    bfmi = az.bfmi(data)
    assert (np.asarray(bfmi if isinstance(bfmi, np.ndarray) else bfmi["energy"]) > 0).all()
    az.plot_trace(data, var_names=["weight", "noise"])
    assert plt.get_fignums()
    plt.close("all")
    if length == "tiny" and not az.__version__.startswith("0."):
        data = request.getfixturevalue(length).extended(10).to_arviz()  # its loo needs 25 draws
    loo = az.loo(data, pointwise=True)
    assert loo.pareto_k.shape == (7,)
    assert -20 < (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) < 0


def test_the_log_likelihood_sums_out_a_discrete_latent_in_each_row():
    posterior = pp.sample(targets.enumerated().model, num_chains=2, num_samples=10)
    p, y = posterior.samples["theta"].numpy()[..., None], targets.MIXED
    exact = np.log(p * stats.norm(3).pdf(y) + (1 - p) * stats.norm.pdf(y))
    np.testing.assert_allclose(posterior.to_arviz().log_likelihood["y"], exact)


def test_awkward_sites_are_exported_and_shown():
    def model():
        pyro.sample("nothing", dist.Normal(torch.zeros(0), 1.0).to_event(1))
        theta = pyro.sample("<b>theta</b>", dist.Normal(0.0, 1.0))
        pyro.deterministic("is_positive", theta > 0)
        with pyro.plate("chain", 4):
            pyro.sample("pairs", dist.Normal(theta, 1.0).expand([2]).to_event(1), obs=X[:4, :2])
        pyro.sample("single", dist.Normal(theta, 1.0), obs=Y[0])
        pyro.sample("unplated", dist.Normal(theta, 1.0), obs=Y)

    posterior = pp.sample(model, num_chains=1, num_samples=10)
    data = posterior.to_arviz()
    assert data.observed_data["pairs"].dims == ("chain_plate", "pairs_dim_1")
    shapes = {name: x.shape[2:] for name, x in data.log_likelihood.data_vars.items()}
    assert shapes == {"pairs": (4,), "single": (), "unplated": (7,)}
    assert list(posterior.summary().index) == ["<b>theta</b>", "is_positive"]
    assert "&lt;b&gt;theta" in posterior._repr_html_()
    assert "<b>" not in posterior._repr_html_()


def test_the_summary_agrees_with_arviz(longer):
    table, draws = longer.summary(), longer.samples["weight"][:, :, 2, 1].numpy()
    assert len(table) == 14
    assert dict(table.loc["weight[2, 1]"]) == pytest.approx(
        {
            "mean": draws.mean(),
            "sd": draws.std(ddof=1),
            **{f"{q}%": np.percentile(draws, q) for q in (5, 50, 95)},
            "ess_bulk": arviz().ess(draws),
            "r_hat": arviz().rhat(draws),
        }
    )


def test_the_display_gives_advice_and_stays_short(tiny):
    assert "have not mixed" in repr(tiny)
    assert "have not mixed" in tiny._repr_html_()
    wide = pp.Posterior({"w": torch.arange(8000.0).view(2, 4, 1000)}, "<i>own</i>")
    assert "first 30 of 1000" in repr(wide)
    assert wide._repr_html_().count("<tr") == 31
    assert "<i>" not in wide._repr_html_()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_draws_and_says_that_it_lacks_the_model(tiny, clone):
    twin = clone(tiny)
    torch.testing.assert_close(twin.samples, tiny.samples, rtol=0, atol=0)
    assert repr(twin) == repr(tiny)
    assert twin.to_arviz().sample_stats["energy"].shape == (2, 5)
    assert twin.thinned(2).samples["noise"].shape == (2, 2)
    with pytest.raises(ValueError, match="holds no model"):
        twin.predictive()
    assert tiny.predictive()["y"].shape == (2, 5, 7)
