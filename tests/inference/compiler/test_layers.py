"""Torch's layers on each back end, against torch: every element of the result, and the gradient."""

import pytest
import torch
import torch.nn.functional as F
from compiled import assert_like_torch, eager, native, normal, weighted
from layers import FAMILIES, LAYER_CASES, Draw, as_in_a_model, of_module
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import ppmodels as pp
from ppmodels.inference.density.torch_backend import TorchDensity

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def assert_native(function, shapes):
    assert_like_torch(
        as_in_a_model(function), *shapes, reference=function, chains=2, tolerance=1e-7
    )


def assert_in_torch(function, shapes):
    """In float32, which takes torch's fused kernels, and often enough to be replayed."""
    total, size = weighted(function, shapes)
    points = normal(2, size)
    density = TorchDensity(as_in_a_model(total), points[0].float())
    found = [density(points.float()) for _ in range(4)][-1]
    for x, expected in zip(found, eager(total, points), strict=True):
        torch.testing.assert_close(x.double(), expected, rtol=0, atol=1e-3 * expected.abs().max())


@pytest.mark.parametrize("name", LAYER_CASES)
def test_layers_match_torch(name):
    assert_native(*LAYER_CASES[name]())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name",
    ["LSTM layers", "GRU layers", "packed 1", "cells", "encoder_layer", "normalisation", "bags"],
)
def test_fused_layers_run_under_vmap_in_silence(name, capfd):
    assert_in_torch(*LAYER_CASES[name]())
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("ignore::ppmodels.FallbackWarning")
def test_a_density_that_cannot_be_recorded_for_many_chains_goes_on():
    def unpacked(x):
        return unpack_sequence(pack_sequence([x[0, :1], x[1]], enforce_sorted=False))

    assert_in_torch(unpacked, [(2, 3, 2)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 13))
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_match_torch_at_random_shapes(family, seed):
    assert_native(*family(Draw(seed)))
    if seed <= 4:
        assert_in_torch(*family(Draw(seed)))


def test_the_first_of_equal_maxima_takes_the_gradient():
    total, size = weighted(
        lambda x: [F.max_pool2d(x, 3, 2, 1), F.adaptive_max_pool1d(x[0], 4)], [(2, 3, 5, 6)]
    )
    points = normal(3, size).round()
    torch.testing.assert_close(native(total, points[0])(points), eager(total, points))


def test_recurrent_weights_may_be_sums():
    def function(x, h, *weights):
        sums = [w + w.sin() for w in weights]
        return torch.gru(x, h + h.sin(), sums, True, 1, 0.0, False, False, False)[0]

    assert_native(function, [(3, 4, 2), (1, 4, 3), (9, 2), (9, 3), (9,), (9,)])


def test_layers_run_inside_the_step_of_a_scan():
    gru, shapes = of_module(nn.GRU(2, 2), (3, 65, 2))

    def function(x, filters, *weights):
        def step(h, shift):
            return F.conv1d(gru(h + shift, *weights)[0], filters, groups=65), None

        return pp.scan(step, x, normal(2))[0]

    assert_native(function, [shapes[0], (65, 1, 1), *shapes[1:]])


def test_a_product_too_large_for_the_cache_is_taken_in_parts():
    assert_native(lambda x, w: (x @ w).sin().sum(1), [(67, 21, 50), (50, 130)])


def test_a_few_wide_rows_match_torch_in_blocks():
    lstm, shapes = of_module(nn.LSTM(2, 2, batch_first=True), (13, 1, 40, 40))

    def function(x, filters, *weights):
        return lstm(F.max_pool2d(F.conv2d(x, filters), 4).flatten(2).mT[..., ::4], *weights)

    assert_native(function, [shapes[0], (8, 1, 3, 3), *shapes[1:]])


def test_gelu_in_float32_is_right_to_rounding():
    x = torch.linspace(-9, 9, 201)
    total, _ = weighted(F.gelu, [x.shape])
    z = torch.cat([x, torch.ones(201)])[None]
    found, expected = native(total, z[0])(z)[1], eager(total, z.double())[1]
    torch.testing.assert_close(found.double(), expected, rtol=3e-7, atol=6e-7)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.GRU(64, 64), (64, 64, 64)), (nn.Conv1d(64, 64, 1), (64, 64, 64))],
    ids=["GRU", "convolution"],
)
@pytest.mark.slow
def test_other_axes_as_long_as_the_rows_are_not_taken_for_them(layer, shape):
    function, shapes = of_module(layer, shape)
    assert_native(lambda x, *weights: function(x, *(0.2 * w for w in weights)), shapes)
