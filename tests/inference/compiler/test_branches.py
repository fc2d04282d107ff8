"""Python's checks and branches on latent values, and a user's own backward pass, run natively."""

import math
import warnings

import pytest
import torch
from compiled import eager, native, normal

import ppmodels as pp
from ppmodels.inference.compiler.trace import trace_paths
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.errors import NotTraceable

Z = torch.tensor(
    [[-1.5, 0.3], [0.4, -0.2], [2.5, 1.0], [-0.1, -3.0], [0.7, 0.9]], dtype=torch.float64
)


def branches(z):
    return z[0].log() if z[0] > 0 else (-z[0]).sqrt() * z[1]


def branches_rarely(z):
    if z[0].item() > 2:
        warnings.warn(f"{z[0].item():.2f} is far out", stacklevel=1)
        return z.sum()
    return -z.square().sum()


def compares(z):
    is_positive = torch.equal(z.sign(), torch.ones_like(z))
    return max(z[0], z[1]) ** 2 if is_positive or torch.allclose(z, z + 1) else z.prod()


def retries(z):
    for jitter in (0.0, 1.0, 10.0):
        factor, failed = torch.linalg.cholesky_ex(z.diag() + jitter * torch.eye(2))
        if not failed.any():
            break
    return factor.sum()


def decomposes_rarely(z):
    return (
        torch.linalg.eigvalsh(torch.eye(3).double() + (z[0] - 2).sqrt())[-1]
        if z[0] > 2
        else z.sum()
    )


def checks_two_answers(z):
    first, second = bool(z[0] > 0.5), bool(z[1] > 0.5)
    assert first == second
    return z.sin().sum()


@pytest.mark.parametrize(
    "function",
    [branches, branches_rarely, compares, retries, decomposes_rarely, checks_two_answers],
)
def test_each_chain_takes_its_own_branch(function):
    density = native(function, Z[1])  # and no warning comes from a branch that was only explored
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(density(Z), eager(function, Z))


def asserts(z):
    assert z[0] < 2, f"too large: {z}"
    return z.sin().sum()


def raises(z):
    if (z > 2).any():
        raise ValueError(f"The largest is {z.max().item():.3f}.")
    return z.sin().sum() if z[1] > 0 else z.sum()


def asserts_in_a_loop(z):
    total = z[1]
    for step in torch.linspace(0, 1, 20):
        if step * z[0] >= 2:
            raise RuntimeError("Too large.")
        total = 0.9 * total + step
    return total


def asserts_in_a_scan(z):
    def step(total, x):
        assert x * z[0] < 2
        return 0.9 * total + x, None

    return pp.scan(step, z[1], torch.linspace(0, 1, 5, dtype=z.dtype))[0]


def asserts_eagerly(z):
    return asserts(z) + 0 * int(z[0])


@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
@pytest.mark.parametrize(
    "function", [asserts, raises, asserts_in_a_loop, asserts_in_a_scan, asserts_eagerly]
)
def test_the_density_is_zero_where_a_check_fails(function):
    passes = [0, 1, 3, 4]
    density = build_density(function, Z[passes[1:]], "auto")
    values, gradients = density(Z)
    assert density.backend == ("eager" if function is asserts_eagerly else "native")
    assert values[2] == -math.inf
    torch.testing.assert_close((values[passes], gradients[passes]), eager(function, Z[passes]))


def test_a_check_in_a_loop_is_explored_once():
    runs = []
    trace_paths(lambda z: runs.append(z) or asserts_in_a_loop(z), Z[0])
    assert len(runs) == 2


def has_a_broken_branch(z):
    return z[5] if z[0] > 2 else z.sum()


def chooses_in_a_scan(z):
    return pp.scan(lambda total, x: (total + x if total > 0 else x, None), z[0], z)[0]


def counts_up(z):
    while z[0] < 3:
        z = z + 1
    return z.sum()


def misuses_torch_in_a_branch(z):
    return torch.distributions.Categorical(logits=z[0]).entropy() if z[0] > 2 else z.sum()


def compares_selections(z):
    return z.sum() if torch.equal(z[z > 2], z[z > 2].abs()) else z.prod()


@pytest.mark.parametrize(
    "function",
    [
        has_a_broken_branch,
        misuses_torch_in_a_branch,
        compares_selections,
        chooses_in_a_scan,
        counts_up,
    ],
)
def test_a_branch_that_cannot_be_followed_is_not_taken_for_a_rejection(function):
    with pytest.raises(NotTraceable):
        native(function, Z[1])


def test_a_branch_may_be_a_jump_but_a_check_is_not():
    assert build_density(compares, Z[:3], "native").may_jump
    assert not build_density(asserts, Z[[0, 1, 3]], "native").may_jump


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, name):
        ctx.save_for_backward(x, scale)
        return (x > 0).to(x.dtype), x * scale

    @staticmethod
    def backward(ctx, of_step, of_product):
        x, scale = ctx.saved_tensors
        return of_step * x.cos() + of_product * scale, 3 * of_product * x, None


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, g):
        return (g * ctx.saved_tensors[0]).clamp(-1, 1)


clipped = Clipped.apply


def test_a_users_function_keeps_its_own_backward_pass():
    def function(z):
        step, product = StraightThrough.apply(z, z[0], "name")
        last, _ = pp.scan(lambda carry, x: (clipped(x - carry), None), z[0], z)
        return (step * product.sin()).sum() + (clipped(z) * z).sum() + last

    with pytest.warns(UserWarning, match="not the derivative"):
        density = build_density(function, Z[:3], "native")
    torch.testing.assert_close(density(Z), eager(function, Z))
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


def test_a_density_that_depends_on_the_sign_of_an_eigenvector_is_left_to_torch():
    def function(z):
        return torch.linalg.eigh(z.diag() + z[0].cos())[1][0, 0]

    with pytest.warns(pp.FallbackWarning, match="signs of eigenvectors"):
        assert build_density(function, normal(3, 2), "auto").backend == "torch"
