"""NUTS's warm-up, on posteriors that need each of its parts."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from compiled import normal
from targets import assert_moments, sample

import ppmodels as pp

X = normal(60, 1) + 0.02 * normal(60, 12, seed=1)
Y = X.sum(1) + 0.1 * normal(60, seed=2)


def collinear(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 3.0).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 0.1), obs=y)


@pytest.mark.parametrize(
    ("full_mass", "least", "most"), [(None, 3, 9), ("low_rank", 3, 20), (False, 40, 1023)]
)
@pytest.mark.long
def test_each_metric_is_exact_and_correlations_shorten_the_trees(full_mass, least, most, seed):
    posterior = sample(collinear, X, Y, full_mass=full_mass, seed=seed)
    covariance = np.linalg.inv(100 * (X.T @ X).numpy() + np.eye(12) / 9)
    mean, sd = covariance @ (100 * X.T @ Y).numpy(), np.sqrt(covariance.diagonal())
    assert_moments(posterior.samples["w"][..., :3], mean[:3], sd[:3])
    steps, found = posterior.statistics["n_steps"], posterior.diagnostics
    assert least <= steps.mean() <= most
    assert found["gradients"] - found["warmup_gradients"] == steps.sum()
    assert found["warmup"] <= (1000 if full_mass is False else 500)


@pytest.mark.filterwarnings("ignore::ppmodels.ConvergenceWarning")
@pytest.mark.parametrize("draws", [0, 1, 27, 33, 700])
def test_a_given_length_and_depth_are_honoured(draws):
    options = {"num_warmup": draws, "max_tree_depth": 4, "full_mass": False, "progress": False}
    posterior = pp.sample(collinear, X, Y, num_samples=50, **options)
    assert posterior.diagnostics["warmup"] == draws
    assert posterior.statistics["n_steps"].max() <= 15


def two_modes(log_share, width):
    x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real_vector, (), (2,)))
    near, far = dist.Normal(0.0, 1.0).log_prob(x), dist.Normal(50.0, width).log_prob(x)
    pyro.factor("modes", torch.logaddexp(near.sum(), far.sum() + log_share))


STARTS = {"x": torch.tensor([0.0] * 6 + [50.0] * 2)[:, None].expand(8, 2)}


def test_chains_in_modes_of_equal_mass_stay_there_and_learn_their_own_widths(seed):
    with pytest.warns(pp.ConvergenceWarning, match="not mixed"):
        run = pp.sample(two_modes, 0.0, 1e-4, init_values=STARTS, seed=seed, progress=False)
    assert_moments(run.samples["x"][:6], 0, 1)
    assert_moments(run.samples["x"][6:], 50, 1e-4)
    assert run.statistics["n_steps"].mean(1).max() < 7


def test_a_thin_slanting_mode_does_not_draw_chains_from_a_round_one_of_equal_mass(seed):
    size, width = 10, 1e-6
    far, radius = torch.arange(size) % 2 * 2.0 - 1, width ** (1 - 1 / size)

    def model():
        x = pyro.sample("x", dist.ImproperUniform(dist.constraints.real_vector, (), (size,)))
        thin = size * x.mean() ** 2 + ((x - x.mean()) / width).square().sum()
        ball = ((x - far) / radius).square().sum()
        pyro.factor("modes", torch.logaddexp(-thin / 2, -ball / 2))

    starts = {"x": torch.cat([torch.zeros(4, size), far.expand(4, size)])}
    with pytest.warns(pp.ConvergenceWarning):
        run = pp.sample(model, init_values=starts, num_samples=50, seed=seed, progress=False)
    assert torch.allclose(run.samples["x"][4:].float(), far, atol=1e-3)


def test_chains_in_a_mode_with_no_mass_are_brought_out(seed):
    posterior = sample(two_modes, -40.0, 1e-4, init_values=STARTS, seed=seed)
    assert_moments(posterior.samples["x"], 0, 1)


@pytest.mark.filterwarnings("ignore:.*diverged")
def test_the_step_size_survives_a_corner_of_walls(seed):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.factor("walls", torch.where((x > 0).all(), 0.0, -torch.inf))

    posterior = pp.sample(model, seed=seed, progress=False)
    assert_moments(posterior.samples["x"], (2 / np.pi) ** 0.5, (1 - 2 / np.pi) ** 0.5)


def test_starts_whose_density_is_beyond_rounding_are_brought_in(seed):
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        pyro.sample("y", dist.Poisson((100 * x).exp()).to_event(1), obs=torch.full([2], 400.0))

    assert_moments(sample(model, seed=seed).samples["x"], np.log(399.5) / 100, 1 / 2000)


@pytest.mark.slow
@pytest.mark.parametrize("full_mass", [None, False, True, "low_rank"])
def test_each_metric_is_calibrated(full_mass):
    def logistic(x, y=None):
        scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=scale * x @ w), obs=y)

    method = pp.samplers.Nuts(full_mass=full_mass)
    result = pp.studies.calibration(
        logistic,
        X[:, :6],
        Y.gt(0).double(),
        method=method,
        runs=40,
        num_samples=200,
        progress=False,
    )
    assert result.is_calibrated
