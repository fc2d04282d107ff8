"""Find the columns of a file that label its rows, and measure nothing."""

import re

import pandas as pd

from ppmodels.tables.cells import read_numbers
from ppmodels.tables.files.layout import Layout
from ppmodels.tables.indexes import ID_NAME, SAVED_INDEX, counts_rows, resembles_index

_INDEX_NAME = re.compile(r"#|idx|index|level_0|no\.?|row[ _.]?(names?|num|number)?|obs", re.I)
# These may also be measurements, so they must count the rows.
_COUNTER_NAME = re.compile(
    r"X|(?i:(sample|subject|case|record|patient|participant|observation|item|instance|entry)"
    r"([ _.]?(no|nr|num|number)\.?)?|nr\.?)"
)
_AXIS_NAME = re.compile(
    r"(.*[\W_])?([tx]|time\w*|date|age|ms|(sec|second|min|minute|hour|day|week|month|quarter|year"
    r"|step|epoch|period|cycle|frame|lag|iteration|generation)s?)([\W_].*)?",
    re.IGNORECASE,
)
_SURE_COUNT = 10  # rows from 0, whatever the column's name


def find_row_labels(layout: Layout, candidates: list[str], others: int) -> list[str]:
    """Those of the candidates that label the rows. There are `others` features beside them."""
    cells, names = layout.cells, list(layout.cells.columns)
    leading = next((n for n, name in enumerate(names) if name not in layout.unnamed), len(names))
    sure = [name for name in candidates if name in names[:leading] or SAVED_INDEX.fullmatch(name)]
    likely = [n for n in candidates if n not in sure and _labels_rows(cells[n], layout)]
    if not others and len(sure) + len(likely) == len(candidates):
        likely = likely[:-1]  # a lone feature stays
    return [name for name in candidates if name in sure or name in likely]


def counts_from_start(column: pd.Series) -> bool:
    return column.iloc[0] in ("0", "1", "0.0", "1.0") and counts_rows(read_numbers(column)[0])


def is_named_index(column: pd.Series) -> bool:
    """Whether the column has the name of an index or identifier, and different values."""
    name = str(column.name)
    if not any(pattern.fullmatch(name) for pattern in (SAVED_INDEX, _INDEX_NAME, ID_NAME)):
        return False
    numbers, words = read_numbers(column)
    return bool((words | (numbers % 1 == 0)).all() and column.nunique() >= 0.9 * len(column))


def _labels_rows(column: pd.Series, layout: Layout) -> bool:
    name, is_first = str(column.name), column.name == layout.cells.columns[0]
    if len(column) < 3:
        return False
    if name in layout.unnamed:
        return resembles_index(read_numbers(column)[0])
    if _COUNTER_NAME.fullmatch(name) or (is_first and not layout.named):
        return counts_from_start(column)
    as_in_pandas = is_first and len(column) >= _SURE_COUNT and column.iloc[0] == "0"
    if as_in_pandas and not _AXIS_NAME.fullmatch(name) and counts_from_start(column):
        return True
    return is_named_index(column)
