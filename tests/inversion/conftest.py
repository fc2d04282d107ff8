import pytest


@pytest.fixture
def filters_only(monkeypatch):
    """Every number gets a linear filter, which is instant, for tests of what surrounds the fit."""
    monkeypatch.setattr("ppmodels.inversion.filters.Filter.is_enough", lambda *_: True)
