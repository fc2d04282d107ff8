import os

import pytest


def _seeds():
    first, _, last = os.environ.get("PPMODELS_TEST_SEEDS", "0").partition("-")
    return range(int(first), int(last or first) + 1)


@pytest.fixture(params=_seeds(), ids="seed{}".format)
def seed(request):
    """A seed that any value must pass with: PPMODELS_TEST_SEEDS=7 picks one, 0-19 sweeps."""
    return request.param
