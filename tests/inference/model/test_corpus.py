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

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning", "ignore:.*not commute")

# Each takes a second or more to compile, and has a cheaper relative.
COSTLY = {"MinimalReparam", "StableReparam", "spline_coupling_flow", "pyro-gaussian_hmm-3"}
COSTLY |= {"a_shared_switch_drawn_last", "a_loop_with_more_states_than_numpy_has_axes"}
COSTLY |= {"pyro-gaussian_hmm-30"}
FEW_STATES = [name for name, case in CORPUS.items() if case.has_few_states]
DRAWN_BACK = {"change_point", "hidden_markov_path", "second_order_chain", "switching_dynamics"}
DRAWN_BACK |= {"mixture_of_experts_by_one_hot", "noncentred_below_a_cluster", "occupancy"}
DRAWN_BACK |= {"recursion_over_a_tree", "variable_selection", "labels_known_for_some_rows"}


def marked(names, slow):
    return [
        pytest.param(k, marks=pytest.mark.slow if k in slow else pytest.mark.long) for k in names
    ]


@pytest.fixture(autouse=True)
def float64_and_no_parameters(own_random_state):
    torch.set_default_dtype(torch.float64)
    with pyro.get_param_store().scope():
        yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", marked(CORPUS, slow=COSTLY))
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


@pytest.mark.parametrize("name", marked(FEW_STATES, slow=set(FEW_STATES) - DRAWN_BACK))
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


@pytest.mark.parametrize("name", ["ConjugateReparam", "a_users_bare_distribution", "assertions"])
@pytest.mark.filterwarnings("error::ppmodels.FallbackWarning")
def test_a_run_of_an_unusual_model_predicts(name):
    joint = LogJoint(CORPUS[name].model(), ())
    y = from_run(Run(joint, torch.zeros(1, 5, joint.size), "native")).predictive()["y"]
    assert y.shape == (1, 5, *joint.sites["y"]["value"].shape)
    assert len(y.unique()) == y.numel()


def test_nine_models_in_ten_are_native():
    assert sum(case.backend == "native" for case in CORPUS.values()) >= 0.9 * len(CORPUS)


def test_every_reparameteriser_is_in_the_corpus():
    assert set(reparam.__all__) <= set(CORPUS)
