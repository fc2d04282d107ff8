"""Defensive and home-made torch code inside a model."""

import pyro
import pyro.distributions as dist
import torch
from scipy import special

from .case import N, T, X, case, counts, group, normal, positive, x, y


def seen(mean):
    pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)


@case
def cholesky_retried_with_jitter():
    kernel = torch.exp(-((x[:, None] - x) ** 2) / positive("length")) + 1e-3 * torch.eye(N)
    try:
        root = torch.linalg.cholesky(kernel)
    except RuntimeError:
        root = torch.linalg.cholesky(kernel + 1e-4 * torch.eye(N))
    seen(root @ normal("white", N))


@case
def cholesky_that_needs_its_retries():
    matrix = torch.eye(2) + normal("link", scale=2.0) * 3 * T([[0, 1], [1, 0]]).double()
    for jitter in (0.0, 2.0, 100.0):
        try:
            root = torch.linalg.cholesky(matrix + jitter * torch.eye(2))
            break
        except torch.linalg.LinAlgError:
            continue
    pyro.deterministic("root", root)
    with pyro.plate("rows", N):
        pyro.sample("y", dist.MultivariateNormal(torch.zeros(2), scale_tril=root), obs=X[:, :2])


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value.exp().log1p()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].sigmoid()


@case
def custom_autograd_function():
    rate = pyro.deterministic("rate", Softplus.apply(X @ normal("w", 3)))
    pyro.sample("y", dist.Poisson(rate).to_event(1), obs=counts)


class SquareRoot(torch.autograd.Function):
    """A solver, whose gradient comes from the implicit function theorem."""

    @staticmethod
    def forward(value):
        root = value + 1
        for _ in range(8):
            root = (root + value / root) / 2
        return root

    @staticmethod
    def setup_context(ctx, inputs, root):
        ctx.save_for_backward(root)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent / (2 * ctx.saved_tensors[0])


@case
def implicit_function():
    seen(SquareRoot.apply(positive("area")) * x)


@case
def assertions():
    scale, mean = positive("scale"), X @ normal("w", 3)
    assert scale > 0, f"the scale is {scale}"
    assert mean.shape == y.shape
    if torch.isnan(mean).any():
        raise ValueError("The mean is NaN.")
    seen(pyro.deterministic("scaled", scale * mean))


@case
def a_branch_on_a_latent():
    slope = normal("slope")
    seen(slope * x if slope > 0 else slope**2 * x)


@case
def interpolation_between_knots():
    heights, knots, at = normal("heights", 4), T([-9, -0.5, 0.5, 9]), x + normal("shift")
    right = torch.searchsorted(knots, at)
    share = (at - knots[right - 1]) / (knots[right] - knots[right - 1])
    seen(torch.lerp(heights[right - 1], heights[right], share))


@case
def totals_by_group():
    totals = torch.zeros(3).index_add(0, group, positive("parts", N))
    largest = torch.zeros(3).scatter_reduce(0, group, normal("peaks", N), "amax")
    pyro.sample("y", dist.Poisson(totals + largest).to_event(1), obs=counts[:3])


@case
def a_frozen_network_as_simulator():
    first, second = X[:4], X[:, :1].expand(N, 4) / 2
    hidden = torch.nn.functional.layer_norm(torch.einsum("ij,j->i", first, normal("c", 3)), (4,))
    seen(torch.nn.functional.linear(torch.nn.functional.silu(hidden), second))


@case
def data_from_numpy():
    table = X.numpy()
    seen(torch.from_numpy((table - table.mean(0)) / table.std(0)) @ normal("w", 3))


@case
def random_features_from_a_fixed_seed():
    frequencies = torch.randn(3, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    seen((X @ frequencies).cos() @ normal("w", 4))


@case
def generated_quantities():
    fn = dist.Poisson((normal("slope") * x).exp())
    with pyro.plate("rows", N):
        pyro.sample("y", fn, obs=counts)
    pyro.deterministic("replicated", fn.sample())


@case
def a_derivative_inside_the_model():
    place = x.clone().requires_grad_()
    height = torch.sin(normal("frequency") * place)
    seen(torch.autograd.grad(height.sum(), place, create_graph=True)[0])


class Bessel(torch.autograd.Function):
    """A black box from outside torch."""

    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return torch.as_tensor(special.j0(value.detach().numpy()))

    @staticmethod
    def backward(ctx, cotangent):
        return -cotangent * torch.as_tensor(special.j1(ctx.saved_tensors[0].detach().numpy()))


@case(backend="eager")
def black_box_with_a_gradient():
    seen(Bessel.apply(normal("frequency") * x))
