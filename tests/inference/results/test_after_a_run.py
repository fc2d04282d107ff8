"""Pointwise likelihoods, pinned parameters, summed-out latents, and draws for plain Pyro."""

import itertools
import math
import pickle
from contextlib import nullcontext

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import config_enumerate
from pyro.infer.reparam import ConjugateReparam, LocScaleReparam
from scipy import special, stats

import ppmodels as pp
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.results.posterior import from_run
from ppmodels.inference.results.runs import Run

pytestmark = pytest.mark.filterwarnings("error::ppmodels.FallbackWarning")
SUMMED = {"enumerate": "parallel"}


def T(values):
    return torch.tensor(values, dtype=torch.float64)


def at(z, model, *args):
    """A Posterior whose draws are given, as (draw, size): what follows a run needs no sampler."""
    return from_run(Run(LogJoint(model, args), T(z)[None], "eager"))


def assert_share(hits, p):
    error = np.sqrt(p * (1 - p) / hits.shape[1])
    assert (np.abs(hits[0].double().mean(0).numpy() - p) <= 4.5 * error + 1e-12).all()


@pytest.mark.long
def test_censored_rows_have_their_log_likelihood():
    t, died = T([1, 2, 3]), torch.tensor([True, False, False])

    def model():
        rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
        with pyro.plate("rows", 3):
            pyro.sample("t", dist.Exponential(rate).mask(died), obs=t)
            pyro.factor("censored", torch.where(died, 0.0, -rate * t))

    found = at([[math.log(0.5)]], model).to_arviz().log_likelihood
    assert list(found.data_vars) == ["t"]
    np.testing.assert_allclose(found["t"][0, 0], [math.log(0.5) - 0.5, -1, -1.5])


@pytest.mark.long
@settings(max_examples=25, derandomize=True, deadline=None)
@given(*[st.booleans()] * 6)
def test_the_pointwise_log_likelihood_adds_up_to_the_models(
    is_summed, is_masked, is_weighted, has_factor, has_second_site, has_other_plate
):
    y, weight = T([-1, 0.5, 2, 3]), T([1, 2, 1, 3] if is_weighted else [1] * 4)
    mask = torch.tensor([True, not is_masked, True, True])

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 4), poutine.scale(scale=weight), poutine.mask(mask=mask):
            k = pyro.sample("k", dist.Bernoulli(0.5), infer=SUMMED) if is_summed else T(0)
            pyro.sample("y", dist.Normal(mean + k, 1.0), obs=y)
            if has_factor:
                pyro.factor("f", -k - mean * y)
            if has_second_site:
                pyro.sample("v", dist.Normal(mean - k, 2.0), obs=-y)
        if has_other_plate:
            with pyro.plate("others", 2):
                pyro.factor("g", mean * T([1, 2]))

    def rows(k, y):
        second = stats.norm.logpdf(-y, 0.3 - k, 2)
        return (
            stats.norm.logpdf(y, 0.3 + k) + has_factor * (-k - 0.3 * y) + has_second_site * second
        )

    off, on = rows(0, y.numpy()), rows(1, y.numpy())
    each = np.logaddexp(off, on) - math.log(2) if is_summed else off
    found = at([[0.3]], model).to_arviz().log_likelihood
    total = sum(float(x.sum()) for x in found.data_vars.values())
    assert total == pytest.approx((each * weight.numpy())[mask].sum() + 0.9 * has_other_plate)
    assert found["y"].shape == (1, 1, int(mask.sum()))


def test_masked_cells_are_left_out_and_the_others_keep_their_positions():
    y = T([[0.4, 1.9, -1], [2.3, -1, 0.8]])

    def model():
        centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
        with pyro.plate("visits", 3), pyro.plate("people", 2), poutine.mask(mask=y > 0):
            pyro.sample("y", dist.LogNormal(centre, 1.0), obs=y)

    found = at([[0.0], [0.0]], model).to_arviz().log_likelihood["y"]
    assert found["y_observation"].values.tolist() == [0, 1, 3, 5]
    np.testing.assert_allclose(found[0, 0], stats.lognorm(1).logpdf(y[y > 0]))


def test_a_factor_outside_the_plates_is_left_out_with_a_warning():
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.factor("penalty", -mean.abs())
        pyro.sample("y", dist.Normal(mean, 1.0), obs=T([1, 2]))

    with pytest.warns(UserWarning, match=r"\['penalty'\] are in no plate"):
        found = at([[1.0]], model).to_arviz().log_likelihood
    np.testing.assert_allclose(found["y"][0, 0], stats.norm.logpdf([0, 1]))


@pytest.mark.parametrize("idiom", ["old autograd function", "writes into zeros"])
def test_no_loop_over_draws_is_needed(idiom, seed):
    y = T([0.3, 2.0, 1.0])

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        if idiom == "writes into zeros":
            means = torch.zeros(3)
            means[1:] = mean
            pyro.sample("y", dist.Normal(means, 1.0).to_event(1), obs=y)
        else:
            emission = dist.Normal(mean * T([0, 1]), 1.0)
            moves = T([[0, 1], [0, 1]]).clamp(min=1e-300).log()
            hmm = dist.DiscreteHMM(T([0, 0]), moves, emission, duration=3)
            pyro.sample("y", hmm, obs=y)

    means = T([idiom != "writes into zeros", 1, 1]) * T([[1], [5]])
    posterior = at([[1.0], [5.0]] * 200, model)
    found = posterior.to_arviz().log_likelihood["y"][0, :2]
    np.testing.assert_allclose(found, stats.norm.logpdf(y, means).sum(1))
    noise = posterior.predictive(seed=seed)["y"][0] - means.repeat(200, 1)
    assert len(noise.unique()) == 1200
    assert stats.kstest(noise.flatten(), "norm").pvalue > 1e-4


def test_a_loop_over_draws_is_never_silent():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.deterministic("size", torch.tensor(math.fabs(x)))

    with pytest.warns(pp.FallbackWarning, match="slow loop"):
        assert at([[1.0], [-2.0]], model).samples["size"].tolist() == [[1, 2]]


def dosed(y=None):
    noise = pyro.sample("noise", dist.HalfNormal(5.0))
    dose = pyro.sample("dose", dist.Normal(0.0, 2.0))
    effect = pyro.deterministic("effect", 1 + 3 * dose)
    with pyro.plate("rows", 2):
        seen = pyro.sample("y", dist.Normal(effect, noise), obs=y)
    pyro.deterministic("residual", seen - effect)


def test_condition_pins_a_parameter_but_not_the_data(seed):
    model = poutine.condition(dosed, {"noise": 0.01, "y": T([4, 5])})
    posterior = at([[1.0]] * 500, model)
    for drawn in posterior.predictive(seed=seed), posterior.prior_predictive(seed=seed):
        assert stats.kstest(drawn["residual"].flatten() / 0.01, "norm").pvalue > 1e-4
    assert list(posterior.to_arviz().log_likelihood.data_vars) == ["y"]


@pytest.mark.parametrize("handler", [poutine.do, poutine.condition])
def test_a_latent_can_be_pinned_at_prediction(handler):
    posterior = at([[0.0, 1.0], [0.0, 2.0]], dosed, T([4, 5]))
    drawn = posterior.predictive(model=handler(dosed, data={"dose": T(10)}))
    assert drawn["effect"].tolist() == [[31, 31]]


def test_reparameterised_data_are_drawn_afresh(seed):
    model = poutine.reparam(dosed, {"y": LocScaleReparam(0.0)})
    drawn = at([[0.0, 1.0]] * 500, model, T([40, 50])).predictive(seed=seed)
    assert stats.kstest(drawn["y"].flatten() - 4, "norm").pvalue > 1e-4


def clusters(y, rows=3):
    gap = pyro.sample("gap", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", rows):
        k = pyro.sample("k", dist.Bernoulli(0.3), infer=SUMMED)
        pyro.sample("y", dist.Normal(gap * k, 1.0), obs=y)
    pyro.deterministic("ones", k.sum())


def test_summed_out_latents_are_drawn_given_the_data(seed):
    y = T([-3, 1, 6])
    posterior = at([[2.0]] * 2000, clusters, y)
    chance = special.expit(special.logit(0.3) + 2 * y.numpy() - 2)
    assert set(posterior.samples) == {"gap"}
    for drawn in posterior.discrete(seed=seed), posterior.predictive(seed=seed):
        assert_share(drawn["k"], chance)
        assert torch.equal(drawn["ones"], drawn["k"].sum(-1))
    new = posterior.predictive(None, 5, seed=seed)
    assert "k" not in new
    assert_share(new["y"] > 1, 0.3 * stats.norm.sf(-1) + 0.7 * stats.norm.sf(1))


def test_a_hidden_path_is_drawn_jointly_and_carried_into_a_forecast(seed):
    y, moves = [0.2, 1.4, 0.9], T([[0.9, 0.1], [0.3, 0.7]])

    def model(steps):
        gap, state = pyro.sample("gap", dist.Normal(0.0, 1.0)), 0
        for t in pyro.markov(range(steps)):
            state = pyro.sample(f"s{t}", dist.Categorical(moves[state]), infer=SUMMED)
            pyro.sample(f"y{t}", dist.Normal(gap * state, 1.0), obs=T([*y, 0][t]))

    paths = np.array(list(itertools.product((0, 1), repeat=3)))
    weights = np.array([moves[(0, *path[:-1]), path].prod() for path in paths])
    weights *= stats.norm.pdf(y, 2 * paths).prod(1)
    weights /= weights.sum()
    posterior = at([[2.0]] * 3000, model, 3)
    drawn = posterior.discrete(seed=seed)
    assert_share(
        (4 * drawn["s0"] + 2 * drawn["s1"] + drawn["s2"])[..., None] == torch.arange(8), weights
    )
    on = weights @ moves[paths[:, 2], 1].numpy()
    above = on * stats.norm.sf(-1) + (1 - on) * stats.norm.sf(1)
    assert_share(posterior.predictive(4, seed=seed)["y3"] > 1, above)
    with pytest.warns(UserWarning, match="ties the observations together"):
        assert "log_likelihood" not in posterior.to_arviz()


def test_any_name_survives_export_to_a_file(tmp_path):
    names = ["draw", "chain", "a/b", "a|b", "draw_"]

    def model():
        for name in names:
            pyro.sample(name, dist.Normal(0.0, 1.0))
        with pyro.plate("s/rows", 2):
            pyro.sample("s/y", dist.Normal(0.0, 1.0), obs=T([0, 1]))

    posterior = at([[1, 2, 3, 4, 5]] * 2, model)
    for data in posterior.to_arviz(), pickle.loads(pickle.dumps(posterior)).to_arviz():
        found = {name: float(x[0, 0]) for name, x in data.posterior.data_vars.items()}
        assert found == {"draw__": 1, "chain_": 2, "a|b_": 3, "a|b": 4, "draw_": 5}
        data.to_netcdf(tmp_path / "run.nc")
    assert posterior.to_arviz().log_likelihood["s|y"].dims == ("chain", "draw", "s|rows")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_work_in_pyros_predictive(dtype):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(x.new_zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(pyro.deterministic("mean", x @ w), 1.0).to_event(1), obs=y)

    x = torch.eye(2, dtype=dtype)
    posterior = pickle.loads(pickle.dumps(at([[1, 2], [3, 4]], model, x, x[0])))
    with torch.random.fork_rng():
        drawn = pyro.infer.Predictive(model, posterior.to_pyro())(2 * x)
    assert posterior.samples["w"].dtype == dtype
    assert drawn["mean"].flatten().tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize(("centre", "is_symmetric"), [(0.0, True), (0.1, False)])
def test_mirror_modes_are_excused_only_if_their_masses_are_equal(centre, is_symmetric, seed):
    anchors = T([[0, 0], [4, 0], [8, 0]])

    def model(distance):
        place = pyro.sample("place", dist.Normal(T([3, centre]), T([3, 1.5])).to_event(1))
        with pyro.plate("anchors", 3):
            pyro.sample("d", dist.Normal((anchors - place).norm(dim=-1), 0.1), obs=distance)

    with nullcontext() if is_symmetric else pytest.warns(pp.ConvergenceWarning):
        posterior = pp.sample(
            model, (anchors - 3).norm(dim=-1), num_chains=16, num_samples=300, seed=seed
        )
    assert 0 < (posterior.samples["place"][..., 1] > 0).double().mean() < 1
    assert posterior.diagnostics["converged"] == is_symmetric
    assert any("unequal mass" in line for line in posterior.diagnostics["advice"]) != is_symmetric


@pytest.mark.parametrize(
    ("family", "missing"),
    [
        (lambda m: dist.Bernoulli(logits=m), math.nan),
        (lambda m: dist.Poisson(m.exp()), math.nan),
        (lambda m: dist.Normal(0.0, m.exp()), math.nan),
        (lambda m: dist.Categorical(logits=m[:, None] * T([0, 1])), -1),
    ],
)
def test_a_masked_row_with_missing_inputs_does_not_stop_a_prediction(family, missing, seed):
    x = T([1, math.nan])

    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2), poutine.mask(mask=~x.isnan()):
            pyro.sample("y", family(slope * x), obs=T([1, 0]))

    drawn = at([[0.5]] * 1000, model).predictive(seed=seed)["y"]
    np.testing.assert_array_equal(drawn[..., 1], missing)
    fn = family(T([0.5]))
    below = fn.log_prob(T(0)).exp() if fn.support.is_discrete else fn.cdf(T(0))
    assert_share(drawn[..., :1] <= 0, below.numpy())


def test_a_huge_count_does_not_overflow():
    def model():
        pyro.sample("y", dist.Poisson(pyro.sample("b", dist.Normal(0.0, 99.0)).exp()), obs=T(3))

    assert at([[60.0]] * 2, model).predictive()["y"].log().tolist() == [pytest.approx([60, 60])]


def test_classes_of_rows_with_several_answers_are_drawn_afresh_for_new_rows(seed):
    @config_enumerate  # which also marks the answers, once they are not observed
    def model(rows, answers=None):
        gap = pyro.sample("gap", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", rows, dim=-2):
            k = pyro.sample("k", dist.Bernoulli(0.3))
            with pyro.plate("questions", 2, dim=-1):
                pyro.sample("answers", dist.Bernoulli(logits=gap * k), obs=answers)

    new = at([[2.0]] * 1000, model, 3, torch.ones(3, 2)).predictive(5, seed=seed)
    assert list(new) == ["answers"]
    assert_share(new["answers"], 0.7 * 0.5 + 0.3 * special.expit(2))


def test_an_observed_input_is_kept_when_its_response_is_asked_for(seed):
    def model(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            x = pyro.sample("x", dist.Normal(slope, 1.0), obs=x)
            pyro.sample("y", dist.Normal(slope * x, 1e-6), obs=y)

    posterior = at([[2.0]] * 500, model, T([0, 1]), T([0, 2]))
    np.testing.assert_allclose(posterior.predictive(T([50]))["y"], 100, atol=1e-4)
    assert_share(posterior.predictive(seed=seed)["x"] > 2, 0.5)


@pytest.mark.long
def test_missing_responses_leave_the_mode_the_evidence_and_predictions_right(seed):
    y = T([0.3, 1.2, math.nan, 2])

    def model(rows, y=None):
        precision = pyro.sample("precision", dist.Gamma(2.0, 2.0))
        with pyro.plate("rows", rows):
            is_seen = None if y is None else ~y.isnan()
            pyro.sample("y", dist.Normal(0.0, precision.rsqrt()), obs=y, obs_mask=is_seen)

    seen = y[~y.isnan()]
    best = pp.sample(model, 4, y, method="map")
    assert best.samples["precision"].item() == pytest.approx(3 / float(2 + seen @ seen / 2), 1e-4)
    assert best.predictive(7)["y"].shape == (1, 1, 7)
    tempered = pp.sample(model, 4, y, method="smc", num_samples=200, seed=seed)
    expected = stats.multivariate_t(np.zeros(3), df=4).logpdf(seen)
    assert abs(tempered.log_evidence - expected) < 0.05 + 4 * tempered.log_evidence_error


def test_a_pin_under_another_pin_is_no_observation():
    def model():
        centre = pyro.sample("centre", dist.Normal(0.0, pyro.sample("spread", dist.HalfNormal(1))))
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(centre, 1.0)), 1.0), obs=T(1))

    pinned = poutine.condition(model, {"spread": T(1), "centre": T(0)})
    assert list(at([[0.0]], pinned).to_arviz().log_likelihood.data_vars) == ["y"]


def test_a_multinomial_needs_no_loop_over_draws():
    def model():
        shares = pyro.sample("shares", dist.Dirichlet(T([1, 1])))
        pyro.sample("counts", dist.Multinomial(3, shares), obs=T([3, 0]))

    found = at([[0.0], [math.log(3)]], model).to_arviz().log_likelihood["counts"]
    np.testing.assert_allclose(found[0], 3 * np.log([0.5, 0.75]))


def test_draws_are_not_rounded_to_a_precision_that_would_blur_them():
    def model():
        times = pyro.sample("times", dist.Normal(torch.zeros(1), 1e10).to_event(1))
        pyro.deterministic("total", torch.ones(1, 1) @ times)

    assert at([[1.7e9 + 1], [1.7e9 + 2]], model).samples["times"].diff(dim=1).item() == 1


def test_a_flat_prior_is_not_simulated():
    with pytest.raises(ValueError, match=r"'x'.*improper"):
        at([[0.0]], lambda: pyro.sample("x", dist.Normal(0.0, 1.0).mask(False))).prior_predictive()


@pytest.mark.filterwarnings("error")
def test_new_rows_are_not_given_the_old_rows_latents_in_silence():
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(x + effect, 1e-6), obs=y)

    posterior = at([[5.0, 7.0]], model, T([1, 2]), T([6, 9]))
    for same in (posterior.predictive(), posterior.predictive(T([1, 2]))):
        assert same["y"].flatten().tolist() == pytest.approx([6, 9], abs=1e-4)
    with pytest.warns(UserWarning, match="'effect' has one value for each fitted row"):
        posterior.predictive(T([3, 4]))


def test_draws_are_kept_of_a_model_that_plain_pyro_cannot_condition():
    @poutine.reparam(config={"rate": ConjugateReparam(dist.Beta(3.0, 2.0))})
    def model():
        pyro.sample("rate", dist.Beta(1.0, 1.0))

    assert at([[0.0]], model).samples["rate_updated"] == 0.5
