"""Numbers as spreadsheets write them: decimal commas, grouped digits, currencies and per cents."""

import re
from collections import Counter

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
_TWO_WAYS = "can be read in two ways. Add --decimal point or --decimal comma"


def looks_numeric(cell: str) -> bool:
    return cell.replace(".", "", 1).removeprefix("-").isdecimal() or bool(_marks(cell))


def plain_numbers(
    cells: pd.DataFrame, separator: str | None, decimal: str | None, usual: str | None
) -> tuple[pd.DataFrame, str | None, list[str]]:
    """Rewrite the columns of numbers as Python writes them. Also the decimal mark, and notes.

    "1,234" can be read two ways. The mark is `decimal` if given, or else what the column's other
    cells show, or else the other columns, or else `usual`.
    """
    shown = {name: _marks_shown(column) for name, column in cells.items()}
    numeric = {name: marks for name, marks in shown.items() if marks is not None}
    everywhere = sum(numeric.values(), Counter[str]())
    agreed: list[str | None] = [*everywhere] or [usual]
    common = decimal or (agreed[0] if len(agreed) == 1 else None)
    # "1.234" is in doubt only among signs of decimal commas; "1,234" always is.
    safe_point = separator != ";" and "," not in everywhere
    rewritten, changes = dict(cells.items()), dict[str, list[str]]()
    for name, marks in numeric.items():
        column = cells[name]
        mark = decimal or max(marks, key=marks.__getitem__, default=common)
        if mark is None or (len(marks) > 1 and not decimal):
            doubtful = map_distinct(column, lambda cs: [_is_ambiguous(c, safe_point) for c in cs])
            refuse_cells(column, doubtful.astype(bool), _TWO_WAYS)
        rewritten[name], found = _rewritten(column, mark or ".")
        if _GROUPED in found and not decimal:
            _refuse_slips(column, rewritten[name])
        for change in found:
            changes.setdefault(change, []).append(name)
    notes = [f"Read {change} in {listed(names)}." for change, names in changes.items()]
    return pd.DataFrame(rewritten, cells.index, dtype=object), common, notes


def _marks(cell: str) -> list[str]:
    """The decimal marks under which the cell is a number."""
    written = _WRITTEN.fullmatch(cell) if len(cell) < 100 else None
    return [mark for mark in _DIGITS if written and _DIGITS[mark].fullmatch(written["digits"])]


def _is_ambiguous(cell: str, safe_point: bool) -> bool:
    return ("," in cell or ("." in cell and not safe_point)) and len(_marks(cell)) == 2


def _refuse_slips(column: pd.Series, rewritten: pd.Series) -> None:
    """Among small numbers, 1,234 is as likely to have the wrong mark as to be thousands."""
    sizes = read_numbers(rewritten)[0].abs()
    ambiguous = map_distinct(column, lambda cells: [_is_ambiguous(cell, False) for cell in cells])
    doubtful = ambiguous.astype(bool) & (sizes >= 1000)
    if sizes[~doubtful].max() < 100:
        refuse_cells(column, doubtful, _TWO_WAYS)


def _marks_shown(column: pd.Series) -> Counter[str] | None:
    """How many cells can be read with one mark only. None if the column is not mostly numbers."""
    sample = column.iloc[:: 1 + len(column) // _SAMPLED_CELLS]
    marks = [_marks(cell) for cell in sample]
    words = sum(
        word and not found for word, found in zip(read_numbers(sample)[1], marks, strict=True)
    )
    if words > sum(map(bool, marks)):
        return None
    return Counter(found[0] for found in marks if len(found) == 1)


def _rewritten(column: pd.Series, mark: str) -> tuple[pd.Series, list[str]]:
    if mark == "." and not _NOT_PLAIN.search("\n".join(column)):
        return column, []
    units: set[str] = set()
    changes: set[str] = set()

    def rewrite(cell: str) -> str:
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

    numbers = map_distinct(column, lambda cells: [rewrite(cell) for cell in cells])
    if len(units - {""}) > 1 or units == {"", "%"}:
        unit = max(units, key=lambda unit: (bool(unit), unit))
        problem = "is in other units than some of the column. Write them all alike"
        refuse_cells(column, column.str.contains(unit, regex=False), problem)
    if "%" in units:
        changes.add("per cents as fractions")
    return numbers, sorted(changes)
