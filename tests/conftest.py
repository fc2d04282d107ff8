import gc
import os
import signal

import pytest
import torch


def pytest_collection_finish():
    """The libraries' million objects are here to stay, so the collector need not visit them."""
    gc.freeze()
    gc.set_threshold(20_000)


def _seeds():
    first, _, last = os.environ.get("PPMODELS_TEST_SEEDS", "0").partition("-")
    return range(int(first), int(last or first) + 1)


@pytest.fixture(params=_seeds(), ids="seed{}".format)
def seed(request):
    """A seed that any value must pass with: PPMODELS_TEST_SEEDS=7 picks one, 0-19 sweeps."""
    return request.param


@pytest.fixture
def own_random_state(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ctrl_c_raises():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def small_forests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ppmodels.comparison.baselines.TREES", 25)
        patch.setattr("ppmodels.comparison.learners._ROUNDS", (8,))
        yield
