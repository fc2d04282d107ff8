"""Tell what a row of a file is, by how it differs from the lower rows, which are surely data."""

import copy
from itertools import islice

import numpy as np
import pandas as pd

from ppmodels.tables.cells import MISSING, MISSING_AMONG_NUMBERS
from ppmodels.tables.notation import looks_numeric, read_amounts

TOP_ROWS = 60  # that may be titles
_MOST_HEADINGS = 8
_SAMPLED_CELLS = 3000


def is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_AMONG_NUMBERS and not looks_numeric(cell)


class Rows:
    """The rows that are not empty, indexed by line, and how many cells each was written with."""

    def __init__(self, rows: pd.DataFrame, widths: pd.Series, is_spaced: bool) -> None:
        self.is_spaced = is_spaced
        self.rows, self.widths, self._cells = rows, widths, rows.to_numpy()
        lower = rows[min(len(rows) // 2, TOP_ROWS) :]
        sample = lower[:: 1 + len(lower) // (20 + _SAMPLED_CELLS // rows.shape[1])]
        self.sample, self.width = sample.to_numpy(), int(widths[sample.index].mode().iloc[-1])
        self.used = [c for c in lower.columns[(lower != "").any()] if c < self.width] or [0]
        self.numeric: list[int] = []
        self.texts: list[int] = []
        for c, cells in zip(self.used, self.sample.T[self.used], strict=True):
            is_numeric = sum(map(looks_numeric, cells)) >= max(1, sum(map(is_word, cells)))
            (self.numeric if is_numeric else self.texts).append(c)

    def judging(self, rows: pd.DataFrame, widths: pd.Series) -> "Rows":
        """Other rows of the same file, to be held against the same sample."""
        other = copy.copy(self)
        other.rows, other.widths, other._cells = rows, widths, rows.to_numpy()
        return other

    def count_titles(self) -> int:
        """How many rows come before the header or, without one, before the data."""
        top = self.rows.index[:TOP_ROWS]
        start, *others = list(islice(filter(self._is_full, top), _MOST_HEADINGS)) or [top[0]]
        for line in filter(self._is_heading, others):
            # Of two headings the lower names the columns, unless it gives the other's units.
            replaces = line == start + 1 and self._is_heading(start) and self._gives_names(line)
            if replaces or (line - 1 not in top and any(self._row(line) != self._row(start))):
                start = line
        count = top.get_loc(start)
        if self._is_heading(start) or (count and not self.numeric and self.has_header(count)):
            return count
        # Names just above rows with more cells are a header that does not fit, and no title.
        if start - 1 in top and self._is_heading(start - 1) and not self.is_spaced:
            count -= self._row(start - 1)[1] != "" and "#" not in self._row(start - 1)[0]
        return next((n for n in range(count) if not self.is_remark(top[n])), count)

    def has_header(self, start: int) -> bool:
        first, below = self.rows.iloc[start], self.rows.iloc[start + 1 :]
        if below.empty:
            return not any(map(looks_numeric, first))
        over_numbers = first[self.numeric]
        words = sum(map(is_word, over_numbers))
        numbers = read_amounts(over_numbers).values.dropna()
        if words:
            below = below[(below != first).any(axis=1)]  # joined files, each with its header
        texts = [below[c] for c in self.texts if first[c] not in MISSING]
        recurring = sum(first[column.name] in column.array for column in texts)
        novel = sum(first[c.name] not in c.array and c.nunique() <= len(c) / 2 for c in texts)
        # Numbers may be names if they rise, as years, wavelengths and pandas' own names do.
        steps = np.diff(numbers)
        are_counted = len(steps) > 0 and (steps == 1).all()
        may_be_names = are_counted or (len(steps) > 2 and (steps > 0).all())
        from_pandas = are_counted and over_numbers[numbers.index[0]] == "0"
        has_fractions = from_pandas and "." in "".join(self.sample.ravel())
        in_favour = words + novel + has_fractions
        against = 2 * recurring + (0 if may_be_names else sum(over_numbers != "") - words)
        if in_favour > against or not (in_favour or against or len(numbers)):
            return True
        if not words and (against > in_favour or not (from_pandas or novel)):
            return False
        raise ValueError(
            f"{self.rows.index.name.title()} {first.name} may be the names of the columns or a row "
            f"of data: {', '.join(first[:6])[:100]}. Add --header or --no-header."
        )

    def gives_units(self, line: int) -> bool:
        """Whether the row has words or dashes where the rows below have numbers."""
        cells = self._row(line)[self.numeric]
        words = sum(is_word(cell) or cell == "-" for cell in cells)
        is_worded = words >= max(2, len(cells) / 2) and not any(map(looks_numeric, cells))
        return len(self.rows) > 4 and is_worded and not self._shares_text(line)

    def is_remark(self, line: int, *, surely: bool = False) -> bool:
        """Whether a row is a comment or a line of prose. If `surely`, it cannot be data either."""
        row, is_odd = self._row(line), self.widths[line] != self.width
        first, *others = row[row != ""]
        if not is_word(first) or self._shares_text(line):
            return False
        if is_odd and first.startswith("# " if surely else "#"):
            return True
        over_numbers = "".join(row[self.numeric])
        is_misplaced = is_word(over_numbers) and not any(map(str.isdigit, over_numbers))
        if not others and len(self.used) > 1:
            return not surely or (is_misplaced and " " in first)
        return is_misplaced and is_odd

    def _is_full(self, line: int) -> bool:
        """Whether a row has a cell over each column, or over all but an index."""
        row = self._row(line)
        count, is_empty = (row != "").sum(), row[self.used] == ""
        if row[0].startswith("#"):
            return count - (row[0] == "#") == len(self.used)
        if count > len(self.used) and line + 1 not in self.rows.index:
            return False
        is_short = self.widths[line] == count == len(self.used) - 1 > 1 and is_word(row[count - 1])
        is_indented = not is_empty[is_empty.argmin() :].any() and 2 * count >= len(self.used)
        return is_indented or is_short

    def _is_heading(self, line: int) -> bool:
        words = sum(map(is_word, self._row(line)[self.numeric]))
        return words > len(self.numeric) / 2 and not self._shares_text(line)

    def _gives_names(self, line: int) -> bool:
        """Over numbers alone, the names of a row below a full heading may as well be units."""
        cells = self._row(line)[self.used]
        are_names = len(set(cells)) == len(cells) and all(
            is_word(c) and c[0] not in "([" for c in cells[1:]
        )
        is_title = self.widths[line - 1] != self.widths[line] or "#" in self._row(line - 1)[0]
        return is_title or (are_names and bool(self.texts))

    def _row(self, line: int) -> np.ndarray:
        return self._cells[self.rows.index.get_loc(line)]

    def _shares_text(self, line: int) -> bool:
        """Whether the row has a category that a different row has in the same column."""
        row = self._row(line)
        others = self.sample[(self.sample != row).any(axis=1)]
        return any(is_word(row[c]) and row[c] in others[:, c] for c in self.texts)
