"""Whatever Pyro's NUTS accepts: each model's density and gradient against Pyro's own."""

import math

import pyro
import pytest
import torch
from corpus import CORPUS
from pyro import poutine
from pyro.infer import reparam
from pyros_density import by_potential, by_trace, every_state
from scipy import stats

import ppmodels as pp
from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.results.posterior import from_run
from ppmodels.inference.results.runs import Run

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")


@pytest.fixture(autouse=True)
def float64_and_no_parameters(own_random_state):
    torch.set_default_dtype(torch.float64)
    with pyro.get_param_store().scope():
        yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", [pytest.param(k, marks=case.marks) for k, case in CORPUS.items()])
def test_the_density_and_its_gradient_are_pyros(name):
    case = CORPUS[name]
    model = case.model()
    reference = by_potential(model) if case.has_potential else by_trace(model)
    density = pp.log_density(model)
    z = 0.6 * torch.randn(2, density.size)
    values, gradients = reference(z)
    expected = values - math.log(case.masked_states), gradients
    assert values.isfinite().all()
    torch.testing.assert_close(density(z), expected, rtol=1e-8, atol=1e-8)
    assert density.backend == case.backend


@pytest.mark.parametrize("name", [name for name, case in CORPUS.items() if case.has_few_states])
@pytest.mark.filterwarnings("error::ppmodels.FallbackWarning")
def test_discrete_latents_are_drawn_jointly_given_the_data(name, seed):
    model, draws = CORPUS[name].model(), 2000
    joint = LogJoint(model, ())
    z = 0.6 * torch.randn(joint.size)
    drawn = from_run(Run(joint, z.expand(1, draws, -1), "native")).discrete(seed=seed)
    traces = every_state(poutine.condition(model, joint.latent_values(z)))
    chances = torch.stack([trace.log_prob_sum() for trace in traces]).softmax(0)

    def is_drawn(trace):  # the deterministic sites must match too
        same = [x[0].double().isclose(trace.nodes[k]["value"].double()) for k, x in drawn.items()]
        return torch.stack([x.reshape(draws, -1).all(1) for x in same]).all(0)

    hits = torch.stack([is_drawn(trace) for trace in traces]).sum(1)
    assert hits.sum() == draws
    least, most = stats.binom(draws, chances).interval(1 - 1e-7)
    assert ((least <= hits.numpy()) & (hits.numpy() <= most)).all()


def test_nine_models_in_ten_are_native():
    assert sum(case.backend == "native" for case in CORPUS.values()) >= 0.9 * len(CORPUS)


def test_every_reparameteriser_is_in_the_corpus():
    assert set(reparam.__all__) <= set(CORPUS)
