"""Count the rows of titles and comments that stand above a table."""

import pandas as pd

from ppmodels.tables.files.grid import Grid
from ppmodels.tables.files.header import are_row_names, is_heading, is_word, numeric_columns
from ppmodels.tables.files.notation import looks_numeric

MOST_TITLE_LINES = 60


def count_titles(rows: pd.DataFrame, grid: Grid, every_row: bool) -> int:
    """How many rows come before the header or, without one, before the data."""
    top, lower = rows[:MOST_TITLE_LINES], rows[min(len(rows) // 2, MOST_TITLE_LINES) :]
    used = lower.columns[(lower != "").any()].tolist()
    numeric, width = numeric_columns(lower), grid.widths[lower.index].median()
    if (header := _header_over_numbers(top, lower, grid, used, numeric)) is not None:
        return header
    sparse = None  # the first row with gaps, which is data unless a header follows
    for position, (line, row) in enumerate(top.iterrows()):
        count, written = (row != "").sum(), grid.widths[line]
        lacks_index = row[used[0]] == "" or (written == width - 1 and are_row_names(lower[0]))
        is_full = count >= len(used) - lacks_index
        below = top.iloc[min(position + 1, len(top) - 1)]
        if row[0].startswith("#") and not _heads(row, below, numeric):
            continue
        if count == 1 < len(used) and not (is_full and row[0] == ""):
            is_title = written < width or not every_row
        elif is_full:
            return position if sparse is None or is_heading(row, numeric) else sparse
        else:
            is_unlike_data = count <= len(used) / 2 or used[0] in numeric
            is_title = written < width and is_unlike_data and is_word(row[used[0]])
        if sparse is None and not is_title:
            sparse = position
    return sparse or 0


def _header_over_numbers(
    top: pd.DataFrame, lower: pd.DataFrame, grid: Grid, used: list[int], numeric: list[int]
) -> int | None:
    """The position of a row of names just above the first numbers, whatever comes before it."""
    holds_data = (
        any(map(looks_numeric, cells)) and not any(map(is_word, cells))
        for cells in top[numeric].to_numpy()
    )
    position = next((first for first, is_data in enumerate(holds_data) if is_data), 0) - 1
    if position < 1:
        return None
    above, row = top.iloc[position - 1], top.iloc[position]
    texts = [column for column in used if column not in numeric]
    if not (
        is_heading(row, numeric)
        and all(is_word(name) and name[0] not in "([" for name in row[used[1:]])
        and not any((lower[column] == row[column]).any() for column in texts)
    ):
        return None
    # Below a header, words over numbers alone are more likely to be their units.
    follows_header = row.name == above.name + 1 and (above != "").sum() == len(used)
    gives_units = follows_header and not texts and is_heading(above, numeric)
    return None if gives_units and grid.separator != " " else position


def _heads(row: pd.Series, below: pd.Series, numeric: list[int]) -> bool:
    """Whether a row that starts with # is a header, as NumPy writes it, or even data."""
    if (row != "").sum() - (row[0] == "#") not in ((below != "").sum() - n for n in (0, 1)):
        return False
    return not is_heading(below, numeric) and (bool(numeric) or row[0][1:2] != " ")
