"""R-hat and effective sample sizes against ArviZ's, and the screening of many columns."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from arviz_stats.base import array_stats

from ppmodels.inference.model.joint import LogJoint
from ppmodels.inference.results.convergence import judge_movement
from ppmodels.inference.results.diagnostics import mixing
from ppmodels.inference.results.runs import Run


def columns(chains, length):
    """Slow, antithetic, tied, heavy-tailed, shifted and stretched chains."""
    x = np.random.default_rng(length).normal(size=(chains, length, 8))
    for t in range(1, length):
        x[:, t, :3] += [0.99, 0.5, -0.8] * x[:, t - 1, :3]
    x[..., 3] = x[..., 3].round()
    x[..., 4] = np.exp(8 * x[..., 4])
    x[0, :, 5] += 3
    x[0, :, 6] *= 5
    x[:, 1::2, 7] = x[:, :-1:2, 7]
    return x


@pytest.mark.filterwarnings("ignore:divide by zero:RuntimeWarning:arviz_stats")
@pytest.mark.parametrize("shape", [(5, 4), (4, 5), (3, 7), (4, 10), (2, 13), (3, 101), (8, 1000)])
def test_the_figures_are_arvizs(shape):
    x = columns(*shape)
    r_hat, ess = mixing(x)
    for k in range(x.shape[-1]):
        assert r_hat[k] == pytest.approx(array_stats.rhat(x[..., k]), rel=1e-9)
        assert ess[k] == pytest.approx(array_stats.ess(x[..., k]), rel=1e-9)


def test_constant_stuck_and_lost_columns():
    x = np.random.default_rng(0).normal(size=(2, 50, 3))
    x[..., 0], x[..., 1], x[0, 3, 2] = 1, [[0], [1]], np.nan
    r_hat, ess = mixing(x)
    assert r_hat[0] == 1 and ess[0] == 100
    assert r_hat[1] > 1e6 and ess[1] < 5
    assert r_hat[2] == np.inf and ess[2] == 0


def test_one_unmixed_number_among_a_thousand_is_found():
    def model():
        pyro.sample("a", dist.Normal(0.0, 1.0).expand([600]).to_event(1))
        pyro.sample("b", dist.Normal(0.0, 1.0).expand([20, 20]).to_event(2))

    z = torch.randn(4, 200, 1000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    run = Run(LogJoint(model, ()), z, "native")
    assert run.judge_mixing(run.samples(), "")[1] == []
    z[1, :, 713] += 1
    found, advice = run.judge_mixing(run.samples(), "")
    assert found["r_hat"] == pytest.approx(array_stats.rhat(z[..., 713].numpy()))
    assert "have not mixed" in advice[0]


def test_a_chain_that_moves_once_is_not_frozen():
    z = torch.randn(3, 100, 2, generator=torch.Generator().manual_seed(0))
    z[1:, :, 0] = 1
    z[2, 7, 0] = 2
    assert judge_movement(z)[0] == {"frozen_chains": [1]}
