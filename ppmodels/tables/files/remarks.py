"""Tell which rows below a header are not data: comments, units, totals and footnotes."""

import re
from collections.abc import Collection
from decimal import Decimal

import pandas as pd

from ppmodels.tables.cells import map_distinct, read_numbers
from ppmodels.tables.files.grid import Grid
from ppmodels.tables.files.header import is_heading, is_word, numeric_columns
from ppmodels.tables.files.notation import looks_numeric, with_mark
from ppmodels.tables.files.titles import MOST_TITLE_LINES

TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)


def find_remarks(
    body: pd.DataFrame, names: pd.Series | None, grid: Grid, every_row: bool
) -> pd.Series:
    """Comments, repeated headers and the footer. With `every_row`, only what cannot be data."""
    if body.shape[1] == 1 or body.empty:
        return pd.Series(False, body.index)
    first, numeric = body[(body != "").any().idxmax()], numeric_columns(body)
    widths = grid.widths[body.index]
    width, counts = widths.median(), (body != "").sum(axis=1)
    comment = r"#(\s|$)" if every_row and first.name not in numeric else "#(?!N/A$)"
    remarks = first.str.match(comment) & (widths != width)
    if names is not None and numeric and is_heading(names, numeric):
        remarks |= (body == names).all(axis=1)
    for line in body.index[:0:-1][:MOST_TITLE_LINES]:
        cell, row = first[line], body.loc[line]
        if not is_word(cell) or (first == cell).sum() > 1:
            break
        is_lone = counts[line] == 1 < counts.median()
        # Between spaces, a footnote's words fall into the columns of numbers.
        is_prose = (
            grid.separator == " "
            and any(map(is_word, row[numeric]))
            and not re.search(r"\d", "".join(row[numeric]))
            and not shares_text(body, line, numeric)
            and (widths[line] > width or not every_row)
        )
        if first.name in numeric:
            is_remark = bool(TOTAL.fullmatch(cell)) or (is_lone and (" " in cell or not every_row))
        elif every_row:
            is_remark = False
        else:
            is_remark = is_lone or _is_total(body[~remarks], first, line, numeric)
        if not (is_remark or is_prose or remarks[line]):
            break
        remarks[line] = True
    return remarks


def gives_units(body: pd.DataFrame, known: Collection[str] | None) -> bool:
    """Whether the first row has words or dashes wherever the rows below have numbers.

    Words for gaps look the same, so a prediction skips only the units `known` from training.
    """
    row = body.iloc[0]
    if known is not None:
        return any(map(is_word, row)) and set(row) <= {"", *known}
    numeric = numeric_columns(body)
    words = sum(is_word(cell) or cell == "-" for cell in row[numeric])
    return (
        len(body) > 3
        and words >= max(2, len(numeric) / 2)
        and not any(map(looks_numeric, row[numeric]))
        and not shares_text(body, row.name, numeric)
    )


def shares_text(rows: pd.DataFrame, line: int, numeric: list[int]) -> bool:
    """Whether the line has a category that another row has in the same column."""
    words = rows.loc[line].drop(numeric)
    return any(is_word(cell) and (rows[c] == cell).sum() > 1 for c, cell in words.items())


def _is_total(body: pd.DataFrame, first: pd.Series, line: int, numeric: list[int]) -> bool:
    """Whether the line is named like a total, and most of its numbers are sums or means."""
    if not TOTAL.fullmatch(first[line]):
        return False
    totals = first.str.fullmatch(TOTAL) & ~first.duplicated(keep=False)
    above = body[~totals[body.index]]
    given = [column for column in numeric if looks_numeric(body.loc[line, column])]
    matches = sum(
        any(_sums_up(body.loc[line, column], above[column], mark) for mark in ".,")
        for column in given
    )
    return matches > len(given) / 2


def _sums_up(cell: str, column: pd.Series, mark: str) -> bool:
    plain = with_mark(cell, mark)
    if not re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d{1,2})?", plain, re.IGNORECASE):
        return False
    numbers = read_numbers(map_distinct(column, lambda cs: [with_mark(c, mark) for c in cs]))[0]
    rounding = 0.5 * 10.0 ** int(Decimal(plain).as_tuple().exponent)
    return any(
        abs(float(plain) - figure) <= rounding + 1e-3 * abs(float(plain))
        for figure in (numbers.sum(), numbers.mean())
    )
