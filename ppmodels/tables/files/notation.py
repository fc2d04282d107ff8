"""Numbers as spreadsheets write them: decimal commas, grouped digits, currencies and per cents."""

import re
from collections import Counter
from typing import NamedTuple

import pandas as pd

from ppmodels.tables.cells import listed, map_distinct, read_numbers, refuse_cells

_WRITTEN = re.compile(
    r"(?P<sign>[-+−–]?|\((?=.*\)$)) ?(?P<before>[$€£¥]?) ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'’\s]*\d)?\.?)(?P<exponent>(?:[eE][-+]?\d+)?)"
    r"(?P<last_sign>-?)\s?(?P<after>[$€£¥%]?)\)?"
)
_DIGITS = {
    mark: re.compile(
        rf"(?P<whole>\d*|[1-9]\d{{0,2}}(?:[{other}'’\s]\d\d\d?)*[{other}'’\s]\d{{3}})"
        rf"(?:[{mark}](?P<fraction>\d*))?"
    )
    for mark, other in (".,", ",.")
}
_NOT_PLAIN = re.compile(r"[^-+\d.eE\n]|-$", re.MULTILINE)
_SAMPLED_CELLS = 2000
_GROUPED = "thousands separators (see --decimal)"
_PER_CENTS = "per cents as fractions"
_TWO_WAYS = "can be read in two ways. Add --decimal point or --decimal comma"
_OTHER = {".": ",", ",": "."}


class Stored(str):
    """A number that a workbook holds as a number, so that no decimal mark applies to it."""


class Plain(NamedTuple):
    cells: pd.DataFrame
    decimal: str | None  # the mark of the whole file, if it has one
    per_cents: list[str]  # the columns that were written with %
    notes: list[str]


def looks_numeric(cell: str) -> bool:
    return cell.replace(".", "", 1).removeprefix("-").isdecimal() or bool(_marks(cell))


def plain_numbers(
    cells: pd.DataFrame, separator: str | None, decimal: str | None, usual: str | None
) -> Plain:
    """Rewrite the columns of numbers as Python writes them.

    "1,234" can be read two ways. The mark is `decimal` if given, or else what the column's other
    cells show, or else the other columns, or else `usual`. Only `decimal`, or a cell such as
    "1,200.5" in the same column, can make it thousands.
    """
    written = cells if separator else cells.mask(cells.map(lambda c: isinstance(c, Stored)), "0")
    shown = {name: _marks_shown(column, separator) for name, column in written.items()}
    numeric = {name: marks for name, marks in shown.items() if marks is not None}
    everywhere = sum(numeric.values(), Counter[str]())
    notes = []
    if decimal == separator == "," and everywhere and not _holds(written[list(numeric)], ","):
        decimal = "."  # the flag also applies to the other file of a comparison
        notes.append("Read decimal points, since the file's commas only separate its cells.")
    agreed: list[str | None] = [*everywhere] or [usual]
    common = decimal or (agreed[0] if len(agreed) == 1 else None)
    # "1.234" is in doubt only among signs of decimal commas; "1,234" always is.
    unsafe = ",." if separator == ";" or "," in everywhere else ","
    rewritten, changes = dict(cells.items()), dict[str, list[str]]()
    # A stray mark is looked for first, since it puts the other columns in doubt.
    for name in sorted(numeric, key=lambda name: not numeric[name]):
        column, marks = written[name], numeric[name]
        mark = decimal or max(marks, key=marks.__getitem__, default=common)
        if not decimal:
            for sign in _OTHER[mark] if mark else unsafe:
                _refuse_thousands(column, sign)
        numbers, found = _rewritten(column, mark or ".")
        rewritten[name] = numbers if separator else numbers.where(column != "0", cells[name])
        for change in found:
            changes.setdefault(change, []).append(name)
    notes += [f"Read {change} in {listed(names)}." for change, names in changes.items()]
    table = pd.DataFrame(rewritten, cells.index, dtype=object)
    return Plain(table, common, changes.get(_PER_CENTS, []), notes)


def with_mark(cell: str, mark: str) -> str:
    """The cell as Python writes a number, if it is one under this decimal mark."""
    return _rewrite(cell, mark, set(), set())


def _marks(cell: str) -> list[str]:
    """The decimal marks under which the cell is a number."""
    written = _WRITTEN.fullmatch(cell) if len(cell) < 100 else None
    return [mark for mark in _DIGITS if written and _DIGITS[mark].fullmatch(written["digits"])]


def _holds(cells: pd.DataFrame | pd.Series, sign: str) -> bool:
    return sign in "".join(cells.to_numpy().ravel())


def _refuse_thousands(column: pd.Series, sign: str) -> None:
    """Refuse a cell in which `sign` may group thousands, unless the column proves that it does."""
    if not _holds(column, sign):
        return
    marks = map_distinct(column, lambda cells: ["".join(_marks(cell)) for cell in cells])
    signed, other = column.str.contains(sign, regex=False), _OTHER[sign]
    doubtful = signed & (marks.str.len() == 2)
    if not doubtful.any() or ((signed & (marks == other)).any() and not (marks == sign).any()):
        return
    strays = ~signed & (marks == other)
    if strays.sum() < doubtful.sum():
        problem = (
            f"has another decimal mark than {column[doubtful].iloc[0]!r}. Correct it or, if that "
            f"is thousands, add --decimal {'point' if other == '.' else 'comma'}"
        )
        refuse_cells(column, strays, problem)
    refuse_cells(column, doubtful, _TWO_WAYS)


def _marks_shown(column: pd.Series, separator: str | None) -> Counter[str] | None:
    """How many cells can be read with one mark only. None if the column is not mostly numbers."""
    sample = column.iloc[:: 1 + len(column) // _SAMPLED_CELLS]
    marks = [_marks(cell) for cell in sample]
    words = sum(
        word and not found for word, found in zip(read_numbers(sample)[1], marks, strict=True)
    )
    if words > sum(map(bool, marks)):
        return None
    shown = Counter(found[0] for found in marks if len(found) == 1)
    if separator == "," and not shown and _holds(column, ".") and not _holds(column, ","):
        return Counter(".")
    return shown


def _rewritten(column: pd.Series, mark: str) -> tuple[pd.Series, list[str]]:
    if mark == "." and not _NOT_PLAIN.search("\n".join(column)):
        return column, []
    units: set[str] = set()
    changes: set[str] = set()
    numbers = map_distinct(column, lambda cs: [_rewrite(c, mark, units, changes) for c in cs])
    if len(units - {""}) > 1 or units == {"", "%"}:
        unit = max(units, key=lambda unit: (bool(unit), unit))
        problem = "is in other units than some of the column. Write them all alike"
        refuse_cells(column, column.str.contains(unit, regex=False), problem)
    if "%" in units:
        changes.add(_PER_CENTS)
    return numbers, sorted(changes)


def _rewrite(cell: str, mark: str, units: set[str], changes: set[str]) -> str:
    """The cell written plainly. Its unit, and what was changed, are added to the sets."""
    written = _WRITTEN.fullmatch(cell) if len(cell) < 100 else None
    if not written or not (digits := _DIGITS[mark].fullmatch(written["digits"])):
        return cell
    whole = re.sub(r"\D", "", digits["whole"])
    if whole != digits["whole"]:
        changes.add(_GROUPED)
    if mark == "," and digits["fraction"]:
        changes.add("decimal commas")
    units.add(unit := written["before"] + written["after"])
    signs = written["sign"] + written["late_sign"] + written["last_sign"]
    sign = "-" * len(signs.replace("+", ""))
    fraction = f".{digits['fraction']}" if digits["fraction"] else ""
    percent = "e-2" if unit == "%" else ""
    return sign + whole + fraction + written["exponent"] + percent
