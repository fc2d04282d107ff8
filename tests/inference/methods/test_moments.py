"""Every sampler against closed forms."""

from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import targets
import torch
from targets import assert_moments, sample

import ppmodels as pp


@pytest.mark.long
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (targets.regression, {"full_mass": False}),
        (targets.regression, {"full_mass": True}),
        (targets.regression, {"dtype": torch.float32}),
        (targets.poisson_rates, {"full_mass": False, "target_accept_prob": 0.95}),
        (targets.simplex, {"target_accept_prob": 0.95}),
        (targets.enumerated, {}),
    ],
)
def test_nuts_gives_the_exact_moments(make, options, seed):
    target = make()
    posterior = sample(target.model, num_samples=4000, seed=seed, **options)
    assert posterior.backend == "native"
    assert posterior.diagnostics["converged"]
    assert posterior.log_evidence is None
    assert_moments(posterior.samples["theta"], target.mean, target.sd)


@pytest.mark.long
@pytest.mark.parametrize("make", [targets.regression, targets.poisson_rates])
def test_mclmc_is_close_on_a_correlated_and_on_a_skewed_target(make, seed):
    target = make()
    posterior = sample(target.model, method="mclmc", num_samples=4000, seed=seed)
    assert_moments(posterior.samples["theta"], target.mean, target.sd, bias=0.03)


def test_mclmc_refuses_one_dimension():
    with pytest.raises(ValueError, match="at least two latent dimensions"):
        sample(targets.gaussian, 1, method="mclmc")


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        targets.regression,
        targets.simplex,
        targets.enumerated,
        targets.truncated,
        targets.bimodal,
        pytest.param(
            partial(targets.regression, 30, 50), id="thirty_dimensions", marks=pytest.mark.slow
        ),
    ],
)
def test_smc_gives_the_moments_and_the_evidence(make, seed):
    target = make()
    posterior = sample(target.model, method="smc", num_samples=300, seed=seed)
    assert posterior.samples["theta"].shape[:2] == (8, 300)
    assert type(posterior.log_evidence) is type(posterior.log_evidence_error) is float
    miss = abs(posterior.log_evidence - target.log_evidence)
    assert miss < min(0.3, 6 * posterior.log_evidence_error)  # Student's t, with 7 degrees
    assert_moments(posterior.samples["theta"], target.mean, target.sd)
    assert "Log evidence" in repr(posterior)
    with pytest.raises(ValueError, match="SMC has no chains"):
        posterior.extended(10)


@pytest.mark.slow
@pytest.mark.parametrize("make", [partial(targets.regression, 8, 30), targets.bimodal])
def test_the_error_of_the_evidence_is_the_size_of_its_misses(make, seed):
    target = make()
    runs = [
        sample(target.model, method="smc", num_samples=400, seed=100 * seed + k) for k in range(20)
    ]
    misses = np.array([run.log_evidence - target.log_evidence for run in runs])
    errors = np.array([run.log_evidence_error for run in runs])
    ratio = np.sqrt((misses**2).mean() / (errors**2).mean())
    print(f"misses over errors: {ratio:.2f}; largest miss {abs(misses).max():.2f}")
    assert 0.5 < ratio < 1.7


def test_smc_with_few_particles_asks_for_more(seed):
    with pytest.warns(pp.ConvergenceWarning) as caught:
        pp.sample(targets.regression().model, method="smc", num_chains=3, num_samples=5, seed=seed)
    assert {warning.filename for warning in caught} == {__file__}
    assert all("num_warmup" not in str(warning.message) for warning in caught)
    assert any("particles" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "prior",
    [dist.ImproperUniform(dist.constraints.real, (), ()), dist.Normal(0.0, 1.0).mask(False)],
    ids=["improper", "masked"],
)
def test_smc_refuses_a_prior_that_it_cannot_draw_from(prior):
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("theta", prior), 1.0), obs=torch.tensor(0.0))

    with pytest.raises(ValueError, match="'theta' is improper"):
        sample(model, method="smc")
