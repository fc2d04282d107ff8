"""NUTS's step, whatever the warm-up has made of its metric and its stride."""

import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from compiled import normal
from scipy import stats

import ppmodels as pp
from ppmodels.inference.compiler.contract import Stage, Stages
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.samplers.driver import Chains
from ppmodels.inference.samplers.metric import DiagonalMetric, LowRankMetric
from ppmodels.inference.samplers.nuts import Nuts

SHAPES = torch.tensor([0.7, 2.0, 9.0], dtype=torch.float64)
LOW_RANK = LowRankMetric(
    SHAPES**-0.5, torch.linalg.qr(normal(3, 2)).Q.T, torch.tensor([0.6, -0.4], dtype=torch.float64)
)
METRICS = {"diagonal": DiagonalMetric(SHAPES**-0.5), "low": LOW_RANK, "dense": LOW_RANK.dense()}


def log_gammas(z):
    return (SHAPES * z - z.exp()).sum()


def tuned(density, z, metric, step_size, stride, seed=0):
    chains = Chains(density, Nuts(), z, np.random.SeedSequence(seed))
    chains.set(metric=type(metric)(*(x.expand(len(z), *x.shape) for x in metric)))
    chains.set_in("adaptation", step_size=step_size)
    chains.set_in("pace", stride=stride, first_depth=math.log2(stride))
    return chains


@pytest.fixture(scope="module")
def density():
    return build_density(log_gammas, normal(3, 3), "native")


@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize(("step_size", "stride"), [(0.9, 1), (0.15, 1), (0.6, 4)])
def test_exact_draws_stay_exact(density, name, step_size, stride, seed):
    start = torch.from_numpy(np.random.default_rng(seed).gamma(SHAPES, size=(400, 3))).log()
    chains = tuned(density, start, METRICS[name], step_size, stride, seed)
    z = chains.run(100, fields=("position",))["position"]
    assert (z[:, -1] != start).double().mean() > 0.99
    uniform = stats.gamma.cdf(z.exp(), SHAPES)
    for residual in (uniform - 1 / 2, (uniform - 1 / 2) ** 2 - 1 / 12):
        means = residual.mean(1)  # of independent chains
        assert (abs(means.mean(0)) < 4.5 * stats.sem(means)).all()


@pytest.mark.long
def test_torch_takes_the_same_steps_and_counts_the_same_gradients(density):
    def run(density):
        chains = tuned(density, normal(5, 3), LOW_RANK, 0.1, 2)
        found = chains.run(3, fields=("position", "n_steps", "tree_depth"))
        assert chains.gradients == found["n_steps"].sum()
        assert (found["n_steps"] < 2 ** found["tree_depth"]).all()
        return found

    torch.testing.assert_close(run(density), run(build_density(log_gammas, normal(3, 3), "torch")))


def test_a_tree_that_doubles_past_a_whole_orbit_stops():
    z = normal(4, 200)
    round_density = build_density(lambda z: -z.square().sum() / 2, z[:3], "native")
    # 7 steps are just under half an orbit, and 15 are just over a whole one.
    chains = tuned(round_density, z, DiagonalMetric(torch.ones(200).double()), 0.425, 1)
    assert chains.run(20, fields=("n_steps",))["n_steps"].max() <= 15


Fields = namedtuple("Fields", "position other is_due")


def swap(density, state, noise):
    return state._replace(position=state.other, other=state.position.flip(0) + state.other)


def shift(density, state, noise):
    other = state.other + state.other.roll(1) + state.position.sum()
    return Fields(2 * state.position, other, ~state.is_due)


class Shuffle(pp.Sampler):
    step = Stages((Stage(swap, when="is_due"), Stage(shift)))

    def init(self, density, position):
        return Fields(position, position.square(), position[0] > 0)


def test_a_stage_reads_the_state_as_it_was_though_it_writes_in_place():
    z = normal(6, 70)
    chains = Chains(build_density(torch.sum, z[:3], "native"), Shuffle(), z)
    chains.run(3)
    for k, position in enumerate(z):
        state = Shuffle().init(None, position)
        for _ in range(3):
            state = Shuffle.step(None, state, None)
        torch.testing.assert_close([x[k] for x in chains.state], list(state))
