"""Decide whether a column holds numbers, categories, or nothing that a model can use."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from ppmodels.tables.cells import (
    as_categories,
    as_text,
    is_categorical,
    is_real,
    listed,
    read_numbers,
    spellings,
)
from ppmodels.tables.indexes import ID_NAME, is_saved_index
from ppmodels.tables.notation import FEW, Amounts, Marks, is_varied, read_amounts

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
# With no year beside it, a month must be spelt right: "2 decks" is no date.
_EXACT_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|(nov|dec)(ember)?)\.?"
)
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_DATE = re.compile(
    rf"""([a-z]+,?\ )?(
        \d{{4}}[-/.]\d\d?[-/.]\d\d? | \d\d?[-/.]\ ?\d\d?[-/.]\ ?\d{{2,4}}
        | \d\d?(st|nd|rd|th|\.)?[-/\ ]?{_MONTH}[-/\ ,]*\d{{2,4}}
        | {_MONTH}[-/\ ]\d\d?(st|nd|rd|th)?[-/\ ,]+\d{{2,4}}
        | (\d{{4}}[-/\ ])?({_DAY}[-/\ ]?{_EXACT_MONTH} | {_EXACT_MONTH}[-/\ ]*{_DAY})
    )([t\ ,:].*)?
    | (19|20)\d\d[-/\ ]?({_EXACT_MONTH}|q[1-4]|w\d\d(-\d)?|m\d\d)
    | (q[1-4]|{_EXACT_MONTH})[-/,\ ]*(19|20)\d\d
    | (19|20)\d{{6}}[t\ _]\d\d[\d:.]*z? | [0-3]\d/[0-3]\d(\ \d\d?:.*)?
    | (19|20)\d\d[-/](0[1-9]|1[012]|q[1-4]) | (0?[1-9]|1[012])/(19|20)\d\d | {_MONTH}[-\ ]\d{{2,4}}
    | \d\d?:\d\d(:\d\d(\.\d+)?)?(\ ?[ap]m)?(\ ?(z|utc|gmt|[-+]\d\d:?\d\d))?""",
    re.IGNORECASE | re.VERBOSE,
)
_MEASUREMENT = re.compile(
    r"""(\D{0,8}[^\w.,])?\d[\d,]*[.,]\d+\D{0,15}  # about 2.5 mm
    | [<>~≤≥≈]\ ?\d+\D{0,15}
    | \d+\ ?[^\W\d]+(\ \d+\ ?[^\W\d]+)+  # 5 ft 3 in""",
    re.VERBOSE,
)
_SERIAL = re.compile(r"[^\W\d]*[-_ #]?\d+|[\da-fA-F-]{8,}")
_WORDS_IN_FREE_TEXT = 4
_MOST_UNITS = 5
_MOST_CODES = 20


class Settled(NamedTuple):
    table: pd.DataFrame  # the columns that are kept: numbers, or the dtype "category"
    units: dict[str, str]  # of the numbers that were written with one
    notes: list[str]


def settle_columns(
    table: pd.DataFrame, marks: Marks | None = None, *, keep_numbers: bool = False
) -> Settled:
    """Type every column. One that already has the dtype "category" is taken as it is.

    `marks` are those of the file that the cells come from. With `keep_numbers`, no column of
    numbers is dropped.
    """
    kept, units, notes = {}, {}, []
    for name, cells in table.items():
        column, unit, remarks = _typed(cells, marks)
        holds = _unusable(column, is_alone=table.shape[1] == 1)
        if holds and not (keep_numbers and is_real(column)):
            notes.append(f"Dropped column {name!r}, which holds {holds}.")
            if column.nunique() > 1:
                remedy = "rename it" if is_real(column) else _declare(column)
                notes[-1] += f" To use it, {remedy}."
            continue
        kept[name] = column if is_real(column) else column.astype("category")
        notes += remarks
        if unit:
            units[name] = unit
    if not kept:
        raise ValueError(f"No column can be used as a feature. {' '.join(notes[:3])}".strip())
    return Settled(pd.DataFrame(kept, copy=False), units, notes)


def spells_a_number_twice(column: pd.Series, numbers: pd.Series) -> bool:
    """Whether a few codes such as 1.1 and 1.10, or 1 and 01, would be merged as numbers."""
    if is_real(column) or numbers.nunique() > _MOST_CODES:
        return False
    text = as_categories(column).str.replace(r"[.,]0*$", "", regex=True)
    is_code = text.str.fullmatch(r"\d+([.,]\d+)?", na=False)
    return bool(text[is_code].nunique() > numbers[is_code.to_numpy()].nunique() > 0)


def _typed(column: pd.Series, marks: Marks | None) -> tuple[pd.Series, str, list[str]]:
    """The column as numbers, text, categories or times; the unit of its numbers; and notes."""
    if types.is_complex_dtype(column):
        raise ValueError(f"Complex data not supported, as in column {column.name!r}.")
    if is_categorical(column):
        return as_categories(column, verbatim=True).astype("category"), "", []
    if _is_temporal(column) or (
        is_real(column) and np.isfinite(column.to_numpy(float, na_value=np.nan)).all()
    ):
        return column, "", []
    amounts = read_amounts(column, marks)
    if marks is None and not is_varied(column):
        # In a data frame, a few values such as "10%" or "1,2" were left as text on purpose.
        amounts = Amounts(column, *read_numbers(column))
    if _holds_numbers(amounts):
        numbers = amounts.numbers(
            "is text among numbers. Correct it; or if it is a missing value, make it NaN or name "
            f"it with --missing; or if the column holds categories, {_declare(column)}"
        )
        how = "per cents, as fractions" if amounts.unit == "%" else f"numbers in {amounts.unit!r}"
        notes = [f"Column {column.name!r} was read as {how}."] * bool(amounts.unit)
        return numbers, amounts.unit, notes
    text = as_categories(column)
    notes = [
        f"In column {column.name!r}, {listed(names)} were taken as different categories. If they "
        "are one, spell them alike."
        for names in spellings(text.dropna().unique()).values()
        if len(names) > 1
    ][:3]
    taken = f"Column {column.name!r} was taken as categories"
    if not amounts.words.any():
        notes.append(f"{taken}, since it spells a number in two ways, as 1.1 and 1.10 would.")
    elif amounts.values.notna().any():
        notes.append(
            f"{taken}: it mixes numbers with text such as {column[amounts.words].iloc[0]!r}."
        )
    elif ID_NAME.fullmatch(str(column.name)) or (
        text.nunique() > FEW and _share(text, _SERIAL) == 1
    ):
        notes.append(f"{taken}, such as {text.dropna().iloc[0]!r}. Drop it if it is an identifier.")
    return text, "", notes


def _holds_numbers(amounts: Amounts) -> bool:
    """Whether the column is meant to be numbers. Words in it are then slips, and not levels."""
    column, numbers = amounts.cells, amounts.values
    if (amounts.unit or amounts.words.any()) and _share(as_text(column), _DATE) >= 0.8:
        return False
    if not amounts.words.any():
        return not spells_a_number_twice(column, numbers)
    words = as_text(column[amounts.words])
    is_mixed = amounts.unit and 0 < len(amounts.other_units) < _MOST_UNITS
    if words.nunique() > FEW and (is_mixed or _share(words, _MEASUREMENT) >= 0.8):
        return True
    if numbers.nunique() <= FEW and words.value_counts().min() >= max(3, len(numbers) / 50):
        return False  # as in 1, 2, "3+"
    share = numbers.count() / (numbers.count() + len(words))
    return bool(share >= 0.8 or (share >= 0.5 and words.nunique() <= 3))


def _unusable(column: pd.Series, is_alone: bool) -> str | None:
    if column.isna().all():
        return "no values"
    if is_real(column):
        return "a saved index" if not is_alone and is_saved_index(column) else None
    if column.nunique(dropna=False) == 1:
        return "one value"
    if is_categorical(column):
        return None
    if _is_temporal(column) or _share(column, _DATE) >= 0.8:
        return "dates or times"
    counts = column.value_counts()
    distinct, lone = len(counts), (counts == 1).sum()
    words = sum(len(text.split()) for text in counts.index) / distinct
    if words >= _WORDS_IN_FREE_TEXT and lone >= max(2, distinct / 4):
        return "free text"
    named = distinct > FEW and ID_NAME.fullmatch(str(column.name))
    if named or (distinct > max(FEW, counts.sum() / 2)) or 4 < lone == len(column):
        return "identifiers"
    return None


def _declare(column: pd.Series) -> str:
    return f"give it the dtype 'category' or add --categorical {column.name!r}"


def _is_temporal(column: pd.Series) -> bool:
    return column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype)


def _share(text: pd.Series, pattern: re.Pattern[str]) -> float:
    """The share of the distinct values that match, judged by the first thousand."""
    values = text.dropna().unique()[:1000]
    return sum(bool(pattern.fullmatch(value.strip()[:100])) for value in values) / len(values)
