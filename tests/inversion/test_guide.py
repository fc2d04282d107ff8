"""A guide among Pyro's tools, in plots and in files."""

import json
import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Importance, Predictive, Trace_ELBO
from saved_guides import model as kept_model

import ppmodels as pp

pytestmark = pytest.mark.usefixtures("own_random_state")
KEPT = Path(__file__).parents[1] / "compatibility/0.2.0/guides"
X = torch.tensor([1.0, -0.5, 2.0])
COVARIANCE = torch.ones(3, 3) + 1.25 * torch.eye(3)
LOG_EVIDENCE = dist.MultivariateNormal(torch.zeros(3), COVARIANCE).log_prob(X).item()
MEAN = torch.linalg.solve(COVARIANCE, X).sum().item()


def model(x=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    with pyro.plate("groups", 3):
        effect = pyro.sample("effect", dist.Normal(mean, 0.5))
        pyro.sample("x", dist.Normal(effect, 1.0), obs=x)


@pytest.fixture(scope="module")
def guide():
    return pp.invert(model, causes=["mean", "effect"], effects=["x"], rows=4000, progress=False)


@pytest.mark.long
@pytest.mark.parametrize("causes", [["mean", "effect"], ["mean"]], ids=["all", "some"])
def test_importance_sampling_finds_the_evidence_with_or_without_other_latents(causes):
    guide = pp.invert(model, causes=causes, effects=["x"], progress=False)
    found = Importance(model, guide, num_samples=40).run(X).get_log_normalizer()
    assert found == pytest.approx(LOG_EVIDENCE, abs=0.5)
    corrected = guide.correct({"x": X.tolist()})
    assert abs(corrected.log_evidence.value - LOG_EVIDENCE) < 4 * corrected.log_evidence[1] < 0.08
    assert (corrected.G is None) == (causes == ["mean"])


def test_a_computed_cause_does_not_spoil_the_weights():
    def doubled(x=None):
        c = pyro.deterministic("c", 2 * pyro.sample("z", dist.Normal(0.0, 1.0)))
        pyro.sample("x", dist.Normal(c, 2.0), obs=x)

    guide = pp.invert(doubled, causes=["c"], effects=["x"], rows=300, progress=False)
    found = Importance(doubled, guide, num_samples=20).run(X[0]).get_log_normalizer()
    assert found == pytest.approx(dist.Normal(0.0, 8**0.5).log_prob(X[0]).item(), abs=0.4)


@pytest.mark.filterwarnings("error")
def test_arguments_that_change_the_model_get_a_warning():
    def line(u, x=None):
        pyro.sample("x", dist.Normal(u * pyro.sample("c", dist.Normal(0.0, 1.0)), 1.0), obs=x)

    guide = pp.invert(line, X, causes=["c"], effects=["x"], rows=300, progress=False)
    guide(X.clone(), X / 2)
    with pytest.warns(UserWarning, match="not the one that the guide was trained on"):
        guide(-X, X / 2)


def test_pairs_may_come_straight_from_predictive():
    pairs = Predictive(model, num_samples=300, parallel=True)()
    guide = pp.invert(model, causes=["mean"], effects=["x"], pairs=pairs, progress=False)
    flat = pairs | {"mean": pairs["mean"][:, 0]}
    assert guide.log_prob(pairs, pairs).equal(guide.log_prob(flat, flat))


def test_the_elbo_is_near_the_evidence(guide):
    elbo = Trace_ELBO(num_particles=500, vectorize_particles=True, max_plate_nesting=1)
    svi = SVI(model, guide, pyro.optim.Adam({}), elbo)
    assert -svi.step(X) == pytest.approx(LOG_EVIDENCE, abs=0.05)


def test_svi_trains_a_models_parameter(guide):
    def tilted(x):
        model(x)
        pyro.factor("pull", -(pyro.param("centre", torch.zeros(())) - 3).square())

    with pyro.get_param_store().scope():
        SVI(tilted, guide.given({"x": X}), pyro.optim.SGD({"lr": 0.5}), Trace_ELBO()).step(X)
        assert pyro.param("centre").item() == pytest.approx(3)


@pytest.mark.parametrize(("parallel", "count"), [(True, 2000), (False, 40)])
def test_predictive_draws_from_the_guide(guide, parallel, count):
    found = Predictive(model, guide=guide.given({"x": X}), num_samples=count, parallel=parallel)()
    assert found["x"].shape == (count, 3)
    assert found["mean"].mean() == pytest.approx(MEAN, abs=0.05 + 2.2 / math.sqrt(count))


def test_a_trace_scores_what_log_prob_does(guide):
    causes = {"mean": torch.tensor(0.3), "effect": torch.tensor([0.1, 0.5, 1.0])}
    trace = pyro.poutine.trace(pyro.condition(guide, causes)).get_trace(X)
    assert abs(trace.log_prob_sum() - guide.log_prob(causes, {"x": X})) < 1e-5


def test_chains_start_at_its_draws(guide):
    starts = guide.starts({"x": X}, 4)
    options = {"num_chains": 4, "num_warmup": 100, "num_samples": 200, "progress": False}
    posterior = pp.sample(model, X, init_values=starts, **options)
    assert len({float(start["mean"]) for start in starts}) == 4
    assert posterior.samples["mean"].mean() == pytest.approx(MEAN, abs=0.15)


def test_draws_repeat_with_the_seed_and_take_several_observations(guide):
    first, again, other = (guide.sample({"x": X}, 5, seed=k)["effect"] for k in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)
    both = guide.sample({"x": torch.stack([X, -X])}, 2000)["mean"]
    assert both.mean(0).tolist() == pytest.approx([MEAN, -MEAN], abs=0.08)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda g: g.sample(X), r"a dict with the keys \['x'\]"),
        (lambda g: g.sample({"x": X[:2]}), r"must have the shape \(3,\)"),
        (lambda g: g.sample({"x": X / 0}), "NaN or infinity"),
        (lambda g: g.sample({"x": X}, 0), "draws must be"),
        (lambda g: g.summary({"x": X.expand(2, 3)}), "one observation, not 2"),
        (lambda g: g.log_prob({"mean": [0, 0], "effect": X}, {"x": X.expand(4, 3)}), "2 rows of"),
        (lambda g: g(), "does not observe 'x'"),
    ],
)
def test_a_wrong_use_is_named(guide, use, message):
    with pytest.raises(ValueError, match=message):
        use(guide)


def test_a_model_without_a_density_cannot_be_corrected():
    def simulator():
        pyro.deterministic("x", pyro.sample("c", dist.Normal(0.0, 1.0)) + torch.randn(()))

    guide = pp.invert(simulator, causes=["c"], effects=["x"], progress=False)
    with pytest.raises(ValueError, match="gives 'x' no density"):
        guide.correct({"x": 0.0}, 100)


@pytest.mark.long
def test_a_poor_guide_is_doubted_by_its_weights(guide, tmp_path):
    def sharper(x=None):
        model()
        pyro.sample(
            "more", dist.Normal(pyro.sample("mean2", dist.Normal(0.0, 1.0)), 0.01), obs=X[2]
        )

    guide.save(tmp_path / "guide")
    with pytest.warns(pp.ConvergenceWarning, match="weights are unreliable"):
        pp.Guide.load(tmp_path / "guide", sharper).correct({"x": X})


@pytest.mark.long
def test_the_plots_show_the_check_and_the_draws(guide):
    check = guide.check(200, progress=False)
    assert check.is_calibrated
    assert np.ptp(np.diff(pp.plots.coverage(check).lines[-1].get_xydata())) < 0.2
    panels = pp.plots.recovery(check, names=["effect"])
    assert [ax.get_title() for ax in panels] == ["effect[0]", "effect[1]", "effect[2]"]
    assert np.corrcoef(panels[1].lines[0].get_xydata().T)[0, 1] > 0.6
    moved = guide.to_arviz({"x": X + 1})
    axes = pp.plots.corner(
        guide, {"x": X}, truth={"mean": 0.3}, reference=moved, names=["mean", "effect[2]"]
    )
    ours, theirs, truth = axes[1, 0].lines
    assert ours.get_xdata().mean() == pytest.approx(MEAN, abs=0.1)
    assert theirs.get_xdata().mean() == pytest.approx(MEAN + 3 / 4.25, abs=0.1)
    assert truth.get_xdata()[0] == 0.3 and not axes[0, 1].get_visible()
    plt.close("all")


def test_a_saved_guide_answers_as_it_did(guide, tmp_path):
    guide.save(path := tmp_path / "guide.safetensors")
    loaded, draws = pp.Guide.load(path), guide.sample({"x": X}, 50)
    assert repr(loaded) == repr(guide)
    assert loaded.sample({"x": X}, 50)["effect"].equal(draws["effect"])
    assert loaded.log_prob(draws, {"x": X}).equal(guide.log_prob(draws, {"x": X}))
    with pytest.raises(ValueError, match=r"pp\.Guide\.load"):
        pp.load(path)
    with pytest.raises(ValueError, match="trained on another model"):
        pp.Guide.load(path, lambda: [pyro.sample(k, dist.Poisson(1.0)) for k in ("mean", "effect")])


def test_a_summary_of_ones_own_is_passed_again(tmp_path):
    guide = pp.invert(model, causes=["mean"], effects=["x"], summary=torch.mean, progress=False)
    guide.save(path := tmp_path / "guide")
    with pytest.raises(ValueError, match="summarises 'x' by a function"):
        pp.Guide.load(path)
    loaded = pp.Guide.load(path, summary=torch.mean)
    assert loaded.summary({"x": X})["mean"]["mean"] == pytest.approx(MEAN, abs=0.1)


def test_the_kept_file_still_gives_its_densities():
    kept = json.loads((KEPT / "mixed.json").read_text())
    guide = pp.Guide.load(KEPT / "mixed.safetensors", kept_model)
    np.testing.assert_allclose(guide.log_prob(kept["pairs"], kept["pairs"]), kept["log_q"], 1e-6)
