"""A build is verified at three points near the origin. These models change further out."""

from contextlib import suppress

import pyro
import pyro.distributions as dist
import pytest
import torch

import ppmodels as pp

EYE = torch.eye(2, dtype=torch.float64)
Z = torch.tensor([[0.1, 0.2], [2.5, -9], [-9, 2.5], [-9, -9], [12, 30]], dtype=torch.float64)


def model(function):
    z = pyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), (2,)))
    pyro.factor("f", function(z))


def retried(link):
    for jitter in (0, 2, 40):
        try:
            return torch.linalg.cholesky((1 + jitter) * EYE + link * (1 - EYE)).sum()
        except RuntimeError:
            if jitter == 40:
                raise


def retries_for_each_group(z):
    return sum(retried(link) for link in z)


def retries_in_a_branch(z):
    return retried(z[1]) if z[0] < -5 else z.sum()


def suppresses(z):
    with suppress(RuntimeError):
        return torch.linalg.cholesky(EYE + z[0] * (1 - EYE)).sum()
    return z.sum()


def catches_a_singular_matrix(z):
    try:
        return torch.linalg.solve(EYE * (z[0] + 3).relu(), z).sum()
    except RuntimeError:
        return z.sum()


def catches_an_invalid_argument(z):
    try:
        return dist.Normal(0.0, z[0] + 3, validate_args=True).entropy()
    except ValueError:
        return z.sum()


def assert_agrees(function, reference):
    values, gradients = pp.log_density(model, function, backend="native")(Z)
    leaf = Z.clone().requires_grad_()
    expected = torch.stack([reference(z) for z in leaf])
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), leaf)[0])


@pytest.mark.parametrize(
    "function",
    [
        retries_for_each_group,
        retries_in_a_branch,
        suppresses,
        catches_a_singular_matrix,
        catches_an_invalid_argument,
    ],
)
@pytest.mark.long
def test_a_model_carries_on_after_an_error_that_it_catches(function):
    assert_agrees(function, function)


def test_a_matrix_exponential_keeps_the_digits_of_what_has_decayed():
    def compartments(z):
        first, second = 5 * z.abs() + torch.tensor([0, 1])
        flows = torch.stack([-first, 0 * first, first, -second]).view(2, 2)
        return torch.linalg.matrix_exp(flows)[:, 0].log().sum()

    def batemans(z):
        first, second = 5 * z.abs() + torch.tensor([0, 1])
        return (first * ((-first).exp() - (-second).exp()) / (second - first)).log() - first

    assert_agrees(compartments, batemans)


def test_a_model_that_catches_a_bad_index_runs_eagerly():
    def function(z):
        try:
            return z[(z[0] / 5).long()]
        except IndexError:
            return -z[0]

    with pytest.warns(pp.FallbackWarning, match="out of range"):
        assert pp.log_density(model, function)(Z)[0].tolist() == [0.1, 2.5, 2.5, -9, -12]


def test_a_plate_that_would_lie_along_the_states_is_refused():
    def function(z):
        k = pyro.sample("k", dist.Bernoulli(0.3))
        if z[0] > 10:
            with pyro.plate("rows", 2):
                pyro.sample("y", dist.Normal(k, 1.0), obs=EYE[0])
        return z[1] * k

    with pytest.warns(pp.FallbackWarning), pytest.raises(ValueError, match="the same plates"):
        pp.log_density(model, function)(Z)


def test_a_try_around_the_whole_run_is_not_a_retry():
    def function(z):
        return torch.linalg.cholesky(EYE + z[0].tanh() * 1.01 * (1 - EYE)).sum()

    with suppress(KeyError):  # the torch back end could not follow a branch
        density = pp.log_density(model, function, backend="torch")
    assert density(Z)[0].isfinite().tolist() == [True, True, False, False, False]


def test_a_discrete_latent_that_appears_in_a_branch_is_refused():
    def function(z):
        return z[1] * pyro.sample("k", dist.Bernoulli(0.3)) if z[0] > 10 else z[1]

    with pytest.warns(pp.FallbackWarning, match="'k' appears"):
        density = pp.log_density(model, function)
    with pytest.raises(ValueError, match="'k' appears"):
        density(Z)
