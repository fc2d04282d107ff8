"""Models off the beaten path: each density against a formula, or against a plainer model."""

import itertools
import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from compiled import normal
from corpus.handlers import from_guide
from pyro import poutine
from pyro.infer import reparam
from pyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal, AutoStructured
from pyro.nn import PyroModule, PyroSample
from scipy import special, stats

import ppmodels as pp
from ppmodels.inference.model import joint

SUMMED = {"enumerate": "parallel"}


def T(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_same_density(one, other):
    """Each is a model with its arguments."""
    first, second = (pp.log_density(*model, backend="native") for model in (one, other))
    z = normal(3, first.size)
    torch.testing.assert_close(first(z), second(z), rtol=1e-10, atol=1e-10)


def test_a_support_without_event_dimensions_does_not_multiply_a_likelihood():
    class Five(dist.TorchDistribution):
        support = dist.constraints.positive

        def __init__(self, rate):
            self.rate = rate
            super().__init__(torch.Size(), torch.Size([5]), validate_args=False)

        def log_prob(self, value):
            return dist.Exponential(self.rate).log_prob(value).sum(-1)

    def model(make):
        rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
        pyro.sample("y", make(rate), obs=T([1, 2, 0.5, 1.5, 1]))
        pyro.sample("latent", make(rate))
        pyro.sample("coin", dist.Bernoulli(0.5), infer=SUMMED)

    assert_same_density(
        (model, Five), (model, lambda r: dist.Exponential(r).expand([5]).to_event(1))
    )


def test_a_density_that_is_not_pyros_is_refused(monkeypatch):
    bounded = joint.bounded_log_prob
    monkeypatch.setattr(joint, "bounded_log_prob", lambda *args: bounded(*args) + torch.zeros(2))
    with pytest.raises(RuntimeError, match=r"disagree.*at the site 'x'"):
        pp.log_density(lambda: pyro.sample("x", dist.Normal(0.0, 1.0)))


def test_priors_that_validate_themselves_are_compiled_and_left_as_they_were():
    net, x, y = PyroModule[torch.nn.Linear](2, 1, bias=False), normal(5, 2), normal(5, seed=1)
    net.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))
    wishart = dist.Wishart(3.0, torch.eye(2))

    def model():
        mean = net(x)[:, 0]
        matrix = pyro.sample("matrix", wishart)
        pyro.sample("y", dist.Normal(mean, matrix[0, 0], validate_args=True).to_event(1), obs=y)

    density, z = pp.log_density(model, backend="native"), normal(1, 5)
    w, matrix = z[0, :2], density.constrain(z)["matrix"][0]
    expected = stats.norm.logpdf(w).sum() + stats.norm.logpdf(y, x @ w, matrix[0, 0]).sum()
    expected += stats.wishart.logpdf(matrix, 3, np.eye(2)) + math.log(4) + 3 * z[0, 2] + 2 * z[0, 4]
    assert density(z)[0].item() == pytest.approx(float(expected))
    with pytest.raises(ValueError, match="support"):
        wishart.log_prob(-torch.eye(2))


@pytest.mark.parametrize(
    ("family", "seen", "padding"),
    [
        (lambda m: dist.LogNormal(m, 1.0), [0.4, 1.9], -1.0),
        (lambda m: dist.Beta(m.exp(), 2.0), [0.4, 0.9], math.nan),
        (lambda m: dist.Poisson(m.exp()), [0.0, 3.0], -0.5),
        (lambda m: dist.Categorical(logits=m * T([0, 1, 2])), [0, 2], -1),
        (lambda m: dist.Dirichlet(m.exp() * T([1, 2])), [[0.3, 0.7], [0.5, 0.5]], [0.0, 0.0]),
    ],
)
@pytest.mark.parametrize("by_handler", [True, False])
@pytest.mark.long
def test_masked_padding_does_not_count(family, seen, padding, by_handler):
    def model(y, mask):
        fn = family(pyro.sample("m", dist.Normal(0.0, 1.0)))
        with pyro.plate("rows", len(y)), poutine.mask(mask=mask if by_handler else True):
            pyro.sample("y", fn if by_handler else fn.mask(mask), obs=y)

    padded, mask = torch.tensor([*seen, padding]), torch.tensor([True, True, False])
    assert_same_density((model, padded, mask), (model, padded[:2], mask[:2]))


def test_masked_rows_may_have_missing_covariates():
    x, y = normal(6, 2), normal(6, seed=1)
    x[1, 0] = x[4, 1] = y[4] = math.nan

    def model(x, y):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("rows", len(x)), poutine.mask(mask=~x.isnan().any(1)):
            pyro.sample("y", dist.Normal((x @ w).tanh(), noise), obs=y)

    assert_same_density((model, x, y), (model, x[[0, 2, 3, 5]], y[[0, 2, 3, 5]]))


def test_a_mask_does_not_excuse_fractions_among_counts():
    def model():
        with pyro.plate("rows", 2), poutine.mask(mask=torch.tensor([True, False])):
            pyro.sample("y", dist.Poisson(pyro.sample("r", dist.Gamma(1.0, 1.0))), obs=T([2.5, 1]))

    with pytest.raises(ValueError, match=r"'y'.*whole numbers"):
        pp.log_density(model)


def mixture(y, weight=1.0, mask=True):
    means = pyro.sample("means", dist.Normal(T([-1, 1]), 2.0).to_event(1))
    shift = pyro.sample("shift", dist.Bernoulli(0.3), infer=SUMMED)
    with pyro.plate("rows", len(y)), poutine.scale(scale=weight), poutine.mask(mask=mask):
        k = pyro.sample("k", dist.Categorical(T([0.2, 0.8])), infer=SUMMED)
        pyro.sample("y", dist.Normal(means[k] + shift, 1.0), obs=y)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "repeats"),
    [
        ((3.0,), [3, 3, 3]),
        ((T([2, 1, 4]),), [2, 1, 4]),
        ((T([2, 1, 4]), torch.tensor([True, False, True])), [2, 0, 4]),
    ],
)
def test_a_weight_on_enumerated_rows_repeats_them(options, repeats):
    y = T([-1, 0.3, 2])
    assert_same_density(
        (mixture, y, *options), (mixture, y.repeat_interleave(torch.tensor(repeats)))
    )


def test_nested_discrete_latents_are_the_sum_over_every_state():
    y, total = normal(2, 2), T([0.5, 1.0, 2.0])

    def model():
        gap = pyro.sample("gap", dist.Normal(0.0, 1.0))
        top = pyro.sample("top", dist.Bernoulli(0.4), infer=SUMMED)
        pyro.sample("unplated", dist.Normal(top, 1.0), obs=total)
        with pyro.plate("groups", 2, dim=-1), poutine.scale(scale=2.0):
            group = pyro.sample("group", dist.Bernoulli(0.2 + 0.5 * top), infer=SUMMED)
            with pyro.plate("rows", 2, dim=-2), poutine.scale(scale=3.0):
                row = pyro.sample("row", dist.Bernoulli(0.3 + 0.3 * group), infer=SUMMED)
                pyro.sample("y", dist.Normal(gap * (row + top), 1.0), obs=y)

    def chance(p, value):
        return p if value else 1 - p

    def given(top):
        def of_group(column, g):
            rows = sum(
                chance(0.3 + 0.3 * g, r) * stats.norm.pdf(column, 0.7 * (r + top)) for r in (0, 1)
            )
            return chance(0.2 + 0.5 * top, g) * (rows**3).prod()

        groups = [(of_group(column, 0) + of_group(column, 1)) ** 2 for column in y.T]
        return chance(0.4, top) * stats.norm.pdf(total, top).prod() * np.prod(groups)

    expected = stats.norm.logpdf(0.7) + math.log(given(0) + given(1))
    assert pp.log_density(model)(T([[0.7]]))[0].item() == pytest.approx(expected)


def test_a_state_may_be_impossible_or_astronomically_unlikely():
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2):
            k = pyro.sample("k", dist.Bernoulli(0.5), infer=SUMMED)
            pyro.sample("known", dist.Uniform(k, k + 1), obs=T([1.5, 0.5]))
            pyro.sample("y", dist.Normal(mean + 100 * k, 1.0), obs=T([0, 0]))

    values, gradients = pp.log_density(model)(T([[0.5]]))
    expected = stats.norm.logpdf([0.5, 100.5, 0.5]).sum() + 2 * math.log(0.5)
    assert (values.item(), gradients.item()) == pytest.approx((expected, -101.5))


def test_discrete_sites_that_cannot_be_summed_out_are_named():
    def unplated():
        p = pyro.sample("p", dist.Beta(2.0, 2.0))
        pyro.sample("k", dist.Bernoulli(p.expand(3)), infer=SUMMED)

    def crossed():
        rows, columns = pyro.plate("rows", 2, dim=-2), pyro.plate("columns", 3, dim=-1)
        p = pyro.sample("p", dist.Beta(2.0, 2.0))
        with rows:
            a = pyro.sample("a", dist.Bernoulli(p), infer=SUMMED)
        with columns:
            b = pyro.sample("b", dist.Bernoulli(p), infer=SUMMED)
        with rows, columns:
            pyro.sample("y", dist.Normal(a + b, 1.0), obs=torch.zeros(2, 3))

    with pytest.raises(ValueError, match=r"'k'.*needs a pyro.plate"):
        pp.log_density(unplated)
    with pytest.raises(ValueError, match="'b' cannot be summed out"):
        pp.log_density(crossed)


def test_a_mixture_prior_reaches_all_its_components():
    def model():
        parts = dist.Uniform(T([0, 0.5]), T([1, 4]))
        pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(T([0.3, 0.7])), parts))

    z = T([[-3], [-1.5], [1]])
    share = special.expit(z[:, 0].numpy())
    expected = np.log([0.3, 0.3 + 0.2, 0.2]) + np.log(4 * share * (1 - share))
    np.testing.assert_allclose(pp.log_density(model, backend="native")(z)[0], expected)


@pytest.mark.parametrize(
    ("prior", "z", "expected"),
    [
        (dist.Gamma(T(1e-3), 2.0), [-5000], stats.loggamma(1e-3).logpdf(-5000 + math.log(2))),
        (dist.InverseGamma(T(1e-3), 1.0), [5000], stats.loggamma(1e-3).logpdf(-5000)),
        (dist.Beta(T(1e-3), T(2e-3)), [3000], -6 - special.betaln(1e-3, 2e-3)),
        (dist.Dirichlet(T([1e-3, 2e-3])), [3000], -6 - special.betaln(1e-3, 2e-3)),
        (
            dist.LKJCholesky(2, T(0.01)),
            [100],
            0.01 * (math.log(4) - 200) - special.betaln(0.01, 0.5),
        ),
        (dist.LogNormal(T(0), 1000.0), [2000], stats.norm(0, 1000).logpdf(2000)),
    ],
)
def test_priors_keep_their_density_beyond_the_range_of_their_values(prior, z, expected):
    values, gradients = pp.log_density(lambda: pyro.sample("x", prior))(T([z]))
    assert values.item() == pytest.approx(expected)
    assert gradients.isfinite().all() and (gradients * T(z) < 0).all()


def test_angles_lie_on_one_circle_and_the_density_goes_round_it():
    density = pp.log_density(lambda: pyro.sample("angle", dist.VonMises(T(3.1), T(0.5))))
    z = T([[3.0], [3.0 + 2 * math.pi], [3.0 - 6 * math.pi]])
    np.testing.assert_allclose(density.constrain(z)["angle"], 3.0)
    np.testing.assert_allclose(density(z)[0], stats.vonmises(0.5, 3.1).logpdf(3.0), rtol=1e-6)


X, Y = normal(20, 1), normal(20, seed=1)


def in_plate(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 20):
        pyro.sample("y", dist.Normal(slope * x, 1.0), obs=y)


def as_event(x, y):
    pyro.sample("y", dist.Normal(pyro.sample("b", dist.Normal(0.0, 1.0)) * x, 1).to_event(1), obs=y)


def as_factor(x, y):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 20):
        pyro.factor("y", -((y - slope * x) ** 2))


@pytest.mark.parametrize(
    ("model", "data"),
    list(itertools.product([in_plate, as_event, as_factor], [(X, Y), (X[:, 0], Y[:, None])])),
)
def test_a_column_against_a_row_is_refused(model, data):
    with pytest.raises(ValueError, match=r"'y'.*squeeze the column"):
        pp.log_density(model, *data)


def test_data_that_plates_repeat_are_taken_as_meant(recwarn):
    def model():
        with pyro.plate("experts", 20, dim=-2):
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", 20, dim=-1):
                pyro.sample("y", dist.Normal(mean, 1.0), obs=Y)

    expected = 20 * (stats.norm.logpdf(0) + stats.norm.logpdf(Y).sum())
    assert pp.log_density(model)(torch.zeros(1, 20).double())[0].item() == pytest.approx(expected)
    assert not recwarn.list


def seen_once(prior):
    x = pyro.sample("x", prior)
    pyro.sample("y", dist.Normal(x, 0.5).to_event(x.ndim), obs=torch.ones(x.shape))


FOUR = dist.Normal(T([0, 1, 2, 3]), 2.0).to_event(1)
STABLE = dist.Stable(T(1.7), T(0))
REPARAMETERISERS = {
    "ConjugateReparam": (
        dist.Beta(2.0, 3.0),
        lambda _: reparam.ConjugateReparam(dist.Beta(3.0, 2.0)),
    ),
    "DiscreteCosineReparam": (FOUR, lambda _: reparam.DiscreteCosineReparam()),
    "GumbelSoftmaxReparam": (
        dist.RelaxedOneHotCategorical(T(1), T([0.3, 0.7])),
        lambda _: reparam.GumbelSoftmaxReparam(),
    ),
    "HaarReparam": (FOUR, lambda _: reparam.HaarReparam()),
    "LatentStableReparam": (STABLE, lambda _: reparam.LatentStableReparam()),
    "LocScaleReparam": (FOUR, lambda _: reparam.LocScaleReparam(0.0)),
    "NeuTraReparam": (FOUR, from_guide(AutoMultivariateNormal, reparam.NeuTraReparam)),
    "ProjectedNormalReparam": (
        dist.ProjectedNormal(T([1, 0])),
        lambda _: reparam.ProjectedNormalReparam(),
    ),
    "SplitReparam": (FOUR, lambda _: reparam.SplitReparam([1, 3], -1)),
    "StableReparam": (STABLE, lambda _: reparam.StableReparam()),
    "StructuredReparam": (FOUR, from_guide(AutoStructured, reparam.StructuredReparam)),
    "StudentTReparam": (dist.StudentT(4.0), lambda _: reparam.StudentTReparam()),
    "SymmetricStableReparam": (STABLE, lambda _: reparam.SymmetricStableReparam()),
    "TransformReparam": (dist.LogNormal(0.0, 1.0), lambda _: reparam.TransformReparam()),
    "UnitJacobianReparam": (
        FOUR,
        lambda _: reparam.UnitJacobianReparam(dist.transforms.Permute(torch.tensor([1, 0, 3, 2]))),
    ),
}


def test_every_reparameteriser_is_tried():
    strategies = {"AutoReparam", "MinimalReparam", "LinearHMMReparam"}  # which apply the others
    assert set(reparam.__all__) - strategies == set(REPARAMETERISERS)


@pytest.mark.parametrize("name", REPARAMETERISERS)
@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
@pytest.mark.long
def test_a_reparameterised_site_stays_among_the_draws(name, own_random_state):
    prior, make = REPARAMETERISERS[name]
    with pyro.get_param_store().scope():
        config = {"x": make(lambda: seen_once(prior))}
        density = pp.log_density(poutine.reparam(lambda: seen_once(prior), config))
    z = 0.5 * normal(2, density.size)
    x = density.constrain(z)["x"]
    assert x.shape == (2, *prior.shape()) and (x[0] != x[1]).all()
    # These are linear, with a constant Jacobian. Pyro's StructuredReparam adds a term of its own.
    if prior is FOUR and name != "StructuredReparam":
        expected = prior.log_prob(x) + dist.Normal(x, 0.5).log_prob(T(1)).sum(-1)
        torch.testing.assert_close(density(z)[0].diff(), expected.diff())


def test_a_reparameteriser_that_repeats_the_prior_is_pointed_out(own_random_state):
    with pyro.get_param_store().scope():
        config = {
            "x": from_guide(AutoDiagonalNormal, reparam.NeuTraReparam)(lambda: seen_once(FOUR))
        }
        with pytest.warns(UserWarning, match="counts the prior several times"):
            pp.log_density(poutine.reparam(lambda: seen_once(FOUR), config))


def test_a_conjugate_update_leaves_the_density_as_it_was():
    prior, make = REPARAMETERISERS["ConjugateReparam"]
    updated = poutine.reparam(seen_once, {"x": make(None)})
    first, second = (pp.log_density(model, prior) for model in (updated, seen_once))
    torch.testing.assert_close(first(normal(3, 1)), second(normal(3, 1)))


@pytest.mark.long
def test_data_can_leave_torch_whatever_the_device():
    def model(x):
        pyro.sample("a", dist.Normal(0.0, float(x.numpy().std())))

    z = torch.zeros(1, dtype=torch.float64, device="meta")
    assert joint.LogJoint(model, (torch.arange(4.0),))(z).device.type == "meta"


def after_the_chain():
    gap, state = pyro.sample("gap", dist.Normal(0.0, 1.0)), 0
    for t in pyro.markov(range(3)):
        state = pyro.sample(f"s{t}", dist.Categorical(T([[9, 1], [2, 8]])[state]), infer=SUMMED)
    pyro.sample("y", dist.Normal(gap * state, 1.0), obs=T(1))


def summed_over_the_states():
    gap = pyro.sample("gap", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 4):
        k = pyro.sample("k", dist.Bernoulli(0.5), infer=SUMMED)
    pyro.sample("y", dist.Normal(gap * k.sum(), 1.0), obs=T(3))


@pytest.mark.parametrize("model", [after_the_chain, summed_over_the_states])
def test_a_model_that_enumeration_would_change_is_refused(model):
    with pytest.raises(ValueError, match=r"'y'.*summed out"):
        pp.log_density(model)


@pytest.mark.parametrize(
    "handler", [poutine.scale(scale=X.exp()), poutine.mask(mask=X > 0)], ids=["scale", "mask"]
)
def test_a_column_of_weights_against_a_row_is_refused(handler):
    with pytest.raises(ValueError, match=r"'y'.*squeeze the column"):
        pp.log_density(handler(in_plate), X[:, 0], Y)


def test_a_masked_rows_discrete_latent_may_have_missing_covariates():
    def model(x):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)), poutine.mask(mask=~x.isnan()):
            k = pyro.sample("k", dist.Bernoulli(logits=slope * x), infer=SUMMED)
            pyro.sample("y", dist.Normal(T([0, 2])[k.long()], 1.0), obs=x)

    assert_same_density((model, T([0.5, math.nan, 2])), (model, T([0.5, 2])))


@pytest.mark.long
def test_the_hidden_cells_of_a_masked_array_are_not_data():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Poisson((slope * torch.as_tensor(x)).exp()), obs=y)

    hidden = np.ma.masked_equal([1, 999, 2], 999)
    assert_same_density((model, hidden, hidden), (model, T([1, 2]), T([1, 2])))
    with pytest.raises(ValueError, match="NaN"):
        pp.log_density(model, hidden, T([1, 0, 2]))


def test_a_large_correlation_matrix_is_not_blamed_for_pyros_rounding():
    density = pp.log_density(lambda: pyro.sample("c", dist.LKJ(20, T(2))), backend="torch")
    expected = dist.LKJ(20, T(2)).log_prob(torch.eye(20).double())
    assert density(torch.zeros(1, 190).double())[0].item() == pytest.approx(float(expected))
