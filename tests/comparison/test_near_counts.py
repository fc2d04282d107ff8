"""A target that is a count in all but a few rows."""

import numpy as np
import pytest

import ppmodels as pp


@pytest.mark.long
def test_a_test_row_that_is_no_count_is_still_scored():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 2)), rng.negative_binomial(2, 0.3, 120).astype(float)
    y[-1] = 2.5
    result = pp.compare(
        pp.Network(2), X[:100], y[:100], test=(X[100:], y[100:]), methods="map", progress=False
    )
    assert abs(result.methods["map"].log_loss - result.methods["mean"].log_loss) < 0.3
