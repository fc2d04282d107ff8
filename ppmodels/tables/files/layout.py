"""Find the table among a file's cells: below any title, under its header, and above any footer."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppmodels.tables.cells import composed, loosely, name_rows
from ppmodels.tables.files.rows import TOP_ROWS, Rows, is_word
from ppmodels.tables.indexes import counts_from_start
from ppmodels.tables.notation import looks_numeric
from ppmodels.tables.notes import tally_rows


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


def padded(rows: list[list[Any]], filler: Any, width: int = 0) -> np.ndarray:
    cells = np.full((len(rows), max([width, *map(len, rows)])), filler, dtype=object)
    for place, row in zip(cells, rows, strict=True):
        place[: len(row)] = row
    return cells


def find_table(
    raw: RawCells | pd.DataFrame, header: bool | None, missing: Sequence[str]
) -> NamedCells:
    """Of a whole training file."""
    return find_layout(raw, header, missing)(raw)


def find_layout(
    raw: RawCells | pd.DataFrame,
    header: bool | None,
    missing: Sequence[str],
    expected: Sequence[str] = (),
    units: Sequence[str] | None = None,
    unbroken: int | None = None,
) -> Callable[[Any], NamedCells]:
    """From a file, or its outline, the function that finds the table in any piece of it.

    A row that holds most of the `expected` names is the header. `units` is given for a file to
    predict, and holds the row of units that training skipped. Then whatever could be data stays,
    even a row of empty cells, so that results line up with the file. An outline is `unbroken` up
    to that line.
    """
    if isinstance(raw, pd.DataFrame):
        return lambda piece: NamedCells(piece, [])
    return _Layout(raw, header, missing, expected, units, unbroken).table_in


class _Layout:
    def __init__(
        self,
        raw: RawCells,
        header: bool | None,
        missing: Sequence[str],
        expected: Sequence[str],
        units: Sequence[str] | None,
        unbroken: int | None,
    ) -> None:
        written, self._every_row = _written(raw), units is not None
        if written.empty:
            raise ValueError("The file is empty.")
        self._missing = list(filter(is_word, missing))
        self._rows = rows = Rows(self._masked(written), raw.widths, raw.separator == " ")
        wanted = {loosely(name) for name in expected if header is not False}
        top = written[:TOP_ROWS].to_numpy()
        found = [len(wanted.intersection(map(loosely, row))) for row in top]
        if max(found) > len(wanted) / 2:
            start, header = int(np.argmax(found)), True
        else:
            start = rows.count_titles()
        self._named = named = rows.has_header(start) if header is None else header
        self._titles, self._first = written.index[:start], written.iloc[start]
        self._find_ends(written[start + named :], units)

        body = raw.text.loc[self._lines(raw)[0]]
        if body.empty:
            raise ValueError("There are no rows below the header.")
        names = _aligned(self._first, body, raw, unbroken) if named else None
        self._width, self._widest = _width(body, names, raw), raw.widths[body.index].max()
        self._check_widths(body, raw)
        is_used = _values(body, raw).notna().any()
        self._labels, self._unnamed = _labels(is_used, names, trim=not self._every_row)

    def table_in(self, raw: RawCells) -> NamedCells:
        lines, remarks = self._lines(raw)
        body, notes = raw.text.loc[lines], list(raw.notes)
        if len(self._titles):
            notes.append(f"Skipped {name_rows(self._titles)}, above the table.")
        notes += tally_rows("remarks", remarks, "Skipped {}: a comment or further heading.".format)
        notes += self._check_widths(body, raw)
        cells = _values(body, raw)[self._labels.index].set_axis(self._labels.tolist(), axis=1)
        return NamedCells(cells, notes, raw.separator, self._named, self._unnamed, self._units)

    def _find_ends(self, body: pd.DataFrame, units: Sequence[str] | None) -> None:
        """The footer, and any row of units."""
        rows, self._may_skip = self._rows, body.shape[1] > 1 and len(body) > 1
        self._ends: list[int] = []
        self._units: list[str] = []
        if not self._may_skip:
            return
        self._ends += takewhile(partial(rows.is_remark, surely=self._every_row), body.index[:0:-1])
        first = [cell for cell in body.iloc[0] if cell]
        as_in_training = any(map(is_word, first)) and set(first) <= set(units or ())
        if self._named and (as_in_training if self._every_row else rows.gives_units(body.index[0])):
            self._ends, self._units = [*self._ends, body.index[0]], first

    def _lines(self, raw: RawCells) -> tuple[pd.Index, pd.Index]:
        """Those of the data, and those of the remarks among them."""
        written, first_line = _written(raw), self._first.name
        body, skipped = written[written.index >= first_line + self._named], list(self._ends)
        if self._may_skip:
            comments = body[body[self._rows.used[0]].str.startswith("#").to_numpy(bool)]
            rows = self._rows.judging(self._masked(comments), raw.widths)
            skipped += filter(partial(rows.is_remark, surely=self._every_row), comments.index)
            if self._named and self._rows.numeric:
                skipped += body.index[(body.to_numpy() == self._first.to_numpy()).all(1)].tolist()
        remarks = body.index[body.index.isin(skipped)]
        lines = body.index.difference(remarks)
        if self._every_row:
            blank = raw.text.index.difference(written.index)
            lines = lines.union(blank[blank > first_line * bool(self._named or len(self._titles))])
        return lines, remarks

    def _masked(self, rows: pd.DataFrame) -> pd.DataFrame:
        """A row of the user's words for a missing value must not look like a heading."""
        return rows.mask(rows.isin(self._missing), "NA")

    def _check_widths(self, body: pd.DataFrame, raw: RawCells) -> list[str]:
        widths, width = raw.widths[body.index], self._width
        long = (body.iloc[:, width:] != "").any(axis=1)
        # Between spaces, nothing shows which cell a short line lacks.
        if (bad := long | ((widths < width) & (raw.separator == " "))).any():
            line = bad.idxmax()
            raise ValueError(
                f"Line {line} has too {'many' if long[line] else 'few'} cells: {widths[line]}, in "
                f"a table of {width} columns. Name every column, quote any name or cell that holds "
                "the separator, and write NA for a missing value."
            )
        wording = "Too few cells on {}: the last ones were taken as missing.".format
        return tally_rows("short", body.index[widths < min(width, self._widest)], wording)


def _written(raw: RawCells) -> pd.DataFrame:
    return raw.text[(raw.text.to_numpy() != "").any(axis=1)]


def _values(body: pd.DataFrame, raw: RawCells) -> pd.DataFrame:
    return (
        body.mask(body.to_numpy() == "", None) if raw.stored is None else raw.stored.loc[body.index]
    )


def _aligned(
    names: pd.Series, body: pd.DataFrame, raw: RawCells, unbroken: int | None
) -> pd.Series:
    """The header over its columns: R leaves out the row names' cell, and NumPy adds a #."""
    surplus = raw.widths[body.index] - raw.widths[names.name]
    if names[0] == "#" and (surplus == -1).all():
        return names.shift(-1, fill_value="")
    if (surplus == 1).all() and (body[raw.widths[names.name]] != "").any():
        sample, first = body[:TOP_ROWS], body[0].loc[:unbroken]
        # An unquoted comma within a number also makes a cell more.
        joined = (sample[c] + "," + sample[c + 1] for c in sample.columns[:-1])
        is_split = raw.separator == "," and any(all(map(looks_numeric, pair)) for pair in joined)
        is_index = first.is_unique and first.str.isdecimal().all() and raw.separator != ","
        if counts_from_start(first) or is_index or (all(map(is_word, sample[0])) and not is_split):
            return names.shift(1, fill_value="")
    return names.str.removeprefix("# ")


def _width(body: pd.DataFrame, names: pd.Series | None, raw: RawCells) -> int:
    if names is None:
        return int(raw.widths[body.index].mode().iloc[-1])
    named = int(np.flatnonzero(names != "").max(initial=0)) + 1
    return named if raw.separator == " " else max(named, raw.widths[names.name])


def _labels(is_used: pd.Series, names: pd.Series | None, trim: bool) -> tuple[pd.Series, list[str]]:
    """A distinct name for each column that is kept, and the names that had to be made up."""
    if names is None:
        kept = is_used.index[is_used.cummax() & is_used[::-1].cummax()] if trim else is_used.index
        return pd.Series([str(n + 1) for n in range(len(kept))], kept), []
    names = names[(names != "") | is_used]
    written = [" ".join(composed(name).split()) for name in names]
    labels = pd.Series([name or f"column {n + 1}" for n, name in enumerate(written)], names.index)
    while (repeats := labels.groupby(labels).cumcount()).any():  # "a", "a.1", as pandas has them
        labels = labels.mask(repeats > 0, labels + "." + repeats.astype(str))
    return labels, [label for label, name in zip(labels, written, strict=True) if not name]
