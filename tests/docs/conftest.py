import matplotlib.pyplot as plt
import pytest

import ppmodels as pp
from ppmodels.inference.networks import committee


@pytest.fixture(params=["short", pytest.param("full", marks=pytest.mark.slow)])
def lengths(request, monkeypatch):
    """Examples run twice: with shorter defaults in `make test`, and as they are in `make studies`.

    Only this file shortens them. What an example sets for itself is kept.
    """
    if request.param == "short":
        monkeypatch.setattr(committee, "_LITTLE_WORK", 0)
        monkeypatch.setattr(committee, "_MOST_WORK", 0)
        monkeypatch.setattr("ppmodels.estimators.methods.CHAINS", 8)
        monkeypatch.setattr("ppmodels.inversion.factors._DRAWS", 32)
        monkeypatch.setattr("ppmodels.comparison.baselines.TREES", 25)
        monkeypatch.setattr("ppmodels.comparison.learners._ROUNDS", (8,))
        monkeypatch.setattr("ppmodels.comparison.folds._DEFAULT_FOLDS", 2)
        monkeypatch.setitem(pp.studies.calibration.__kwdefaults__, "runs", 2)
        monkeypatch.setitem(pp.studies.samplers.__kwdefaults__, "gradients", 60_000)
    return request.param


@pytest.fixture
def roughly(lengths, monkeypatch):
    """Shorter still, for an example that only has to run."""
    if lengths == "short":
        monkeypatch.setattr(committee, "MEMBERS", 64)
        monkeypatch.setattr("ppmodels.estimators.methods.CHAINS", 4)
        monkeypatch.setattr("ppmodels.estimators.methods.RESTARTS", 2)
        monkeypatch.setattr("ppmodels.inference.networks.modes._MOST_MOVES", 1)
        monkeypatch.setattr("ppmodels.inference.networks.modes._MOST_ROUNDS", 2)


@pytest.fixture
def fresh_start(lengths, empty_folder, own_random_state):
    """What a reader has: an empty folder, and no names but the example's own."""
    yield {"__name__": "__main__"}
    plt.close("all")
