"""Past a limit, a fit is refused before it allocates; within them, memory does not follow rows."""

import subprocess
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import ppmodels as pp
from ppmodels import limits
from ppmodels.inference.compiler.trace import tracer as trace
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.model import counting
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.networks import rows
from ppmodels.inference.networks.rows import RowJoint


def without_memory(*shape):
    return np.broadcast_to(np.float64(0), shape)


def test_the_limits_need_no_torch():
    code = "import sys, ppmodels.limits; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((10**10, 2), "10,000,000,000 rows.*random sample"),
        ((4, limits.MAX_COLUMNS + 1), "10,001 columns.*PCA"),
        ((limits.MAX_ROWS, limits.MAX_COLUMNS), "100,000,000,000 values"),
    ],
)
def test_a_table_too_large_to_copy_is_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        pp.Regressor().fit(without_memory(*shape), without_memory(shape[0]))


def test_the_limits_themselves_are_allowed():
    limits.check_table(limits.MAX_ROWS, limits.MAX_VALUES // limits.MAX_ROWS)
    limits.check_table(limits.MAX_VALUES // limits.MAX_COLUMNS, limits.MAX_COLUMNS)
    limits.check_sequences(1000, limits.MAX_STEPS, 1)
    limits.check_classes(limits.MAX_CLASSES)
    limits.check_weights(limits.MAX_WEIGHTS)


def test_too_many_classes_are_refused():
    y = np.arange(limits.MAX_CLASSES + 1).repeat(3)
    with pytest.raises(ValueError, match=r"1,001 classes.*regression"):
        pp.Classifier().fit(np.sin(y)[:, None], y)


@pytest.mark.parametrize(
    "process", [pp.Network((10**5, 10**7)), pp.Network(10**12), pp.RBF(10**11)]
)
def test_too_many_weights_are_refused_before_they_are_drawn(process):
    with pytest.raises(ValueError, match=r"weights, and the limit is 200,000\. Use fewer"):
        pp.Classifier(process).fit([[0.0], [1.0]], [0, 1])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ([without_memory(10**10), [1.0]], "10,000,000,000 steps.*windows"),
        ([without_memory(limits.MAX_STEPS)] + [np.ones(1)] * 1001, "padded to the longest"),
    ],
)
def test_sequences_too_long_to_pad_are_refused(X, message):
    with pytest.raises(ValueError, match=message):
        pp.Classifier(pp.HMM()).fit(X, np.arange(len(X)) % 2)


def test_an_endless_graph_is_stopped_but_a_scan_is_not(monkeypatch):
    def model(steps, unrolled):
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        if unrolled:
            for _ in range(steps):
                x = x.tanh()
        else:
            x, _ = pp.scan(lambda x, _: (x.tanh(), None), x, torch.zeros(steps))
        pyro.factor("last", x)

    monkeypatch.setattr(counting, "MAX_CALLS", 200)
    with pytest.raises(ValueError, match=r"more than 200 torch operations.*pp\.scan"):
        pp.log_density(model, 10**12, True)
    assert pp.log_density(model, 300, False).backend == "native"


@pytest.fixture
def in_pieces(monkeypatch):
    monkeypatch.setattr(rows, "_FEW_VALUES", 0)
    monkeypatch.setattr(rows, "at_once", lambda each: max(3000 // each, 1))


def value_and_gradient(joint, z):
    value = joint(leaf := z.clone().requires_grad_())
    return value, torch.autograd.grad(value, leaf)[0]


@pytest.mark.parametrize(
    ("process", "program", "sizes"),
    [
        (pp.Network((8,)), "conditional", pp.Sizes(3)),
        (pp.Mixture(2), "model", pp.Sizes(3, 2)),
    ],
)
def test_pieces_add_up_to_the_whole(process, program, sizes, in_pieces, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(301, 3, dtype=torch.float64, generator=generator)
    data = x, x[:, 0].sin() if sizes.classes is None else (x[:, 0] > 0).long()
    split, whole = (
        kind(getattr(process, program), data, {"sizes": sizes}) for kind in (RowJoint, LogJoint)
    )
    z = torch.randn(whole.size, dtype=torch.float64, generator=generator)
    assert len(list(split.pieces())) > 2 and split.sites["c"]["value"] is data[1]
    torch.testing.assert_close(value_and_gradient(split, z), value_and_gradient(whole, z))
    with counting.TensorCount() as counted:
        split(z)
    assert counted.largest < len(x) * 3


def test_a_term_that_belongs_to_no_row_is_counted_once(in_pieces):
    def model(x):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        pyro.factor("penalty", -mean.abs())
        pyro.sample("x", dist.Normal(mean, 1.0), obs=x)

    x, z = torch.linspace(0, 1, 9000), torch.tensor([0.5])
    assert RowJoint(model, [x])(z) == LogJoint(model, [x])(z)


def test_a_long_table_is_traced_without_being_computed(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(trace._LONG_AXIS, 2, dtype=torch.float64, generator=generator)
    was_computed = []

    def function(z):
        hidden = (x @ z.view(2, 2)).tanh()
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            was_computed.append(bool(hidden.any()))
        return torch.cat([hidden.mean(0), hidden.T.amax(0).sum()[None]]).square().sum()

    points = torch.randn(3, 4, dtype=torch.float64, generator=generator)
    density = build_density(function, points, "native")
    assert was_computed.count(False) == 1
    torch.testing.assert_close(density(points)[0], torch.stack([function(z) for z in points]))
