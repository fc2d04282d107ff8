"""A function that captures a module runs the copy that is fitted, and never the user's own."""

import copy
from functools import partial
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch_modules import Written, table

import ppmodels as pp

pytestmark = pytest.mark.usefixtures("own_random_state")
SIZES = pp.Sizes(4, 3, shape=(4,))


def _hooked(net):
    net.kept = {}
    net.body.register_forward_hook(lambda _, args, out: net.kept.update(out=out))
    return lambda x: (net.body(x), net.kept.pop("out"))[1]


def _recursive(net):
    def block(x, depth=1):
        return block(x, depth - 1) if depth else net.body(x)

    return block


def _through(holder, run):
    return lambda x: run(holder, x)


BLOCKS = {
    "closure": lambda net: lambda x: net.body(x),
    "default": lambda net: lambda x, body=net.body: body(x),
    "keyword": lambda net: lambda x, *, body=net.body: body(x),
    "partial": lambda net: partial(lambda k, x: k * net.body(x), 2),
    "method": lambda net: MethodType(lambda _, x: net.body(x), net),
    "decorated": lambda net: torch.enable_grad()(net.body.forward),
    "list": lambda net: _through([net.body], lambda parts, x: parts[0](x)),
    "object": lambda net: _through(SimpleNamespace(f=lambda x: net.body(x)), lambda o, x: o.f(x)),
    "hook": _hooked,
    "recursive": _recursive,
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_function_that_captures_the_module_runs_the_copy(kind):
    body = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    net, X = Written(lambda m, x: m.out(m.block(x)), body=body, out=nn.Linear(3, 3)), table(9)
    net.block = BLOCKS[kind](net)
    before = copy.deepcopy(net.double().state_dict())
    process = pp.Module(net).for_inputs(X, SIZES)
    theta = {name: value.double() for name, value in process.prior(SIZES).items()}
    found, member = process.head(process.features(X), theta).probs, process.to_module(theta)
    assert "body.0.weight" in theta
    assert all(value.equal(before[name]) for name, value in net.state_dict().items())
    net.load_state_dict(member.state_dict())
    assert torch.allclose(found, net.eval()(X.double()).softmax(1))
    nn.init.zeros_(body[0].weight)
    assert torch.allclose(found, member(X.double()).softmax(1))


LAYER = nn.Linear(4, 3)


def test_code_that_cannot_be_pointed_at_the_copy_is_refused():
    layer = nn.Linear(4, 3)

    class Local(Written):
        def forward(self, x):
            return layer(x)

    for net in (Written(lambda _, x: LAYER(x), out=LAYER), Local(None, out=layer)):
        with pytest.raises(ValueError, match=r"(?i)outer variable 'layer'.*Make it a method"):
            pp.Module(net).for_inputs(table(9), SIZES)
