"""Save and load, and check that nothing of the fit was lost."""

from dataclasses import is_dataclass, replace

import numpy as np
import torch

import ppmodels as pp

NOT_COMPARED = {"process", "process_", "_result"}
# The first is process_. The others serve only a running comparison.
NOT_OF_A_RESULT = {"process", "restarts", "log_densities", "mode"}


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
    result = {k: v for k, v in vars(estimator._result).items() if k not in NOT_OF_A_RESULT}
    assert_same(result, {k: v for k, v in vars(twin._result).items() if k != "process"}, "result")
    return twin


def assert_same(saved, loaded, place):
    if isinstance(saved, np.generic):
        saved = saved.item()
    if isinstance(saved, pp.Posterior):
        saved, loaded = saved.__getstate__(), loaded.__getstate__()
    assert type(loaded) is type(saved), place
    if is_dataclass(saved):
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
