"""Save and load, and check that nothing of the fit was lost."""

from dataclasses import is_dataclass, replace

import numpy as np
import torch

import ppmodels as pp

# process_ comes back with what each None stood for. The last two serve only a running comparison.
NOT_COMPARED = {"process", "process_", "_restarts", "_mode"}


def reloaded(estimator, path, process=None):
    estimator.save(path)
    twin = pp.load(path, process)
    assert type(twin) is type(estimator)
    assert repr(twin.process) == repr(estimator.process)
    for name in (vars(estimator) | vars(twin)).keys() - NOT_COMPARED:
        saved, loaded = getattr(estimator, name), getattr(twin, name)
        if name == "_settings":
            saved = replace(saved, backend="auto", device="cpu", n_jobs=None, progress=True)
        assert_same(saved, loaded, name)
    return twin


def assert_same(saved, loaded, place):
    if isinstance(saved, np.generic):
        saved = saved.item()
    assert type(loaded) is type(saved), place
    if is_dataclass(saved) or isinstance(saved, pp.Posterior):
        saved, loaded = vars(saved), vars(loaded)
    if isinstance(saved, dict):
        assert list(loaded) == list(saved), place
        for key in saved:
            assert_same(saved[key], loaded[key], f"{place}.{key}")
    elif isinstance(saved, list | tuple):
        for first, second in zip(saved, loaded, strict=True):
            assert_same(first, second, place)
    elif isinstance(saved, np.ndarray | torch.Tensor):
        np.testing.assert_array_equal(np.asarray(loaded), np.asarray(saved), place, strict=True)
    else:
        np.testing.assert_equal(loaded, saved, place)
