"""Random graphs against torch, and what must not change a kernel or its results."""

import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from compiled import assert_like_torch, eager, native, normal, weighted

from ppmodels.inference.compiler.runtime import program
from ppmodels.inference.density.backends import build_density
from ppmodels.inference.density.torch_backend import TorchDensity

LENGTHS = [0, 1, 1, 2, 3, 3, 5, 64, 64, 70, 101]


def random_program(seed):
    """A function and its arguments' shapes. Its choices depend on the seed and on shapes alone."""
    rng = np.random.default_rng(seed)
    lengths = rng.choice(LENGTHS, 3)
    shapes = [tuple(rng.choice(lengths, rng.integers(4)).tolist()) for _ in range(3)]
    shapes = [shape[: 2 + (np.prod(shape) < 6000)] for shape in shapes] + [(2,)]

    def program(*args):
        rng, values = np.random.default_rng([seed, 1]), list(args)
        for _ in range(14):
            x = values[-1 - min(rng.geometric(0.4) - 1, len(values) - 1)]
            y = _operation(rng, x, values[rng.integers(len(values))], int(rng.choice(lengths)))
            values.append(y if y.numel() < 30_000 else y.mean(0))
        return values[-4:]

    return program, shapes


def _fitted(rng, y, shape):
    """y, cut down or reduced until it broadcasts to the shape."""
    y = y.permute(rng.permutation(y.ndim).tolist())
    while y.ndim > len(shape):
        y = y.sum(0) / 8
    for k in range(-y.ndim, 0):
        if y.shape[k] != shape[k]:
            y = y.narrow(k, 0, shape[k]) if y.shape[k] > shape[k] else y.sum(k, True) / 8
    return y


def _operation(rng, x, y, length):
    if not x.ndim:
        return x * y
    axis = int(rng.integers(x.ndim))
    size, other = x.shape[axis], _fitted(rng, y, x.shape)
    index = torch.tensor(rng.integers(max(size, 1), size=length * (size > 0)))
    start, step = int(rng.integers(size // 2 + 1)), int(rng.integers(1, 3))
    part = (*[slice(None)] * axis, slice(start, None, step))
    constant = torch.tensor(rng.standard_normal(x.shape))

    def written():
        z = x.clone()
        z[part] += _fitted(rng, y, z[part].shape).sin()
        z.transpose(0, axis)[:1] = 0.5
        return z

    choices = [
        lambda: (x + other).tanh(),
        lambda: x * other,
        lambda: x * constant - other,
        lambda: x / (1 + other * other),
        lambda: torch.where(constant > 0, x, other.cos()),
        lambda: x.sum(axis, bool(step - 1)) / 8,
        lambda: (x * other).sum(axis) / 8,
        lambda: (x - x.sum(axis, True) / 70).sin(),
        lambda: x.logsumexp(axis) if size else x,
        lambda: x.amax(axis, True) if size else x,
        lambda: x.softmax(axis),
        lambda: x.cumsum(axis) / 8,
        lambda: x.transpose(0, axis),
        lambda: x.flip(axis) * x,
        lambda: x[part],
        lambda: x.select(axis, start) if size else x,
        lambda: x.flatten(axis),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.unsqueeze(axis).expand(*x.shape[:axis], length, *x.shape[axis:]),
        lambda: torch.cat([x, other.expand(x.shape)[part]], axis),
        lambda: x.index_select(axis, index),
        lambda: x.index_add(axis, index, x.index_select(axis, index.flip(0)).sin()),
        lambda: x @ torch.tensor(rng.standard_normal((x.shape[-1], length))) / 8,
        lambda: x @ _fitted(rng, y, (x.shape[-1], length)).expand(x.shape[-1], length) / 8,
        lambda: x.mT @ x.tanh() / 8 if x.ndim > 1 else x[:, None] * x,
        lambda: x * x.mT if x.ndim > 1 and x.shape[-1] == x.shape[-2] else -x,
        lambda: x.diagonal() if x.ndim > 1 else x.roll(1),
        written,
    ]
    return choices[rng.integers(len(choices))]()


def numbers(start, usual, in_all):
    """The first few always run, and the rest with the studies."""
    later = range(start + usual, start + in_all)
    return [*range(start, start + usual), *(pytest.param(k, marks=pytest.mark.slow) for k in later)]


@pytest.mark.long
@pytest.mark.parametrize("number", numbers(0, 30, 100))
def test_random_graphs(number, seed):
    program, shapes = random_program(1000 * seed + number)
    assert_like_torch(program, *shapes, chains=1 + number % 6, tolerance=1e-8)


@pytest.mark.parametrize("number", numbers(100, 8, 25))
def test_random_graphs_on_the_torch_back_end(number, seed):
    function, size = weighted(*random_program(1000 * seed + number))
    density, points = TorchDensity(function, normal(size, seed=1)), normal(2, size)
    for _ in range(4):  # the later calls are replayed
        torch.testing.assert_close(density(points), eager(function, points))


def network(rows, seed=0, dtype=torch.float64):
    x, y = normal(rows, 3, seed=seed, dtype=dtype), normal(rows, seed=seed + 1, dtype=dtype)

    def log_likelihood(z):
        mean = (x @ z[:15].view(3, 5)).tanh() @ z[15:20]
        return -((y - mean).square() * z[20].exp()).log1p().sum(dtype=torch.float64)

    return log_likelihood


@pytest.mark.parametrize("rows", [1, 63, 64, 96, 97, 193])
def test_rows_that_do_not_fill_a_block_and_chains_that_do_not_fill_a_vector(rows):
    density = native(network(rows), normal(21))
    for chains in (1, 3, 8, 17):
        z = normal(chains, 21)
        torch.testing.assert_close(density(z), eager(network(rows), z))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("target", [16, 64, "baseline"])
def test_other_processors(monkeypatch, target, dtype):
    if target != "baseline":
        other = replace(program.host(), vector_bytes=target)
    elif platform.machine() in ("x86_64", "AMD64"):
        other = replace(program.host(), cpu="x86-64", features="", vector_bytes=16)
    else:
        pytest.skip("needs an x86 processor")
    monkeypatch.setattr(program, "host", lambda: other)

    def function(z):
        return network(101, dtype=dtype)(z) + (z.exp().lgamma() + z.floor() * z.expm1()).sum()

    z, tolerance = normal(19, 21, dtype=dtype), 3000 * torch.finfo(dtype).eps
    found = native(function, z[0])(z)
    torch.testing.assert_close(found, eager(function, z), rtol=tolerance, atol=tolerance)


def test_results_do_not_depend_on_threads():
    density, z, before = native(network(5000), normal(21)), normal(37, 21), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 1, 2, 5):
            torch.set_num_threads(threads)
            results.append(density(z))
    finally:
        torch.set_num_threads(before)
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    assert density(z[20:21])[0] == results[0][0][20]


def test_callers_in_several_threads_get_their_own_results():
    density, z, before = native(network(70), normal(21)), normal(64, 21), torch.get_num_threads()
    expected = eager(network(70), z)

    def call(chains):
        for _ in range(30):
            torch.testing.assert_close(density(z[:chains]), tuple(x[:chains] for x in expected))

    try:
        torch.set_num_threads(3)
        with ThreadPoolExecutor(4) as callers:
            list(callers.map(call, range(1, 65, 7)))
    finally:
        torch.set_num_threads(before)


def test_folds_share_one_kernel_and_one_size_of_workspace():
    z = normal(2, 21)
    first = native(network(200), z[0])
    builds = program.machine_code.cache_info().misses
    for rows in (201, 333, 50_000):
        density = native(network(rows, seed=rows), z[0])
        torch.testing.assert_close(density(z), eager(network(rows, seed=rows), z))
        assert density.program.workspace == first.program.workspace
    assert program.machine_code.cache_info().misses == builds
    torch.testing.assert_close(first(z), eager(network(200), z))


def test_float32_terms_are_added_up_in_float64():
    z = normal(3, 21, dtype=torch.float32)
    values = native(network(100_000, dtype=torch.float32), z[0])(z)[0]
    torch.testing.assert_close(values, eager(network(100_000), z.double())[0], rtol=0, atol=0.03)


@pytest.mark.parametrize(("rows", "width"), [(5, 2), (5, 7), (101, 3), (101, 70)])
@pytest.mark.parametrize(
    "term",
    [
        lambda x, centre, weight: ((x - centre) * weight).square().sum(-1),
        lambda x, centre, weight: (-(x + centre) * (weight - x) - centre).sum((0, 2)),
        lambda x, centre, weight: (weight[:, :1] * (x - centre) * x).sum(-1),
    ],
)
def test_arithmetic_on_broadcast_operands_is_summed_in_registers(term, rows, width):
    assert_like_torch(term, (rows, 1, width), (5, width), (5, width))


def test_the_differences_in_a_squared_distance_are_never_stored():
    x = normal(60, 1, 50)
    distances = native(lambda z: (x - z.view(40, 50)).square().sum(-1).sqrt().sum(), normal(2000))
    assert distances.program.workspace < 8 * distances.program.lanes * 60 * 40 * 50 / 8


def test_code_for_few_chains_has_no_more_lanes_than_it_needs_and_the_same_answers(monkeypatch):
    wide = replace(program.host(), vector_bytes=64)
    monkeypatch.setattr(program, "host", lambda: wide)
    function, z = network(20, dtype=torch.float32), normal(11, 21, dtype=torch.float32)
    usual, narrow = (build_density(function, z[:3], "native", chains) for chains in (None, 8))
    assert (usual.program.lanes, narrow.program.lanes) == (16, 8)
    torch.testing.assert_close(narrow(z), usual(z), rtol=0, atol=0)
