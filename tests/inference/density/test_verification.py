"""A build is checked where its gradient can be computed."""

import torch

from ppmodels.inference.density.backends import build_density
from ppmodels.inference.density.verification import Reference


def steep(z):
    """A residual over a tiny noise, with the weight of a batch that stands for many rows."""
    return -1e6 * (z[0] / (-z[1]).exp()).square().double()


def test_a_gradient_that_overflows_is_judged_nearer_to_zero():
    points = torch.tensor([[1.0, 1.0], [1.0, 40.0]])
    assert not torch.func.grad(steep)(points[-1]).isfinite().all()
    reference = Reference(steep, points)
    assert reference.gradient.isfinite().all()
    assert reference.disagreement(build_density(steep, points, "native")) is None
    assert reference.disagreement(build_density(lambda z: 2 * steep(z), points, "native"))
