"""Check the user's y, decide whether it holds classes or quantities, and number its classes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types

from ppmodels.frames import as_pandas
from ppmodels.tables.cells import composed, is_categorical, is_real, listed, spellings
from ppmodels.tables.weights import indexable, take_rows

if TYPE_CHECKING:
    from ppmodels.process.contract import Process

_MOST_NUMBERED_CLASSES = 20
_FEWEST_ROWS_PER_NUMBERED_CLASS = 3
_FEWEST_COUNTS = 6  # different values
_TAIL_FROM, _MOST_IN_THE_TAIL = 0.7, 0.15  # of the greatest value; of the rows that are not 0
_LEAST_DISPERSION = 0.8  # variance over mean; a Poisson's is 1, and other counts' is more
_LEAST_ONES = 0.1  # for each zero; or, where most are zeros, for each other count


def checked_target(y: Any, rows: int | None, taker: str, *, vectors: bool = False) -> NDArray[Any]:
    """y as a complete array, by scikit-learn's rules: (rows,) or, if `vectors`, (rows, targets).

    `taker` names whatever was given y, for the messages.
    """
    from sklearn.utils.validation import check_array, column_or_1d  # slow to import

    if y is None:
        raise ValueError(f"{taker} requires y to be passed, but the target y is None.")
    y = as_pandas(y)
    if np.any(_is_missing(y)):
        raise ValueError("Input y contains NaN or a missing value.")
    # scikit-learn would turn pandas' nullable integers and booleans into floats.
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = np.asarray(y.iloc[:, 0])[:, None]
    elif isinstance(y, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        y = np.asarray(y)
    y = check_array(y, dtype=None, ensure_2d=False, input_name="y")
    if y.ndim == 1 or y.shape[1] == 1:
        y = _one_spelling(column_or_1d(y, warn=not vectors))
    elif not vectors:
        raise ValueError(
            f"y should be a 1d array, not of shape {y.shape}: {taker} takes one target."
        )
    if rows is not None and len(y) != rows:
        raise ValueError(f"X has {rows} rows, but y has {len(y)}.")
    return y


def without_unlabelled(y: Any) -> tuple[Any, NDArray[np.bool_] | None]:
    """The targets that are there, and which rows have them; None if all do."""
    if y is None:
        return y, None
    missing = np.atleast_1d(_is_missing(y := indexable(y)))
    if not missing.any():
        return y, None
    missing = missing.reshape(len(missing), -1)
    if len(partly := np.flatnonzero(missing.any(1) & ~missing.all(1))):
        raise ValueError(f"Row {partly[0]} of y lacks some targets. It must have all, or none.")
    if missing.all():
        raise ValueError("Every target in y is missing. Some rows must have one.")
    y = take_rows(y, np.flatnonzero(~missing[:, 0]))
    is_boxed = getattr(y, "dtype", None) == np.dtype(object)  # as whole numbers beside None are
    return (y.tolist() if is_boxed else y), ~missing[:, 0]


def _is_missing(y: Any) -> Any:
    # A list goes as objects, because NumPy turns a NaN among strings into the label "nan".
    return pd.isna(np.asarray(y, dtype=None if hasattr(y, "dtype") else object))


def are_counts(y: Any, weights: NDArray[np.float64] | None = None) -> bool:
    """Whether y is plainly a count: whole numbers from 0, which thin out into a long tail.

    Classes that were numbered 0, 1, 2, … have no reason to do that. Their frequencies may be very
    unequal, but they do not fall with the number, and the last few are not the rare ones.
    """
    y = np.asarray(y, dtype=float)
    if weights is not None:
        y, weights = y[weights > 0], weights[weights > 0]
    if y.ndim != 1 or not len(y) or y.min() != 0 or (y % 1).any():
        return False
    values, places = np.unique(y, return_inverse=True)
    if len(values) < _FEWEST_COUNTS:
        return False
    counts = np.bincount(places, weights)
    mean = np.average(values, weights=counts)
    is_spread = np.average((values - mean) ** 2, weights=counts) > _LEAST_DISPERSION * mean
    shares = counts[1:] / counts[1:].sum()  # zeros may be of any frequency
    thins_out = shares[values[1:] > _TAIL_FROM * values[-1]].sum() < _MOST_IN_THE_TAIL
    by_chance = (len(shares) / np.count_nonzero(y)) ** 0.5
    has_one_peak = len(values) > _MOST_NUMBERED_CLASSES or _unevenness(shares) < by_chance
    return bool(is_spread and thins_out and has_one_peak)


def likelihood_for_counts(y: Any, weights: NDArray[np.float64] | None = None) -> str | None:
    """Its name, or None if y is no count. A negative binomial with many zeros has many ones too."""
    if not are_counts(y, weights):
        return None
    zeros, ones, more = np.bincount(np.asarray(y, dtype=float).clip(0, 2).astype(int), weights)
    do_zeros_stand_apart = ones + 1 < _LEAST_ONES * min(zeros, ones + more)
    return "zero_inflated" if do_zeros_stand_apart else "negative_binomial"


def _unevenness(shares: NDArray[np.float64]) -> float:
    """How far the shares are from rising to one peak and then falling."""
    rising, falling = np.split(shares, [shares.argmax()])
    dips = np.maximum.accumulate(rising) - rising
    return float(dips.sum() + (falling - np.minimum.accumulate(falling)).sum())


def target_frame(y: Any, rows: int, part: str, *, vectors: bool = False) -> pd.DataFrame:
    """The training or test `part` of a comparison's targets, with their names and dtypes."""
    y = as_pandas(y)
    if np.ndim(y) not in (1, 2) or (np.shape(y)[1:] not in [(), (1,)] and not vectors):
        raise ValueError(f"The {part} targets must be one column, not of shape {np.shape(y)}.")
    if not isinstance(y, pd.DataFrame | pd.Series):
        # As objects, so that one text cell does not turn every number into text.
        y = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    targets = pd.DataFrame(y).reset_index(drop=True).infer_objects()
    if len(targets) != rows:
        raise ValueError(f"The {part} data have {rows} rows but {len(targets)} targets.")
    if rows < 2 or targets.columns.empty:
        raise ValueError(f"The {part} data need at least two rows, and a target.")
    bad = np.flatnonzero((targets.isna() | targets.isin([np.inf, -np.inf])).any(axis=1))
    if len(bad):
        raise ValueError(f"The {part} target is missing (NaN) or infinite at position {bad[0]}.")
    return targets


def class_numbers(labels: NDArray[Any], classes: NDArray[Any]) -> NDArray[np.intp]:
    """Each label's place among the classes of a fit."""
    known = classes.tolist()
    places = {composed(label): c for c, label in enumerate(known)}
    places |= {label: c for c, label in enumerate(known)}
    numbers = [places.get(label, places.get(composed(label))) for label in labels.tolist()]
    if None in numbers:
        raise ValueError(
            f"y has the label {labels.tolist()[numbers.index(None)]!r}, which was not seen in "
            f"training. The classes are {listed(known, 20)}."
        )
    return np.array(numbers, dtype=np.intp)


def encode_labels(y: Any, rows: int, classes: Any = None) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The sorted classes, and each row's place among them. The rows may all be of one class."""
    from sklearn.utils.multiclass import check_classification_targets  # slow to import

    y = checked_target(y, rows, "A version space")
    check_classification_targets(y)
    known = np.unique(y if classes is None else as_pandas(classes))
    if (
        classes is None
        and len(known) == 1
        and known.dtype.kind in "biuf"
        and known[0] in (-1, 0, 1)
    ):
        # A lone ±1 means the classes −1 and 1; a lone 0 or truth value means 0 and 1.
        is_signed = known.dtype.kind in "if" and known[0] != 0
        known = np.array([-1 if is_signed else 0, 1]).astype(known.dtype)
    if len(known) < 2:
        raise ValueError(
            f"There is only the label {known.tolist()}. Name them all, as in classes=['no', 'yes']."
        )
    if strangers := set(map(composed, y.tolist())) - set(map(composed, known.tolist())):
        raise ValueError(f"y has the label {strangers.pop()!r}, which is not in {known.tolist()}.")
    return known, class_numbers(y, known)


def note_similar_classes(classes: Iterable[Any]) -> list[str]:
    return [
        f"Labels {listed(names)} differ only in case, spaces or punctuation, and were taken as "
        "different classes. If they are one, spell them alike."
        for names in spellings(str(label) for label in classes if isinstance(label, str)).values()
        if len(names) > 1
    ]


def infer_task(targets: pd.Series, remedy: str = "Set the task") -> tuple[str, str]:
    """Return the task, and a note that says what was assumed."""
    distinct = targets.nunique()
    if types.is_bool_dtype(targets) or is_categorical(targets):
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
    if are_counts(targets):
        return "regress", (
            "Assumed regression, because the target looks like counts: whole numbers from 0 that "
            f"thin out towards {targets.max():g}. {remedy} to change that."
        )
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
    labels = _one_spelling(targets.to_numpy(dtype=object))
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


def _one_spelling(labels: NDArray[Any]) -> NDArray[Any]:
    """Labels that differ only in how an accent is stored all take the spelling that comes first."""
    if labels.dtype.kind not in "OU":
        return labels
    codes, distinct = pd.factorize(labels)
    first: dict[Any, Any] = {}
    usual = [first.setdefault(composed(label), label) for label in distinct]
    return labels if len(first) == len(distinct) else np.array(usual, labels.dtype)[codes]
