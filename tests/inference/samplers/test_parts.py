"""The parts of a sampler, and a user's sampler that is made of parts."""

from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from compiled import normal

import ppmodels as pp
from ppmodels.inference.compiler.contract import Streams
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.networks.row_model import CHAINS_IN_A_VECTOR
from ppmodels.inference.samplers.driver import Chains
from ppmodels.inference.samplers.integrators import Phase, isokinetic_step, leapfrog, unit
from ppmodels.inference.samplers.metric import DenseMetric, DiagonalMetric
from ppmodels.inference.samplers.nuts import Nuts

METRICS = [DiagonalMetric(normal(3).exp()), DenseMetric(torch.eye(3) + 0.3 * normal(3, 3))]


def density(z):
    return -z.cosh().sum() - z.prod(), -z.sinh() - z.prod() / z


def hamiltonian_step(density, metric, start, size):
    end = leapfrog(density, metric, start, size)
    return end, end.hamiltonian() - start.hamiltonian()


@pytest.mark.parametrize("metric", METRICS, ids=["diagonal", "dense"])
@pytest.mark.parametrize("integrator", [hamiltonian_step, isokinetic_step])
def test_a_step_is_reversible_and_its_energy_error_is_of_third_order(integrator, metric):
    z, size = normal(3, seed=1), torch.tensor(0.01, dtype=torch.float64)
    start = Phase(z, *density(z), unit(normal(3, seed=2)))
    end, error = integrator(density, metric, start, size)
    torch.testing.assert_close(
        integrator(density, metric, end.reversed(), size)[0].reversed(), start
    )
    assert error / integrator(density, metric, start, size / 2)[1] == pytest.approx(8, rel=0.1)


@pytest.mark.long
def test_nuts_finds_a_change_point_without_its_step_size_collapsing(seed):
    times = torch.arange(30.0)
    y = normal(30) + (times > 12)

    def model():
        change = pyro.sample("change", dist.Uniform(0.0, 30.0))
        pyro.sample("y", dist.Normal((times > change).double(), 1.0).to_event(1), obs=y)

    run = pp.sample(model, num_chains=16, seed=seed, progress=False)
    middles = times.double() + 0.5
    exact = dist.Normal((times > middles[:, None]).double(), 1.0).log_prob(y).sum(1).softmax(0)
    means = run.samples["change"].mean(1)
    assert run.diagnostics["advice"] == []
    assert abs(means.mean() - exact @ middles) < 4.5 * means.std() / 4


class Tuning(NamedTuple):
    step_size: torch.Tensor


class Records(NamedTuple):
    accepted: torch.Tensor
    rejections: torch.Tensor


class WalkState(NamedTuple):
    position: torch.Tensor
    log_density: torch.Tensor
    tuning: Tuning
    statistics: Records


class RandomWalk(pp.Sampler):
    statistics = ("accepted",)

    def init(self, density, position):
        value = density(position)[0]
        return WalkState(position, value, Tuning(0 * value), Records(value < 0, 0 * value))

    def step(self, density, state, noise):
        proposal = state.position + state.tuning.step_size * noise.normal
        value = density(proposal)[0]
        accepts = noise.uniform[0].log() < value - state.log_density
        return state._replace(
            position=torch.where(accepts, proposal, state.position),
            log_density=torch.where(accepts, value, state.log_density),
            statistics=Records(accepts, state.statistics.rejections + ~accepts),
        )

    def warm_up(self, chains, draws):
        chains.set_in("tuning", step_size=2.0)
        chains.run(draws)
        chains.set_in("statistics", rejections=0)

    def diagnose(self, state, draws):
        return {"rejections": int(state.statistics.rejections.sum())}, [f"Only {draws} draws."]


def standard_normal():
    pyro.sample("x", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_sampler_keeps_nested_parts_and_judges_its_own_run(backend, seed):
    options = {"num_chains": 64, "num_warmup": 20, "num_samples": 200, "progress": False}
    with pytest.warns(pp.ConvergenceWarning, match="Only 200 draws"):
        run = pp.sample(standard_normal, method=RandomWalk(), backend=backend, seed=seed, **options)
    accepted = run.statistics["accepted"]
    assert run.diagnostics["rejections"] == (~accepted).sum()
    assert accepted.double().mean() == pytest.approx(0.5, abs=0.025)  # (2/π) atan(2 / step size)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_fault_in_a_step_is_reported_as_itself(backend):
    class Faulty(RandomWalk):
        def step(self, density, state, noise):
            return state._replace(position=state.position @ torch.ones(5, 1).double())

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        pp.sample(standard_normal, method=Faulty(), backend=backend, progress=False)


@pytest.mark.long
def test_nuts_adapts_alike_however_a_committees_chains_are_shared_out():
    def funnel(z):
        return -(z[0] / 3).square() / 2 - (z[1:] * (-z[0]).exp()).square().sum() / 2 - 2 * z[0]

    starts = normal(4 * CHAINS_IN_A_VECTOR, 3)
    compiled = build_density(funnel, starts[:3], "native")

    def step_sizes(group):
        streams = Streams(np.random.SeedSequence(0), len(starts)).only(group)
        chains = Chains(compiled, Nuts(max_tree_depth=4, pools=False), starts[group], streams)
        chains.sampler.warm_up(chains, 100)
        return chains.state.adaptation.step_size

    apart = [
        step_sizes(range(k, k + CHAINS_IN_A_VECTOR))
        for k in range(0, len(starts), CHAINS_IN_A_VECTOR)
    ]
    assert torch.cat(apart).equal(step_sizes(range(len(starts))))
