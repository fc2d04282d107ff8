"""Which rows belong together, and so must not be split between training and testing."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ppmodels.comparison.arrays import as_columns
from ppmodels.tables.cells import is_real
from ppmodels.tables.indexes import labels_rows

_FEW_CELLS = 50  # so few combinations of categories must recur
_BEYOND_CHANCE = 4


def number_groups(labels: pd.Series) -> np.ndarray:
    """A number for each row's group, in the labels' order. A row with no label is on its own."""
    codes = pd.factorize(labels, sort=True)[0]
    codes[codes < 0] = codes.max() + 1 + np.arange((codes < 0).sum())
    return codes


def number_rows(X: Any, y: np.ndarray) -> np.ndarray:
    """A number for each row, which those with equal inputs and targets share."""
    return pd.factorize(_cell_hashes(_columns(X, y)).sum(1))[0]


def find_copies(X: Any, y: np.ndarray) -> np.ndarray | None:
    """`number_rows`, if equal rows are copies and not separate cases that happen to agree.

    Rows of a few categories agree by chance. Then there are also many that differ in one column
    alone, and from those we can tell how many equal rows to expect.
    """
    columns = _columns(X, y)
    cells = _cell_hashes(columns)
    rows = cells.sum(1)
    codes, distinct = pd.factorize(rows)
    if len(distinct) == len(rows):
        return None
    levels = np.array([column.nunique(dropna=False) for column in columns])
    is_ordered = np.array([is_real(column) for column in columns])
    is_measurement = is_ordered & (levels > max(len(distinct) / 2, 2))
    if len(distinct) <= _FEW_CELLS and not is_measurement.any():
        return None
    equal = _equal_pairs(rows)
    by_chance = [
        (_equal_pairs(rows - cells[:, j]) - equal) / (levels[j] - 1)
        for j in np.flatnonzero(~is_measurement & (levels > 1))
    ]
    return codes if equal > _BEYOND_CHANCE * max(by_chance, default=0) else None


def merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The smallest groups that split no group of either."""
    size = 2 * len(first)
    links = sparse.coo_array((np.ones(len(first)), (first, second + len(first))), (size, size))
    return pd.factorize(sparse.csgraph.connected_components(links, directed=False)[1][first])[0]


def _columns(X: Any, y: np.ndarray) -> list[pd.Series]:
    """The inputs and the targets, less any row number, which copies would not share."""
    if (table := as_columns(X)) is not None:
        inputs = [c for _, c in table.items() if not labels_rows(c, is_first=False, is_named=True)]
    elif X.ndim > 2:
        inputs = [pd.Series(pd.factorize(np.array([row.tobytes() for row in X], object))[0])]
    else:
        sequences = pd.Series([str(np.asarray(sequence).tolist()) for sequence in X])
        inputs = [pd.Series(pd.factorize(sequences)[0])]
    return inputs + [column for _, column in pd.DataFrame(y).items()]


def _cell_hashes(columns: list[pd.Series]) -> np.ndarray:
    """(rows, columns). The sum over any of the columns is a hash of those."""
    hashes = [pd.util.hash_pandas_object(column, index=False).to_numpy() for column in columns]
    return np.column_stack([pd.util.hash_array(h + np.uint64(j)) for j, h in enumerate(hashes)])


def _equal_pairs(hashes: np.ndarray) -> float:
    counts = np.bincount(pd.factorize(hashes)[0])
    return float(counts @ (counts - 1) / 2)
