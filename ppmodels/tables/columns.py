"""From a table's columns to numeric inputs: one-hot categories, and imputed numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import check_array

from ppmodels.frames import as_pandas
from ppmodels.tables.cells import is_real, listed, match_categories, require_numbers

MOST_CATEGORIES = 64
_FEWEST_GAPS, _LEAST_SHARE_OF_GAPS = 5, 0.1


@dataclass(frozen=True)
class Column:
    """What training showed of one column, in plain values.

    The levels of a "category" are `categories`, then the rarer ones together if `pools`, then
    the missing value if `has_gaps`. Each is one input, except that two levels share one.
    """

    name: str
    kind: str  # "number", "category" or "dropped"
    has_gaps: bool = False
    median: float = 0.0
    categories: tuple[str, ...] = ()
    pools: bool = False
    frequencies: tuple[float, ...] = ()  # of the levels
    unit: str = ""  # that a number's cells were written with, such as "%" or "mm"
    extremes: tuple[float, ...] = ()  # a number's least and greatest value

    @classmethod
    def of(cls, column: pd.Series) -> "Column":
        """Learn from a settled column."""
        name, gaps = str(column.name), int(column.isna().sum())
        if is_real(column):
            # A value that occurred, so that counts stay whole.
            values = column.dropna().to_numpy(dtype=float)
            median = np.quantile(values, 0.5, method="lower") if len(values) else 0.0
            # A marker for a stray gap or two would only memorise their targets.
            is_marked = gaps >= min(_FEWEST_GAPS, _LEAST_SHARE_OF_GAPS * len(column))
            return cls(name, "number", is_marked, float(median))
        counts = column.astype(object).value_counts().sort_index()
        common = counts.nlargest(MOST_CATEGORIES).sort_index()
        pooled = int(counts.sum() - common.sum())
        frequencies = tuple(n / len(column) for n in [*common.tolist(), pooled, gaps] if n)
        return cls(name, "category", gaps > 0, 0.0, tuple(common.index), pooled > 0, frequencies)

    @property
    def input_names(self) -> list[str]:
        missing = [f"{self.name} is missing"] * self.has_gaps
        if self.kind != "category":
            return [self.name, *missing] if self.kind == "number" else []
        levels = [f"{self.name}={category}" for category in self.categories]
        levels += [f"{self.name} is rare"] * self.pools + missing
        return levels[1:] if len(levels) == 2 else levels

    def encode(self, cells: pd.Series) -> tuple[NDArray[np.float64], list[str]]:
        """(rows, inputs), and notes on whatever training did not show."""
        return self._imputed(cells) if self.kind == "number" else self._one_hot(cells)

    def _imputed(self, cells: pd.Series) -> tuple[NDArray[np.float64], list[str]]:
        numbers = require_numbers(cells, "is not a number, unlike the column in training")
        gaps = numbers.isna()
        inputs = np.column_stack([numbers.fillna(self.median), *[gaps] * self.has_gaps])
        if self.has_gaps or not gaps.any():
            return inputs, []
        return inputs, [
            f"Missing values in {self.name!r} ({gaps.sum()}), which had few or none in training, "
            "were imputed by its median there."
        ]

    def _one_hot(self, cells: pd.Series) -> tuple[NDArray[np.float64], list[str]]:
        text = match_categories(cells, self.categories)
        levels = pd.Index(self.categories, dtype=object).get_indexer(text)
        gaps = text.isna().to_numpy()
        if self.pools:
            levels[(levels < 0) & ~gaps] = len(self.categories)
        if self.has_gaps:
            levels[gaps] = len(self.frequencies) - 1
        every_level = np.arange(len(self.frequencies))[:, None]
        rows = OneHotEncoder(drop="if_binary", sparse_output=False).fit_transform(every_level)
        # Level -1 is one that training lacked: the mean row favours none of the others.
        inputs = np.vstack([rows, np.array(self.frequencies) @ rows])[levels]
        if (levels >= 0).all():
            return inputs, []
        unseen = text[levels < 0].fillna("(missing)")
        return inputs, [
            f"Column {self.name!r} has categories that were not seen in training, in "
            f"{len(unseen)} of the rows: {listed(unseen.unique())}. They were taken as its average."
        ]


def learn_columns(settled: pd.DataFrame, names: list[str]) -> tuple[Column, ...]:
    """One for each of the names. Those that the settled table lacks are dropped."""
    return tuple(
        Column.of(settled[name]) if name in settled else Column(name, "dropped") for name in names
    )


def note_pooling(columns: tuple[Column, ...]) -> list[str]:
    return [
        f"Column {column.name!r} has more than {MOST_CATEGORIES} categories: the rarer ones were "
        "taken as one. Drop it if it is an identifier."
        for column in columns
        if column.pools
    ]


def encode_columns(
    columns: tuple[Column, ...], table: pd.DataFrame
) -> tuple[NDArray[Any], list[str]]:
    """(rows, inputs) from the columns of those names, and notes."""
    used = [column for column in columns if column.kind != "dropped"]
    if absent := [column.name for column in used if column.name not in table]:
        raise ValueError(
            f"The data lack the columns {listed(absent)}, which were used in training. They have "
            f"{listed(table.columns, 20)}."
        )
    table = table[[column.name for column in used]]
    if all(column.kind == "number" and not column.has_gaps for column in used):
        numbers = table.to_numpy()
        if numbers.dtype.kind in "biuf" and np.isfinite(numbers).all():
            return numbers, []
    inputs = np.empty((len(table), sum(len(column.input_names) for column in used)))
    start, notes = 0, list[str]()
    for column in used:
        block, remarks = column.encode(table[column.name])
        inputs[:, start : start + block.shape[1]] = block
        start, notes = start + block.shape[1], notes + remarks
    return inputs, notes


def as_table(X: Any) -> pd.DataFrame:
    """Any dense table as a data frame whose columns have distinct strings for names."""
    if isinstance(X := as_pandas(X), pd.DataFrame):
        table = X
    else:
        if isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "SU":
            X = np.asarray(X, dtype=object)  # or one text cell would turn every number into text
        cells = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
        table = pd.DataFrame(cells, copy=False)
    if table.empty:
        raise ValueError(f"X needs a row and a column, but its shape is {table.shape}.")
    table = table.set_axis([str(name) for name in table.columns], axis=1)
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise ValueError(f"The data have two columns named {name!r}.")
    return table
