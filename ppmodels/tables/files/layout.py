"""Find the table in a grid of cells: below any title, under its header, and above any footer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppmodels.tables.cells import listed, loosely
from ppmodels.tables.files.grid import Grid
from ppmodels.tables.files.header import are_row_names, has_header, is_word, numeric_columns
from ppmodels.tables.files.remarks import TOTAL, find_remarks, gives_units, shares_text
from ppmodels.tables.files.titles import MOST_TITLE_LINES, count_titles


class Layout(NamedTuple):
    cells: pd.DataFrame  # text, under distinct names, and indexed by line
    named: bool  # if not, the names are the columns' numbers, from 1
    unnamed: list[str]  # columns that the header leaves out, which go by their numbers
    notes: list[str]
    units: Sequence[str] = ()  # the cells of a row of units that was skipped


def find_table(
    grid: Grid,
    header: bool | None,
    missing: Sequence[str],
    expected: Sequence[str] | None = None,
    *,
    every_row: bool = False,
    units: Sequence[str] = (),
) -> Layout:
    """A row that holds most of the `expected` names is the header. They are None in training.

    With `every_row`, whatever could be data stays, even a row of empty cells, so that results line
    up with the file. `units` are those that training skipped.
    """
    notes = list(grid.notes)
    written = grid.cells[(grid.cells != "").any(axis=1)]
    # A row of the user's words for a gap must not look like a heading.
    words = [text for text in missing if is_word(text)]
    filled = written.mask(written.isin(words), "NA") if words else written
    start = _row_of_names(written, expected) if expected and header is not False else None
    if start is None:
        start = count_titles(filled, grid, every_row)
        numeric = numeric_columns(filled) if start else []
        while every_row and start and shares_text(filled, filled.index[start - 1], numeric):
            start -= 1
    else:
        header = True
    if start:
        notes.append(f"Skipped {_lines(filled[:start])}, above the table.")
    rows = filled[start:]
    named = has_header(rows) if header is None else header
    names, body = (written.iloc[start], rows[1:]) if named else (None, rows)
    remarks = find_remarks(body, rows.iloc[0] if named else None, grid, every_row)
    has_units = named and len(body) > 1 and gives_units(body, units if every_row else None)
    if has_units:
        remarks.iloc[0], units = True, [str(cell) for cell in body.iloc[0] if cell]
    if remarks.any():
        notes.append(f"Skipped {_lines(body[remarks])}: a comment, total or further heading.")
    body = written.loc[body.index[~remarks]]
    notes += _note_total(body)
    if every_row:
        blank = grid.cells.index.difference(filled.index)
        first = rows.index[0] if named or start else 0
        body = grid.cells.loc[body.index.union(blank[blank > first])]
    if body.empty:
        raise ValueError("There are no rows below the header.")
    if names is not None:
        names = _aligned(names, grid, body)
        if grid.separator == " ":
            _refuse_split_names(names, body, grid)
    notes += _check_widths(body, names, grid)
    return _named(body, names, notes, trim=expected is None)._replace(units=units)


def _row_of_names(rows: pd.DataFrame, expected: Sequence[str]) -> int | None:
    wanted = {loosely(name) for name in expected}
    found = [len(wanted & set(map(loosely, row))) for row in rows[:MOST_TITLE_LINES].to_numpy()]
    return int(np.argmax(found)) if max(found) > len(wanted) / 2 else None


def _note_total(body: pd.DataFrame) -> list[str]:
    if body.empty:
        return []
    first = body[(body.iloc[-1] != "").idxmax()]
    if not TOTAL.fullmatch(first.iloc[-1]) or (first == first.iloc[-1]).sum() > 1:
        return []
    return [f"{_lines(body[-1:]).capitalize()} was not taken for a total. If it is one, remove it."]


def _aligned(names: pd.Series, grid: Grid, body: pd.DataFrame) -> pd.Series:
    """The header over its columns: R leaves out the row names' cell, and NumPy adds a #."""
    widths = grid.widths
    width, surplus = widths[names.name], body.iloc[:, min(widths[names.name], body.shape[1] - 1)]
    if names[0] == "#" and (widths[body.index] == width - 1).all():
        return names.shift(-1, fill_value="")
    is_short = (width > 1 or grid.separator == " ") and (widths[body.index] == width + 1).all()
    if is_short and (surplus != "").any() and are_row_names(body[0]):
        return names.shift(1, fill_value="")
    return names.str.removeprefix("# ")


def _refuse_split_names(names: pd.Series, body: pd.DataFrame, grid: Grid) -> None:
    """Between spaces, a name of two words moves the later names over the wrong columns."""
    is_split = (names != "").sum() > grid.widths[body.index].max()
    lines = [grid.top[n - 1].rstrip() for n in (names.name, *body.index) if n <= len(grid.top)]
    if len(lines) > 1 and names[0] != "" and len(set(map(len, lines))) == 1:
        # In aligned text, an index with no name above it can make up for the extra word.
        indent = len(lines[0]) - len(lines[0].lstrip())
        is_split |= all(re.match(r"\s*\S+\s", line[:indent]) for line in lines[1:])
    if is_split:
        raise ValueError(
            f"Line {names.name} has more names than there are columns below them. Spaces separate "
            "the cells, so quote any name that holds a space, or save the table as CSV."
        )


def _check_widths(body: pd.DataFrame, names: pd.Series | None, grid: Grid) -> list[str]:
    widths = grid.widths[body.index]
    width = int(widths.mode().iloc[-1])
    if names is not None:
        named = int(np.flatnonzero(names != "").max(initial=0)) + 1
        width = max(named, grid.widths[names.name] - (grid.separator == " "))
    used = int(np.flatnonzero((body != "").any()).max(initial=0)) + 1
    long = (body.iloc[:, width:] != "").any(axis=1)
    short = widths < min(width, used)
    if long.any() or (short.any() and grid.separator == " "):
        line = (long if long.any() else short).idxmax()
        raise ValueError(
            f"Line {line} has {widths[line]} cells, but the table has {width} columns. Quote any "
            "cell that holds the separator, and write NA for one that is missing."
        )
    if not short.any():
        return []
    return [f"Too few cells on {_lines(body[short])}: the last ones were taken as missing."]


def _named(body: pd.DataFrame, names: pd.Series | None, notes: list[str], trim: bool) -> Layout:
    if names is None:
        used = np.flatnonzero((body != "").any())
        body = body.iloc[:, used[0] : used[-1] + 1] if trim else body
        numbers = [str(number + 1) for number in range(body.shape[1])]
        return Layout(body.set_axis(numbers, axis=1), False, [], notes)
    kept = (names != "") | (body != "").any()
    written = [" ".join(name.split()) for name in names[kept].str.normalize("NFC")]
    labels = pd.Index([name or f"column {n + 1}" for n, name in enumerate(written)])
    if labels.has_duplicates:
        raise ValueError(
            f"Two columns are named {labels[labels.duplicated()][0]!r}. Rename one or, if "
            f"{body.index.name} {names.name} is data, add --no-header."
        )
    unnamed = [label for label, name in zip(labels, written, strict=True) if not name]
    return Layout(body.loc[:, kept].set_axis(labels, axis=1), True, unnamed, notes)


def _lines(rows: pd.DataFrame) -> str:
    return f"{rows.index.name}{'s' * (len(rows) > 1)} {listed(rows.index.tolist())}"
