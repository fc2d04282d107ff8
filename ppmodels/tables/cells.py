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

# Among text, "None", "Na" and "-" are more often names than missing values.
MISSING = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
)
MISSING_AMONG_NUMBERS = {text.lower() for text in MISSING} | {
    "-",
    "--",
    "–",
    "—",
    ".",
    "none",
    "n.a.",
}
_NUMBER = re.compile(r"[-+]?(\d+,\d\d?|(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?)")
_TRUTHS = {"true": "1", "false": "0"}


def is_real(column: pd.Series) -> bool:
    return bool(types.is_numeric_dtype(column) and not types.is_complex_dtype(column))


def is_categorical(column: pd.Series) -> bool:
    """Whether the dtype declares categories, in pandas' own way or in Arrow's."""
    return column.dtype.name.startswith(("category", "dictionary"))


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
    """The cells as floats, with NaN for the rest; and which of the rest are words."""
    values, words = _numbers_and_words(column)
    return pd.Series(values, column.index, name=column.name), pd.Series(words, column.index)


def as_categories(column: pd.Series, *, verbatim: bool = False) -> pd.Series:
    """The cells as text. Unless `verbatim`, outer spaces go, and "NA" and its like are missing."""

    def tidied(text: str) -> str | None:
        return text if verbatim else None if text.strip() in MISSING else text.strip()

    return map_distinct(as_text(column), lambda texts: [tidied(composed(text)) for text in texts])


def match_categories(column: pd.Series, categories: Iterable[str]) -> pd.Series:
    """The cells as text, spelt as in `categories` where only case, spaces or zeros differ."""
    known = set(categories)
    by_key = {key: names[0] for key, names in spellings(known).items() if len(names) == 1}
    by_value: dict[Decimal | None, list[str]] = {}
    for name in known:
        by_value.setdefault(_value(name), []).append(name)

    def match(text: str) -> str | None:
        for spelling in (text, composed(text.strip())):
            if spelling in known:
                return spelling
        if text.strip() in MISSING:
            return None
        equal = [] if (value := _value(text)) is None else by_value.get(value, [])
        return by_key.get(loosely(text), equal[0] if len(equal) == 1 else text)

    return map_distinct(as_text(column), lambda texts: [match(text) for text in texts])


def spellings(names: Iterable[str]) -> dict[str, list[str]]:
    """The names, grouped where they differ only in case or spaces."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(loosely(name), []).append(name)
    return groups


def find_column(cells: pd.DataFrame, name: str) -> str | None:
    """The column of that name, whatever its case and spaces if that leaves no doubt."""
    if name in cells:
        return name
    alike = [other for other in cells if loosely(other) == loosely(name)]
    return alike[0] if len(alike) == 1 else None


def select_columns(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """The columns that training had, under the names that they had there."""
    found = {name: find_column(table, name) for name in names}
    # A column that is there under its own name cannot also stand for another.
    if absent := [n for n, own in found.items() if own is None or (own != n and own in found)]:
        raise ValueError(
            f"The data lack the columns {listed(absent)}, which were used in training. They have "
            f"{listed(table, 30)}."
        )
    return table[list(found.values())].set_axis(names, axis=1)


def map_distinct(column: pd.Series, function: Callable[[Any], Iterable[Any]]) -> pd.Series:
    """Apply a function of many values to the distinct ones. Missing cells become None."""
    codes, distinct = pd.factorize(column)
    results = np.array([*function(distinct), None], dtype=object)
    return pd.Series(results[codes], column.index, name=column.name, dtype=object)


def refuse_cells(column: pd.Series, bad: Any, problem: str) -> None:
    if np.any(bad):
        first = int(np.argmax(bad))
        cell = "" if column.isna().iloc[first] else str(column.iloc[first])
        raise ValueError(
            f"Column {column.name!r}, {column.index.name or 'row'} {column.index[first]}: "
            f"{cell[:60]!r} {problem}."
        )


def listed(names: Iterable[Any], most: int = 5, total: int = 0) -> str:
    """A few of the names, for a message. They may be only the first of a `total`."""
    shown = [repr(name[:40] if isinstance(name, str) else name) for name in names]
    more = max(total, len(shown)) - most
    return ", ".join(shown[:most]) + (f" and {more} more" if more > 0 else "")


def name_rows(index: pd.Index) -> str:
    """Such as "lines 3, 7", for a message."""
    return f"{index.name}{'s' * (len(index) > 1)} {listed(index.tolist())}"


def _numbers_and_words(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    if is_real(column):
        return column.to_numpy(dtype=float, na_value=np.nan), np.zeros(len(column), bool)
    if types.infer_dtype(column) == "string":
        cells = column.to_numpy(dtype=object, na_value="nan")
        with suppress(ValueError):  # the quick way, for a column of nothing but numbers
            numbers = cells.astype(float)
            if "_" not in "".join(cells):  # which Python allows within a number
                return numbers, np.zeros(len(column), bool)
    codes, distinct = pd.factorize(as_text(column).to_numpy())
    texts = [*(text.strip().lower() for text in distinct), ""]
    numbers = np.array([_float(_TRUTHS.get(text, text)) for text in texts])
    words = np.isnan(numbers) & np.array([text not in MISSING_AMONG_NUMBERS for text in texts])
    return numbers[codes], words[codes]


def _spelling(value: Any) -> str:
    if isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer():
        return str(int(value))  # type: ignore[call-overload]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _value(text: str) -> Decimal | None:
    """Exact, since long codes that differ can be the same float."""
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text.strip()) else None


def _float(text: str) -> float:
    try:
        return np.nan if "_" in text else float(text)
    except ValueError:
        return np.nan


def composed(cell: Any) -> Any:
    """Text with each accent joined to its letter, since Unicode can also store the two apart."""
    return unicodedata.normalize("NFC", cell) if isinstance(cell, str) else cell


def loosely(name: str) -> str:
    """What is left of a name when case, spaces, single quotes and a full stop are ignored."""
    key = "".join(unicodedata.normalize("NFKC", name).casefold().split()).strip("'")
    return key[:-1] if key.endswith(".") and key[:-1].isalpha() else key
