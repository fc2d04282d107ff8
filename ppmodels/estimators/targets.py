"""Check the y that an estimator is given."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import check_array
from sklearn.utils.validation import column_or_1d

from ppmodels.inference.errors import warn
from ppmodels.tables.cells import spellings


def checked_target(estimator: Any, y: Any, rows: int, takes_vectors: bool) -> NDArray[Any]:
    name = type(estimator).__name__
    if y is None:
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    # As objects, because NumPy turns a NaN among strings into the label "nan".
    if np.any(pd.isna(np.asarray(y, dtype=object))):
        raise ValueError("Input y contains NaN or a missing value.")
    # scikit-learn would turn pandas' nullable integers and booleans into floats.
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = np.asarray(y.iloc[:, 0])[:, None]
    elif isinstance(y, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        y = np.asarray(y)
    y = check_array(y, dtype=None, ensure_2d=False, input_name="y")
    if y.ndim == 1 or y.shape[1] == 1:
        y = column_or_1d(y, warn=not takes_vectors)
    elif not takes_vectors:
        raise ValueError(
            f"y should be a 1d array, not of shape {y.shape}: {name} with "
            f"{type(estimator.process_).__name__} takes one target."
        )
    if len(y) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(y)}.")
    return y


def warn_of_similar_labels(classes: NDArray[Any]) -> None:
    for note in note_similar_classes([label for label in classes if isinstance(label, str)]):
        warn(note, DataConversionWarning)


def note_similar_classes(classes: list[str]) -> list[str]:
    return [
        f"Labels {' and '.join(repr(str(name)) for name in names)} differ only in case or spaces, "
        "but were taken as different classes."
        for names in spellings(classes).values()
        if len(names) > 1
    ]
