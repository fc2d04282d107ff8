"""Tell whether the first row of a table names its columns, by how it differs from the rest."""

from itertools import pairwise

import pandas as pd

from ppmodels.tables.cells import GAPS, GAPS_AMONG_NUMBERS, read_numbers
from ppmodels.tables.files.notation import looks_numeric

_SAMPLED_ROWS = 300
_SAMPLED_CELLS = 10_000


def numeric_columns(rows: pd.DataFrame) -> list[int]:
    """The columns that are mostly numbers."""
    found = []
    for position, column in zip(rows, _sampled(rows).to_numpy().T, strict=True):
        numbers = sum(map(looks_numeric, column))
        if numbers and (2 * numbers >= len(column) or numbers >= sum(map(is_word, column))):
            found.append(position)
    return found


def is_word(cell: str) -> bool:
    return cell.lower() not in GAPS_AMONG_NUMBERS and not looks_numeric(cell)


def is_heading(row: pd.Series, numeric: list[int]) -> bool:
    """Whether a row has words over most of the columns of numbers."""
    return sum(map(is_word, row[numeric])) > len(numeric) / 2


def are_row_names(column: pd.Series) -> bool:
    return column.is_unique and all(c.isdecimal() or is_word(c) for c in column[:_SAMPLED_ROWS])


def has_header(rows: pd.DataFrame) -> bool:
    first, body = rows.iloc[0], rows.iloc[1:]
    if body.empty:
        return not any(map(looks_numeric, first))
    copies = (body == first).all(axis=1)
    if not any(map(looks_numeric, first)) and numeric_columns(body):
        body = body[~copies]  # files that were joined, each with its header
    numeric = numeric_columns(body)
    words = sum(is_word(first[column]) for column in numeric)
    numbers = [first[column] for column in numeric if looks_numeric(first[column])]
    texts = [body[c] for c in body if c not in numeric and first[c] not in GAPS]
    recurring = sum((column == first[column.name]).any() for column in texts)
    novel = sum(
        column.nunique() <= len(column) / 2 and not (column == first[column.name]).any()
        for column in texts
    )
    if not numbers and not words and (first[numeric] != "").any():
        return False  # gaps such as NA, over numbers
    if not numbers:
        if not recurring or novel > recurring or (words and novel == recurring):
            return True
        if recurring > novel and not words:
            return False
    elif words > len(numbers) or (words and novel > recurring):
        return True
    elif _is_a_scale(numbers) and not recurring:
        fractions = any(_sampled(body)[c].str.contains("[.,]").any() for c in numeric)
        if words or novel or (fractions and numbers[0] == "0"):
            return True
        if len(numbers) < 3 or numbers[0] != "0":
            return False
    elif not words and (recurring or not novel or len(numbers) < 3 or not _ascend(numbers)):
        return False
    raise ValueError(
        f"{rows.index.name.title()} {first.name} may be the names of the columns or a row of "
        f"data: {', '.join(first[:6])[:100]}. Add --header or --no-header."
    )


def _is_a_scale(cells: list[str]) -> bool:
    """Whether these are evenly rising whole numbers, as years and column numbers are."""
    if len(cells) < 2 or not all(cell.isdecimal() for cell in cells):
        return False
    steps = {int(after) - int(before) for before, after in pairwise(cells)}
    return steps == {1} or (len(cells) > 3 and len(steps) == 1 and min(steps) > 0)


def _ascend(cells: list[str]) -> bool:
    return bool((read_numbers(pd.Series(cells))[0].diff().iloc[1:] > 0).all())


def _sampled(rows: pd.DataFrame) -> pd.DataFrame:
    most = min(_SAMPLED_ROWS, 20 + _SAMPLED_CELLS // rows.shape[1])
    return rows.iloc[:: 1 + len(rows) // most]
