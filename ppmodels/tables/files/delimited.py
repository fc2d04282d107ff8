"""Cut text into cells, at whichever separator it uses."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from ppmodels import limits
from ppmodels.tables.files import pieces
from ppmodels.tables.files.layout import RawCells, padded
from ppmodels.tables.files.pieces import Pieces, Record, outline_of
from ppmodels.tables.files.rows import TOP_ROWS, is_word
from ppmodels.tables.notation import looks_numeric
from ppmodels.tables.notes import Tally

_SEPARATORS = "\t;|,"  # in a tie the first wins, since a comma may be a decimal mark
_SAMPLED_LINES = 200
_SAMPLED_CELLS = 5000
_CELLS_FOR_A_LINE = 4  # which takes about as much memory itself

_Lines = Callable[[], Iterator[str]]


class _Dialect(NamedTuple):
    separator: str
    quote: str
    width: int
    is_indented: bool  # aligned text, with no name above its index


def split_text(text: str, limited: bool, is_lone: Callable[[str], bool]) -> RawCells:
    """`is_lone` tells from the first line that the file is one column, with no separator."""
    dialect = _find_dialect(text.split("\n", _SAMPLED_LINES)[:_SAMPLED_LINES], is_lone)
    separator = dialect.separator
    if limited and separator != " " and text.count(separator) > limits.MAX_HELD_VALUES:
        limits.check_file(text.count("\n"), dialect.width)
    records = list(chain.from_iterable(_batches(io.StringIO(text), dialect)))
    if limited:
        widths = [len(record.cells) for record in records]
        limits.check_file(sum(map(bool, widths)) - TOP_ROWS, max(widths) - 1)
    return _as_cells(records, dialect)


def split_in_pieces(lines: _Lines, is_lone: Callable[[str], bool]) -> Pieces[RawCells]:
    """The same, a piece at a time. `lines` gives those of the file, from its start."""
    top = [line.removesuffix("\n") for line in islice(lines(), _SAMPLED_LINES)]
    dialect = _find_dialect(top, is_lone)
    batches = _batches(lines(), dialect)
    first, second = next(batches), next(batches, None)
    if second is None:
        return Pieces.whole(_as_cells(first, dialect))
    records, unbroken = outline_of(
        chain(first, second, chain.from_iterable(batches)), dialect.width
    )
    outline = _as_cells(records, dialect)
    extent = outline.text.shape[1], int(outline.text.index.max())

    def read() -> Iterator[RawCells]:
        return (_as_cells(batch, dialect, extent) for batch in _batches(lines(), dialect))

    return Pieces(outline, read, unbroken)


def _find_dialect(top: list[str], is_lone: Callable[[str], bool]) -> _Dialect:
    sample = [line for line in top if line.strip()]
    if not sample:
        raise ValueError("The file is empty.")
    with _cells_of_any_length():
        separator, quote, width = ("\0", '"', 1) if is_lone(sample[0]) else _dialect(sample)
    is_indented = separator == " " and top[0][: len(sample[-1].split()[0]) + 1].isspace()
    return _Dialect(separator, quote, width, is_indented)


def _batches(lines: Iterable[str], dialect: _Dialect) -> Iterator[list[Record]]:
    # The added blank line comes back as a record of its own, unless a quote is open.
    ended = chain((line.removesuffix("\n") + "\n" for line in lines), ["\n"])
    reader, batch = _records(ended, dialect.separator, dialect.quote), list[Record]()
    line = 1
    while True:
        size = 0
        with _cells_of_any_length():
            for cells in reader:
                if line == 1 and dialect.is_indented:
                    cells.insert(0, "")
                batch.append(Record(line, reader.line_num, cells))
                line, size = reader.line_num + 1, size + len(cells) + _CELLS_FOR_A_LINE
                if size > pieces.CELLS_AT_ONCE and len(batch) > pieces.FEWEST_ROWS:
                    break
            else:
                break
        yield batch[:-1]
        batch = batch[-1:]  # it may be the last
    if batch[-1].cells:
        raise ValueError(f"A quote is left open, perhaps on line {batch[-1].line}.")
    yield batch


def _as_cells(
    records: list[Record], dialect: _Dialect, extent: tuple[int, int] | None = None
) -> RawCells:
    """A piece is told the `extent` of the whole: its columns, and its last written line."""
    notes: list[str] = [
        Tally("quoted", 1, [f"A quoted cell runs from line {first} to line {last}."], _say_first)
        for first, last, _ in islice((r for r in records if r.last_line > r.line), 1)
    ]
    lines = pd.Index([record.line for record in records], name="line")
    widths = pd.Series([len(record.cells) for record in records], lines)
    rows = [list(map(str.strip, record.cells)) for record in records]
    cells = pd.DataFrame(padded(rows, "", extent[0] if extent else 0), lines, dtype=object)
    if dialect.separator != ",":  # a spreadsheet that took the file for CSV pads lines with commas
        last = cells.columns[-1]
        cells[last] = cells[last].where(cells[last].str.strip(",").str.len() > 0, "")
    written = (widths > 1) | (cells[0] != "")
    if dialect.width == 1:  # a spreadsheet writes a lone column's empty cell as a blank line
        end = extent[1] if extent else lines[widths > 0].max()
        written, widths = pd.Series(lines <= end, lines), widths.clip(lower=1)
    return RawCells(cells[written], widths[written], dialect.separator, notes)


def _say_first(_: int, notes: list[str]) -> str:
    return notes[0]


def _records(lines: Iterable[str], separator: str, quote: str) -> "csv.Reader":  # type: ignore[name-defined]
    if separator == " ":
        lines = (" ".join(line.split()) + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)


@contextmanager
def _cells_of_any_length() -> Iterator[None]:
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _dialect(sample: list[str]) -> tuple[str, str, int]:
    """The separator and quote that cut the most lines into equally many cells, and how many."""

    def merit(separator: str, quote: str) -> tuple[float, float, int]:
        rows = list(_records(io.StringIO("\n".join(sample)), separator, quote))
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if widths.total() < len(rows) / 3:
            return 0, 0, 1
        count, width = max((count, width) for width, count in widths.items())
        cells = [cell for row in rows if len(row) == width for cell in row][:_SAMPLED_CELLS]
        return count / len(rows), float(np.mean([looks_numeric(c.strip()) for c in cells])), width

    # Spaces separate cells only if nothing else does. A comma within a number is no separator.
    bare = (re.sub(r'"[^"]*"|(?<!\S)[-+]?\d*,\d+(?!\S)', "", line) for line in sample)
    is_spaced = sum(bool(re.search("[,;|]", line)) for line in bare) < len(sample) / 2
    # Apostrophes are text, as in RFC 4180, unless they enclose every word of the rows.
    rows = "\n".join(sample[len(sample) // 2 :])
    outside = re.split(r"[,;|\s]+", re.sub(r"(?<![^,;|\s])'[^'\n]*'(?![^,;|\s])", "", rows))
    quotes = "'\"" if "'" in rows and not any(map(is_word, outside)) else '"'
    merits = {(s, q): merit(s, q) for s in _SEPARATORS + " " * is_spaced for q in quotes}
    best = max(merits, key=lambda dialect: merits[dialect][:2])
    return (*best, merits[best][2]) if merits[best][0] else (",", quotes[0], 1)
