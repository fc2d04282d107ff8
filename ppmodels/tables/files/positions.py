"""Match a later file's columns to those of training by position, for lack of a header."""

import pandas as pd

from ppmodels.tables.cells import read_numbers
from ppmodels.tables.files.layout import Layout
from ppmodels.tables.files.reading import Form
from ppmodels.tables.files.row_labels import counts_from_start, is_named_index

_SURE_COUNT = 5  # rows that a feature is unlikely to count by chance


def by_position(layout: Layout, form: Form, wanted: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """The wanted columns, and notes on what was assumed."""
    cells, columns = layout.cells, list(form.columns)
    notes = ["The first row was taken as a header (see --no-header)."] * layout.named
    first = cells.iloc[:, 0]
    unindexed = columns[1:] if form.counted and columns[0] not in wanted else columns
    has_fractions = (read_numbers(first)[0] % 1 > 0).any()  # as no index has
    found = _matched(cells, unindexed if has_fractions else columns, form, wanted)
    without = _matched(cells.iloc[:, 1:], unindexed, form, wanted)
    is_index = first.name in layout.unnamed or (layout.named and is_named_index(first))
    is_feature = found is not None and found[0][0] in wanted
    counted_in_training = is_feature and form.counted and columns[0] in wanted
    counts = counts_from_start(first) and not counted_in_training
    if without and (is_index or counts) and (is_feature or not found):
        if found and not is_index and (len(first) < _SURE_COUNT or len(wanted) == 1):
            raise ValueError(
                "The first column counts the rows, so it may be an index or the first feature. "
                "Remove it or, if it is a feature, remove the target's column."
            )
        cells, found = cells.iloc[:, 1:], without
        notes.append("Dropped the first column, which labels the rows.")
    if found is None:
        raise ValueError(
            f"There are {cells.shape[1]} columns, but training had {len(form.columns)}, and "
            "without a header in both files they cannot be matched by name."
        )
    names, meaning = found
    notes.append(f"The columns were taken by position, as {meaning}.")
    return cells.iloc[:, : len(names)].set_axis(names, axis=1)[wanted], notes


def _matched(
    cells: pd.DataFrame, columns: list[str], form: Form, wanted: list[str]
) -> tuple[list[str], str] | None:
    """The names that fit this many columns, and what they are."""
    orders = {
        "those of training": columns,
        "those of training, without the target": [n for n in columns if n != form.target],
        "the features": [name for name in columns if name in wanted],
    }
    filled = (cells != "").any().to_numpy().nonzero()[0]
    for width in (cells.shape[1], filled.max(initial=-1) + 1):
        for meaning, names in orders.items():
            if len(names) == width and set(wanted) <= set(names):
                return names, meaning
    return None
