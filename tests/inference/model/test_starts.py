"""Where chains start, and what is said when they cannot."""

from collections import namedtuple

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import init_to_mean, init_to_sample, init_to_value

import ppmodels as pp
from ppmodels.inference.model.init_values import values_by_chain
from ppmodels.inference.model.joint import LogJoint

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")

T = torch.tensor
Place = namedtuple("Place", "position")


class Still(pp.Sampler):
    def init(self, density, position):
        return Place(position)

    def step(self, density, state, noise):
        return Place(state.position + 0)


def walled():
    pyro.sample("scale", dist.Gamma(T([6.0, 8.0]), 2.0).to_event(1))
    theta = pyro.sample("theta", dist.Normal(2.0, 1.0))
    pyro.factor("wall", (theta - 1.5).log())


def starts(init_values, model=walled):
    options = {"num_chains": 3, "num_warmup": 0, "num_samples": 1, "backend": "torch"}
    posterior = pp.sample(model, method=Still(), init_values=init_values, **options)
    return {name: x[:, 0].float() for name, x in posterior.samples.items()}


@pytest.mark.long
def test_each_chain_keeps_its_own_values_while_the_rest_are_sought():
    scales = T([[1.0, 2], [3, 4], [5, 6]])
    for given in ({"scale": scales}, [{"scale": row} for row in scales]):
        found = starts(given)
        torch.testing.assert_close(found["scale"], scales)
        assert found["theta"].min() > 1.5
    found = starts([{"theta": 7.0}, {}, {"scale": 9.0}])
    torch.testing.assert_close((found["theta"][0], found["scale"][2]), (T(7.0), T([9.0, 9.0])))


def test_a_strategy_of_pyros_is_followed_and_tried_again():
    found = starts(init_to_value(values={"theta": T(5.0)}, fallback=init_to_mean))
    torch.testing.assert_close(found, {"scale": T([[3.0, 4]] * 3), "theta": T([5.0] * 3)})
    before, theta = torch.get_rng_state(), starts(init_to_sample)["theta"]
    assert theta.min() > 1.5 and len(theta.unique()) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_a_strategy_is_tried_again_where_the_model_rules_its_values_out():
    def model():
        assert pyro.sample("theta", dist.Normal(0.0, 1.0)) > -0.1

    given = values_by_chain(LogJoint(model, ()), init_to_sample, 8, seed=0)
    assert min(values["theta"] for values in given) > -0.1


def missing_value():
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(mean, 1.0).expand([3]).to_event(0), obs=T([1, 2, torch.nan]))


def negative_scale():
    scale = pyro.sample("scale", dist.Exponential(1.0))
    pyro.sample("y", dist.Normal(0.0, -scale), obs=T(1.0))


def impossible_in_every_state():
    weight = pyro.sample("weight", dist.Beta(2.0, 2.0))
    with pyro.plate("rows", 2):
        state = pyro.sample("state", dist.Bernoulli(weight))
        pyro.sample("fine", dist.Uniform(state, state + 1), obs=T([0.5, 1.5]))
        pyro.sample("count", dist.Poisson(1 + state), obs=T([1.0, -1.0]))


def cusp():
    pyro.sample("other", dist.Normal(0.0, 1.0))
    theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
    pyro.factor("penalty", -theta.sqrt())


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        (missing_value, None, r"at fault is 'y', first at element \[2\], where nan is observed"),
        (negative_scale, None, r"at fault is 'y'.*parameter scale"),
        (impossible_in_every_state, None, r"at fault is 'count', first at element \[1\]"),
        (cusp, {"theta": 0.0}, r"at fault is 'penalty'.*\['theta'\].*cusp"),
        (walled, {"theta": [2.0, 1.0, 2.0]}, "Chain 1 cannot start.*at fault is 'wall'"),
        (walled, [{}, {}, {"scale": -1.0}], "Chain 2 cannot start.*'scale' is not inside"),
        (walled, init_to_value(values={"theta": T(0.0)}), "strategy.*at fault is 'wall'"),
        (walled, {"theta": [2.0, 2.0]}, r"\(3,\) for 3 chains"),
        (walled, [{}], "1 dicts, but num_chains is 3"),
        (walled, [{}, {"thetta": 2.0}, {}], "no latent site 'thetta'"),
    ],
)
@pytest.mark.long
def test_a_failed_start_names_its_cause(model, given, message):
    with pytest.raises(ValueError, match=message):
        starts(given, model)
