"""Arrays of any shape as the rows of a comparison."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppmodels import limits
from ppmodels.process.contract import Process
from ppmodels.processes.module import Module
from ppmodels.tables.arrays import as_array, as_tensor

_MOST_COUNTED_TOKENS = 500
_MOST_POSITION_FEATURES = 2000


def check_arrays(X: Any, X_test: Any) -> NDArray[Any]:
    """The training and then the test rows, with their values unchanged."""
    parts = [as_array(X)]
    if len(parts[0]) < 2:
        raise ValueError("The training data need at least two rows.")
    if X_test is not None:
        try:
            parts.append(as_array(X_test))
        except ValueError as error:
            raise ValueError(f"In the test data: {error}") from None
        if parts[1].shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"The test rows have the shape {parts[1].shape[1:]}, but the training rows have "
                f"{parts[0].shape[1:]}."
            )
    limits.check_held(sum(map(len, parts)), parts[0][0].size)
    joined = np.concatenate(parts)
    return joined.astype(np.float32) if joined.dtype == np.float16 else joined  # for pandas


def as_columns(X: Any) -> pd.DataFrame | None:
    """The table that X is, if it is one."""
    if isinstance(X, pd.DataFrame):
        return X
    return pd.DataFrame(X, copy=False).rename(columns=str) if X.ndim == 2 else None


def hold_tokens(X: Any, processes: Sequence[Process]) -> bool:
    """Whether some module looks the values up in an embedding, so that their size means nothing."""
    modules = [process for process in processes if isinstance(process, Module)]
    return any(each.takes_tokens(as_tensor(as_array(X[:8]))) for each in modules)


def summarise_tokens(X: Any, training: NDArray[Any]) -> NDArray[np.float64]:
    """For the baselines: how often each common token occurs and, in short rows, where."""
    tokens = np.asarray(X).reshape(len(X), -1)
    known, counts = np.unique(tokens[training], return_counts=True)
    common = known[np.argsort(-counts, kind="stable")[:_MOST_COUNTED_TOKENS]]
    features = [(tokens == token).sum(1, keepdims=True) for token in common]
    if tokens.shape[1] * len(common) <= _MOST_POSITION_FEATURES:
        features += [tokens == token for token in common]
    return np.hstack(features).astype(float)
