"""What training files and later ones share: decimal marks, missing values and totals."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from ppmodels.tables.cells import as_text, is_categorical, is_real, name_rows
from ppmodels.tables.files.layout import NamedCells
from ppmodels.tables.notation import Marks, read_amounts

_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
_SAMPLED_CELLS = 2000
_MOST_TOTALS = 3
_MOST_SUMMED_COLUMNS = 20


def find_marks(
    cells: pd.DataFrame, separator: str | None, given: str | None, usual: str | None = None
) -> Marks:
    """The decimal mark that the user has `given`, and the one that the file's numbers show.

    If they show none it is the `usual` one, or else a point, except between semicolons.
    """
    sample = cells[:: 1 + len(cells) // _SAMPLED_CELLS]
    if separator == "," and not any("," in "".join(cells[name].dropna()) for name in cells):
        return Marks(given and ".")  # the flag also applies to the other file of a comparison
    read = [read_amounts(column, Marks(usual=None)) for _, column in sample.items()]
    shown = {a.mark for a in read if a.mark and a.values.count() > a.words.sum()}
    if not shown:
        return Marks(given, usual or (None if separator == ";" else "."))
    return Marks(given, shown.pop() if len(shown) == 1 else None)


def without_missing(
    cells: pd.DataFrame, missing: Sequence[str], marks: Marks, verbatim: Collection[str]
) -> pd.DataFrame:
    """Empty the cells that are spelt as one of `missing` or, unless `verbatim`, have its value."""
    if not missing:
        return cells
    codes = [read_amounts(pd.Series([text]), marks).values[0] for text in missing]
    codes = [code for code in codes if not np.isnan(code)]

    def emptied(column: pd.Series) -> pd.Series:
        is_missing = False if is_real(column) else as_text(column).isin(missing)
        if is_real(column) or not (column.name in verbatim or is_categorical(column)):
            column = column.mask(is_missing) if np.any(is_missing) else column
            is_missing = read_amounts(column, marks).values.isin(codes)
        return column.mask(is_missing)

    return pd.DataFrame({name: emptied(column) for name, column in cells.items()})


def without_totals(table: NamedCells, marks: Marks, numbers: list[str] | None = None) -> NamedCells:
    """Skip the last rows, or the first, that add up the others.

    In a file to predict, only a row with a word such as "Total" among these `numbers` goes.
    """
    cells, found = table.cells, []
    last = range(len(cells))[1:][-_MOST_TOTALS:]
    if numbers is None:
        read = [read_amounts(cells[name], marks) for name in cells.columns[:_MOST_SUMMED_COLUMNS]]
        numbers = [a.cells.name for a in read if a.values.count() > a.words.sum()]
        values = np.array([a.values for a in read if a.cells.name in numbers]).T
        for ends in [*(last[n:] for n in range(len(last))), range(1)] * bool(numbers):
            rest = np.delete(values, ends, axis=0)
            sums = [n for n in ends if _adds_up(values[n], rest, _says_total(cells.iloc[n]))]
            found += sums * (ends[0] in sums)
    found += [n for n in last if _says_total(cells.iloc[n][numbers])]
    totals = cells.index[sorted(set(found))]
    notes = [f"Skipped {name_rows(totals)}, as a total."] * bool(found)
    return table._replace(cells=cells.drop(index=totals), notes=table.notes + notes)


def _says_total(row: pd.Series) -> bool:
    return any(isinstance(cell, str) and _TOTAL.fullmatch(cell) for cell in row)


def _adds_up(row: np.ndarray, rest: np.ndarray, says_total: bool) -> bool:
    """Whether most of a row's numbers are the columns' sums, or their means, and not by chance."""
    largest = np.fmax.reduce(abs(rest), initial=0)
    given = np.isfinite(row) & (largest > 0) & (largest < 1e100)
    row, rest, largest = row[given], rest[:, given], largest[given]
    decimals = [len(f"{value:.9f}".rstrip("0").partition(".")[2]) for value in row]
    rounding = 0.501 * 0.1 ** np.array(decimals)
    # A chance match is unlikely far beyond the other rows, or in several columns to many digits.
    weights = 2 * (abs(row) > 2 * largest) + (100 * rounding < np.nanstd(rest, 0))
    are_sums = abs(row - np.nansum(rest, 0)) <= rounding * np.sqrt(len(rest))
    are_means = abs(row - np.nanmean(rest, 0)) <= rounding
    if says_total or len(rest) < 5:
        return says_total and 2 * (are_sums | are_means).sum() > len(row)
    # Most numbers of a row may be means because they were imputed, but not all of them.
    is_sum = 2 * are_sums.sum() > len(row) and weights @ are_sums > 1
    return bool(is_sum or (are_means.all() and weights.sum() > 1))


def drop_unlabelled(target: pd.Series, things: str) -> tuple[pd.Series, list[str]]:
    """The targets that are there, as integers if they are whole, and a note on the others."""
    known, lost = target.dropna(), target.index[target.isna()]
    if known.empty:
        raise ValueError(f"The target, column {target.name!r}, has no values (see --target).")
    if known.dtype == float and (known % 1 == 0).all() and known.abs().max() < 2**53:
        known = known.astype(int)
    note = f"Dropped {len(lost)} of the {things}, for lack of a target: {name_rows(lost)}."
    return known, [note] * (len(lost) > 0)
