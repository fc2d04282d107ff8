"""What the cells of a column say: a number, a category or nothing."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

# Among text, "None", "Na" and "-" are more often names than gaps.
GAPS = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})
GAPS_AMONG_NUMBERS = {gap.lower() for gap in GAPS} | {"-", "--", "–", "—", ".", "none", "n.a."}
_NUMBER = re.compile(r"[-+]?(\d+,\d\d?|(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?)")
_TRUTHS = {"true": "1", "false": "0"}


def is_real(column: pd.Series) -> bool:
    return bool(types.is_numeric_dtype(column) and not types.is_complex_dtype(column))


def as_text(column: pd.Series) -> pd.Series:
    """Each cell as a string, or None if it is missing. 1.0 is "1", since a NaN makes floats."""
    try:
        return map_distinct(column, lambda values: [_spelling(value) for value in values])
    except TypeError as error:
        raise TypeError(
            f"Column {column.name!r}: each cell of the argument must be a string or a number "
            f"({error})."
        ) from None


def read_numbers(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The cells as floats, with NaN for the rest; and which of the rest are words, not gaps."""
    if is_real(column):
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
        return pd.Series(numbers, column.index, name=column.name), pd.Series(False, column.index)
    if types.infer_dtype(column, skipna=False) == "string" and column.notna().all():
        cells = column.to_numpy(dtype=object)
        with suppress(ValueError):  # the quick way, for a column of nothing but numbers
            numbers = np.where(cells == "", "nan", cells).astype(float)
            if "_" not in "".join(cells):  # which Python allows within a number
                return read_numbers(pd.Series(numbers, column.index, name=column.name))
    codes, distinct = pd.factorize(as_text(column).fillna(""))
    text = pd.Series(distinct, dtype=object).str.strip().str.lower().replace(_TRUTHS)
    is_number = pd.to_numeric(text, errors="coerce").notna()
    is_word = ~is_number & ~text.isin(GAPS_AMONG_NUMBERS)
    # `to_numeric` may be a digit out in the last place.
    numbers = np.array([_float(cell) for cell in text.where(is_number, "nan")], dtype=float)
    return (
        pd.Series(numbers[codes], column.index, name=column.name),
        pd.Series((is_word | (is_number & np.isnan(numbers))).to_numpy()[codes], column.index),
    )


def require_numbers(column: pd.Series, problem: str) -> pd.Series:
    """The cells as floats, with NaN for gaps. Words and infinities are refused."""
    numbers, words = read_numbers(column)
    refuse_cells(column, words, problem)
    refuse_cells(column, np.isinf(numbers), "is not finite. Correct it, or leave it empty")
    return numbers


def match_categories(column: pd.Series, categories: Iterable[str]) -> pd.Series:
    """The cells as text, spelt as in `categories` where only case, spaces or zeros differ."""
    known = set(categories)
    by_key = {key: names[0] for key, names in spellings(known).items() if len(names) == 1}
    by_value: dict[Decimal | None, list[str]] = {}
    for name in known:
        by_value.setdefault(_value(name), []).append(name)

    def match(text: str) -> str | None:
        if text in known:
            return text
        if text.strip() in GAPS:
            return None
        equal = [] if (value := _value(text)) is None else by_value.get(value, [])
        return by_key.get(loosely(text), equal[0] if len(equal) == 1 else text)

    return map_distinct(as_text(column), lambda texts: [match(text) for text in texts])


def merge_spellings(text: pd.Series) -> tuple[pd.Series, list[list[str]]]:
    """Give names that differ only in case or spaces their commonest spelling, and list them."""
    counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    groups = list(spellings(counts.index).values())
    usual = {name: names[0] for names in groups for name in names}
    merged = map_distinct(text, lambda names: [usual[name] for name in names])
    return merged, [names for names in groups if len(names) > 1]


def spellings(names: Iterable[str]) -> dict[str, list[str]]:
    """The names, grouped where they differ only in case or spaces."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(loosely(name), []).append(name)
    return groups


def map_distinct(column: pd.Series, function: Callable[[Any], Iterable[Any]]) -> pd.Series:
    """Apply a function of many values to the distinct ones. Missing cells become None."""
    codes, distinct = pd.factorize(column)
    results = np.array([*function(distinct), None], dtype=object)
    return pd.Series(results[codes], column.index, name=column.name, dtype=object)


def refuse_cells(column: pd.Series, bad: Any, problem: str) -> None:
    if np.any(bad):
        first = int(np.argmax(bad))
        raise ValueError(
            f"Column {column.name!r}, {column.index.name or 'row'} {column.index[first]}: "
            f"{str(column.iloc[first])[:60]!r} {problem}."
        )


def listed(names: Iterable[Any], most: int = 5) -> str:
    """A few of the names, for a message."""
    shown = [repr(name[:40] if isinstance(name, str) else name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if shown[most:] else "")


def _spelling(value: Any) -> str:
    if isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer():
        return str(int(value))  # type: ignore[call-overload]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _value(text: str) -> Decimal | None:
    """Exact, since long codes that differ can be the same float."""
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text.strip()) else None


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def composed(cell: Any) -> Any:
    """Text with each accent joined to its letter, since Unicode can also store the two apart."""
    return unicodedata.normalize("NFC", cell) if isinstance(cell, str) else cell


def loosely(name: str) -> str:
    """What is left of a name when case, spaces and a word's full stop are ignored."""
    key = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    return key[:-1] if key.endswith(".") and key[:-1].isalpha() else key
