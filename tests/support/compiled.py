"""Compile torch functions with no verification in the way, and compare them with eager torch."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ppmodels.inference.compiler.contract import DrawRequest, Streams
from ppmodels.inference.compiler.ir.sums import simplified
from ppmodels.inference.compiler.native import NativeDensity
from ppmodels.inference.compiler.trace import trace_paths


def native(function, example):
    value, variable = trace_paths(function, example)
    return NativeDensity(simplified(value), variable, example)


def eager(function, points):
    points = points.clone().requires_grad_()
    values = torch.stack([function(z) for z in points])
    return values.detach(), torch.autograd.grad(values.sum(), points)[0]


def normal(*shape, seed=0, dtype=torch.float64):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape), dtype=dtype)


def weighted(function, shapes):
    """Σ w · function(*x) as a function of z = (x, w): its gradient in w is the function's value."""
    sizes = [math.prod(shape) for shape in shapes]

    def results(z):
        parts = z[: sum(sizes)].split(sizes)
        result = function(*(x.view(shape) for x, shape in zip(parts, shapes, strict=True)))
        return result if isinstance(result, tuple | list) else [result]

    def total(z):
        values = results(z)
        weights = z[sum(sizes) :].split([x.numel() for x in values])
        return sum((w.view(x.shape) * x).sum() for w, x in zip(weights, values, strict=True))

    return total, sum(sizes) + sum(x.numel() for x in results(normal(sum(sizes))))


def assert_like_torch(function, *shapes, reference=None, chains=3, seed=0, tolerance=1e-9):
    """Every element of every result, and the gradient, at standard normal arguments."""
    total, size = weighted(function, shapes)
    points = normal(chains, size, seed=seed)
    expected = eager(weighted(reference or function, shapes)[0], points)
    assert expected[0].isfinite().all() and expected[1].isfinite().all()
    found = native(total, normal(size, seed=seed + 1))(points)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


class _Values(NamedTuple):
    position: torch.Tensor
    results: torch.Tensor


def elementwise(function, points):
    """`function(z)`, a list of scalars, at each point. Unlike a density, a step lets NaN out."""

    def step(density, state, noise):
        results = [x.to(points.dtype) for x in function(state.position)]
        return state._replace(results=torch.stack(results))

    state = _Values(points, points.new_zeros(len(points), len(function(points[0]))))
    runner = native(torch.sum, points[0]).runner(step, state, (0, 0))
    streams = Streams(np.random.SeedSequence(0), len(points))
    return runner(state, DrawRequest(1, 1, [], streams, lambda done: None))[0].results
