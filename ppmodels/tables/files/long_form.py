"""Gather sequences from a table with one row for each step: sequence, step, channels, label."""

import numpy as np
import pandas as pd

from ppmodels.tables.cells import (
    GAPS,
    as_text,
    is_real,
    listed,
    merge_spellings,
    read_numbers,
    refuse_cells,
    require_numbers,
)
from ppmodels.tables.files.labels import drop_unlabelled, read_target
from ppmodels.tables.files.reading import Reading
from ppmodels.tables.files.rows import Data, read_features
from ppmodels.tables.files.table import SEQUENCE_KEYS, Table

_MOST_NUMBERED_SYMBOLS = 20
_MISSING_SYMBOL = "?"


def read_long_form(table: Table, reading: Reading) -> Data:
    cells, target = table.cells, str(table.form.target)
    keys, notes = order_steps(cells)
    labels, remarks = read_target(cells[target], reading.task, target in table.categorical)
    y, lost = drop_unlabelled(label_sequences(labels, keys), "sequences")
    keys = keys[keys["sequence"].isin(y.index)]
    channels = cells.loc[keys.index].drop(columns=[*SEQUENCE_KEYS, target])
    channels, dropped, found = _read_channels(channels, table, reading.symbols)
    X, gaps = gather(channels, keys)
    names = list(channels.columns)
    numbers, texts = (names, []) if is_real(channels[names[0]]) else ([], names)
    notes = table.notes + notes + remarks + lost + found + gaps
    return Data(X, y, table.form, numbers, texts, table.dropped + dropped, notes)


def order_steps(cells: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Each row's sequence and step, sorted so that the order of the file does not matter."""
    names = cells["sequence"]
    refuse_cells(names, names == "", "is missing. Every row must name its sequence")
    steps = _read_steps(cells["step"])
    keys = pd.DataFrame({"number": read_numbers(names)[0], "sequence": names, "step": steps})
    keys = keys.sort_values(["number", *SEQUENCE_KEYS], kind="stable")
    place = str(cells.index.name).title()
    if (repeated := keys.duplicated(list(SEQUENCE_KEYS))).any():
        line = repeated.idxmax()
        raise ValueError(
            f"{place} {line}: sequence {names[line]!r} has step {cells['step'][line]} twice. "
            "Give each sequence a name of its own."
        )
    intervals = keys["step"].groupby(keys["sequence"]).diff().dropna()
    jumps = intervals.index[intervals > 1.5 * intervals.median()]
    return keys, [
        f"{place} {line}: sequence {names[line]!r} jumps to step {cells['step'][line]}. Steps "
        "only set the order: they are taken as evenly spaced."
        for line in jumps[:1]
    ]


def label_sequences(labels: pd.Series, keys: pd.DataFrame) -> pd.Series:
    """One label for each sequence, under its name. It need not be on every row."""
    labels, names = labels[keys.index], keys["sequence"]
    first = labels.groupby(names).transform("first")
    if (differs := labels.notna() & (labels != first)).any():
        line = differs.idxmax()
        raise ValueError(
            f"{str(labels.index.name).title()} {line}: sequence {names[line]!r} has both "
            f"'{first[line]}' and '{labels[line]}' in column {labels.name!r}. A sequence takes one "
            "label (see --target)."
        )
    return first.set_axis(names)[~names.duplicated().to_numpy()].astype(labels.dtype)


def gather(channels: pd.DataFrame, keys: pd.DataFrame) -> tuple[list[pd.DataFrame], list[str]]:
    """One table for each sequence, with its gaps filled, and a note on those."""
    channels, names = channels.loc[keys.index], keys["sequence"]
    gaps, notes = channels.isna(), []
    if gaps.any(axis=None):
        if is_real(channels.iloc[:, 0]):
            how = "interpolated from the steps around them"
            channels = channels.groupby(names).transform(
                lambda column: column.interpolate(limit_direction="both")
            )
            for _, column in channels.items():
                problem = "is missing, as in every step of its sequence (see --drop)"
                refuse_cells(column, column.isna(), problem)
        else:
            how = f"taken as the symbol {_MISSING_SYMBOL!r}"
            channels = channels.fillna(_MISSING_SYMBOL)
        columns = listed(channels.columns[gaps.any()])
        notes.append(f"Missing values in {columns} ({gaps.sum().sum()}) were {how}.")
    return [steps for _, steps in channels.groupby(names, sort=False)], notes


def _read_steps(column: pd.Series) -> pd.Series:
    if read_numbers(column)[1].all():
        times = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
        refuse_cells(column, times.isna(), "is neither a number nor a time such as 2024-01-31")
        return (times - times.min()).dt.total_seconds()
    steps = require_numbers(column, "is not a number")
    refuse_cells(column, np.isnan(steps), "is missing. Every row must give its step")
    return steps


def _read_channels(
    cells: pd.DataFrame, table: Table, symbolic: bool | None
) -> tuple[pd.DataFrame, list[str], list[str]]:
    """All numbers, or one column of symbols; the columns that were dropped; and notes."""
    if cells.shape[1] == 1 and symbolic is not False:
        column = cells.iloc[:, 0]
        if symbolic or column.name in table.categorical:
            return column.mask(column == "").to_frame(), [], []
        if read_numbers(column)[0].isna().all():
            symbols, groups = merge_spellings(column.mask(column.isin(GAPS)))
            notes = [
                f"Symbols {listed(names)} were taken as one. To keep them apart, add --symbols."
                for names in groups[:3]
            ]
            return symbols.to_frame(), [], notes
        require_numbers(column, "is text among numbers. If all are symbols, add --symbols")
    channels, dropped, notes = read_features(cells, table)
    texts = [name for name, column in channels.items() if not is_real(column)]
    if channels.shape[1] > 1 and (texts or symbolic):
        raise ValueError(
            f"Symbols take one column, but the channels are {listed(channels)}. Leave either "
            "numbers or one column of symbols, with --drop."
        )
    column = channels.iloc[:, 0]
    if texts and symbolic is False:
        require_numbers(cells[texts[0]], "is not a number, as --numbers needs")
    if texts:
        return channels.astype(object), dropped, notes
    is_few = (column.dropna() % 1 == 0).all() and column.nunique() <= _MOST_NUMBERED_SYMBOLS
    if symbolic or (symbolic is None and channels.shape[1] == 1 and is_few):
        notes += [
            f"Column {column.name!r} holds {column.nunique()} different whole numbers, which were "
            "taken as symbols. If they are measurements, add --numbers."
        ] * (not symbolic)
        return as_text(column).to_frame(), dropped, notes
    return channels, dropped, notes
