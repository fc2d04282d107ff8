"""New groups, held-out data and the prior, against closed forms at draws that are set by hand."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam
from scipy import stats
from torch.testing import assert_close

import ppmodels as pp
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.results.posterior import from_run
from ppmodels.inference.results.runs import Run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DRAWS = 2000
GROUP, Y = torch.tensor([0, 0, 1, 2]), torch.tensor([0.5, 1.0, -1.0, 3.0]).double()
MORE = torch.tensor([1, 3, 4, 4, 0])


def anywhere(model, *args, draws=DRAWS):
    """A Posterior whose draws are arbitrary: all that is tested here holds draw by draw."""
    joint = LogJoint(model, args)
    z = np.random.default_rng(0).normal(size=(2, draws // 2, joint.size)) / 2
    return from_run(Run(joint, torch.tensor(z), "native"))


def assert_standard_normal(values):
    assert stats.kstest(values.flatten(), "norm").pvalue > 1e-4


def groups(group, y=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    spread = pyro.sample("spread", dist.HalfNormal(2.0))
    with pyro.plate("groups", int(group.max()) + 1):
        effect = pyro.sample("effect", dist.Normal(mean, spread))
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(effect[group], 0.3), obs=y)


@pytest.fixture(scope="module")
def fitted():
    return anywhere(groups, GROUP, Y)


def whitened(effect, samples):
    return (effect - samples["mean"][..., None]) / samples["spread"][..., None]


@pytest.mark.parametrize("name", ["effect", "groups"])
@pytest.mark.parametrize("centred", [True, False])
def test_a_grown_plate_keeps_its_old_elements_and_draws_the_new(name, centred, seed):
    model = groups if centred else poutine.reparam(groups, {"effect": LocScaleReparam(0.0)})
    posterior = anywhere(model, GROUP, Y)
    drawn = posterior.predictive(MORE, new=[name], seed=seed)
    assert_close(drawn["effect"][..., :3], posterior.samples["effect"])
    assert_standard_normal(fresh := whitened(drawn["effect"][..., 3:], posterior.samples))
    assert abs(fresh.prod(-1).mean()) < 4.5 / DRAWS**0.5
    assert_standard_normal((drawn["y"] - drawn["effect"][..., MORE]) / 0.3)
    assert "mean" not in drawn


def test_redraw_keeps_nothing_and_new_says_when_it_has_drawn_nothing(fitted, seed):
    drawn = fitted.predictive(GROUP[:3], redraw="effect", seed=seed)
    assert_standard_normal(whitened(drawn["effect"], fitted.samples))
    with pytest.warns(UserWarning, match="has not grown.*redraw"):
        same = fitted.predictive(GROUP, new=["effect"])
    assert torch.equal(same["y"], fitted.predictive(GROUP)["y"])


@pytest.mark.parametrize(
    ("group", "options", "message"),
    [
        (MORE, {}, r"Pass new=\['effect'\]"),
        (GROUP[:3], {"new": ["effect"]}, r"had shape \(3,\), and has \(2,\).*redraw"),
        (GROUP[:3], {}, r"has \(2,\).*keep its fitted size"),
        (GROUP, {"new": ["efect"]}, "no latent site 'efect'"),
        (GROUP, {"new": ["y"]}, "no latent site 'y'"),
        (MORE, {"new": ["effect"], "redraw": ["effect"]}, "both"),
    ],
)
def test_a_change_of_shape_must_be_named_rightly(fitted, group, options, message):
    with pytest.raises(ValueError, match=message):
        fitted.predictive(group, **options)


def test_a_gaussian_process_grows_by_its_conditional_and_a_simplex_cannot(seed):
    def kernel(x):
        return (-((x[:, None] - x) ** 2)).exp() + 0.01 * torch.eye(len(x))

    def process(x):
        pyro.sample("f", dist.MultivariateNormal(x, kernel(x)))

    x = torch.tensor([0.0, 1.0, 0.6]).double()
    posterior, K = anywhere(process, x[:2]), kernel(x)
    f, gain = posterior.predictive(x, new="f", seed=seed)["f"], K[:2, :2].inverse() @ K[:2, 2]
    assert torch.equal(f[..., :2], posterior.samples["f"])
    mean, variance = x[2] + (f[..., :2] - x[:2]) @ gain, K[2, 2] - K[2, :2] @ gain
    assert_standard_normal((f[..., 2] - mean) / variance.sqrt())
    shares = anywhere(lambda n: pyro.sample("p", dist.Dirichlet(torch.ones(n))), 2, draws=2)
    with pytest.raises(ValueError, match="depend on each other"):
        shares.predictive(3, new="p")


def test_a_walk_written_as_a_loop_is_forecast(seed):
    def walk(steps):
        level = 0.0
        for t in pyro.plate("time", steps):
            level = pyro.sample(f"level_{t}", dist.Normal(level, 2.0))

    drawn = (posterior := anywhere(walk, 2)).predictive(3, new="time", seed=seed)
    assert list(drawn) == ["level_2"]
    assert_standard_normal((drawn["level_2"] - posterior.samples["level_1"]) / 2)


def test_held_out_rows_are_scored_in_old_and_new_groups(fitted):
    normal, y = dist.Normal, torch.linspace(-1, 1, 5).double()
    expected = normal(fitted.samples["effect"][..., GROUP], 0.3).log_prob(Y)
    assert_close(fitted.log_likelihood(), {"y": expected})
    assert_close(fitted.log_likelihood(GROUP[1:], Y[1:]), {"y": expected[..., 1:]})

    found = fitted.log_likelihood(MORE, y, new=["effect"])["y"]
    assert_close(found[..., 0], normal(fitted.samples["effect"][..., 1], 0.3).log_prob(y[0]))
    width = (fitted.samples["spread"] ** 2 + 0.09).sqrt()
    errors = found[..., 1].exp() - normal(fitted.samples["mean"], width).log_prob(y[1]).exp()
    assert abs(errors.mean()) < 4.5 * errors.std() / DRAWS**0.5
    with pytest.raises(ValueError, match="'y' has no draws, and is not observed"):
        fitted.log_likelihood(GROUP)


def test_a_column_of_held_out_data_is_not_scored_against_every_row(fitted):
    with pytest.raises(ValueError, match="squeeze the column"):
        fitted.log_likelihood(GROUP, Y[:, None])


def test_equal_copies_of_the_fitted_inputs_are_the_fitted_inputs():
    y = torch.tensor([[0.0, 1.0], [20.0, 19.0]]).double()
    posterior = anywhere(clusters, torch.arange(2), y, draws=4)
    assert_close(posterior.predictive(torch.arange(2), y.clone()), posterior.predictive())
    assert "outlier" not in posterior.predictive(torch.arange(2), y + 1)


def test_a_masked_array_with_another_mask_is_other_data():
    y = np.ma.array(Y.numpy(), mask=[0, 1, 0, 0])
    found = anywhere(groups, GROUP, y, draws=2).log_likelihood(GROUP, np.ma.masked_less(y, 0))["y"]
    assert (found[0, 0] == 0).tolist() == [False, True, True, False]


def test_as_many_new_rows_do_not_take_an_unplated_latents_old_values_in_silence():
    def process(x):
        f = pyro.sample("f", dist.MultivariateNormal(x, torch.eye(len(x))))
        pyro.sample("y", dist.Normal(f, 1.0).to_event(1), obs=Y)

    with pytest.warns(UserWarning, match="'f' has one value for each fitted row"):
        anywhere(process, Y, draws=2).predictive(Y + 1)


def test_rows_that_all_share_a_summed_out_latent_are_scored_together():
    def model(y):
        gap = pyro.sample("gap", dist.Normal(0.0, 1.0))
        kind = pyro.sample("kind", dist.Bernoulli(0.5))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(gap * kind, 1.0), obs=y)

    posterior = anywhere(model, Y, draws=4)
    gap = posterior.samples["gap"][..., None]
    either = sum(dist.Normal(gap * k, 1.0).log_prob(Y[:3]).sum(-1).exp() / 2 for k in (0, 1))
    assert_close(posterior.log_likelihood(Y[:3], redraw="kind"), {"y": either.log()})


def test_a_support_that_depends_on_the_data_does_not_move_the_draws():
    def tanks(y):
        top = pyro.sample("top", dist.Pareto(y.max(), 2.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Exponential(1 / top), obs=y)

    posterior = anywhere(tanks, Y.abs(), draws=10)
    top = posterior.samples["top"][..., None]
    assert_close(posterior.log_likelihood(Y[:2])["y"], -top.log() - Y[:2] / top)


def clusters(group, y=None):
    weight = pyro.sample("weight", dist.Beta(2.0, 2.0))
    with pyro.plate("groups", int(group.max()) + 1, dim=-2):
        kind = pyro.sample("kind", dist.Bernoulli(weight))
        with pyro.plate("rows", 2, dim=-1):
            outlier = pyro.sample("outlier", dist.Bernoulli(0.2))
            pyro.sample("y", dist.Normal(20 * kind, 1 + outlier), obs=y)


def test_a_rows_discrete_latent_is_summed_out_and_a_groups_is_kept(seed):
    y = torch.tensor([[0.0, 1.0], [20.0, 19.0]]).double()
    posterior = anywhere(clusters, torch.arange(2), y, draws=400)

    def given(kind, y):
        parts = [w * dist.Normal(20 * kind, s).log_prob(y).exp() for w, s in [(0.8, 1), (0.2, 2)]]
        return sum(parts).log()

    with pytest.warns(UserWarning, match="'kind' was given its posterior"):
        found = posterior.log_likelihood(torch.arange(2), y + 1)["y"]
    assert_close(found, given(torch.tensor([[0.0], [1.0]]), y + 1).expand_as(found))

    weight = posterior.samples["weight"][..., None]
    found = posterior.log_likelihood(torch.arange(2), y + 9, redraw="kind")["y"]
    either = [given(torch.tensor(kind), y + 9).sum(-1).exp() for kind in (0.0, 1.0)]
    assert_close(found.flatten(2), ((1 - weight) * either[0] + weight * either[1]).log())

    kind = posterior.predictive(torch.arange(3), new="kind", seed=seed)["kind"].flatten(2)
    assert (kind[..., :2] == torch.tensor([0, 1])).all()
    assert abs((kind[..., 2:] - weight).mean()) < 4.5 * 0.5 / math.sqrt(400)


@pytest.mark.parametrize("y", [None, torch.zeros(3)])
def test_the_prior_is_drawn_before_any_fit_even_where_none_could_be_made(y, seed):
    def counts(exposure, y=None):
        visits = pyro.sample("visits", dist.Poisson(4.0))
        with pyro.plate("rows", len(exposure)):
            rate = pyro.deterministic("rate", visits * exposure, event_dim=0)
            pyro.sample("y", dist.Poisson(rate), obs=y)

    before, exposure = torch.get_rng_state(), torch.tensor([1.0, 2.0, 3.0])
    drawn = pp.prior_predictive(counts, exposure, model_kwargs={"y": y}, seed=seed)
    assert torch.equal(torch.get_rng_state(), before)
    assert drawn["y"].shape == (1, 1000, 3) and list(drawn) == ["visits", "rate", "y"]
    errors = ((4 * exposure + 4 * exposure**2) / 1000).sqrt()
    assert ((drawn["y"][0].mean(0) - 4 * exposure).abs() < 4.5 * errors).all()


def test_a_flat_prior_cannot_be_drawn():
    with pytest.raises(ValueError, match="'w' cannot be drawn"):
        pp.prior_predictive(lambda: pyro.sample("w", dist.Normal(0.0, 1.0).mask(False)))


@pytest.mark.parametrize(
    "flat", [dist.Normal(0.0, 1.0).mask(False), dist.ImproperUniform(dist.constraints.real, (), ())]
)
def test_a_new_group_cannot_be_drawn_from_a_flat_prior(flat):
    def model(size):
        with pyro.plate("groups", size):
            pyro.sample("effect", flat)

    with pytest.raises(ValueError, match="'effect' cannot be drawn"):
        anywhere(model, 2, draws=2).predictive(3, new="effect")


def test_arviz_gets_labels_and_names_for_every_group(fitted):
    coords = {"groups": ["a", "b", "c"], "pupil": np.array([11, 12, 13, 14])}
    data = fitted.to_arviz(coords=coords, dims={"y": ["pupil"]})
    effect = data["posterior"]["effect"].sel(groups="b").values
    np.testing.assert_array_equal(effect, fitted.samples["effect"][..., 1])
    assert data["observed_data"]["y"].sel(pupil=13) == -1
    scores = data["log_likelihood"]["y"].sel(pupil=13).values
    np.testing.assert_allclose(scores, stats.norm(effect, 0.3).logpdf(-1))
    for options, message in [
        ({"coords": {"group": "abc"}}, r"the dimensions are \['groups', 'rows'\]"),
        ({"coords": {"groups": ["a"]}}, "1 labels for 'groups', not 3"),
        ({"dims": {"efect": ["school"]}}, "efect"),
        ({"dims": {"mean": ["school"]}}, "its shape"),
        ({"dims": {"y": ["groups"]}}, "has length 4 in 'y', and 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted.to_arviz(**options)
