"""Decide whether a column holds numbers, categories, or nothing that a model can use."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from ppmodels.tables.cells import (
    GAPS,
    as_text,
    is_real,
    listed,
    map_distinct,
    merge_spellings,
    read_numbers,
    require_numbers,
)
from ppmodels.tables.indexes import ID_NAME, is_saved_index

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
_DECORATED_NUMBER = re.compile(r"[-+(<>~]?[$€£¥]? ?-?\d[\d,.' ]*(%|\)| ?[^\W\d]{1,5}| ?[$€£¥%])?")
_SERIAL = re.compile(r"[^\W\d]*[-_ #]?\d+|[\da-fA-F-]{8,}")
_FEW = 10
_WORDS_IN_FREE_TEXT = 4
_IN_PANDAS = "give it the dtype 'category'"


class Settled(NamedTuple):
    table: pd.DataFrame  # the columns that are kept: numbers, or the dtype "category"
    dropped: dict[str, str]  # what each of the others holds
    notes: list[str]


def settle_columns(
    table: pd.DataFrame, remedy: str = _IN_PANDAS, gap_remedy: str = "make it NaN"
) -> Settled:
    """Type every column. One that already has the dtype "category" is taken as it is.

    `remedy` says how the user declares the column `{name}` to be categories, and `gap_remedy`
    how they declare a cell to be missing.
    """
    kept, dropped, notes = {}, {}, []
    for name, column in table.items():
        how = remedy.format(name=repr(name))
        column, remarks = _typed(column, how, gap_remedy)
        if holds := _unusable(column):
            dropped[name] = holds
            advice = "" if column.nunique() < 2 else f" To use it as categories, {how}."
            notes.append(f"Dropped column {name!r}, which holds {holds}.{advice}")
        else:
            kept[name] = column if is_real(column) else column.astype("category")
            notes += remarks
    for name in [name for name, column in kept.items() if is_saved_index(column)]:
        if len(kept) > 1:
            del kept[name]
            dropped[name] = "a saved index"
            notes.append(
                f"Dropped column {name!r}, which holds a saved index. To use it, rename it."
            )
    if not kept:
        raise ValueError(f"No column can be used as a feature. {' '.join(notes[:3])}".strip())
    return Settled(pd.DataFrame(kept, copy=False), dropped, notes)


def note_gaps(table: pd.DataFrame) -> list[str]:
    """Say what is done about the missing values of a settled table."""
    notes = []
    gaps = table.isna().sum()
    for real, treatment in [
        (True, "were imputed by the column's median and, unless few, marked in a further input"),
        (False, "were taken as a category of their own"),
    ]:
        counts = [f"{n!r} ({c})" for n, c in gaps[gaps > 0].items() if is_real(table[n]) == real]
        if counts:
            more = f" and {len(counts) - _FEW} more columns" if counts[_FEW:] else ""
            notes.append(f"Missing values in {', '.join(counts[:_FEW])}{more} {treatment}.")
    return notes


def _typed(column: pd.Series, how: str, gap_remedy: str) -> tuple[pd.Series, list[str]]:
    """The column as numbers, as text, or in its own dtype for categories and times."""
    if types.is_complex_dtype(column):
        raise ValueError(f"Complex data not supported, as in column {column.name!r}.")
    if isinstance(column.dtype, pd.CategoricalDtype):
        return as_text(column).astype("category"), []
    if _is_temporal(column) or (
        is_real(column) and np.isfinite(column.to_numpy(float, na_value=np.nan)).all()
    ):
        return column, []
    numbers, words = read_numbers(column)
    if not words.any() or _is_mistyped(numbers, column[words]):
        problem = (
            f"is text among numbers. Correct it; or if it is a gap, {gap_remedy}; or if the column "
            f"holds categories, {how}"
        )
        return require_numbers(column, problem), []
    text = map_distinct(as_text(column), lambda ts: [None if t.strip() in GAPS else t for t in ts])
    text, groups = merge_spellings(text)
    notes = [
        f"In column {column.name!r}, {listed(names)} were taken as one category. To keep them "
        f"apart, {how}."
        for names in groups[:3]
    ]
    if numbers.notna().any():
        notes.append(
            f"Column {column.name!r} mixes numbers with text such as {column[words].iloc[0]!r}, "
            "and was taken as categories."
        )
    elif text.nunique() > _FEW and _share(text, _DECORATED_NUMBER) == 1:
        notes.append(
            f"Column {column.name!r} was taken as categories, such as {text.dropna().iloc[0]!r}. "
            "If they are amounts, write them as plain numbers."
        )
    elif ID_NAME.fullmatch(str(column.name)) or (
        text.nunique() > _FEW and _share(text, _SERIAL) == 1
    ):
        notes.append(
            f"Column {column.name!r} was taken as categories, such as {text.dropna().iloc[0]!r}. "
            "Drop it if it is an identifier."
        )
    return text, notes


def _is_mistyped(numbers: pd.Series, words: pd.Series) -> bool:
    """Whether the words are slips among numbers, and not levels as in 1, 2, "3+"."""
    if numbers.nunique() <= _FEW and words.value_counts().min() >= max(3, len(numbers) / 50):
        return False
    share = numbers.count() / (numbers.count() + len(words))
    return bool(share >= 0.8 or (share >= 0.5 and words.nunique() <= 3))


def _unusable(column: pd.Series) -> str | None:
    if column.isna().all():
        return "no values"
    if is_real(column):
        return None
    if column.nunique(dropna=False) == 1:
        return "one value"
    if isinstance(column.dtype, pd.CategoricalDtype):
        return None
    if _is_temporal(column) or _share(column, _DATE) >= 0.8:
        return "dates or times"
    counts = column.value_counts()
    distinct, lone = len(counts), (counts == 1).sum()
    words = sum(len(text.split()) for text in counts.index) / distinct
    if words >= _WORDS_IN_FREE_TEXT and lone >= max(2, distinct / 4):
        return "free text"
    named = distinct > _FEW and ID_NAME.fullmatch(str(column.name))
    if named or (distinct > max(_FEW, counts.sum() / 2)) or 4 < lone == len(column):
        amounts = _share(column, _DECORATED_NUMBER) >= 0.8
        return "identifiers, or numbers that are not written plainly" if amounts else "identifiers"
    return None


def _is_temporal(column: pd.Series) -> bool:
    return column.dtype.kind in "mM" or isinstance(column.dtype, pd.PeriodDtype)


def _share(text: pd.Series, pattern: re.Pattern[str]) -> float:
    """The share of the distinct values that match, judged by the first thousand."""
    values = text.dropna().unique()[:1000]
    return sum(bool(pattern.fullmatch(value.strip()[:100])) for value in values) / len(values)
