from collections import namedtuple

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppmodels as pp

State = namedtuple("State", "position")
X, FAR = torch.linspace(1, 2, 6), torch.full([6], 100.0)  # data that no run may be fitted to


class FromThePrior(pp.Sampler):
    def init(self, density, position):
        return State(position)

    def step(self, density, state, noise):
        return State(noise.normal)


def line(x, y=None):
    a, b = (pyro.sample(name, dist.Normal(0.0, 1.0)) for name in "ab")
    pyro.deterministic("total", a + b)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(a + b * x, 0.05), obs=y)


def calibrate(model, *args, **settings):
    return pp.studies.calibration(model, *args, progress=False, **settings)


@pytest.mark.long
def test_an_exact_method_passes_on_data_that_replace_the_given_ones():
    result = calibrate(line, X, FAR, method="laplace", runs=6, num_chains=2, num_samples=100)
    assert result.is_calibrated
    assert list(result.ranks.columns) == ["a", "b", "total", "log likelihood"]
    assert result.ranks.shape[0] == 6 and (result.ranks.nunique() > 3).all()


@pytest.mark.long
def test_a_sampler_that_ignores_the_data_fails_by_the_likelihood_alone():
    result = calibrate(line, X, FAR, method=FromThePrior(), runs=5, num_warmup=0, sites="a")
    assert dict(result.to_frame()["draws_are"]) == {"a": "", "log likelihood": "too low"}


def weighted(y):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    pyro.factor("penalty", -(mean**4))
    pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def flat(y):
    mean = pyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
    pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((weighted, FAR[0]), "'penalty' is a factor"),
        ((flat, FAR[0]), "'mean' cannot be drawn"),
        ((line, X), "observes nothing"),
    ],
)
def test_a_model_that_cannot_be_simulated_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        calibrate(*call)


def counts_in_groups(y):
    """Centred, with counts for data and a summed-out latent."""
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    with pyro.plate("groups", len(y)):
        effect = pyro.sample("effect", dist.Normal(1.0, spread))
        is_quiet = pyro.sample("is_quiet", dist.Bernoulli(0.2), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Poisson((effect - 2 * is_quiet).exp()), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nuts", "mams"])
def test_our_exact_samplers_are_calibrated(method):
    assert calibrate(counts_in_groups, torch.zeros(4), method=method, runs=60).is_calibrated
