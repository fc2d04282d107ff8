"""Numbers as people write them: decimal commas, grouped digits, currencies, per cents and units."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppmodels.tables.cells import is_real, read_numbers, refuse_cells

FEW = 10  # distinct values, which may as well be categories
_CURRENCIES = frozenset("$€£¥₹")
_SYMBOLS = _CURRENCIES | {"", "%"}
_FACTORS = frozenset({"k", "K", "M", "mn", "B", "bn", "thousand", "million", "billion"})
_WRITTEN = re.compile(
    r"(?P<sign>[-+−–]?|\((?=.*\)$)) ?"
    r"(?P<before>[$€£¥₹]?|[A-Z]{1,2}\$|USD|EUR|GBP|CHF|JPY|INR|Rs\.?) ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'’\s]*\d)?\.?)(?:[eE](?P<exponent>[-+]?\d+))?"
    r"(?P<last_sign>-?)\s?"
    r"(?P<after>[$€£¥₹%]|/?(?:[^\W\d_]|[°‰℃℉\"″′])[\w/°^·.%]{0,11}"
    r"(?: [a-z]{1,6}\.?| [A-Z][A-Z\d]\w{0,2}){0,2}|)\)?"
)
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d\d?|\d{4,})")
_DIGITS = [
    re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?:[{other}'’\s]\d\d\d?)*[{other}'’\s]\d{{3}})"
        rf"(?:[{mark}](?P<fraction>\d*))?"
    )
    for mark, other in (".,", ",.")
]


class Marks(NamedTuple):
    """What settles the decimal mark of "1,234", if the rest of its column does not."""

    given: str | None = None  # by the user
    usual: str | None = "."  # in the rest of the file


@dataclass(frozen=True)
class Amounts:
    """A column read as numbers, as far as it can be."""

    cells: pd.Series
    values: pd.Series  # NaN for a word or a missing value
    words: pd.Series  # whether each cell is a word, or a number in some other unit
    unit: str = ""
    other_units: tuple[str, ...] = ()
    mark: str | None = None  # the decimal mark, if a cell shows it
    doubtful: np.ndarray | bool = False  # the cells that can be read in two ways

    def numbers(self, problem: str) -> pd.Series:
        """The values, if every cell is a finite number or missing. A word is the `problem`."""
        if self.other_units and (self.unit or "%" in self.other_units):
            written = f"numbers in {self.unit!r}" if self.unit else "plain numbers"
            problem = f"does not fit a column of {written}. Write them all in one unit"
        refuse_cells(self.cells, self.words, problem)
        refuse_cells(
            self.cells,
            self.doubtful,
            "can be read in two ways. Write it plainly, or add --decimal point or --decimal comma",
        )
        infinite = np.isinf(self.values)
        refuse_cells(self.cells, infinite, "is not finite. Correct it, or leave it empty")
        return self.values


def read_amounts(column: pd.Series, marks: Marks | None = None, unit: str | None = None) -> Amounts:
    """Read a column whose numbers have this `unit`, or else whichever most of them have."""
    given, usual = marks or Marks()
    plain, words = read_numbers(column)
    if is_real(column) or (not words.any() and unit != "%" and given != "," and usual == "."):
        return Amounts(column, plain, words)
    codes, distinct = pd.factorize(column.to_numpy(dtype=object))
    point, comma, units, is_grouped, is_spaced, may_be_grade = (
        np.array(field)[codes] for field in zip(*map(_read, distinct), _NO_NUMBER, strict=True)
    )
    is_written = ~(np.isnan(point) & np.isnan(comma))
    if not is_written.any():
        return Amounts(column, plain, words)
    counts = Counter(units[is_written].tolist())
    if unit is None:
        # Among a few values, "1a" and "1-" are names, and not numbers with a unit or a sign.
        varied = is_varied(column)
        units_seen = [seen for seen in counts if varied or seen in _SYMBOLS]
        unit = max(units_seen, key=counts.__getitem__, default="")
        point[may_be_grade & (not varied)] = comma[may_be_grade & (not varied)] = np.nan
    other_units = _other_units(set(counts), unit)
    is_foreign = np.isin(units, other_units)
    point[is_foreign] = comma[is_foreign] = np.nan

    only = {".": np.isnan(comma) & ~np.isnan(point), ",": np.isnan(point) & ~np.isnan(comma)}
    shown = max((m for m in only if only[m].any()), key=lambda m: only[m].sum(), default=None)
    doubtful = (point < comma) | (point > comma)
    mark = (given if doubtful.any() else None) or shown or usual
    values, other = (comma, point) if mark == "," else (point, comma)
    if mark:
        # A mark that would make "1,234" thousands needs the proof of a cell such as "1,234.5".
        doubtful &= (abs(values) > abs(other)) & ~(only[mark] & is_grouped).any()
    unspaced = values[~is_spaced & ~np.isnan(values)]
    if len(unspaced) and abs(unspaced).max() < 100:
        doubtful |= is_spaced & ~np.isnan(values)  # "4 500" is then a slip, as likely as thousands
    words = words.mask(is_written, np.isnan(values))
    numbers = plain.mask(is_written, values)
    return Amounts(column, numbers, words, unit, other_units, shown, doubtful & (given is None))


def looks_numeric(cell: str) -> bool:
    if cell.replace(".", "", 1).removeprefix("-").isdecimal():
        return True
    written = _read(cell)
    return written is not _NO_NUMBER and written.unit in _SYMBOLS


def is_varied(column: pd.Series) -> bool:
    """Whether there are too many different values for a set of categories."""
    return column.nunique() > min(FEW, column.count() / 2)


class _Written(NamedTuple):
    point: float = np.nan  # the value if the decimal mark is a point
    comma: float = np.nan
    unit: str = ""
    is_grouped: bool = False  # by points or commas
    is_spaced: bool = False
    may_be_grade: bool = False  # such as "1-", which an accountant means for -1


_NO_NUMBER = _Written()


def _read(cell: object) -> _Written:
    if isinstance(cell, str) and _DECIMAL_COMMA.fullmatch(cell):  # common, so worth a quick way
        return _Written(comma=float(cell.replace(",", ".")))
    found = isinstance(cell, str) and len(cell) < 100 and _WRITTEN.fullmatch(cell.strip())
    if not found or (found["sign"] == "(") != found.string.endswith(")"):
        return _NO_NUMBER
    signs = (found["sign"] + found["late_sign"] + found["last_sign"]).replace("+", "")
    unit = found["before"] + re.sub(r"(?<=[a-z]{3})s$", "", found["after"])  # "days" is "day"
    exponent = int(found["exponent"] or 0) - 2 * (unit == "%")

    def value(pattern: re.Pattern[str]) -> float:
        digits = pattern.fullmatch(found["digits"])
        if not digits or len(signs) > 1:
            return np.nan
        whole = re.sub(r"\D", "", digits["whole"])
        if found["exponent"] and whole != digits["whole"]:
            return np.nan
        return float(f"{'-' * len(signs)}0{whole}.{digits['fraction'] or 0}e{exponent}")

    point, comma = map(value, _DIGITS)
    if np.isnan(point) and np.isnan(comma):
        return _NO_NUMBER
    is_grouped = len(re.findall("[.,]", found["digits"])) > 1
    may_be_grade = bool(found["last_sign"]) and found["digits"].isdecimal()
    return _Written(point, comma, unit, is_grouped, " " in found["digits"], may_be_grade)


def _other_units(found: set[str], unit: str) -> tuple[str, ...]:
    """Those that do not fit. A bare number has the unit, but 850 beside 1.2k is not 850k."""
    is_factor = unit == "%" or (unit in _FACTORS and unit in found)
    others = found - {unit} - (set() if is_factor else {""})
    is_currency = not unit and len(others) == 1 and others <= _CURRENCIES  # which changes no value
    return () if is_currency else tuple(others)
