"""Decide whether the targets are classes or quantities, and encode them for fitting."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pandas.api import types

from ppmodels.tables.cells import is_real

if TYPE_CHECKING:
    from ppmodels.process.contract import Process

_MOST_NUMBERED_CLASSES = 20
_FEWEST_ROWS_PER_NUMBERED_CLASS = 3


def infer_task(targets: pd.Series, remedy: str = "Set the task") -> tuple[str, str]:
    """Return the task, and a note that says what was assumed."""
    distinct = targets.nunique()
    if types.is_bool_dtype(targets) or isinstance(targets.dtype, pd.CategoricalDtype):
        return "classify", "Assumed classification, because the target holds categories."
    if not is_real(targets):
        words = targets[pd.to_numeric(targets, errors="coerce").isna()]
        if 0 < len(words) < len(targets):
            raise ValueError(
                f"The target mixes numbers with text such as {words.iloc[0]!r}. "
                "Correct it, or set the task to 'classify' if these are all classes."
            )
        return "classify", "Assumed classification, because the target is text."
    few = max(2, min(_MOST_NUMBERED_CLASSES, len(targets) // _FEWEST_ROWS_PER_NUMBERED_CLASS))
    if not (targets.astype(float) % 1 == 0).all():
        return "regress", "Assumed regression, because the target has fractional values."
    reason = f"because the target is {distinct} different whole numbers"
    if distinct <= few:
        return "classify", f"Assumed classification, {reason}. {remedy} to change that."
    return "regress", f"Assumed regression, {reason}. {remedy} to change that."


def choose_task(
    targets: pd.DataFrame, processes: Iterable["Process"], remedy: str = "Set the task"
) -> tuple[str, str]:
    """As `infer_task`, but within what all the processes can do."""
    if targets.shape[1] > 1:
        return "regress", "Assumed regression, because the target has several columns."
    task, note = infer_task(targets.iloc[:, 0], remedy)
    process = min(processes, key=lambda process: len(process.tasks))
    if task in process.tasks or not is_real(targets.iloc[:, 0]):
        return task, note
    name = type(process).__name__
    if task == "classify":
        return "regress", f"Assumed regression, because {name} cannot classify."
    if (targets.iloc[:, 0].astype(float) % 1 == 0).all():
        return "classify", f"Assumed classification, because {name} cannot regress."
    return task, note


def as_quantities(targets: pd.DataFrame) -> np.ndarray:
    if not all(is_real(column) for _, column in targets.items()):
        raise ValueError(
            "Regression needs a numeric target, but this one holds text or categories."
        )
    return targets.squeeze(axis=1).to_numpy(dtype=float)


def as_classes(targets: pd.Series, training_rows: int) -> tuple[np.ndarray, list[str]]:
    """Return a class number for each row, and the names of the classes.

    Test rows, if any, follow the training rows.
    """
    labels = targets.to_numpy(dtype=object)
    classes = pd.Index(pd.factorize(labels[:training_rows], sort=True)[1], dtype=object)
    codes = classes.get_indexer(pd.Index(labels, dtype=object))
    if len(classes) == 1:
        raise ValueError(f"The target has only one class, {classes[0]!r}. At least two are needed.")
    if (codes < 0).any():
        raise ValueError(f"Label {labels[codes < 0][0]!r} is only in the test data.")
    if (np.bincount(codes[:training_rows]) == 1).sum() > training_rows / 2:
        raise ValueError(
            f"The target has {len(classes)} classes in {training_rows} rows, and most occur once "
            f"(such as {classes[0]!r}). Check which column is the target, and the task."
        )
    return codes, [str(label) for label in classes]
