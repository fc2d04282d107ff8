"""From the user's labels to class indices. Unlike a classifier's data, they may all be alike."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d


def encode_labels(y: Any, rows: int, classes: Any = None) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The sorted classes, and each row's index among them."""
    if np.any(pd.isna(np.asarray(y, dtype=object))):
        raise ValueError("y contains NaN or a missing value.")
    y = column_or_1d(np.asarray(y))
    if len(y) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(y)}.")
    check_classification_targets(y)
    known = np.unique(y if classes is None else classes)
    if classes is None and len(known) == 1:
        known = _with_its_opposite(known)
    if len(known) < 2:
        raise ValueError(
            f"There is only the label {known.tolist()}. Name them all, as in classes=['no', 'yes']."
        )
    if strangers := set(y.tolist()) - set(known.tolist()):
        raise ValueError(f"y has the label {strangers.pop()!r}, which is not in {known.tolist()}.")
    return known, np.searchsorted(known, y)


def _with_its_opposite(only: NDArray[Any]) -> NDArray[Any]:
    """A lone ±1 means the classes −1 and 1; a lone 0 or truth value means 0 and 1."""
    if only.dtype.kind not in "biuf" or only[0] not in (-1, 0, 1):
        return only
    is_signed = only.dtype.kind in "if" and only[0] != 0
    return np.array([-1 if is_signed else 0, 1]).astype(only.dtype)
