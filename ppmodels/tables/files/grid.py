"""From a text file or a workbook to a grid of text cells."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppmodels import limits
from ppmodels.tables.cells import as_text, listed, loosely
from ppmodels.tables.files.notation import Stored, looks_numeric

_SEPARATORS = "\t;|,"  # in a tie the first wins, since a comma may be a decimal mark
_SAMPLED_LINES = 200
_SPARE_LINES = 100  # that may be titles or blank, when the rows are counted against the limit
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".feather", ".zip", ".gz")


class Grid(NamedTuple):
    cells: pd.DataFrame  # stripped text, indexed by line; no blank lines, but in a lone column
    widths: pd.Series  # how many cells each line was written with
    separator: str | None  # None for a workbook
    notes: list[str]
    top: Sequence[str] = ()  # the first lines of a text file, as they were written


class Lone(NamedTuple):
    """The one column that a model takes, which a file may hold with no separator at all."""

    texts: Collection[str]  # its name and its categories
    decimal_commas: bool


def read_grid(
    path: Path, encoding: str, sheet: str | None, *, limited: bool, lone: Lone | None = None
) -> Grid:
    """If `limited`, a table that is too large to fit is refused before it is parsed."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"{path.suffix} files cannot be read. Save it as CSV or xlsx.")
    try:
        if path.suffix.lower() in _WORKBOOKS:
            grid = _read_workbook(path, sheet)
        else:
            grid = _read_text(_decoded(path, encoding, limited), limited, lone)
    except OSError as error:
        raise ValueError(f"It cannot be read: {error.strerror or error}.") from error
    if not (grid.cells != "").any(axis=None):
        raise ValueError("The file is empty.")
    return grid


def _decoded(path: Path, encoding: str, limited: bool) -> str:
    try:
        with path.open(encoding=encoding) as file:
            lines = list(islice(file, limits.MAX_ROWS + _SPARE_LINES if limited else None))
            if surplus := sum(1 for _ in file):
                limits.check_table(len(lines) + surplus, 1)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown. Try cp1252 or utf-16.") from None
    except UnicodeError as error:
        raise ValueError(_not_text(encoding)) from error
    text = "".join(lines).replace("\ufeff", "").replace("\u200b", "").removesuffix("\x1a")
    if "\0" in text:
        raise ValueError(_not_text(encoding))
    return text


def _not_text(encoding: str) -> str:
    return (
        f"It is not {encoding} text. Name its encoding, as in --encoding cp1252 or --encoding "
        "utf-16. A workbook's name must end in .xlsx."
    )


def _read_text(text: str, limited: bool, lone: Lone | None) -> Grid:
    top = text.split("\n", _SAMPLED_LINES)[:_SAMPLED_LINES]
    sample = [line for line in top if line.strip()]
    if not sample:
        raise ValueError("The file is empty.")
    dialect: dict[str, Any] = {"quotechar": _quote(sample), "skipinitialspace": True}
    separator, width = _separator(sample, dialect)
    if lone and separator == " " and _is_one_column(sample, lone):
        separator, width = ",", 1
    if lone and lone.decimal_commas and separator == "," and not any(map(_holds_separator, sample)):
        separator, width = ";", 1
    if limited and text.count(separator) > limits.MAX_VALUES and separator != " ":
        limits.check_table(text.count("\n"), width)
    if separator == " ":
        text = _single_spaced(text)
    # pandas tells neither a row's line nor whether it was short.
    records = csv.reader(io.StringIO(text), delimiter=separator, **dialect)
    try:
        ends, widths = np.array([(records.line_num, len(record)) for record in records]).T
    except csv.Error as error:
        raise ValueError(f"Line {records.line_num}: {error}. Is a quote left open?") from None
    lines = pd.Index(np.append(0, ends[:-1]) + 1, name="line")
    if limited:
        limits.check_table(int((widths > 0).sum()) - _SPARE_LINES, int(widths.max()) - 1)
    try:
        cells = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            names=range(widths.max()),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            **dialect,
        ).set_axis(lines)
    except ValueError:
        raise ValueError(f"A quote is left open, perhaps on line {lines[-1]}.") from None
    notes = [
        f"A quoted cell runs from line {lines[row]} to line {ends[row]}."
        for row in np.flatnonzero(ends > lines)[:1]
    ]
    cells = _stripped(cells)
    written = (widths > 1) | (cells[0] != "").to_numpy()
    if width == 1:  # a spreadsheet writes a lone column's empty cell as a blank line
        written = np.arange(len(widths)) <= np.flatnonzero(widths).max(initial=0)
        widths = np.maximum(widths, 1)
    return Grid(cells[written], pd.Series(widths, lines)[written], separator, notes, top)


def _is_one_column(sample: list[str], lone: Lone) -> bool:
    """Whether the spaces are within the cells, as a line that is the name or a category shows."""
    texts = {loosely(text) for text in lone.texts}
    known = [loosely(line.strip().strip('"')) in texts for line in sample]
    below = [line.strip() for line in sample[1:]]
    is_indexed = all(re.match(r'("[^"]*"|\d+)\s+\S', line) for line in below) and not (
        any(known[1:]) or all(map(looks_numeric, below))
    )
    return any(known) and not is_indexed


def _quote(sample: list[str]) -> str:
    """A single quote, if there are no double ones and every cell that opens with it closes too."""
    text = "\n".join(sample)
    opened = re.findall(r"(?:^|[,;|\s])'", text)
    closed = re.findall(r"(?:^|[,;|\s])'[^'\n]*'(?=[,;|\s]|$)", text)
    return "'" if '"' not in text and len(opened) == len(closed) > 0 else '"'


def _separator(sample: list[str], dialect: dict[str, Any]) -> tuple[str, int]:
    """The one that cuts the most lines into the same number of cells, and that number."""

    def agreement(separator: str, lines: list[str]) -> tuple[int, int]:
        try:
            rows = list(csv.reader(lines, delimiter=separator, **dialect))
        except csv.Error:
            return 0, 1
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if widths.total() < len(rows) / 3:
            return 0, 1
        return max((count, width) for width, count in widths.items())

    found = {separator: agreement(separator, sample) for separator in _SEPARATORS}
    best = max(found, key=lambda separator: found[separator][0])
    # A title can favour spaces by a line or two, and so can decimal commas favour the comma.
    margin = 0 if best == "," or not found[best][0] else 3
    spaced = [_single_spaced(line) for line in sample if not _holds_separator(line)]
    by_spaces = agreement(" ", spaced) if spaced else (0, 1)
    if by_spaces[0] >= max(found[best][0] + margin, len(sample) / 2):
        return " ", by_spaces[1]
    return best if found[best][0] else ",", found[best][1]


def _holds_separator(line: str) -> bool:
    unquoted = re.sub(r'"[^"]*"', "", line).split()
    return any(re.search("[,;|]", w) and not re.fullmatch(r"[-+]?\d*,\d+", w) for w in unquoted)


def _single_spaced(text: str) -> str:
    return "\n".join(" ".join(line.split()) for line in text.split("\n"))


def _read_workbook(path: Path, sheet: str | None) -> Grid:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of styles and extensions, which hold no data
        try:
            sheets = pd.read_excel(
                file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
        except Exception as error:  # a damaged workbook fails in any of several libraries
            raise ValueError(f"It is not a readable xlsx workbook ({error}).") from error
    if sheet is not None and sheet not in sheets:
        raise ValueError(f"There is no sheet {sheet!r}. There are: {listed(sheets, 20)}.")
    filled = [name for name, cells in sheets.items() if cells.size and sheet in (None, name)]
    if not filled:
        raise ValueError("The file is empty." if sheet is None else f"Sheet {sheet!r} is empty.")
    # A cover sheet of a few remarks often comes first.
    name = next((name for name in filled if min(sheets[name].shape) > 1), filled[0])
    others = [other for other in filled if other != name]
    notes = [f"Read the sheet {name!r}, and not {listed(others)} (see --sheet)."] * bool(others)
    cells = _stripped(sheets[name].apply(lambda column: as_text(column.map(_truth)).fillna("")))
    is_number = sheets[name].map(lambda value: type(value) in (int, float)).to_numpy(bool)
    stored = np.frompyfunc(Stored, 1, 1)(cells.to_numpy())
    cells = pd.DataFrame(np.where(is_number, stored, cells.to_numpy()), dtype=object)
    cells = cells.set_axis(pd.RangeIndex(1, len(cells) + 1, name="row"))
    return Grid(cells, pd.Series(cells.shape[1], cells.index), None, notes)


def _truth(value: Any) -> Any:
    """As text, since pandas takes True and 1 for the same value."""
    return str(value) if isinstance(value, bool) else value


def _stripped(cells: pd.DataFrame) -> pd.DataFrame:
    strip = np.frompyfunc(str.strip, 1, 1)
    return pd.DataFrame(strip(cells.fillna("").to_numpy(dtype=object)), cells.index, dtype=object)
