"""From a table's columns to numeric inputs: one-hot categories, and imputed numbers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppmodels.tables.cells import (
    as_categories,
    is_real,
    listed,
    match_categories,
    read_numbers,
    select_columns,
)
from ppmodels.tables.notation import Marks, read_amounts
from ppmodels.tables.notes import MOST_EXAMPLES, Overall, Tally, tally_rows

MOST_CATEGORIES = 64
_FAR = 4  # times the range in training, from its middle
_FEWEST_MISSING, _LEAST_SHARE_MISSING = 5, 0.1


@dataclass(frozen=True)
class Column:
    """What training showed of one column, in plain values.

    The levels of a "category" are `categories`, then the rarer ones together if `pools`, then
    the missing value if `has_gaps`. Each is one input, except that two levels share one. A column
    that `keeps_missing` has none for its first level, since a density needs inputs that are free.
    """

    name: str
    kind: str  # "number", "category" or "dropped"
    has_gaps: bool = False  # whether an input marks the missing values
    median: float = 0.0  # what a missing number becomes; NaN leaves any missing cell missing
    categories: tuple[str, ...] = ()
    pools: bool = False
    frequencies: tuple[float, ...] = ()  # of the levels
    unit: str = ""  # that a number's cells were written with, such as "%" or "mm"
    extremes: tuple[float, ...] = ()  # a number's least and greatest value

    @classmethod
    def of(
        cls,
        column: pd.Series,
        unit: str = "",
        weights: NDArray[np.float64] | None = None,
        *,
        may_mark: bool = True,
        keep_missing: bool = False,
    ) -> "Column":
        """Learn from a settled column. A number is one input unless it `may_mark` missing ones."""
        name, is_known = str(column.name), column.notna().to_numpy()
        counted = np.broadcast_to(1.0, len(column)) if weights is None else weights
        missing = 0.0 if keep_missing else float(counted[~is_known].sum())
        total = float(counted[is_known].sum()) + missing
        if is_real(column):
            values = column.dropna().to_numpy(dtype=float)
            # Values that occurred, so that counts stay whole.
            own = None if weights is None else weights[is_known]
            low, median, high = _extremes_and_median(values, own)
            # A marker for a stray missing value or two would only memorise their targets.
            is_marked = missing >= min(_FEWEST_MISSING, _LEAST_SHARE_MISSING * total)
            median = math.nan if keep_missing else median
            return cls(
                name, "number", is_marked and may_mark, median, unit=unit, extremes=(low, high)
            )
        counts = pd.Series(counted).groupby(column.to_numpy(dtype=object)).sum()
        common = counts.nlargest(MOST_CATEGORIES).sort_index()
        pooled = float(counts.drop(common.index).sum())
        shares = tuple(n / total for n in [*common.tolist(), pooled, missing] if n)
        median = math.nan if keep_missing else 0.0
        return cls(name, "category", missing > 0, median, tuple(common.index), pooled > 0, shares)

    @property
    def keeps_missing(self) -> bool:
        """Whether a missing cell makes all the column's inputs NaN, for a model to sum out."""
        return math.isnan(self.median)

    @property
    def input_names(self) -> list[str]:
        missing = [f"{self.name} is missing"] * self.has_gaps
        if self.kind != "category":
            return [self.name, *missing] if self.kind == "number" else []
        levels = [f"{self.name}={category}" for category in self.categories]
        levels += [f"{self.name} is rare"] * self.pools + missing
        return levels[self._levels_left_out :]

    def encode(self, cells: pd.Series) -> tuple[NDArray[np.float64], list[str]]:
        """(rows, inputs), and notes on whatever training did not show."""
        return self._imputed(cells) if self.kind == "number" else self._one_hot(cells)

    def numbers(self, cells: pd.Series, marks: Marks | None = None) -> pd.Series:
        """Later cells of a "number", read as those of training were."""
        return read_amounts(cells, marks, self.unit).numbers(
            "is not a number, unlike the column in training. If it is a missing value, make it NaN "
            "or name it with --missing"
        )

    def share_outside(self, numbers: NDArray[Any]) -> float:
        """Of the numbers, beyond those of training. A few must be well beyond them to count."""
        known, (low, high) = numbers[~np.isnan(numbers)], self.extremes or (0, 0)
        if low == high or not len(known):
            return 0.0
        margin = (high - low) / (2 * len(known))
        return float(np.mean((known < low - margin) | (known > high + margin)))

    def note_outside(self, numbers: NDArray[Any]) -> list[str]:
        if self.share_outside(numbers) <= 0.5:
            return []
        note = (
            f"Column {self.name!r} lies mostly outside its range in training, "
            f"{self.extremes[0]:.4g} to {self.extremes[1]:.4g}: its median is "
            f"{np.nanmedian(numbers.astype(float)):.4g}. Check its units, its decimal mark "
            "(--decimal) and its code for a missing value (--missing)."
        )
        return [Overall(note)]

    def note_far(self, numbers: pd.Series) -> list[str]:
        """Name the rows whose numbers are far from all those of training."""
        low, high = self.extremes or (0, 0)
        far = numbers[(numbers - (low + high) / 2).abs() > _FAR * (high - low)]
        if far.empty or low == high:
            return []
        remark = (
            f"{far.iloc[0]:g} is far outside the range in training, {low:.4g} to {high:.4g}. Check "
            "its units, or see --missing."
        )
        return tally_rows(
            (self.name, "far"), far.index, lambda rows: f"Column {self.name!r}, {rows}: {remark}"
        )

    def note_respelt(self, cells: pd.Series, matched: pd.Series) -> list[str]:
        """Say which cells were taken for a category that is spelt otherwise. 2.0 is simply 2."""
        pairs = pd.DataFrame({"cell": cells.array, "match": matched.array}).drop_duplicates()
        cell, match = (as_categories(pairs[name]) for name in pairs)
        differs = match.notna() & (cell != match) & (read_numbers(cell)[0] % 1 != 0)
        return [
            f"In column {self.name!r}, {cell[row]!r} was not seen in training, and was taken for "
            f"{match[row]!r}."
            for row in pairs.index[differs][:3]
        ]

    @property
    def _levels_left_out(self) -> int:
        count = len(self.frequencies)
        return int(count == 2 or (count > 2 and self.keeps_missing))

    def _imputed(self, cells: pd.Series) -> tuple[NDArray[np.float64], list[str]]:
        numbers = self.numbers(cells)
        missing, notes = numbers.isna(), self.note_outside(numbers.to_numpy())
        if missing.any() and not (self.has_gaps or self.keeps_missing):
            notes.append(Tally((self.name, "missing"), missing.sum(), (), self._say_imputed))
        return np.column_stack([numbers.fillna(self.median), *[missing] * self.has_gaps]), notes

    def _one_hot(self, cells: pd.Series) -> tuple[NDArray[np.float64], list[str]]:
        text = match_categories(cells, self.categories)
        levels = pd.Index(self.categories, dtype=object).get_indexer(text)
        missing, count = text.isna().to_numpy(), len(self.frequencies)
        if self.pools:
            levels[(levels < 0) & ~missing] = len(self.categories)
        if self.has_gaps:
            levels[missing] = count - 1
        rows = np.eye(count)[:, self._levels_left_out :]
        # Level -1 is one that training lacked: the mean row favours none of the others.
        mean = np.array(self.frequencies) @ rows
        inputs = np.vstack([rows, mean * math.nan if self.keeps_missing else mean])[levels]
        notes = self.note_respelt(cells, text)
        if len(unseen := text[(levels < 0) & ~(missing & self.keeps_missing)].fillna("(missing)")):
            notes.append(Tally((self.name, "new"), len(unseen), unseen.unique(), self._say_unseen))
        return inputs, notes

    def _say_imputed(self, rows: int, _: list[Any]) -> str:
        return f"Missing values in {self.name!r} ({rows}) were imputed by its median in training."

    def _say_unseen(self, rows: int, names: list[Any]) -> str:
        named = (
            listed(names) if len(names) < MOST_EXAMPLES else f"{listed(names[:5])} and many more"
        )
        return (
            f"Column {self.name!r} has categories that were not seen in training, in {rows} of the "
            f"rows: {named}. They were taken as "
            f"{'missing' if self.keeps_missing else 'its average'}."
        )


def _extremes_and_median(values: NDArray[Any], weights: NDArray[Any] | None) -> tuple[float, ...]:
    if not len(values):
        return 0.0, 0.0, 0.0
    return tuple(np.quantile(values, [0, 0.5, 1], weights=weights, method="inverted_cdf").tolist())


def encode_columns(
    columns: tuple[Column, ...], table: pd.DataFrame
) -> tuple[NDArray[Any], list[str]]:
    """(rows, inputs) from the columns of those names, and notes."""
    used = [column for column in columns if column.kind != "dropped"]
    table = select_columns(table, [column.name for column in used])
    if all(column.kind == "number" and not column.has_gaps for column in used):
        numbers = table.to_numpy()
        if numbers.dtype.kind in "biuf" and np.isfinite(numbers).all():
            pairs = zip(used, numbers.T, strict=True)
            return numbers, [note for column, own in pairs for note in column.note_outside(own)]
    inputs = np.empty((len(table), sum(len(column.input_names) for column in used)))
    start, notes = 0, list[str]()
    for column in used:
        block, remarks = column.encode(table[column.name])
        inputs[:, start : start + block.shape[1]] = block
        start, notes = start + block.shape[1], notes + remarks
    return inputs, notes
