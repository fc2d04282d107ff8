"""Torch's layers in machine code, against torch: every element of the result, and the gradient."""

import pytest
from compiled import assert_like_torch
from layers import FAMILIES, LAYER_CASES, Draw

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("name", LAYER_CASES)
def test_layers_match_torch(name):
    function, shapes = LAYER_CASES[name]()
    assert_like_torch(function, *shapes, chains=2, tolerance=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 17))
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_match_torch_at_random_shapes(family, seed):
    function, shapes = family(Draw(seed))
    assert_like_torch(function, *shapes, chains=2, tolerance=1e-7)
