"""Checks of the arguments that several plots take."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ppmodels.frames import as_pandas
from ppmodels.tables.targets import checked_target, class_numbers


def check_kind(estimator: Any, *kinds: str) -> str:
    """Which of `kinds`, "classifier" or "regressor", this fitted estimator of ours is."""
    from sklearn.base import is_classifier
    from sklearn.utils.validation import check_is_fitted

    from ppmodels.estimators.base import Estimator

    if isinstance(estimator, Estimator):
        kind = "classifier" if is_classifier(estimator) else "regressor"
        if kind in kinds:
            check_is_fitted(estimator)
            return kind
    wanted = " or ".join(f"pp.{kind.title()}" for kind in kinds)
    raise TypeError(f"This plot needs a fitted {wanted}, not a {type(estimator).__name__}.")


def takes_tables(estimator: Any) -> bool:
    return _what_is_no_table(estimator) is None


def check_takes_tables(estimator: Any) -> None:
    if things := _what_is_no_table(estimator):
        raise ValueError(f"{things} have no features to draw against; only a table does.")


def _what_is_no_table(estimator: Any) -> str | None:
    from ppmodels.process.sequences import SequenceProcess
    from ppmodels.processes.module import Module

    process, shape = estimator.process_, estimator.sizes_.shape
    if shape and len(shape) > 1:
        return f"Rows of shape {shape}"
    if isinstance(process, Module) and process.takes_tokens():
        return "Tokens"
    return "Sequences" if isinstance(process, SequenceProcess) else None


def row_classes(classifier: Any, X: Any, y: Any) -> NDArray[np.intp]:
    """Each row's place in `classes_`."""
    return class_numbers(_checked(X, y).ravel(), classifier.classes_)


def check_target(estimator: Any, target: int) -> None:
    targets = estimator.sizes_.targets or 1
    if not isinstance(target, Integral) or not 0 <= target < targets:
        raise ValueError(f"target must be a position from 0 to {targets - 1}, not {target!r}.")


def target_values(regressor: Any, X: Any, y: Any) -> NDArray[np.float64]:
    """y as (rows, targets)."""
    values = _checked(X, y).astype(float)
    values = values.reshape(len(values), -1)
    if values.shape[1] != (targets := regressor.sizes_.targets or 1):
        raise ValueError(f"y has {values.shape[1]} columns, but in training it had {targets}.")
    return values


def _checked(X: Any, y: Any) -> NDArray[Any]:
    return checked_target(y, len(as_pandas(X)), "A plot", vectors=True)
