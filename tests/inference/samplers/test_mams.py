"""MAMS is exact, however coarse its steps, and says when it cannot reach part of a posterior."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import targets
import torch
from scipy import special
from targets import assert_moments, sample

import ppmodels as pp
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.samplers.driver import Chains


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.long
def test_steps_that_are_far_too_long_leave_a_skewed_target_as_it_is(size, seed):
    """The chains start from exact draws, so they are independent and need no warm-up."""
    z = torch.from_numpy(np.log(np.random.default_rng(seed).gamma(2.0, size=(4000, size))))
    density = build_density(lambda z: (2 * z - z.exp()).sum(), z[:3], "native")
    chains = Chains(density, pp.samplers.Mams(), z, np.random.SeedSequence(seed))
    chains.set(length=2.5)
    chains.set_in("adaptation", step_size=0.9)
    seen = chains.run(8, fields=("position", "acceptance_rate", "n_steps"))
    assert 0.2 < seen["acceptance_rate"].mean() < 0.8
    assert (seen["n_steps"] == seen["n_steps"][0]).all()  # the chains move in step
    last = seen["position"][:, -1].flatten()
    for x, exact in ((last, special.digamma(2)), (last.exp(), 2), ((2 * last).exp(), 6)):
        assert abs(x.mean() - exact) < 4 * x.std() / len(x) ** 0.5


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (targets.poisson_rates, {"dtype": torch.float32}),
        pytest.param(targets.regression, {"full_mass": False}, marks=pytest.mark.slow),
        pytest.param(targets.regression, {"full_mass": "low_rank"}, marks=pytest.mark.slow),
        pytest.param(targets.regression, {"backend": "torch"}, marks=pytest.mark.slow),
        pytest.param(targets.simplex, {"num_chains": 1}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_the_moments_are_exact(make, options, seed):
    target = make()
    posterior = sample(target.model, method="mams", num_samples=2000, seed=seed, **options)
    assert posterior.diagnostics["converged"]
    assert_moments(posterior.samples["theta"], target.mean, target.sd)


@pytest.mark.long
def test_a_funnel_that_is_left_centred_warns(seed):
    with pytest.warns(pp.ConvergenceWarning) as caught:
        pp.sample(targets.funnel, method="mams", noncentre=False, seed=seed, progress=False)
    assert any("diverged" in str(warning.message) for warning in caught)


def test_a_chain_that_stops_moving_is_reported():
    sampler = pp.samplers.Mams()
    density = build_density(lambda z: -z.square().sum(), torch.eye(3).double(), "native")
    chains = Chains(density, sampler, torch.zeros(2, 3).double())
    chains.set(log_density=torch.tensor([0.0, 12.0]))  # as if on a spike
    chains.run(40)
    assert "stuck for 40 draws" in sampler.diagnose(chains.state, 40)[1][0]


def test_nuts_takes_its_place_in_one_dimension():
    with pytest.warns(pp.FallbackWarning, match="NUTS ran instead"):
        posterior = pp.sample(targets.gaussian, 1, method="mams", num_samples=200, progress=False)
    assert "tree_depth" in posterior.statistics


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mams", "nuts"])
def test_a_centred_hierarchy_is_calibrated(method):
    def hierarchy(y):
        centre = pyro.sample("centre", dist.Normal(0.0, 2.0))
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("groups", len(y)):
            effect = pyro.sample("effect", dist.Normal(centre, spread))
            pyro.sample("y", dist.StudentT(5.0, effect, 1.0), obs=y)

    result = pp.studies.calibration(
        hierarchy, torch.zeros(5), method=method, seed=1, progress=False
    )
    assert result.is_calibrated
