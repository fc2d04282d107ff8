"""What a run records, where it starts, and what its draws depend on."""

import gc
import random
import tracemalloc
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from targets import funnel, gaussian, sample

import ppmodels as pp

pytestmark = pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")


def short(model=gaussian, **options):
    return pp.sample(model, **{"num_warmup": 50, "num_samples": 30, "progress": False} | options)


class Point(NamedTuple):
    position: torch.Tensor


class Still(pp.Sampler):
    """Its draws are its starts."""

    def init(self, density, position):
        return Point(position)

    def step(self, density, state, noise):
        return state


@pytest.mark.long
def test_a_funnel_that_is_left_centred_diverges_and_says_so(seed):
    with pytest.warns(pp.ConvergenceWarning, match="diverged") as caught:
        posterior = pp.sample(funnel, noncentre=False, num_chains=32, seed=seed, progress=False)
    assert caught[0].filename == __file__
    assert posterior.statistics["diverging"].sum() == posterior.diagnostics["bad_steps"] > 0
    assert not posterior.diagnostics["converged"]


def test_the_statistics_describe_the_draws(seed):
    posterior = sample(gaussian, seed=seed)
    recorded, theta = posterior.statistics, posterior.samples["theta"]
    exact = dist.Normal(theta.new_zeros(()), 1.0).log_prob(theta).sum(-1)
    torch.testing.assert_close(recorded["log_density"], exact)
    kinetic = recorded["energy"] + recorded["log_density"]  # exponential, in two dimensions
    assert kinetic.min() >= 0
    assert abs(kinetic.mean() - 1) < 4.5 / 4000**0.5
    depth, steps = recorded["tree_depth"], recorded["n_steps"]
    assert ((2 ** (depth - 1) <= steps) & (steps < 2**depth)).all()
    assert 0.7 < recorded["acceptance_rate"].mean() < 0.97
    assert (recorded["step_size"] == recorded["step_size"][:, :1]).all()
    assert not recorded["diverging"].any()


def test_trees_stop_at_the_greatest_depth_and_that_is_reported():
    with pytest.warns(pp.ConvergenceWarning, match="stopped at max_tree_depth"):
        posterior = short(max_tree_depth=2, target_accept_prob=0.999)
    assert posterior.statistics["tree_depth"].max() == 2
    assert posterior.statistics["n_steps"].max() == 3


def test_chains_start_at_the_given_values_even_while_the_rest_are_sought(seed):
    def model():
        pyro.sample("scale", dist.LogNormal(torch.zeros(2), 1.0).to_event(1))
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        pyro.factor("wall", (theta - 1.5).log())

    with pytest.warns(pp.ConvergenceWarning, match="frozen"):
        samples = short(model, method=Still(), init_values={"scale": [3, 4]}, seed=seed).samples
    torch.testing.assert_close(samples["scale"], torch.tensor([3.0, 4]).double().expand(8, 30, 2))
    assert samples["theta"].min() > 1.5
    assert len(samples["theta"].unique()) == 8


def test_a_finite_start_is_found_far_from_zero(seed):
    def model():
        theta = pyro.sample("theta", dist.Normal(500.0, 1.0))
        pyro.sample("y", dist.Uniform(theta - 1, theta + 1), obs=torch.tensor(500.0))

    theta = short(model, method=Still(), seed=seed).samples["theta"]
    assert (theta - 500).abs().max() < 1
    assert len(theta.unique()) == 8


def test_a_model_with_no_finite_point_is_refused_by_its_site():
    def model():
        rate = pyro.sample("rate", dist.Exponential(1.0))
        pyro.sample("wait", dist.Exponential(rate), obs=torch.tensor(-1.0))

    with pytest.raises(ValueError, match=r"not finite.*'wait'"):
        short(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_chains": 0}, "num_chains"),
        ({"num_chains": 1, "method": "smc"}, "num_chains"),
        ({"num_warmup": -1}, "num_warmup"),
        ({"num_samples": 2.5}, "num_samples"),
        ({"thin": 0}, "thin"),
        ({"num_samples": 10**12}, "num_samples=1,000,000,000,000 would need .* GB"),
        ({"num_chains": np.int64(2**62), "num_samples": 1}, "num_chains.* GB"),
        ({"thin": 10**18}, "thin.*never finish"),
        ({"seed": None}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"method": "hmc"}, "method"),
        ({"method": Still}, "method"),
        ({"backend": "jax"}, "backend"),
        ({"device": "abacus"}, "device"),
        ({"dtype": torch.float16}, "dtype"),
        ({"target_accept_prob": 1.0}, "target_accept_prob"),
        ({"max_tree_depth": 0}, "max_tree_depth"),
        ({"method": "mclmc", "full_mass": True}, "full_mass"),
        ({"method": "smc", "thin": 2}, "thin"),
        ({"method": "smc", "init_values": {"theta": 0.0}}, "init_values"),
        ({"method": "map", "thin": 2}, "thin is not a setting"),
        ({"method": "laplace", "thin": 2}, "thin"),
        ({"method": "variational", "max_tree_depth": 5}, "max_tree_depth"),
        ({"init_values": torch.zeros(2)}, "init_values"),
        ({"init_values": {"thetta": 0.0}}, "thetta"),
        ({"init_values": {"theta": [0.0, 0.0, 0.0]}}, "shape"),
        ({"init_values": {"theta": float("nan")}}, "support"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        short(**options)


@pytest.mark.long
@pytest.mark.parametrize("method", ["nuts", "mclmc", "smc", "laplace", "variational"])
def test_draws_depend_on_the_seed_and_not_on_the_threads(method):
    before, runs = torch.get_num_threads(), []
    try:
        for threads, seed in [(1, 0), (3, 0), (3, 1)]:
            torch.set_num_threads(threads)
            runs.append(short(method=method, num_chains=19, seed=seed).samples["theta"])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(runs[0], runs[1])
    assert not (runs[0] == runs[2]).any()
    assert len(runs[0][:, -1, 0].unique()) == 19


@pytest.mark.long
@pytest.mark.parametrize("method", ["nuts", "mclmc", "smc"])
def test_the_native_and_torch_back_ends_agree(method, seed):
    def model():
        rate = pyro.sample("rate", dist.Gamma(3.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Poisson(rate.sum()), obs=torch.tensor(9.0))

    options = {"method": method, "num_chains": 3, "num_warmup": 8, "num_samples": 12, "seed": seed}
    if method == "mclmc":  # the search for a start magnifies rounding errors
        options["init_values"] = {"rate": [3.0, 4.0]}
    native, in_torch = (short(model, backend=name, **options) for name in ("native", "torch"))
    assert (native.backend, in_torch.backend) == ("native", "torch")
    torch.testing.assert_close(native.samples, in_torch.samples, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(native.statistics, in_torch.statistics, rtol=1e-5, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("method", ["nuts", "mclmc"])
def test_extending_and_thinning_give_the_draws_of_one_long_run(method, seed):
    whole, part = (short(method=method, num_samples=n, seed=seed) for n in (30, 12))
    thin = short(method=method, num_samples=10, thin=3, seed=seed)
    for found, expected in [
        (part.extended(18), whole),
        (part.extended(8).extended(10), whole),  # `part` itself has not moved
        (whole.thinned(3), thin),
        (part.thinned(3).extended(6), thin),
    ]:
        torch.testing.assert_close(found.samples, expected.samples, rtol=0, atol=0)
        torch.testing.assert_close(found.statistics, expected.statistics, rtol=0, atol=0)
    with pytest.raises(ValueError, match="only 12 draws"):
        part.thinned(13)


@pytest.mark.long
def test_memory_grows_with_the_draws_kept_and_not_with_the_steps():
    def peaks(**options):
        """The most that NumPy and Python hold at once, and torch's largest allocation."""
        gc.collect()
        with torch.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            posterior.extended(**options)
            held = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return held, max(event.cpu_memory_usage for event in profile.events())

    posterior = short(num_samples=1, thin=400)
    few = peaks(num_samples=10)
    posterior = short(num_samples=1, thin=4000)
    many = peaks(num_samples=10)
    assert many[0] < few[0] + 1e6  # their random numbers alone would take 80 MB
    assert many[1] == few[1]
    posterior = short(num_samples=1)
    assert peaks(num_samples=10000)[1] >= 8 * 10000 * 2 * 8 > few[1]


@pytest.mark.parametrize("method", ["nuts", "smc", "variational"])
def test_global_state_is_left_alone(method):
    def model():
        theta = pyro.sample("theta", dist.Normal(pyro.param("centre", torch.randn(())), 1.0))
        pyro.sample("y", dist.Normal(theta, 1.0), obs=torch.tensor(0.0))

    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            pyro.distributions.is_validation_enabled(),
            list(pyro.get_param_store().keys()),
        )

    before = state()
    with pyro.poutine.trace() as outer:
        posterior = short(model, method=method)
        posterior.predictive(), posterior.prior_predictive(), posterior.to_arviz()
    assert state() == before
    assert not outer.trace.nodes


def test_a_step_that_cannot_be_lowered_runs_in_torch():
    class Exotic(Still):
        def step(self, density, state, noise):
            return Point(torch.special.airy_ai(noise.normal))

    with pytest.warns(pp.FallbackWarning, match="step.*airy_ai"):
        assert short(method=Exotic()).backend == "torch"
    with pytest.raises(ValueError, match=r"step.*airy_ai"):
        short(method=Exotic(), backend="native")


@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda z, noise: noise.normal if noise.uniform[0] < 0.5 else z, "torch.where"),
        (lambda z, noise: z + torch.randn(2), "noise"),
    ],
    ids=["branch", "own_random_numbers"],
)
def test_a_step_that_breaks_the_rules_is_refused(move, message, backend):
    class Unruly(Still):
        def step(self, density, state, noise):
            return Point(move(state.position, noise))

    with pytest.raises(ValueError, match=message):
        short(method=Unruly(), backend=backend)
