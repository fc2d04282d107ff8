"""Gather sequences from a table with one row for each step: sequence, step, channels, label."""

import pandas as pd

from ppmodels.tables.cells import as_text, is_real, listed, read_numbers, refuse_cells
from ppmodels.tables.notation import Marks, read_amounts

KEYS = ["sequence", "step"]
_MISSING_SYMBOL = "?"


def with_keys(cells: pd.DataFrame) -> pd.DataFrame:
    """The table with the names "sequence" and "step" in lower case, if it has both."""
    renamed = cells.rename(columns=lambda name: name.lower() if name.lower() in KEYS else name)
    return renamed if set(KEYS) <= set(renamed) and renamed.columns.is_unique else cells


def order_steps(cells: pd.DataFrame, marks: Marks) -> tuple[pd.DataFrame, list[str]]:
    """Each row's sequence and step, sorted so that the order of the file does not matter."""
    names = as_text(cells["sequence"])
    refuse_cells(names, names.isna(), "is missing. Every row must name its sequence")
    steps = _read_steps(cells["step"], marks)
    keys = pd.DataFrame({"number": read_numbers(names)[0], "sequence": names, "step": steps})
    keys = keys.sort_values(["number", *KEYS], kind="stable")
    place = str(cells.index.name).title()
    if (repeated := keys.duplicated(KEYS)).any():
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
    """One table for each sequence, with its missing values filled in, and a note on those."""
    channels, names = channels.loc[keys.index], keys["sequence"]
    missing, notes = channels.isna(), []
    if missing.any(axis=None):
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
        columns = listed(channels.columns[missing.any()])
        notes.append(f"Missing values in {columns} ({missing.sum().sum()}) were {how}.")
    return [steps for _, steps in channels.groupby(names, sort=False)], notes


def _read_steps(column: pd.Series, marks: Marks) -> pd.Series:
    refuse_cells(column, column.isna(), "is missing. Every row must give its step")
    amounts = read_amounts(column, marks)
    if amounts.words.all():
        times = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
        refuse_cells(column, times.isna(), "is neither a number nor a time such as 2024-01-31")
        return (times - times.min()).dt.total_seconds()
    refuse_cells(column, amounts.values.isna(), "is not a number")
    return amounts.numbers("is not a number")
