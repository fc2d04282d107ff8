"""Long sums are rewritten to do less work, and still equal torch's in value and gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiled import eager, native, normal

from ppmodels.inference.compiler.codegen.schedule import work
from ppmodels.inference.compiler.ir.graph import ordered
from ppmodels.inference.compiler.ir.sums import simplified
from ppmodels.inference.compiler.trace import trace_paths

ROWS, SIZE = 1200, 12
X, Y = normal(ROWS, 4, seed=1), normal(ROWS, seed=2)
GROUP, KIND = (
    torch.randint(n, (ROWS,), generator=torch.Generator().manual_seed(n)) for n in (6, 3)
)
COUNTS, WEIGHTS = (3 * Y).abs().round(), X[:, 0].relu()
COLLINEAR = 1e4 + X[:, :1] + 1e-6 * X


def gaussian(mean, z, weight=1.0):
    fn = torch.distributions.Normal(mean, z[-1].exp(), validate_args=False)
    return (weight * fn.log_prob(Y.to(z.dtype))).sum(dtype=torch.float64)


def logistic(logits, y):
    return -F.binary_cross_entropy_with_logits(logits, y.to(logits.dtype), reduction="none")


def counts(z):
    rate = (z[:6][GROUP] + z[6] * KIND).exp()
    return (COUNTS.xlogy(rate) - rate - (COUNTS + 1).lgamma()).sum()


def dispersed(z):
    return ((z[0].exp() + COUNTS).lgamma() + Y * (X @ z[1:5]).sin()).sum()


def classes(z):
    logits = z[:6].view(3, 2)[KIND] * z[6:][GROUP, None]
    return logits.log_softmax(1).gather(1, (Y > 0).long()[:, None]).sum()


SHORTENED = {
    "regression": lambda z: gaussian(z[4] + X @ z[:4], z),
    "collinear": lambda z: gaussian(COLLINEAR @ z[:4] - 1e4 * z[:4].sum(), z),
    "groups and slopes": lambda z: gaussian(z[4:10][GROUP].tanh() + X @ z[:4] + z[10] * KIND, z),
    "weighted": lambda z: gaussian(z[4:10][GROUP] - X @ z[:4], z, WEIGHTS * (GROUP != 2)),
    "known errors": lambda z: ((Y - X @ z[:4]) / (1 + WEIGHTS) * z[4]).square().sum(),
    "crossed": lambda z: logistic(z[:6][GROUP] + z[6:9][KIND], Y > 0).sum(),
    "counts": counts,
    "dispersed": dispersed,
    "classes": classes,
}
OTHERS = {
    "random slopes": lambda z: gaussian(z[:6][GROUP] * X[:, 0] + z[6], z),
    "negative weights": lambda z: gaussian(X @ z[:4], z, X[:, 0]),
    "logistic": lambda z: logistic(30 * X @ z[:4], Y > 0).sum(),
    "binomial": lambda z: (Y * z[0] - 7 * (-(X @ z[:4]).abs()).exp().log1p()).sum(),
    "two long axes": lambda z: logistic(
        z[0] * Y[:130, None] + z[1] * Y[:140], Y[:140].expand(130, 140) > 0
    ).sum(),
    "events": lambda z: (3 * (X * z[:4] + z[4]).square().sum(1) + z[5]).sum(),
}


@pytest.mark.parametrize("name", SHORTENED | OTHERS)
def test_a_rewritten_sum_equals_torchs(name):
    function, z = (SHORTENED | OTHERS)[name], normal(3, SIZE)
    torch.testing.assert_close(native(function, z[0])(z), eager(function, z), rtol=1e-9, atol=1e-6)
    value, _ = trace_paths(function, z[0])
    before, after = (work(ordered([x])) for x in (value, simplified(value)))
    assert after < (0.7 if name in SHORTENED else 1.1) * before


@pytest.mark.parametrize("kind", ["gaussian", "logistic"])
def test_single_precision_keeps_its_digits(kind):
    def function(z):
        mean = X.to(z.dtype) @ z[:4] + z[4:10][GROUP]
        return gaussian(mean, z) if kind == "gaussian" else logistic(mean, Y > 0).sum(dtype=float)

    z = normal(3, SIZE).float()
    values, gradients = native(function, z[0])(z)
    expected = eager(function, z.double())
    torch.testing.assert_close((values, gradients.double()), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_still_counts(bad):
    x = X.clone()
    x[700, 2] = bad
    z = normal(3, SIZE)
    assert (native(lambda z: gaussian(x @ z[:4], z), z[0])(z)[0] == -math.inf).all()
