"""A density says that it may jump if it does, and not if it only has kinks or walls."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
from compiled import normal
from targets import assert_moments
from torch import where

import ppmodels as pp
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.model.joint import LogJoint

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")

TIMES, TABLE = torch.linspace(-2, 2, 70, dtype=torch.float64), normal(10)


def may_jump(term, backend="auto", dtype=torch.float64):
    def function(z):
        return (term(z).sum() - z.square().sum() / 2).double()

    return build_density(function, normal(3, 10, dtype=dtype), backend).may_jump


def scanned(activation):
    return lambda z: pp.scan(lambda h, x: (activation(h * z[0] / 4 + x), None), z[1], z)[0]


JUMPS = {
    "where": lambda z: where(z[0] > 0, 0.05, 0.0),
    "far away": lambda z: where(z[0] > 300, 4.0, 0.0),
    "narrow window": lambda z: where((z[0] - 3).abs() < 1e-4, 9.0, 0.0),
    "all at once": lambda z: where((z > 0).all(), 4.0, 0.0),
    "nested": lambda z: where(z[0] > 5, where(z[1] < -5, 4.0, 0.0), 0.0),
    "change point": lambda z: -(where(z[0] < TIMES, z[1], z[2]) - TIMES).square(),
    "bool times a number": lambda z: (z[0] > 1) * z[0],
    "sign": lambda z: z.sign(),
    "ratio to its size": lambda z: z[0] / z[0].abs(),
    "floor": lambda z: z.floor(),
    "remainder": lambda z: z[0] % 2,
    "angle": lambda z: z[0].atan2(z[1]),
    "cast": lambda z: z[0].long(),
    "index": lambda z: TABLE[z[0].clamp(0, 9).long()],
    "argmax": lambda z: TABLE[z.argmax()],
    "argsort": lambda z: TABLE[z.argsort()] * z.new_tensor(range(10)),
    "inside a sigmoid": lambda z: z[0].sign().sigmoid(),
    "wall in a mixture": lambda z: where(z[0] > 0, z[1], -math.inf).logaddexp(z[2]),
    "in a scan": scanned(lambda x: where(x > 0, x + 1, x)),
    "left to torch": lambda z: torch.bucketize(z, TIMES) / 10,
    "rounded in torch": lambda z: z.round(decimals=1),
    "before torch": lambda z: torch.special.i0(z[0].floor().tanh()),
    "Python branch": lambda z: z[1] if z[0] > 9 else z[2],
}
CONTINUOUS = {
    "kinks": lambda z: z.abs() + z.relu() + z.clamp(max=z[0]) + z.maximum(-z) + z.amax(),
    "activations": lambda z: F.softplus(z) + F.leaky_relu(z) + F.elu(z) + F.hardswish(z),
    "Huber": lambda z: -F.huber_loss(z[0] * TIMES, TIMES, delta=0.1, reduction="sum"),
    "hinge": lambda z: (z[0] < TIMES) * (TIMES - z[0]),
    "soft threshold": lambda z: z.sign() * (z.abs() - 1).relu(),
    "normalised": lambda z: z.logsumexp(0) + z.softmax(0) * TABLE + z.norm() + z.max(0)[0],
    "sorted": lambda z: z.sort()[0] * TABLE,
    "periodic": lambda z: (z[0] % (2 * math.pi)).cos(),
    "wall": lambda z: where((z > -9).all() & (z[0] < 9), z[1], -math.inf),
    "in a scan": scanned(F.leaky_relu),
    "left to torch": lambda z: torch.special.i0e(z.relu()),
}


@pytest.mark.parametrize("name", JUMPS)
@pytest.mark.long
def test_a_jump_is_found(name):
    assert may_jump(JUMPS[name])


@pytest.mark.parametrize("name", CONTINUOUS)
def test_a_kink_or_a_wall_is_no_jump(name):
    assert not may_jump(CONTINUOUS[name])


@pytest.mark.parametrize(("backend", "dtype"), [("torch", torch.float64), ("auto", torch.float32)])
def test_the_answer_is_the_same_on_every_back_end_and_dtype(backend, dtype):
    assert may_jump(JUMPS["where"], backend, dtype)
    assert not may_jump(CONTINUOUS["activations"], backend, dtype)


def bounded_and_counts():
    p, rate = pyro.sample("p", dist.Beta(2.0, 2.0)), pyro.sample("rate", dist.Gamma(2.0, 1.0))
    top = pyro.sample("top", dist.Uniform(1.0, 3.0))
    three, half = torch.tensor(3.0), torch.tensor(0.5)
    pyro.sample("a", dist.Binomial(5, p), obs=three)
    pyro.sample("b", dist.NegativeBinomial(rate, p), obs=three)
    pyro.sample("c", dist.ZeroInflatedPoisson(rate, gate=p), obs=three)
    pyro.sample("d", dist.Uniform(p - 1, top), obs=half)
    pyro.sample("e", dist.Beta(rate, top), obs=half)
    pyro.sample("f", dist.Laplace(p, rate), obs=half)
    pyro.sample("g", dist.VonMises(p, rate), obs=half)
    pyro.sample("h", dist.ContinuousBernoulli(p), obs=half)


def summed_out():
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
    spread = pyro.sample("spread", dist.HalfCauchy(torch.ones(3)).to_event(1))
    factor = pyro.sample("factor", dist.LKJCholesky(2))
    pyro.sample("pair", dist.MultivariateNormal(torch.zeros(2), scale_tril=factor))
    with pyro.plate("rows", 70):
        k = pyro.sample("k", dist.Categorical(weights), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.StudentT(3.0, k, spread[k]), obs=TIMES)


@pytest.mark.long
@pytest.mark.parametrize("model", [bounded_and_counts, summed_out])
def test_ordinary_distributions_do_not_jump(model):
    joint = LogJoint(model, ())
    assert not build_density(joint, normal(3, joint.size), "auto").may_jump


@pytest.mark.long
def test_mclmc_sees_a_cliff_that_no_switch_shows(seed):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([20]).to_event(1))
        pyro.factor("cliff", (1e4 * x[0]).sigmoid() + x[0] / (2 * x[:1].norm()))

    x = pp.sample(model, method="mclmc", num_samples=4000, seed=seed, progress=False).samples["x"]
    share = 1 / (1 + math.exp(-2))
    assert_moments(x[..., 0] > 0, share, math.sqrt(share - share**2), bias=0.03)
