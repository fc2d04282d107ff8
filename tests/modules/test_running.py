"""A Module runs any torch module as plain torch does, and leaves it alone."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pyro import poutine
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_modules import KINDS, Written, cnn, frozen, images, mlp, table, tokens

import ppmodels as pp

pytestmark = [
    pytest.mark.usefixtures("own_random_state"),
    pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning"),
]
BRIEF = {"num_chains": 2, "num_warmup": 4, "num_samples": 4, "progress": False, "random_state": 0}
LABELS = torch.arange(30) % 3


def in_plain_torch(module, X, kind=""):
    """(rows, classes) probabilities."""
    dtype = torch.int64 if X.dtype == torch.int64 else next(module.parameters()).dtype
    out = module(X.to(dtype, copy=True))
    out = out["logits"] if isinstance(out, dict) else out[0] if isinstance(out, tuple) else out
    return out.detach() if kind in ("softmax", "transposed") else out.detach().softmax(1)


def prepared(module, X, classes=3):
    sizes = pp.Sizes(X[0].numel(), classes, shape=X.shape[1:])
    return pp.Module(module).for_inputs(X, sizes), sizes


@pytest.mark.parametrize("kind", KINDS)
def test_the_head_is_the_module_in_plain_torch(kind):
    make, rows = KINDS[kind]
    process, sizes = prepared(make(), X := rows(9))
    process = pickle.loads(pickle.dumps(process)) if kind == "weight_norm" else process
    theta = {name: 0.3 * value.double() for name, value in process.prior(sizes).items()}
    process.module.double()
    expected = in_plain_torch(process.to_module(theta), X, kind)
    features = process.features(X)
    assert torch.allclose(process.head(features, theta).probs, expected)
    assert torch.allclose(process.head(features[3:4], theta).probs, expected[3:4])


@pytest.mark.slow
@pytest.mark.parametrize("method", pp.Module.methods)
@pytest.mark.parametrize("kind", KINDS)
def test_every_method_fits_every_kind_natively(kind, method):
    make, rows = KINDS[kind]
    settings = BRIEF if method == "committee" else {"random_state": 0, "progress": False}
    fitted = pp.Classifier(pp.Module(make()), method, **settings).fit(X := rows(30), LABELS)
    assert fitted.posterior_.backend == "native"
    assert np.isfinite(fitted.predict_log_proba(X)).all()
    if method != "laplace":
        own = in_plain_torch(fitted.to_module(-1), X, kind).double()
        tolerance = 0.05 if kind == "half" else 1e-3
        assert fitted.votes(X, soft=True)[-1] == pytest.approx(own.numpy(), abs=tolerance)


@pytest.fixture(scope="module")
def fit_of_a_cnn():
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore", pp.ConvergenceWarning)
        torch.manual_seed(0)
        net, X = cnn(), images(30)
        net(X.float()).sum().backward()
        before, stream = copy.deepcopy(net.state_dict()), torch.get_rng_state()
        slopes = [value.grad.clone() for value in net.parameters()]
        fitted = pp.Classifier(pp.Module(net), **BRIEF).fit(X, LABELS)
        assert torch.get_rng_state().equal(stream)
    return fitted, net, X, before, slopes


def test_a_fit_leaves_the_module_alone_and_no_longer_needs_it(fit_of_a_cnn):
    fitted, net, X, before, slopes = fit_of_a_cnn
    assert fitted.posterior_.backend == "native"
    assert all(part.training and not part._forward_hooks for part in net.modules())
    assert all(value.equal(before[name]) for name, value in net.state_dict().items())
    assert all(p.grad.equal(g) and p.requires_grad for p, g in zip(net.parameters(), slopes))  # noqa: B905
    expected = fitted.predict_proba(X)
    net[1].running_mean.add_(5)
    assert (fitted.predict_proba(X) == expected).all()
    assert pickle.loads(pickle.dumps(fitted)).predict_proba(X) == pytest.approx(expected)


def test_a_member_comes_back_as_an_ordinary_module(fit_of_a_cnn):
    fitted, net, X, *_ = fit_of_a_cnn
    member = fitted.to_module(5)
    assert type(member) is nn.Sequential and member.state_dict().keys() == net.state_dict().keys()
    expected = fitted.votes(X, soft=True)[5]
    assert in_plain_torch(member, X).numpy() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(IndexError, match="from 0 to 7"):
        fitted.to_module(8)


def test_predictions_depend_on_neither_the_batch_nor_other_threads(fit_of_a_cnn):
    fitted, _, X, *_ = fit_of_a_cnn
    with ThreadPoolExecutor(3) as pool:
        singly = list(pool.map(fitted.predict_proba, X[:6].split(1)))
    assert np.vstack(singly) == pytest.approx(fitted.predict_proba(X)[:6], abs=1e-12)


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_the_frozen_part_sees_each_row_once(backend):
    seen = []
    body = frozen(mlp(4, 6, 5))
    body.register_forward_hook(lambda _, args, out: seen.append(len(out)))
    net = Written(lambda m, x: m.out(m.body(x).relu()), body=body, out=nn.Linear(5, 3))
    X, y = table(300), torch.arange(300) % 3
    fitted = pp.Classifier(pp.Module(net), backend=backend, **BRIEF).fit(X, y)
    assert set(fitted.posterior_.samples) == {"out.weight", "out.weight.scale", "out.bias"}
    assert 300 <= sum(seen) < 350  # a few more rows show how to run it
    seen.clear()
    fitted.predict(X)
    assert sum(seen) == 300
    assert fitted.to_module().body[0].weight.equal(body[0].weight)


def test_frozen_weights_are_outside_the_limit():
    big = nn.Sequential(mlp(4, 500, 500), nn.Linear(500, 3))
    with pytest.raises(ValueError, match="weights, and the limit"):
        prepared(big, table(5))
    frozen(big[0])
    assert prepared(big, table(5))[0].features(table(7)).shape == (7, 500)


def test_a_branch_on_the_data_between_frozen_parts_is_not_recorded():
    def run(m, x):
        h = m.body(x)
        return m.out(h.clamp(max=50) if x.max() > 50 else h)

    net = Written(run, body=frozen(nn.Identity()), spare=frozen(mlp(2, 2)), out=nn.Linear(4, 3))
    process, sizes = prepared(net.double(), torch.randn(5, 4))
    theta, X = process.prior(sizes), table(5).double()
    expected = in_plain_torch(process.to_module(theta), X)
    found = process.head(process.features(X), {k: v.double() for k, v in theta.items()})
    assert torch.allclose(found.probs, expected)


def test_a_layer_on_a_branch_that_few_rows_take_is_fitted():
    def run(m, x):
        out = m.usual(x)
        if (is_rare := x[:, 0] > 50).any():
            out = torch.where(is_rare[:, None], m.rare(x), out)
        return out

    net, X = Written(run, usual=nn.Linear(4, 3), rare=nn.Linear(4, 3)), table(200)
    X[101, 0] = 60
    process, sizes = prepared(net, X)
    assert "rare.weight" in process.prior(sizes)


def test_a_module_that_cannot_branch_keeps_its_unused_layers_fixed():
    process, sizes = prepared(KINDS["bare"][0](), table(9))
    assert "w" in (theta := process.prior(sizes)) and "unused.weight" not in theta


def test_equal_first_rows_do_not_hide_a_mean_over_the_rows():
    X = torch.cat([torch.zeros(20, 4), table(10)])
    with pytest.raises(ValueError, match="depends on the other rows"):
        prepared(_ending(lambda h: h - h.mean(0)), X)


@pytest.mark.slow
def test_a_compiled_module_runs_as_it_was_written():
    graphs = []
    net = torch.compile(mlp(4, 5, 3), backend=lambda graph, _: graphs.append(graph) or graph)
    pp.Classifier(pp.Module(net), **BRIEF).fit(table(30), LABELS)
    assert not graphs


def test_two_classes_take_one_logit_or_two_or_a_probability():
    X = torch.tensor([[-900.0], [0.5], [900.0]], dtype=torch.float64)
    theta = {"0.weight": torch.ones(1, 1).double(), "0.bias": torch.zeros(1).double()}
    for end in (nn.Identity(), nn.Flatten(0), nn.Sigmoid()):
        process, _ = prepared(nn.Sequential(nn.Linear(1, 1), end), X / 900, classes=2)
        assert torch.allclose(process.head(X, theta).logits.diff(), X)
    assert prepared(nn.Linear(1, 2), X, classes=2)


def test_an_unfitted_module_is_a_pyro_model():
    process, x, c = pp.Module(nn.Linear(2, 3), prior_scale=2.0), torch.randn(6, 2), LABELS[:6]
    trace = poutine.trace(process.conditional).get_trace(x, c)
    weight, bias = (trace.nodes[name]["value"] for name in ("weight", "bias"))
    expected = -F.cross_entropy(x @ weight.T + bias, c, reduction="sum")
    expected += torch.distributions.Normal(0, 2 / 2**0.5).log_prob(weight).sum()
    expected += torch.distributions.Normal(0, 1).log_prob(bias).sum()
    assert float(trace.log_prob_sum()) == pytest.approx(float(expected), rel=1e-5)


def _ending(run):
    return Written(lambda m, x: run(m.out(x)), out=nn.Linear(4, 3))


def _clipped(m, x):
    m.out.weight.data.clamp_(-2, 2)
    return m.out(x)


def _diverged():
    layer = nn.Linear(4, 3)
    nn.init.constant_(layer.bias, torch.nan)
    return layer


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(4, 5), "gives 5 output.*needs 3 for 3 classes"),
        (nn.Linear(7, 3), r"fails on X, whose rows have the shape \(4,\)"),
        (frozen(nn.Linear(4, 3)), "no parameter with requires_grad=True"),
        (_ending(lambda h: h - h.mean(0)), "depends on the other rows"),
        (nn.Sequential(mlp(4, 3), nn.BatchNorm1d(3, track_running_stats=False)), "other rows"),
        (nn.GRU(4, 3), "batch_first"),
        (_ending(F.dropout), "training=self.training"),
        (_ending(lambda h: h.T), "keep the rows first"),
        (_ending(lambda h: {"a": h, "b": h}), "the key 'logits'"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), "spectral_norm"),
        (Written(_clipped, out=nn.Linear(4, 3)), "overwrites its parameter 'out.weight'"),
        (_ending(lambda h: checkpoint(torch.tanh, h, use_reentrant=False)), "checkpoint"),
        (_diverged(), "'bias' holds NaN"),
        (nn.Linear(4, 3, device="meta"), "meta device"),
        (nn.Bilinear(4, 4, 3), "must take X alone"),
        (nn.Linear, "an instance of torch.nn.Module"),
    ],
)
def test_a_module_with_no_posterior_is_refused(module, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pp.Classifier(pp.Module(module)).fit(table(30), LABELS)


def test_a_bare_network_is_told_to_take_a_prior():
    with pytest.raises(TypeError, match=r"Pass pp.Module\(network\)"):
        pp.Classifier(nn.Linear(4, 3)).fit(table(30), LABELS)


def test_a_bad_index_in_one_column_is_named():
    def run(m, x):
        return m.embed(x[:, 0].long()) + x[:, 1:]

    X = torch.cat([tokens(200)[:, :1], torch.randn(200, 3)], 1)
    X[101, 0] = -1
    with pytest.raises(ValueError, match="fails on row 101 of X"):
        pp.Classifier(pp.Module(Written(run, embed=nn.Embedding(2, 3)))).fit(X, np.arange(200) % 3)


@pytest.mark.parametrize(("row", "value"), [(1, 3), (20, -1), (20, 0.5)])
def test_a_bad_token_is_named(row, value):
    X = tokens(30).double()
    X[row, 2] = value
    with pytest.raises(ValueError, match=f"from 0 to 2, but row {row} of X has the value {value}"):
        pp.Classifier(pp.Module(KINDS["tied"][0]())).fit(X, LABELS)
