"""SMC's evidence and its error bar, under priors that are vague or sparse."""

import pyro
import pyro.distributions as dist
import pytest
import torch
import vague_priors as priors
from targets import sample

import ppmodels as pp


def case(make, *args, mark=()):
    return pytest.param(make, args, id=f"{make.__name__}{args}", marks=mark)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")
@pytest.mark.parametrize(
    ("make", "args"),
    [
        case(priors.precisions, 1),
        case(priors.chance, 3),
        case(priors.shares, [20, 10, 0]),
        case(priors.correlation, 5, 1.0),
        case(priors.wide_normals, 2, 1e6),
        case(priors.means_and_precisions, 1, mark=pytest.mark.long),
    ],
)
def test_a_few_particles_give_the_evidence_within_its_error(make, args, seed):
    model, exact = make(*args)
    posterior = pp.sample(model, method="smc", num_samples=200, seed=seed, progress=False)
    assert posterior.log_evidence_error < 0.3
    assert abs(posterior.log_evidence - exact) < 5 * posterior.log_evidence_error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "args"),
    [
        case(priors.precisions, 4),
        case(priors.chance, 0),
        case(priors.shares, [5, 0, 0, 3, 1, 0, 9, 0]),
        case(priors.correlation, 2, 0.01),
        case(priors.means_and_precisions, 3),
    ],
)
def test_the_default_run_is_close_and_has_no_doubt(make, args, seed):
    model, exact = make(*args)
    posterior = sample(model, method="smc", seed=seed)
    assert abs(posterior.log_evidence - exact) < min(0.25, 5 * posterior.log_evidence_error)


@pytest.mark.long
def test_particles_that_stick_in_a_funnel_are_reported(seed):
    def model():
        spread = pyro.sample("spread", dist.LogNormal(0.0, 4.0))
        own = pyro.sample("own", dist.Normal(0.0, spread).expand([12]).to_event(1))
        pyro.sample("y", dist.Normal(own.mean(), 1.0), obs=torch.tensor(0.0))

    with pytest.warns(pp.ConvergenceWarning) as caught:
        pp.sample(model, method="smc", num_samples=50, seed=seed, progress=False)
    assert any("hardly moved" in str(warning.message) for warning in caught)
