"""A Module's priors, its units, and its posterior against closed forms."""

import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats
from torch import nn
from torch_modules import KINDS, Written, frozen, mlp

import ppmodels as pp

pytestmark = [
    pytest.mark.usefixtures("own_random_state"),
    pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning"),
]
QUIET = {"progress": False, "random_state": 0}
BRIEF = {"num_chains": 8, "num_warmup": 32, "num_samples": 32, **QUIET}


def priors_of(kind, **settings):
    make, rows = KINDS[kind]
    X = rows(5)
    sizes = pp.Sizes(X[0].numel(), 3, shape=X.shape[1:])
    process = pp.Module(make(), **settings).for_inputs(X, sizes)
    trace = poutine.trace(process.prior).get_trace(sizes)
    sites = {name: trace.nodes[name]["fn"] for name in trace.stochastic_nodes}
    return sites, trace.nodes["_RETURN"]["value"], process


@pytest.mark.parametrize(
    ("kind", "fan_ins"),
    [
        ("cnn", {"0.weight": 9, "6.weight": 16}),  # one channel in each group
        ("transposed", {"up.weight": 2 * 2 * 2}),  # a stride of 2 leaves 2 × 2 of 4 × 4 taps
        ("lstm", {"lstm.weight_ih_l0": 2, "lstm.weight_hh_l0_reverse": 3}),
        ("attention", {"embed.weight": 1, "places": 1, "block.self_attn.in_proj_weight": 4}),
        ("bare", {"w": 4, "v": 6}),
        ("tied", {"embed.weight": 4}),
        ("weight_norm", {"0.parametrizations.weight.original1": 4}),
    ],
)
def test_weights_are_scaled_by_their_fan_in(kind, fan_ins):
    sites, *_ = priors_of(kind, prior_scale=3.0)
    for name, fan_in in fan_ins.items():
        assert sites[name].stddev.numpy() == pytest.approx(3 / math.sqrt(fan_in))
        assert not sites[name].mean.any()


def test_gains_are_centred_and_each_weight_has_a_scale():
    sites, *_ = priors_of("cnn")
    assert (sites["1.weight"].mean == 1).all() and (sites["1.bias"].stddev == 1).all()
    assert {name for name in sites if "scale" in name} == {f"{k}.weight.scale" for k in "016"}
    sites, *_ = priors_of("bare")
    assert sites["heat"].mean == 2 and "module.c" in sites and "unused.weight" not in sites


def test_a_tied_weight_is_one_site_and_its_padding_row_stays():
    sites, theta, process = priors_of("tied")
    member = process.to_module(theta)
    assert "out.weight" not in sites and member.out.weight is member.embed.weight
    assert not member.embed.weight[0].any() and member.embed.weight[1:].all()


def test_priors_are_overridden_by_name():
    priors = {"6.bias": 7.0, "*.bias": 0.5, "0": torch.distributions.Laplace(1.0, 2.0)}
    sites, *_ = priors_of("cnn", priors=priors)
    assert (sites["6.bias"].stddev == 7).all() and (sites["1.bias"].stddev == 0.5).all()
    assert (sites["0.bias"].mean == 1).all() and sites["0.weight"].shape() == (4, 1, 3, 3)
    assert "0.weight.scale" not in sites


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"2.wieght": 1.0}, r"no parameter. The nearest: \['2.weight'"),
        ({"0": 1.0}, "frozen"),
        ({"2.bias": -1}, "positive standard deviation"),
        ({"2.bias": dist.Normal(torch.zeros(2), 1)}, r"shape \(2,\), but the parameter has \(3,\)"),
        (1.0, "must be a dict"),
    ],
)
def test_a_wrong_prior_is_refused(priors, message):
    with pytest.raises((ValueError, TypeError), match=message):
        priors_of("frozen front", priors=priors)


class KnownNoise(pp.Likelihood):
    def head(self, outputs, theta, hidden):
        return dist.Normal(outputs.squeeze(-1), 0.5)


@pytest.mark.parametrize("method", ["committee", "laplace"])
def test_a_last_layer_has_the_conjugate_posterior(method):
    net = nn.Sequential(frozen(nn.Linear(2, 3)), nn.Tanh(), nn.Linear(3, 1)).double()
    X = 3 + 2 * torch.randn(25, 2).double()
    y = (10 + X[:, 0].sin() + 0.5 * torch.randn(25)).numpy()
    process = pp.Module(net, KnownNoise(), priors={"2.weight": 2.0, "2.bias": 20.0})
    fitted = pp.Regressor(process, method, **QUIET).fit(X[:20], y[:20])

    A = np.column_stack([net[:2](X).numpy(), np.ones(25)])
    K = A @ np.diag([4, 4, 4, 400.0]) @ A.T + 0.25 * np.eye(25)
    gain = np.linalg.solve(K[:20, :20], K[:20, 20:]).T
    mean, std = fitted.predict(X[20:], return_std=True)
    tolerance = 0.05 if method == "committee" else 1e-3  # about 4 standard errors
    assert mean == pytest.approx(gain @ y[:20], abs=tolerance)
    assert std == pytest.approx(np.diag(K[20:, 20:] - gain @ K[:20, 20:]) ** 0.5, abs=tolerance)
    if method == "laplace":
        exact = stats.multivariate_normal(cov=K[:20, :20]).logpdf(y[:20])
        assert fitted.evidence_.log_evidence == pytest.approx(exact, abs=1e-3)


def curve(rows=60):
    X = torch.randn(rows, 2).double()
    return X, torch.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * torch.randn(rows)


def _bare():
    parts = {"w": torch.randn(2, 1), "b": torch.zeros(1)}
    return Written(lambda m, x: x @ m.w + m.b, **{k: nn.Parameter(v) for k, v in parts.items()})


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(2, 1), pytest.param(_bare, marks=pytest.mark.slow)]
)
def test_a_fresh_module_fits_alike_in_any_units(make):
    (X, y), fits = curve(), []
    for x_unit, y_unit in ((1, 1), (torch.tensor([1e-3, 1e4]), 1e5)):
        x = (X + 500) * x_unit
        fitted = pp.Regressor(pp.Module(make().double()), "map", **QUIET).fit(x, (y + 7) * y_unit)
        assert fitted.to_module()(x)[:, 0].detach().numpy() == pytest.approx(fitted.predict(x))
        fits.append(fitted.predict(x) / y_unit - 7)
    A = np.column_stack([X, np.ones(len(X))])
    assert fits[0] == pytest.approx(fits[1], abs=1e-3)
    assert fits[0] == pytest.approx(
        A @ np.linalg.lstsq(A, y.numpy())[0], abs=0.1
    )  # the prior shrinks


ENDINGS = {
    "softplus": nn.Softplus(),
    "elu": lambda h: nn.functional.elu(h) + 1,
    "gelu": nn.GELU(),
    "relu": torch.relu,
    "abs": torch.abs,
    "clamp": lambda h: h.clamp(min=2e-3),
}


@pytest.mark.parametrize("usual", [0.005, 0.1, 1e4])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_prior_is_about_y_whatever_follows_the_last_layer(ending, usual):
    net = Written(lambda m, x: ENDINGS[ending](m.out(x)), out=nn.Linear(2, 1)).double()
    (X, c), sizes = curve(), pp.Sizes(2, shape=(2,))
    mean, scale = torch.tensor([[usual], [usual / 5]], dtype=torch.float64)
    process = pp.Module(net).for_inputs(X, sizes).for_target(mean, scale)
    process = process.for_data(X, c, sizes, scale)
    for bias in (0.0, 1.0):
        sites = {"out.weight": torch.zeros(1, 2), "out.bias": torch.tensor([bias]).double()}
        member = process.to_module(poutine.condition(process.prior, data=sites)(sizes))
        assert member(X[:1]).item() == pytest.approx(usual * (1 + bias / 5))


def test_a_softplus_fits_small_targets():
    X = torch.randn(60, 2)
    net, y = nn.Sequential(nn.Linear(2, 1), nn.Softplus()), 0.005 * (0.2 * X[:, 0]).exp()
    fitted = pp.Regressor(pp.Module(net), "map", **QUIET).fit(X, y + 1e-4 * torch.randn(60))
    assert fitted.score(X, y) > 0.98


def test_a_member_for_timestamps_comes_back_in_float64():
    X, y = curve()
    X[:, 1] = 1.7e9 + 60 * X[:, 1]
    net = Written(lambda m, x: m.out(x) @ m.plain, out=nn.Linear(2, 1), plain=torch.eye(1))
    fitted = pp.Regressor(pp.Module(net), "map", **QUIET).fit(X, y)
    own = fitted.to_module()(X)[:, 0].detach().numpy()
    assert own == pytest.approx(fitted.predict(X), abs=1e-6)

    X[:, 1] = 2000 + (X[:, 1] - 1.7e9) / 10  # years, which float32 can hold
    fitted = pp.Regressor(pp.Module(net), "map", **QUIET).fit(X, y)
    own = fitted.to_module()(X.float())[:, 0].detach().numpy()
    assert own == pytest.approx(fitted.predict(X), abs=1e-3 * float(y.std()))


def trained_curve():
    """A module that is right, for inputs and targets that are far from standardised."""
    net, X = mlp(2, 4, 1).double(), 50 + 10 * torch.randn(40, 2).double()
    with torch.no_grad():
        net[0].weight /= 5
        net[0].bias -= 50 * net[0].weight.sum(1)
        net[2].weight *= 100
        net[2].bias += 1000
        truth = net(X)[:, 0].numpy()
    return net, X, truth, truth + 0.02 * truth.std() * torch.randn(40).numpy()


@pytest.mark.long
def test_a_frozen_last_layer_keeps_the_units_that_it_was_trained_in():
    net, X, truth, y = trained_curve()
    frozen(net[2])
    fitted = pp.Regressor(pp.Module(net), **BRIEF).fit(X, y)
    assert abs(fitted.predict(X) - truth).max() < 0.1 * truth.std()
    own = fitted.to_module()(X)[:, 0].detach().numpy()
    assert own == pytest.approx(truth, abs=0.3 * truth.std())


@pytest.mark.slow
def test_a_prior_that_is_centred_on_trained_weights_needs_few_rows():
    net, X, truth, y = trained_curve()
    process = pp.Module(net, centre="trained", prior_scale=1e-3, priors={"*.bias": 1e-4})
    fitted = pp.Regressor(process, "map", **QUIET).fit(X[:5], y[:5])
    assert abs(fitted.predict(X) - truth).max() < 0.01 * truth.std()


def test_a_trained_start_is_the_module_itself():
    net, X, truth, y = trained_curve()
    sizes, c = pp.Sizes(2, shape=(2,)), torch.tensor((y - y.mean()) / y.std())
    units = torch.tensor([y.mean()]), torch.tensor([y.std()])
    process = pp.Module(net, init="trained").for_inputs(X, sizes).for_target(*units)
    process = process.for_data(X, c, sizes, units[1])
    theta = poutine.condition(process.prior, data=process.start(X, c, sizes, 0))(sizes)
    own = process.to_module(theta)(X)[:, 0].detach().numpy()
    assert np.std(own - truth) < 0.3 * truth.std()


@pytest.mark.parametrize(
    ("likelihood", "inverse_link"),
    [
        ("poisson", torch.exp),
        *(
            pytest.param(name, link, marks=pytest.mark.slow)
            for name, link in [
                ("negative_binomial", torch.exp),
                ("lognormal", torch.exp),
                ("student_t", torch.clone),
                ("multivariate_normal", torch.clone),
                ("mixture", lambda a: (a[:, :3].softmax(1) * a[:, 3:6]).sum(1)),
            ]
        ),
    ],
)
def test_the_outputs_are_in_the_units_of_y_on_the_link(likelihood, inverse_link):
    X = torch.randn(80, 1)
    mean = 300 * (0.1 * X[:, 0]).exp()
    net = nn.Linear(1, 9 if likelihood == "mixture" else 1)
    fitted = pp.Regressor(pp.Module(net, likelihood), "map", **QUIET).fit(X, torch.poisson(mean))
    own = inverse_link(fitted.to_module()(X)).flatten().detach().numpy()
    assert own == pytest.approx(fitted.predict(X), rel=0.01)
    assert own == pytest.approx(mean.numpy(), rel=0.1)


@pytest.mark.slow
def test_targets_out_of_a_modules_reach_are_warned_of():
    X, y = curve(20)
    net = Written(lambda m, x: m.out(x).tanh(), out=nn.Linear(2, 1))
    with pytest.warns(UserWarning, match="far from unit size"):
        pp.Regressor(pp.Module(net), **BRIEF).fit(X, 1e4 * y)


def test_the_version_space_of_a_linear_layer_is_an_arc():
    angles = torch.tensor([0.0, 1.0])
    X = 5 * torch.stack([angles.cos(), angles.sin()], 1) * torch.tensor([[1], [-1]])
    process = pp.Module(nn.Sequential(nn.Flatten(), nn.Linear(2, 1, bias=False)))
    space = pp.version_space(X[:, None], [1, 0], process=process, progress=False)
    first, second = X / X.square().mean(0).sqrt()  # with no bias, X is scaled but not centred
    exact = math.log(torch.cosine_similarity(first, second, 0).acos() / (2 * math.pi))
    assert space.log_volume() == pytest.approx(exact, abs=4 * space.log_volume_error())
    assert (space.votes(X[:, None]) == [1, 0]).all()
    assert (space.to_module(3)(X[:, None])[:, 0] > 0).tolist() == [True, False]


def test_a_version_space_is_alike_in_any_units():
    X, volumes = torch.randn(8, 2).double(), []
    for x in (X, 1e-4 * (X + 300)):
        process = pp.Module(nn.Linear(2, 1))
        space = pp.version_space(x, X[:, 0] > 0, 51, process=process, progress=False)
        assert (space.votes(x) == (X[:, 0] > 0).numpy()).all()
        volumes.append(space.log_volume())
    assert volumes[0] == pytest.approx(volumes[1], abs=4 * space.log_volume_error())
