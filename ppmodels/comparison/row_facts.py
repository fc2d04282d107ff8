"""What the user says of each row beside its inputs and target: its group, time and weight."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppmodels.comparison.groups import number_groups
from ppmodels.frames import as_pandas
from ppmodels.tables.cells import is_real, listed
from ppmodels.tables.subjects import find_subjects

_DATES = [
    *("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d", "%m %Y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %Y", "%B %Y"),
]


class RowFacts(NamedTuple):
    """The arrays cover the training and then any test rows."""

    groups: np.ndarray | None
    group_name: str | None
    are_groups_assumed: bool
    times: np.ndarray | None  # ranks, which equal times share
    weights: np.ndarray | None
    set_aside: list[str]  # the columns that are not inputs
    notes: list[str]


def read_facts(
    tables: list[Any], y: Any, groups: Any, time: Any, weights: Any, *, by_position: bool
) -> RowFacts:
    """`tables` are X and any test inputs. Each fact is None, values, or the name of a column.

    A process that finds its inputs `by_position` loses no column that the user has not named.
    """
    X, notes = tables[0], []
    set_aside = [given for given in (groups, time, weights) if isinstance(given, str)]
    assumed = False
    if groups is None and isinstance(X, pd.DataFrame) and X.columns.is_unique:
        inputs = X.drop(columns=set_aside, errors="ignore")
        groups, possible = find_subjects(inputs, y) if inputs.shape[1] > 1 else (None, [])
        notes += [
            f"Column {name!r} repeats. If it names subjects or sites, and you will predict for "
            f"new ones, keep its groups apart with groups={name!r} or --groups."
            for name in possible[:3]
        ]
        if assumed := groups is not None:
            set_aside += [groups] * (not by_position)
            notes.append(note_subjects(groups, is_input=by_position))
            if not all(groups in getattr(table, "columns", ()) for table in tables):
                groups = None  # the test rows do not say whose they are

    labels = _values("groups", groups, tables, may_lack=assumed)
    times = _values("time", time, tables)
    return RowFacts(
        groups=None if labels is None else number_groups(labels),
        group_name=labels.name if labels is not None and isinstance(labels.name, str) else None,
        are_groups_assumed=assumed,
        times=None if times is None else _ranks_in_time(times),
        weights=None if weights is None else _weights(weights, tables),
        set_aside=set_aside,
        notes=notes,
    )


def note_subjects(name: str, *, is_input: bool = False) -> str:
    return (
        f"Column {name!r} identifies subjects with repeated rows, so it was taken as the groups"
        f"{'' if is_input else ', and is not an input'}. To turn that off, set groups=False or "
        "add --no-groups."
    )


def _values(
    argument: str, given: Any, tables: list[Any], *, may_lack: bool = False
) -> pd.Series | None:
    if given is None or given is False:
        return None
    if isinstance(given, str):
        for table in tables:
            if given not in (names := list(getattr(table, "columns", ()))):
                part = "X" if table is tables[0] else "The test data"
                known = f"the columns {listed(names, 30)}" if names else "no named columns"
                raise ValueError(f"{argument}={given!r} is not a column. {part} has {known}.")
        given = pd.concat([table[given] for table in tables])
    given, rows = as_pandas(given), sum(map(len, tables))
    if np.shape(given) not in [(rows,), (rows, 1)]:
        which = "training and then test rows" if len(tables) > 1 else "rows"
        raise ValueError(
            f"{argument} must be a column's name, or a value for each of the {rows} {which}, "
            f"not of shape {np.shape(given)}."
        )
    values = pd.DataFrame(given).iloc[:, 0].reset_index(drop=True).infer_objects()
    if values.isna().any() and not may_lack:
        raise ValueError(f"{argument} is missing at position {values.isna().argmax()}.")
    return values


def _weights(given: Any, tables: list[Any]) -> np.ndarray | None:
    """Weights for the training rows alone leave the test rows with a weight of 1."""
    is_for_training = np.shape(given)[:1] == (len(tables[0]),)
    values = _values("sample_weight", given, tables[:1] if is_for_training else tables)
    if values is None or not is_real(values):
        raise ValueError("sample_weight must hold numbers.")
    weights = values.to_numpy(dtype=float)
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise ValueError("sample_weight must be finite, never negative, and not all zero.")
    weights = np.r_[weights, np.ones(sum(map(len, tables)) - len(weights))]
    return None if (weights == 1).all() else weights


def _ranks_in_time(times: pd.Series) -> np.ndarray:
    is_ordered = getattr(times.dtype, "ordered", False) or isinstance(times.dtype, pd.PeriodDtype)
    if not (is_ordered or is_real(times) or times.dtype.kind in "mM"):
        text = times.astype(str)
        times = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if times.isna().any():
            times = _dates(text, text[times.isna()].iloc[0])
    return times.rank(method="min").to_numpy(dtype=int) - 1


def _dates(text: pd.Series, example: str) -> pd.Series:
    """Dates such as 31/01/2024, if every way to read them all gives the same order."""
    plain = text.str.replace(r"[-./, ]+", " ", regex=True)
    forms = [date + clock for date in _DATES for clock in ("", " %H:%M", " %H:%M:%S")]
    forms = [
        form for form in forms if pd.notna(pd.to_datetime(plain[0], format=form, errors="coerce"))
    ]
    readings = [pd.to_datetime(plain, format=form, errors="coerce") for form in forms]
    whole = [reading for reading in readings if reading.notna().all()]
    if not whole or not all(each.rank().equals(whole[0].rank()) for each in whole):
        raise ValueError(
            f"The order of times such as {example!r} is not clear. Give numbers, or dates in the "
            "form 2024-01-31."
        )
    return whole[0]
