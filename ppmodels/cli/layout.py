"""Find the table in a grid of cells: below any title, under its header, and above any footer."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppmodels.cli.grid import Grid
from ppmodels.cli.header import are_row_names, has_header, is_heading, is_word, numeric_columns
from ppmodels.cli.notation import looks_numeric
from ppmodels.cli.titles import MOST_TITLE_LINES, count_titles
from ppmodels.tables.cells import listed, loosely

_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)


class Layout(NamedTuple):
    cells: pd.DataFrame  # text, under distinct names, and indexed by line
    named: bool  # if not, the names are the columns' numbers, from 1
    unnamed: list[str]  # columns that the header leaves out, which go by their numbers
    notes: list[str]


def find_table(
    grid: Grid,
    header: bool | None,
    expected: Sequence[str] | None = None,
    *,
    every_row: bool = False,
) -> Layout:
    """A row that holds most of the `expected` names is the header. They are None in training.

    With `every_row`, a row of empty cells stays, so that results line up with the file.
    """
    notes = list(grid.notes)
    filled = grid.cells[(grid.cells != "").any(axis=1)]
    start = _row_of_names(filled, expected) if expected and header is not False else None
    if start is None:
        start = count_titles(filled, grid, every_row)
    else:
        header = True
    if start:
        notes.append(f"Skipped {_lines(filled[:start])}, above the table.")
    rows = filled[start:]
    named = has_header(rows) if header is None else header
    names, body = (rows.iloc[0], rows[1:]) if named else (None, rows)
    remarks = _remarks(body, names, grid, every_row)
    if remarks.any():
        notes.append(f"Skipped {_lines(body[remarks])}: a comment, total or further heading.")
    body = body[~remarks]
    if every_row:
        blank = grid.cells.index.difference(filled.index)
        first = rows.index[0] if named or start else 0
        body = grid.cells.loc[body.index.union(blank[blank > first])]
    if body.empty:
        raise ValueError("There are no rows below the header.")
    if names is not None:
        names = _aligned(names, grid.widths, body)
    notes += _check_widths(body, names, grid)
    return _named(body, names, notes, trim=expected is None)


def _row_of_names(rows: pd.DataFrame, expected: Sequence[str]) -> int | None:
    wanted = {loosely(name) for name in expected}
    found = [len(wanted & set(map(loosely, row))) for row in rows[:MOST_TITLE_LINES].to_numpy()]
    return int(np.argmax(found)) if max(found) > len(wanted) / 2 else None


def _remarks(body: pd.DataFrame, names: pd.Series | None, grid: Grid, every_row: bool) -> pd.Series:
    """Which rows below the header are not data."""
    if body.shape[1] == 1 or body.empty:
        return pd.Series(False, body.index)
    used = (body != "").any()
    first, counts = body[used.idxmax()], (body != "").sum(axis=1)
    numeric, width = numeric_columns(body), grid.widths[body.index].median()
    remarks = first.str.startswith("#") & (grid.widths[body.index] != width)
    if names is not None and numeric and is_heading(names, numeric):
        remarks |= (body == names).all(axis=1)
        remarks.iloc[0] |= len(body) > 3 and _gives_units(body.iloc[0], numeric, every_row)
    for line in body.index[:0:-1][:MOST_TITLE_LINES]:
        is_short = grid.widths[line] < width or (first.name in numeric and " " in first[line])
        is_lone = counts[line] == 1 < counts.median() and (is_short or not every_row)
        is_total = _TOTAL.fullmatch(first[line]) and (first == first[line]).sum() == 1
        is_prose = grid.separator == " " and any(map(is_word, body.loc[line, numeric[:1]]))
        if not (is_word(first[line]) and (is_lone or is_total or (is_prose and numeric))):
            break
        remarks[line] = True
    return remarks


def _gives_units(row: pd.Series, numeric: list[int], every_row: bool) -> bool:
    """Whether a row has words or dashes wherever the rows below have numbers."""
    words = sum(is_word(cell) or (cell == "-" and not every_row) for cell in row[numeric])
    return words >= max(2, len(numeric) / 2) and not any(map(looks_numeric, row[numeric]))


def _aligned(names: pd.Series, widths: pd.Series, body: pd.DataFrame) -> pd.Series:
    """The header over its columns: R leaves out the row names' cell, and NumPy adds a #."""
    width, surplus = widths[names.name], body.iloc[:, min(widths[names.name], body.shape[1] - 1)]
    if names[0] == "#" and (widths[body.index] == width - 1).all():
        return names.shift(-1, fill_value="")
    is_short = width > 1 and (widths[body.index] == width + 1).all()
    if is_short and (surplus != "").any() and are_row_names(body[0]):
        return names.shift(1, fill_value="")
    return names.str.removeprefix("# ")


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
