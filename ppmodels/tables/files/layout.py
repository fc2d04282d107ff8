"""Find the table among a file's cells: below any title, under its header, and above any footer."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppmodels.tables.cells import composed, loosely, name_rows
from ppmodels.tables.files.rows import TOP_ROWS, Rows, is_word
from ppmodels.tables.indexes import counts_from_start
from ppmodels.tables.notation import looks_numeric


class RawCells(NamedTuple):
    text: pd.DataFrame  # stripped, and indexed by line
    widths: pd.Series  # how many cells each line was written with
    separator: str | None  # None for a workbook
    notes: list[str]
    stored: pd.DataFrame | None = None  # a workbook's cells, with its numbers as numbers


class NamedCells(NamedTuple):
    cells: pd.DataFrame  # under distinct names, indexed by line, and None where empty
    notes: list[str]
    separator: str | None = None
    named: bool = True  # if not, the names are the columns' numbers, from 1
    unnamed: Sequence[str] = ()  # the columns that the header leaves out
    units: Sequence[str] = ()  # the cells of a row of units that was skipped


def padded(rows: list[list[Any]], filler: Any) -> np.ndarray:
    cells = np.full((len(rows), max(map(len, rows), default=0)), filler, dtype=object)
    for place, row in zip(cells, rows, strict=True):
        place[: len(row)] = row
    return cells


def find_table(
    raw: RawCells | pd.DataFrame,
    header: bool | None,
    missing: Sequence[str],
    expected: Sequence[str] = (),
    units: Sequence[str] | None = None,
) -> NamedCells:
    """A row that holds most of the `expected` names is the header.

    `units` is given for a file to predict, and holds the row of units that training skipped. Then
    whatever could be data stays, even a row of empty cells, so that results line up with the file.
    """
    if isinstance(raw, pd.DataFrame):
        return NamedCells(raw, [])
    written, every_row = raw.text[(raw.text != "").any(axis=1)], units is not None
    if written.empty:
        raise ValueError("The file is empty.")
    # A row of the user's words for a missing value must not look like a heading.
    masked = written.mask(written.isin(list(filter(is_word, missing))), "NA")
    rows = Rows(masked, raw.widths, is_spaced=raw.separator == " ")
    wanted = {loosely(name) for name in expected if header is not False}
    found = [len(wanted.intersection(map(loosely, row))) for row in written[:TOP_ROWS].to_numpy()]
    if max(found) > len(wanted) / 2:
        start, header = int(np.argmax(found)), True
    else:
        start = rows.count_titles()
    named = rows.has_header(start) if header is None else header
    names, body = written.iloc[start], written[start + named :]

    skipped, row_of_units = [], []
    if body.shape[1] > 1 and len(body) > 1:
        comments = body.index[body[rows.used[0]].str.startswith("#")]
        skipped = [line for line in comments if rows.is_remark(line, surely=every_row)]
        skipped += takewhile(lambda line: rows.is_remark(line, surely=every_row), body.index[:0:-1])
        if named and rows.numeric:
            skipped += body.index[(body == names).all(axis=1)].tolist()
        first = [cell for cell in body.iloc[0] if cell]
        as_in_training = any(map(is_word, first)) and set(first) <= set(units or ())
        if named and (as_in_training if every_row else rows.gives_units(body.index[0])):
            skipped, row_of_units = [*skipped, body.index[0]], first
    remarks = body.index[body.index.isin(skipped)]
    lines = body.index.difference(remarks)
    if every_row:
        blank = raw.text.index.difference(written.index)
        lines = lines.union(blank[blank > (names.name if named or start else 0)])
    if lines.empty:
        raise ValueError("There are no rows below the header.")

    notes = list(raw.notes)
    notes += [f"Skipped {name_rows(written.index[:start])}, above the table."] * (start > 0)
    notes += [f"Skipped {name_rows(remarks)}: a comment or further heading."] * (len(remarks) > 0)
    body = raw.text.loc[lines]
    names = _aligned(names, body, raw) if named else None
    notes += _check_widths(body, names, raw)
    cells = body.mask(body == "", None) if raw.stored is None else raw.stored.loc[lines]
    cells, unnamed = _named(cells, names, trim=not every_row)
    return NamedCells(cells, notes, raw.separator, named, unnamed, row_of_units)


def _aligned(names: pd.Series, body: pd.DataFrame, raw: RawCells) -> pd.Series:
    """The header over its columns: R leaves out the row names' cell, and NumPy adds a #."""
    surplus = raw.widths[body.index] - raw.widths[names.name]
    if names[0] == "#" and (surplus == -1).all():
        return names.shift(-1, fill_value="")
    if (surplus == 1).all() and (body[raw.widths[names.name]] != "").any():
        sample, first = body[:TOP_ROWS], body[0]
        # An unquoted comma within a number also makes a cell more.
        joined = (sample[c] + "," + sample[c + 1] for c in sample.columns[:-1])
        is_split = raw.separator == "," and any(all(map(looks_numeric, pair)) for pair in joined)
        is_index = first.is_unique and first.str.isdecimal().all() and raw.separator != ","
        if counts_from_start(first) or is_index or (all(map(is_word, sample[0])) and not is_split):
            return names.shift(1, fill_value="")
    return names.str.removeprefix("# ")


def _check_widths(body: pd.DataFrame, names: pd.Series | None, raw: RawCells) -> list[str]:
    widths = raw.widths[body.index]
    width = int(widths.mode().iloc[-1])
    if names is not None:
        named = int(np.flatnonzero(names != "").max(initial=0)) + 1
        width = named if raw.separator == " " else max(named, raw.widths[names.name])
    long = (body.iloc[:, width:] != "").any(axis=1)
    short = widths < min(width, widths.max())
    # Between spaces, nothing shows which cell a short line lacks.
    if (bad := long | ((widths < width) & (raw.separator == " "))).any():
        line = bad.idxmax()
        raise ValueError(
            f"Line {line} has too {'many' if long[line] else 'few'} cells: {widths[line]}, in a "
            f"table of {width} columns. Name every column, quote any name or cell that holds the "
            "separator, and write NA for a missing value."
        )
    note = f"Too few cells on {name_rows(body.index[short])}: the last ones were taken as missing."
    return [note] * bool(short.any())


def _named(
    cells: pd.DataFrame, names: pd.Series | None, trim: bool
) -> tuple[pd.DataFrame, list[str]]:
    """The cells under distinct names, and the names that had to be made up."""
    is_used = cells.notna().any()
    if names is None:
        cells = cells.loc[:, is_used.cummax() & is_used[::-1].cummax()] if trim else cells
        return cells.set_axis([str(n + 1) for n in range(cells.shape[1])], axis=1), []
    kept = (names != "") | is_used
    written = [" ".join(composed(name).split()) for name in names[kept]]
    labels = pd.Series([name or f"column {n + 1}" for n, name in enumerate(written)])
    while (repeats := labels.groupby(labels).cumcount()).any():  # "a", "a.1", as pandas has them
        labels = labels.mask(repeats > 0, labels + "." + repeats.astype(str))
    unnamed = [label for label, name in zip(labels, written, strict=True) if not name]
    return cells.loc[:, kept].set_axis(labels.tolist(), axis=1), unnamed
