"""Gather sequences from a table with one row for each step: sequence, step, channels, label."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from ppmodels.cli.table import (
    Table,
    read_cells,
    refuse_cells,
    refuse_gaps,
    require_column,
    require_numbers,
    to_numbers,
    with_typed_targets,
)

KEYS = ("sequence", "step")
_MOST_NUMBERED_SYMBOLS = 20
_ALIGNMENT_GAPS = ["-", "."]

Sequences = tuple[list[pd.DataFrame], pd.Series]


def is_long_form(table: Table) -> bool:
    return set(KEYS) <= set(table.cells.columns.str.lower())


def read_long_form(
    table: Table, test_path: Path | None, target: str | None, symbolic: bool | None
) -> tuple[Sequences, Sequences | None]:
    """Return the sequences and labels of the table, and of the test table if there is one."""
    table = _with_keys(table)
    others = [name for name in table.cells if name not in KEYS]
    if len(others) < 2:
        raise ValueError(f"{table.path} needs a channel and a label, beside 'sequence' and 'step'.")
    target = others[-1] if target is None else target
    if target.lower() in KEYS:
        raise ValueError(f"The target cannot be the column {target!r}.")
    require_column(table, target)
    channels = table.cells[[name for name in others if name != target]]
    if symbolic is None:
        symbolic = _holds_symbols(table.path, channels)
    if symbolic and channels.shape[1] > 1:
        raise ValueError(f"Symbols take one column, but {table.path} has {list(channels)}.")
    training = _gather(table, target, symbolic)
    test = (
        None if test_path is None else _gather(_with_keys(read_cells(test_path)), target, symbolic)
    )
    return with_typed_targets(table.path, training, test_path, test)


def _with_keys(table: Table) -> Table:
    cells = table.cells.rename(columns=lambda name: name.lower() if name.lower() in KEYS else name)
    for key in KEYS:
        if list(cells).count(key) != 1:
            raise ValueError(
                f"{table.path} must have one column {key!r}. Sequences come in long form, one row "
                "for each step, with the columns sequence, step, the channels and the label."
            )
    return Table(table.path, cells)


def _holds_symbols(path: Path, channels: pd.DataFrame) -> bool:
    if channels.shape[1] > 1:
        return False
    column = channels.iloc[:, 0]
    numbers = to_numbers(column)
    if numbers.isna().all():
        return True
    refuse_gaps(path, column)
    problem = "is text among numbers. If all are symbols, add --symbols"
    refuse_cells(path, column, numbers.isna(), problem)
    if not (column.str.fullmatch(r"-?\d+").all() and numbers.nunique() <= _MOST_NUMBERED_SYMBOLS):
        return False
    warnings.warn(
        f"Column {column.name!r} holds {numbers.nunique()} different whole numbers, which were "
        "taken as symbols. If they are measurements, add --numbers.",
        stacklevel=1,
    )
    return True


def _gather(table: Table, target: str, symbolic: bool) -> Sequences:
    path, cells = table
    require_column(table, target)
    channels = cells.drop(columns=[*KEYS, target])
    if channels.columns.empty:
        raise ValueError(f"{path} has no channel beside 'sequence', 'step' and {target!r}.")
    for name, column in cells.items():
        may_be_aligned = symbolic and name in channels
        refuse_gaps(path, column[~column.isin(_ALIGNMENT_GAPS)] if may_be_aligned else column)
    if not symbolic:
        problem = "is not a finite number. Only the --target, or a lone channel, may be text"
        channels = channels.apply(lambda column: require_numbers(path, column, problem))
        channels = channels.astype(float)
    steps = require_numbers(path, cells["step"], "is not a number")
    # Sorted, so that the folds do not depend on the order of the rows.
    keys = pd.DataFrame({"number": to_numbers(cells["sequence"]), "sequence": cells["sequence"]})
    keys = keys.assign(step=steps).sort_values(["number", *KEYS], kind="stable")
    if (repeated := keys.duplicated(list(KEYS))).any():
        row = repeated.idxmax()
        raise ValueError(
            f"{path}, data row {row}: sequence {cells['sequence'][row]!r} has step "
            f"{cells['step'][row]} twice. Give each sequence a name of its own."
        )
    names, labels = keys["sequence"], cells[target][keys.index]
    first = labels.groupby(names).transform("first")
    if (differs := labels != first).any():
        row = differs.idxmax()
        raise ValueError(
            f"{path}, data row {row}: sequence {names[row]!r} has both {first[row]!r} and "
            f"{labels[row]!r} in column {target!r}. A sequence takes one label (see --target)."
        )
    _warn_of_missing_steps(path, keys)
    sequences = [steps for _, steps in channels.loc[keys.index].groupby(names, sort=False)]
    return sequences, labels[~names.duplicated()]


def _warn_of_missing_steps(path: Path, keys: pd.DataFrame) -> None:
    intervals = keys["step"].groupby(keys["sequence"]).diff().dropna()
    if len(intervals) and (jumps := intervals > 1.5 * np.median(intervals)).any():
        row = jumps.idxmax()
        warnings.warn(
            f"{path}, data row {row}: sequence {keys['sequence'][row]!r} jumps to step "
            f"{keys['step'][row]:g}. Steps only set the order: they are taken as evenly spaced.",
            stacklevel=1,
        )
