"""A Pyro program works with one changed import, or says which argument stands in its way."""

import inspect
from operator import attrgetter

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import init_to_median, init_to_value
from pyro.infer.mcmc.util import initialize_model
from pyro.infer.reparam import LocScaleReparam
from targets import assert_moments, linear, linear_data, regression
from torch.testing import assert_close

import ppmodels as pp

pytestmark = [
    pytest.mark.usefixtures("own_random_state"),
    pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning"),
]

T = torch.tensor
X, Y = (part.float() for part in linear_data(3, 20))
FROZEN = {"step_size": 1e-9, "num_steps": 1, "adapt_step_size": False}


def counts(y):
    rate = pyro.sample("rate", dist.Gamma(3.0, 1.0))
    pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    pyro.sample("y", dist.Poisson(rate), obs=y)


def ran(kernel, *args, num_samples=1, warmup_steps=0, **options):
    mcmc = pp.MCMC(kernel, num_samples, warmup_steps, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


@pytest.mark.parametrize("name", ["NUTS", "HMC", "MCMC", "MCMC.get_samples", "MCMC.summary"])
def test_the_signatures_are_pyros(name):
    def parameters(home):
        found = inspect.signature(attrgetter(name)(home)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    assert parameters(pp) == parameters(pyro.infer)


@pytest.mark.long
@pytest.mark.parametrize(
    "kernel", [pp.NUTS(linear), pp.HMC(linear), pp.HMC(linear, full_mass=True, num_steps=2)]
)
def test_a_pyro_program_finds_the_posterior_and_predicts_with_pyro(kernel, capsys):
    mcmc, target = pp.MCMC(kernel, num_samples=1000, warmup_steps=300, num_chains=4), regression()
    mcmc.run(X, y=Y)
    assert_moments(mcmc.get_samples(group_by_chain=True)["theta"], target.mean, target.sd)
    assert 0.7 < mcmc.posterior.statistics["acceptance_rate"].mean() < 0.95

    draws = mcmc.get_samples(5)
    assert {k: (x.shape, x.dtype) for k, x in draws.items()} == {"theta": ((5, 3), torch.float32)}
    mean = pyro.infer.Predictive(linear, draws)(X[:2] + 1)["mean"]
    assert_close(mean, draws["theta"] @ (X[:2] + 1).T)

    found = mcmc.diagnostics()
    assert list(found) == ["theta", "divergences", "acceptance rate"]
    assert found["theta"]["r_hat"].max() < 1.05 and found["theta"]["n_eff"].min() > 100
    assert found["divergences"] == {f"chain {k}": [] for k in range(4)}
    assert mcmc.summary(prob=0.5) is None
    printed = capsys.readouterr().out
    assert "25.0%" in printed and "theta[2]" in printed and "divergences: 0" in printed


@pytest.mark.long
def test_without_adaptation_the_steps_are_those_asked_for_and_pyros_seed_fixes_them():
    fixed = {"step_size": 0.1, "adapt_step_size": False, "adapt_mass_matrix": False}

    def run(kernel, seed):
        torch.manual_seed(seed)
        return ran(kernel, T(2.0), num_samples=20, warmup_steps=50).posterior

    one, same, other = (run(pp.HMC(counts, num_steps=3, **fixed), seed) for seed in (0, 0, 1))
    assert torch.equal(one.samples["rate"], same.samples["rate"])
    assert not torch.equal(one.samples["rate"], other.samples["rate"])
    assert (one.statistics["n_steps"] == 3).all()
    nuts = run(pp.NUTS(counts, max_tree_depth=2, **fixed), 0)
    assert nuts.statistics["n_steps"].max() == 3
    for posterior in (one, nuts):
        assert (posterior.statistics["step_size"] == 0.1).all()
        assert (posterior._run.chains.state.metric.root == 1).all()
    bounded = run(pp.HMC(counts, trajectory_length=0.2, max_stepsize=0.05), 0)
    assert_close(bounded.statistics["step_size"], torch.full((1, 20), 0.05).double())


def test_initial_params_are_in_pyros_unconstrained_space():
    params, _, transforms, _ = initialize_model(counts, (T(2.0),), num_chains=2)
    mcmc = ran(pp.HMC(counts, **FROZEN), T(2.0), initial_params=params, num_chains=2)
    assert_close(mcmc.get_samples(), {k: transforms[k].inv(x) for k, x in params.items()})


def test_an_init_strategy_reaches_through_a_reparameteriser_and_save_params_selects():
    @poutine.reparam(config={"theta": LocScaleReparam(0.0)})
    def model():
        pyro.sample("other", dist.Normal(0.0, 1.0))
        pyro.sample("coin", dist.Bernoulli(0.5))
        pyro.sample("theta", dist.Normal(1.0, 2.0))

    strategy = init_to_value(values={"theta": T(7.0)}, fallback=init_to_median)
    mcmc = ran(pp.HMC(model, init_strategy=strategy, **FROZEN), save_params=["theta_decentered"])
    assert_close(mcmc.get_samples(), {"theta_decentered": T([3.0])})


@pytest.mark.long
def test_a_potential_from_initialize_model_is_sampled_and_transformed():
    params, potential, transforms, _ = initialize_model(counts, (T(5.0),), num_chains=4)
    options = {"initial_params": params, "transforms": transforms, "num_chains": 4}
    mcmc = ran(pp.NUTS(potential_fn=potential), num_samples=500, warmup_steps=150, **options)
    assert mcmc.posterior.backend == "native"
    assert_moments(mcmc.get_samples(group_by_chain=True)["rate"], 4.0, 2**0.5)  # Gamma(8, 2)


def test_a_model_with_only_discrete_latents_has_no_samples():
    mcmc = ran(pp.NUTS(lambda: pyro.sample("coin", dist.Bernoulli(0.5))))
    assert mcmc.get_samples() == {}
    assert mcmc.diagnostics()["divergences"] == {"chain 0": []}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pp.NUTS(), "either `model` or `potential_fn`"),
        (lambda: pp.NUTS(counts, use_multinomial_sampling=False), "use_multinomial_sampling"),
        (lambda: pp.NUTS(counts, full_mass=[("rate", "shares")]), "full_mass"),
        (lambda: pp.NUTS(counts, jit_options={"check_trace": False}), "jit_options"),
        (lambda: pp.HMC(counts, transforms={"rate": dist.transforms.ExpTransform()}), "transforms"),
        (lambda: pp.HMC(counts, step_size=0), "must be positive"),
        (lambda: pp.MCMC(pp.NUTS(counts), 5, hook_fn=print), "hook_fn"),
        (lambda: pp.MCMC(pyro.infer.NUTS(counts), 5), r"pp\.NUTS or a pp\.HMC, not a pyro"),
        (lambda: pp.MCMC(pp.NUTS(potential_fn=sum), 5), "needs initial_params"),
        (lambda: pp.MCMC(pp.NUTS(counts), 5, 5, {"rate": T(1.0)}, 2), "2 chains on its first"),
        (lambda: pp.MCMC(pp.NUTS(counts), 5).get_samples(), "Call `run` first"),
        (lambda: ran(pp.NUTS(counts), T(1.0), save_params=["rte"]), "no latent site 'rte'"),
        (lambda: ran(pp.NUTS(counts), T(1.0), initial_params={"rate": T(1.0)}), "'shares'"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
